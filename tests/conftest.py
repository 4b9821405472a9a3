import contextlib
import functools
import gc
import io
import itertools
import os
import re
import subprocess
from pathlib import Path

import pytest

from cifar10_estimator.cli import COMMANDS, main
from cifar10_estimator.compat import tf
from cifar10_estimator.config import references
from tests import no_exports, warm
from tests.helpers import MAIN, write_cifar_binary

# Whatever bucket path a test gives, no client gets real credentials, or looks beyond this machine.
for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_", "FSSPEC_"))]:
    del os.environ[name]
os.environ |= dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"), "http://127.0.0.1:9")
os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "AWS_DEFAULT_REGION": "us-east-1"}

tf.config.set_visible_devices([], "GPU")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# The compiled programs are run only a few times.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (else the other tests starve its actors)
warm.start(os.environ)
no_exports.install()
gc.freeze()
gc.set_threshold(100_000)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)


def pytest_collection_modifyitems(items):
    """A file's tests share their jobs, so they run in one process. The longest files go first, to keep all busy."""
    items.sort(key=lambda item: item.path.parent.name not in ("cluster", "gpu", "training"))


@pytest.fixture(autouse=True)
def exports_as_marked(request, monkeypatch):
    """A file's `no_exports` mark holds for all its tests but those that are marked `exports`."""
    if request.node.get_closest_marker("no_exports") and not request.node.get_closest_marker("exports"):
        monkeypatch.setenv(no_exports.VARIABLE, "1")


@pytest.fixture(scope="module", autouse=True)
def no_code_named_yet():
    """A process opens jobs of any model that it has trained, which must not depend on the files that ran before."""
    references._named.clear()


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """CIFAR-10's layout with 160, 40 and 37 examples that a network can learn."""
    root = tmp_path_factory.mktemp("cifar")
    write_cifar_binary(root / "raw")
    main(["convert", f"--source={root / 'raw'}", f"--data-dir={root / 'records'}"])
    return root / "records"


@pytest.fixture(scope="session")
def small(data_dir):
    return [f"--data-dir={data_dir}", "--num-layers=8", "--train-batch-size=16", "--seed=3", "--num-gpus=2"]


@pytest.fixture(scope="session")
def trained(small, tmp_path_factory):
    """A finished job, run as a user runs it. Its standard error is in stderr.txt."""
    job = tmp_path_factory.mktemp("trained")
    flags = ["--num_gpus", "4", "--max_steps=60", f"--model_dir={job}", "--sync", "--recipe=fast"]
    flags += ["--save-checkpoints-steps=10", "--eval-every-steps=30", "--keep-checkpoint-max=3", "--eval-batch-size=9"]
    flags += ["--save-summary-steps=20", "--gradient-histograms", "--gradient-scale=0.5", "--profile-steps=3:4"]
    done = subprocess.run([*MAIN, *small, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (job / "stderr.txt").write_text(done.stderr)
    return job


@functools.cache
def flags_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([*command, "--helpfull"])
    return set(re.findall(r"--[\w-]+", shown.getvalue())) | {"--help"}


def assert_flags_exist(words, message):
    """Any that the user did not type, unless the message sends the user to another command."""
    command = list(itertools.takewhile(lambda word: word in (*COMMANDS, "score"), words[:2]))
    if not re.search(r"`|\btrain with", message):
        typed = {flag.replace("_", "-") for word in words for flag in re.findall(r"^--[\w-]+", word)}
        named = {flag.replace("_", "-") for flag in re.findall(r"(?<![\w-])--\w[\w-]*", message)} - typed
        known = flags_of(*command) if named else ()
        assert [flag for flag in named if flag not in known and flag.replace("--no", "--") not in known] == []


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail, and returns its one line."""

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(word) for word in words])
        lines = capsys.readouterr().err.splitlines()
        assert exit_info.value.code == 1
        assert [line for line in lines if line.startswith("Error: ")] == lines[-1:]
        assert_flags_exist(list(map(str, words)), lines[-1])
        return lines[-1]

    return run


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("REAL_DATA_DIR", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "cifar-10-batches-bin").is_dir():
        pytest.skip("needs real CIFAR-10 and MNIST; set REAL_DATA_DIR")
    return folder
