"""How well a job tells images of its own classes from others: python benchmarks/unfamiliar.py JOB KNOWN OTHERS

KNOWN and OTHERS are folders of images that it was not trained on. It needs scikit-learn.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import cifar10_estimator as ce

job, known, others = sys.argv[1], *(sorted(Path(folder).rglob("*.jpg")) for folder in sys.argv[2:])
found, is_other = ce.predict(job, known + others), np.arange(len(known + others)) >= len(known)
for name, scores in (("unfamiliarity", found["unfamiliarity"]), ("doubt alone", -found["probabilities"].max(1))):
    print(f"AUROC of {name}: {roc_auc_score(is_other, scores):.4f}")
for name, own in (("known", found["unfamiliarity"][~is_other]), ("other", found["unfamiliarity"][is_other])):
    print(f"{np.mean(own > 1):.1%} of the {len(own):,} {name} images score above 1.")
