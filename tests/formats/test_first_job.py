"""Job directories of released versions open whole. Add a folder for each new version; never rewrite one."""

import shutil

import numpy as np
import pytest

from tests.helpers import ROOT, TINY, command, latest, serve


def test_a_version_1_job_exports_and_resumes(tmp_path):
    job = shutil.copytree(ROOT / "tests/formats/job_v1", tmp_path / "job")
    command("export", f"--job-dir={job}", f"--model={TINY}")
    served = serve(job / "export/saved_model/4", image=np.arange(3072).astype(np.uint8).reshape(1, 32, 32, 3))
    assert served["probabilities"][0, :3] == pytest.approx([0.696677, 0.088478, 0.001277], abs=1e-5)
    before = latest(job)
    flags = ["--synthetic", f"--model={TINY}", "--train-steps=5", "--learning-rate=0", "--moving-average-decay=0.5"]
    command(f"--job-dir={job}", *flags, "--pruning_hparams=sparsity_function_end_step=4")
    assert latest(job).keys() == before.keys()
    for name in ("conv1/kernel", "conv1/kernel/mask"):
        np.testing.assert_array_equal(latest(job)[name], before[name])
