import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

from tests import warm
from tests.helpers import MAIN

SCRIPT = Path(__file__).with_name("resnet_script.py")
KERAS_2 = {"TF_USE_LEGACY_KERAS": "1"}  # the command sets it, which is too late where TensorFlow is already imported


@pytest.fixture(scope="session")
def run():
    if not importlib.util.find_spec("tf_slim"):
        pytest.skip("needs the `tf1` extra")
    warm.start(os.environ | KERAS_2)

    def run(*words, env=os.environ, program=MAIN, **options):
        words, env = [*program, "run", *map(str, words)], env | (KERAS_2 if program is MAIN else {})
        return subprocess.run(words, env=env, capture_output=True, text=True, **options)

    return run


def train(run, data_dir, job, hparams=""):
    done = run(SCRIPT, f"--data_dir={data_dir}", f"--job_dir={job}", f"--hparams={hparams}")
    assert done.returncode == 0, done.stderr
    Path(f"{job}.txt").write_text(done.stdout)
    return job


@pytest.fixture(scope="session")
def old_job(run, data_dir, tmp_path_factory):
    """It has steps 0, 2 and 4. Beside it are its logits in .npy, and its step, accuracy and loss in .txt."""
    return train(run, data_dir, tmp_path_factory.mktemp("tf1") / "job", "epsilon=0.01")


@pytest.fixture(scope="session")
def masked_job(run, data_dir, tmp_path_factory):
    return train(run, data_dir, tmp_path_factory.mktemp("tf1") / "job", "masked=true")
