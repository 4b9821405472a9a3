"""A run touches only what it wrote, works under any path, and loses nothing."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.step.inputs import Inputs
from tests.helpers import MAIN, ROOT, TINY, command, encoded, events, latest, result_of, write_records


@pytest.fixture(scope="module")
def tiny(data_dir):
    return [f"--data-dir={data_dir}", f"--model={TINY}", "--train-batch-size=16", "--seed=1", "--num-gpus=0"]


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    job = tmp_path_factory.mktemp("finished")
    command(*tiny, f"--job-dir={job}", "--train-steps=4", "--save-checkpoints-steps=2", "--eval-every-steps=9")
    return job


@pytest.fixture
def job(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "job")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text="theirs"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    "name",
    ["model-5000.index", "checkpoint", "export/best/1612345678/a", "best/a", "result.json", "config.json", ".lock"],
)
def test_another_programs_folder_is_left_as_it_is(name, tiny, tmp_path, refused):
    put(tmp_path / name)
    assert "--job-dir" in refused(*tiny, f"--job-dir={tmp_path}", "--train-steps=1")
    assert contents(tmp_path) == {name: b"theirs"}


def test_files_that_others_put_in_a_job_stay(tiny, job):
    names = ["export/best/.DS_Store", "export/best/1612345678/a", "best/model.ckpt-4.txt", "model.ckpt-2.notes"]
    for name in names:
        put(job / name)
    put(job / "best/best.json", json.dumps({"global_step": 4, "validation_accuracy": -1}))
    command(*tiny, f"--job-dir={job}", "--train-steps=6", "--keep-checkpoint-max=1", "--eval-every-steps=6")
    assert all((job / name).read_text() == "theirs" for name in names)
    assert checkpoints.saved_steps(job) == [6] == checkpoints.saved_steps(job / "best")
    assert not (job / "export/best/4").exists()


def test_any_path_works(tiny, job, tmp_path, capsys):
    odd = job.rename(tmp_path / os.fsdecode(b"run[1] *?\\ 100%d '\xc3\xa9\xff"))
    put(tmp_path / "run1/model.ckpt-4.index")
    words = [*MAIN, *tiny, f"--job-dir={odd}", "--train-steps=6", "--profile-steps=5:5"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True)
    assert done.returncode == 0 and b"Resuming from step 4" in done.stderr, done.stderr
    command("evaluate", f"--job-dir={odd}", f"--mistakes={tmp_path / 'mistakes.png'}")
    assert json.loads(capsys.readouterr().out)["accuracy"] == result_of(odd)["accuracy"]
    assert "serving_bytes" in tf.saved_model.load(str((odd / "export/final/6").rename(tmp_path / "moved"))).signatures


def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(tiny, job, refused):
    (data := job / "model.ckpt-4.data-00000-of-00001").unlink()
    data.symlink_to(job / "an unmounted disk")
    assert "No such file" in refused(*tiny, f"--job-dir={job}", "--train-steps=6")
    assert checkpoints.saved_steps(job) == [2, 4] and not (job / "damaged").exists()


def test_the_best_of_a_run_whose_checkpoints_are_gone_is_set_aside(tiny, job):
    put(job / "best/best.json", json.dumps({"global_step": 4, "validation_accuracy": 1.0}))
    before = contents(job / "best")
    checkpoints.keep_only(job, [])
    command(*tiny, f"--job-dir={job}", "--train-steps=1", "--optimizer=adam")
    assert result_of(job)["best_step"] == 1 and contents(job / "earlier-run-1/best") == before


def test_a_finished_job_keeps_the_settings_that_it_was_trained_with(tiny, job, refused):
    before, flags = (job / "config.json").read_text(), [*tiny, f"--job-dir={job}", "--train-steps=4"]
    assert "--learning-rate=0.5 would train nothing" in refused(*flags, "--learning-rate=0.5")
    command(*flags, "--train-batch-size=8")
    assert (job / "config.json").read_text() == before


@pytest.mark.parametrize("subset", ["train", "validation"])
def test_data_that_is_swapped_between_runs_is_refused(subset, tiny, job, data_dir, tmp_path, refused):
    path = shutil.copytree(data_dir, tmp_path / "data") / f"{subset}.tfrecords"
    records = [tf.train.Example.FromString(each.numpy()).features.feature for each in tf.data.TFRecordDataset(path)]
    write_records(path, [{"image": bytes(3072), "label": each["label"].int64_list.value[0]} for each in records])
    line = refused(*tiny, f"--job-dir={job}", f"--data-dir={path.parent}", "--train-steps=6")
    assert f"does not hold the {subset} examples" in line


def test_past_epochs_keep_their_count_under_another_batch_size(tiny, job, data_dir):
    """Four steps of 16 have seen 64 of the 160 examples, so two epochs leave eight steps of 32."""
    settings = {"train_batch_size": 32, "train_epochs": 2, "lr_boundary_epochs": [1], "lr_factors": [1, 0.5]}
    config = ce.make_config(data_dir=data_dir, job_dir=job, model=TINY, seed=1, save_summary_steps=1, **settings)
    assert ce.train(config)["global_step"] == 12
    rates = {point.step: point.value for point in events(job).Scalars("learning_rate")}
    assert [rates[step] for step in range(5, 13)] == pytest.approx([0.1] * 3 + [0.05] * 5)
    earlier = Inputs(make_plan(ce.make_config(data_dir=data_dir, model=TINY, seed=1, train_batch_size=16))).batches
    later = Inputs(make_plan(config)).batches
    seen = [(earlier if step < 4 else later).positions(step)[0] for step in range(12)]
    assert (np.sort(np.concatenate(seen).reshape(2, 160)) == np.arange(160)).all()


@pytest.mark.parametrize("strategy", ["CPU", "replicated"])
def test_a_warm_start_keeps_the_statistics_that_it_loaded(strategy, tiny, finished, tmp_path):
    before = latest(finished)
    fresh, *loaded = sorted(name for name in before if name.endswith("mean"))
    flags = [*tiny, f"--job-dir={tmp_path}", "--batch-norm-decay=1", f"--variable-strategy={strategy}"]
    command(
        *flags, f"--warm-start-from={finished}", f"--warm-start-exclude={fresh.rpartition('/')[0]}/", "--train-steps=1"
    )
    command(*flags, "--train-steps=2")
    after = latest(tmp_path)
    assert loaded and all(np.array_equal(before[name], after[name]) for name in loaded) and after[fresh].any()


def test_a_hang_up_saves_unless_it_is_ignored(data_dir, tmp_path):
    class HangsUp(ce.Callback):
        def after_steps(self, run, report):
            signal.raise_signal(signal.SIGHUP)

    config = ce.make_config(data_dir=data_dir, job_dir=tmp_path, model=TINY, train_steps=3)
    previous = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(BaseException, match="saved at step 1;"):
            ce.train(config, [HangsUp()])
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
        assert ce.train(config, [HangsUp()])["global_step"] == 3
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_a_closed_pipe_saves(tiny, tmp_path):
    process = subprocess.Popen([*MAIN, *tiny, f"--job-dir={tmp_path}"], cwd=ROOT, stderr=subprocess.PIPE, text=True)
    while "parameters" not in process.stderr.readline():
        assert process.poll() is None
    process.stderr.close()
    assert process.wait() == 128 + signal.SIGPIPE and len(checkpoints.saved_steps(tmp_path)) == 1


@contextlib.contextmanager
def little_room():
    """A limit on files' sizes stands in for a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def test_a_full_disk_is_named_and_leaves_nothing_partial(small, trained, tmp_path, refused):
    commands = [
        ["export", f"--job-dir={trained}", f"--output={tmp_path}/export"],
        ["convert", "--dataset=shapes", f"--data-dir={tmp_path}/data"],
        [*small, f"--job-dir={tmp_path}/job", "--train-steps=1"],
    ]
    with little_room():
        lines = [refused(*words) for words in commands]
    assert all("free some space" in line for line in lines), lines
    left = {path.name for path in tmp_path.rglob("*") if not path.name.startswith("events.")}
    whole = {"config.json", "training.json", "metrics.csv", "index.npz", "examples-used.csv", "export-check.png"}
    assert left <= {"data", ".converting-lock", "job", ".lock", *whole}


def test_evaluate_and_predict_outlive_the_checkpoint_that_they_opened(job, finished, data_dir, monkeypatch, capsys):
    read = checkpoints.read

    def read_as_training_goes_on(checkpoint):
        """The newest is removed just before it is read, and the one before just after."""
        checkpoints.keep_only(job, [2])
        values = read(checkpoint)
        checkpoints.keep_only(job, [])
        return values

    monkeypatch.setattr(checkpoints, "read", read_as_training_goes_on)
    command("evaluate", f"--job-dir={job}")
    assert json.loads(capsys.readouterr().out)["global_step"] == 2
    shutil.copytree(finished, job, dirs_exist_ok=True)
    command("predict", f"--job-dir={job}", f"--input={data_dir}/eval.tfrecords", f"--output={job}/out.csv")
    assert len((job / "out.csv").read_text().splitlines()) == 38


@pytest.mark.parametrize("output", [".", "../link", "../dangling"])
def test_an_export_fills_the_current_folder_or_follows_a_link(output, finished, tmp_path, monkeypatch):
    put(tmp_path / "here/.DS_Store")
    (tmp_path / "link").symlink_to("here")
    (tmp_path / "dangling").symlink_to("new")
    monkeypatch.chdir(tmp_path / "here")
    command("export", f"--job-dir={finished}", f"--output={output}")
    assert {"saved_model.pb", "variables"} <= set(os.listdir(output))
    assert os.path.exists(".DS_Store") and (tmp_path / "link").is_symlink() and (tmp_path / "dangling").is_symlink()


def texts(folder, tag):
    return [[cell.decode() for cell in row] for row in tf.make_ndarray(events(folder).Tensors(tag)[-1].tensor_proto)]


@pytest.mark.parametrize("classes", [3, 100_000])
def test_any_number_of_classes_with_any_names(classes, tmp_path):
    names, labels = [f"猫{n}" if n % 2 else f"dog{n}" for n in range(classes)], np.arange(12) % 3 * (classes // 3)
    images = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
    for subset in ("train", "validation"):
        write_records(
            tmp_path / f"{subset}.tfrecords", [{"image": encoded(i), "label": n} for i, n in zip(images, labels)]
        )
    (tmp_path / "labels.txt").write_text("\n".join(names), "utf-8")
    job = tmp_path / "job"
    flags = ["--train-steps=2", "--batch-size=12", "--eval-batch-size=5", "--learning-rate=1"]
    command(f"--data-dir={tmp_path}", f"--job-dir={job}", f"--model={TINY}", *flags)

    serve = tf.saved_model.load(result_of(job)["export_dir"])
    predicted = serve.signatures["serving_default"](image=images)["classes"].numpy()
    assert result_of(job)["accuracy"] == np.mean(predicted == labels)
    mistakes = [(names[true], names[guess]) for true, guess in zip(labels, predicted) if true != guess]
    listed = {(true, guess): int(n) for true, guess, n in texts(job / "eval_test", "commonest_mistakes")[1:]}
    assert listed == {pair: mistakes.count(pair) for pair in mistakes} and listed
    assert texts(job, "class_key")[1:] == [[f"#{classes // 3}", names[classes // 3]]]
