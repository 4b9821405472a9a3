"""Which classes a classifier finds in a generator's samples: python benchmarks/gan_classes.py GAN_EXPORT EXPORT"""

import sys

import numpy as np
import tensorflow as tf

SAMPLES = 2000


def main(generator_dir: str, classifier_dir: str) -> None:
    generator, classifier = tf.saved_model.load(generator_dir), tf.saved_model.load(classifier_dir)
    z = np.random.default_rng(0).standard_normal((SAMPLES, 64), np.float32)
    found = classifier.signatures["serving_default"](**generator.signatures["serving_default"](z=tf.constant(z)))
    probabilities = found["probabilities"].numpy()
    print("samples by class:", np.bincount(found["classes"], minlength=probabilities.shape[1]).tolist())
    print(f"{np.mean(probabilities.max(1) > 0.9):.0%} are classified with a probability above 0.9")


if __name__ == "__main__":
    main(*sys.argv[1:])
