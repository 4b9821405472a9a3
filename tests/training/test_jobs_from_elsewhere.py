"""A job directory is data: it runs no code, and any damage in it is named."""

import copy
import json
import shutil
import subprocess

import pytest

import cifar10_estimator as ce
from cifar10_estimator import UserError
from cifar10_estimator.jobs.directory import JobDirectory
from tests.helpers import MAIN, TINY, command

pytestmark = pytest.mark.no_exports

CODE = """
import pathlib
from tests.networks import Linear
pathlib.Path(__file__).with_name("ran").touch()
"""


@pytest.fixture(scope="module")
def flags(data_dir):
    return [f"--data-dir={data_dir}", "--model=tests.networks:Linear", "--train-steps=2", "--seed=1"]


@pytest.fixture(scope="module")
def finished(flags, tmp_path_factory):
    command(*flags, f"--job-dir={(job := tmp_path_factory.mktemp('finished'))}")
    return job


@pytest.fixture
def job(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "job")


def edit(job, change):
    record = json.loads((job / "config.json").read_text())
    change(record)
    (job / "config.json").write_text(json.dumps(record))


def test_a_models_code_runs_only_when_the_user_names_it(job, data_dir, refused):
    (job / "net_of_the_job.py").write_text(CODE)
    model = f"{job}/net_of_the_job.py:Linear"
    edit(job, lambda record: record["config"].update(model=model))
    predict = ["predict", f"--job-dir={job}", f"--input={data_dir}/eval.tfrecords", f"--output={job}/a.csv"]
    for words in (predict, ["evaluate", f"--job-dir={job}"], ["export", f"--job-dir={job}"]):
        assert f"--model={model}" in refused(*words)
    with pytest.raises(UserError, match="model="):
        ce.load_model(job)
    assert not (job / "ran").exists()

    done = subprocess.run([*MAIN, *predict, f"--model={model}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len((job / "a.csv").read_text().splitlines()) == 38 and (job / "ran").exists()


def test_its_defaults_name_no_code_either(job, flags):
    (job / "code_of_the_job.py").write_text(CODE)
    names = "loss", "optimizer", "gradient_scale", "callbacks", "worker_transforms", "gradient_transforms"
    edit(job, lambda record: record["defaults"].update(dict.fromkeys(names, f"{job}/code_of_the_job.py:Linear")))
    command(*flags, f"--job-dir={job}", "--train-steps=3")
    assert not (job / "ran").exists()


def test_a_job_of_a_built_in_model_takes_no_other(trained, refused):
    assert "drop --model" in refused("evaluate", f"--job-dir={trained}", f"--model={TINY}")


def places_in(value, path=()):
    yield path
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, each in inner:
        yield from places_in(each, (*path, key))


def test_a_wrong_type_anywhere_in_its_config_is_named_or_harmless(job):
    clean, refusals = json.loads((job / "config.json").read_text()), set()
    for *path, last in filter(None, places_in(clean)):
        for wrong in ("x", [[1]], {"a": None}, None, -1.5):
            record = inner = copy.deepcopy(clean)
            for key in path:
                inner = inner[key]
            inner[last] = wrong
            (job / "config.json").write_text(json.dumps(record))
            try:
                JobDirectory(job).settings(), JobDirectory(job).history()
            except UserError as error:
                assert "config.json" in str(error)
                refusals.add((*path, last))
    of_the_record = {path for path in places_in(clean) if path[:1] in (("data",), ("run",), ("history",))}
    assert of_the_record <= refusals and ("config", "num_layers") in refusals


@pytest.mark.parametrize(
    "text", ["{}", "[]", '{"global_step": "2"}', '{"global_step": 2, "validation_accuracy": null}']
)
def test_a_damaged_record_of_the_best_checkpoint_is_named(text, job, flags, refused):
    (job / "best/best.json").write_text(text)
    assert "best.json" in refused("evaluate", f"--job-dir={job}", "--checkpoint=best")
    assert "best.json" in refused(*flags, f"--job-dir={job}")


def test_a_list_of_examples_that_was_cut_short_is_refused(job, refused):
    (job / "index.npz").unlink()
    lines = (job / "examples-used.csv").read_text().splitlines(keepends=True)
    command("evaluate", f"--job-dir={job}")
    for kept in (len(lines) - 1, 100):
        (job / "examples-used.csv").write_text("".join(lines[:kept]))
        assert "examples-used.csv is not as the job wrote it" in refused("evaluate", f"--job-dir={job}")


def test_an_earlier_run_opens_as_a_job(job, flags):
    before = ce.open_job(job).evaluate()
    for path in job.glob("model.ckpt-*"):
        path.unlink()
    command(*flags, f"--job-dir={job}", "--learning-rate=0.5")
    assert ce.open_job(job / "earlier-run-1").evaluate() == before != ce.open_job(job).evaluate()
    command(*flags, f"--job-dir={job}/../next", f"--warm-start-from={job}/earlier-run-1")
