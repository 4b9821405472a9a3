import json
import shutil
import subprocess
import threading
import time

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.jobs import checkpoints
from tests.helpers import (
    MAIN,
    ROOT,
    TINY,
    assert_same,
    command,
    events,
    latest,
    result_of,
    serve,
    wait_until,
    with_slow,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)


@pytest.fixture
def tiny(data_dir):
    return [f"--data-dir={data_dir}", f"--model={TINY}", "--train-batch-size=8", "--seed=1", "--keep-checkpoint-max=2"]


class AtStep(ce.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_steps(self, run, report):
        if run.step == self.step:
            self.action()


def config_of(data_dir, job_dir, **settings):
    return ce.make_config(data_dir=data_dir, job_dir=job_dir, model=TINY, train_batch_size=8, seed=1, **settings)


@pytest.mark.parametrize("bucket", with_slow(["s3"], ["gs"]), indirect=True)
def test_a_job_in_a_bucket_is_the_job_on_a_disk(bucket, tiny, data_dir, cache, tmp_path, capsys):
    job, flags = f"{bucket.url}/runs/a", [*tiny, "--save-checkpoints-steps=2"]
    command(*flags, f"--job-dir={tmp_path}/local", "--train-steps=8")
    flags += [f"--data-dir={bucket.put(data_dir, 'data')}/", f"--job-dir={job}/"]
    capsys.readouterr()
    command(*flags, "--train-steps=4")
    command(*flags, "--train-steps=8")
    said = capsys.readouterr().err
    assert said.count("Downloading") == 1 and "Resuming from step 4" in said and f"wrote {job}/result.json" in said
    assert not list(cache.glob("bucket-jobs/*/job-*"))

    copy, local = bucket.get("runs/a", tmp_path / "copy"), tmp_path / "local"
    assert_same(latest(copy), latest(local), 0)
    assert checkpoints.saved_steps(copy) == [6, 8] and not list(copy.glob(".*")) and not list(copy.glob("*ckpt-2*"))
    assert checkpoints.saved_steps(copy / "best") == checkpoints.saved_steps(local / "best")
    assert result_of(copy)["export_dir"] == f"{job}/export/final/8"
    assert json.loads((copy / "config.json").read_text())["config"]["data_dir"] == f"{bucket.url}/data"
    assert [each.step for each in events(copy / "eval_validation").Scalars("accuracy")] == [2, 4, 6, 8]
    expected = ce.predict(local, IMAGES)["logits"]
    np.testing.assert_allclose(serve(copy / "export/final/8", image=IMAGES)["logits"], expected, atol=1e-5)
    np.testing.assert_array_equal(ce.predict(job, IMAGES)["logits"], expected)

    command("evaluate", f"--job-dir={job}")
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(result_of(local)["accuracy"])
    command("export", f"--job-dir={job}", "--checkpoint=6")
    assert {"mistakes-eval.png", "export/saved_model/6/saved_model.pb"} <= set(bucket.names("runs/a"))
    for source, step in ((job, 8), (f"{job}/model.ckpt-6", 6), (f"{job}/model.ckpt-6.index", 6)):
        weights = ce.create_network(config_of(data_dir, "", warm_start_from=source))[1]
        assert_same(checkpoints.read(local / f"model.ckpt-{step}"), weights, 0)


def test_after_a_kill_and_the_loss_of_the_disk_it_goes_on_from_the_last_whole_checkpoint(s3, tiny, cache, tmp_path):
    flags = [*tiny, "--save-checkpoints-steps=5", "--eval-every-steps=1000"]
    job, held, released = f"--job-dir={s3.url}/job", threading.Event(), threading.Event()

    def rule(method, path):
        """Once one checkpoint is whole, the next one's index never arrives."""
        if method == "PUT" and path.endswith(".index") and sum(r[1].endswith(".index") for r in s3.faults.requests) > 1:
            held.set()
            released.wait()
            return 403

    s3.faults.rule = rule
    endless = [*MAIN, *flags, job, "--train-steps=100000"]
    with subprocess.Popen(endless, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        wait_until(held.is_set, process)
        (mirror,) = cache.glob("bucket-jobs/*/job-*")
        stalled_at = checkpoints.saved_steps(mirror)[-1]
        wait_until(lambda: checkpoints.saved_steps(mirror)[-1] > stalled_at + 10, process)  # steps do not wait
        process.kill()
        process.communicate()  # a warm program dies just after its caller, and may write until its output closes
    released.set()
    s3.faults.rule = None
    shutil.rmtree(cache / "bucket-jobs")
    (whole,) = checkpoints.saved_steps(s3.get("job", tmp_path / "killed"))
    assert len(list((tmp_path / "killed").glob("*.data-*"))) == 2

    flags += [f"--train-steps={whole + 12}", "--save-checkpoints-steps=1000"]
    done = subprocess.run([*MAIN, *flags, job], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and f"Resuming from step {whole:,}." in done.stderr, done.stderr
    command(*flags, f"--job-dir={tmp_path}/alone")
    assert_same(latest(s3.get("job", tmp_path / "resumed")), latest(tmp_path / "alone"), 0)
    assert len(list((tmp_path / "resumed").glob("*.data-*"))) == 2  # that of the broken upload is gone
    assert not any(is_copy for _, _, is_copy in s3.faults.requests)  # which is how S3 renames


def test_passing_errors_are_retried(s3, tiny, tmp_path):
    s3.faults.rule = lambda method, path: 503 * (len(s3.faults.requests) % 9 == 0)
    command(*tiny, f"--job-dir={s3.url}/job", "--train-steps=2")
    s3.faults.rule = None
    assert len(s3.faults.requests) > 18 and latest(s3.get("job", tmp_path))["global_step"] == 2


def test_training_goes_on_through_an_outage_with_one_warning(s3, data_dir, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cifar10_estimator.buckets.uploader._RETRY_SECS", 0.05)
    refusals = iter([403] * 3)

    class UntilUploaded(ce.Callback):
        def after_steps(self, run, report):
            run.save() if run.step == 1 else time.sleep(0.05)
            if "model.ckpt-1.index" in s3.names("job"):
                run.stop()

    s3.faults.rule = lambda method, path: method == "PUT" and "model.ckpt" in path and next(refusals, None)
    ce.train(config_of(data_dir, f"{s3.url}/job"), [UntilUploaded()])
    said = capsys.readouterr().err
    assert said.count("keeps trying") == said.count("up to date again") == 1 and "result.json" in s3.names("job")


def test_a_failed_upload_gets_one_line_and_the_same_command_makes_it_good(s3, tiny, tmp_path, refused, capsys):
    flags = [*tiny, f"--job-dir={s3.url}/job", "--train-steps=3"]
    s3.faults.rule = lambda method, path: 403 * (method == "PUT" and "model.ckpt" in path)
    line = refused(*flags)
    assert f"Could not upload {s3.url}/job/" in line and "access is denied" in line and "the same command" in line
    assert "result.json" not in s3.names("job")
    s3.faults.rule = None
    command(*flags)
    assert "already at step 3" in capsys.readouterr().err
    assert latest(s3.get("job", tmp_path))["global_step"] == result_of(tmp_path)["global_step"] == 3


def test_what_a_failed_run_left_gives_way_to_a_later_run_elsewhere(s3, tiny, tmp_path, refused, monkeypatch):
    flags = [*tiny, f"--job-dir={s3.url}/job"]
    s3.faults.rule = lambda method, path: 403 * (method == "PUT" and "model.ckpt" in path)
    refused(*flags, "--train-steps=5")
    s3.faults.rule = None
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("cifar10_estimator.buckets.storage.cache_dir", lambda: tmp_path / "other-machine")
        command(*flags, "--train-steps=2")
    command(*flags, "--train-steps=3")
    assert checkpoints.saved_steps(s3.get("job", tmp_path / "copy")) == [2, 3]


def test_a_bucket_that_takes_no_writes_is_found_before_the_first_step(s3, tiny, refused):
    s3.faults.rule = lambda method, path: 403 * (method == "PUT")
    assert "access is denied" in refused(*tiny, f"--job-dir={s3.url}/job", "--train-steps=1000000")


def test_a_run_stops_when_another_takes_its_job_over(s3, data_dir):
    config = config_of(data_dir, f"{s3.url}/job", train_steps=10**6, save_checkpoints_steps=20, eval_every_steps=10**6)
    with pytest.raises(ce.UserError, match="taken over by process 7 on other"):
        ce.train(config, [AtStep(1, lambda: s3.write("job/.chief", b"process 7 on other"))])
    assert not [name for name in s3.names("job") if "ckpt" in name]


def test_a_second_run_on_one_machine_is_refused(s3, data_dir):
    config = config_of(data_dir, f"{s3.url}/job", train_steps=2)

    def second():
        with pytest.raises(ce.UserError, match="in use"):
            ce.train(config)

    assert ce.train(config, [AtStep(1, second)])["global_step"] == 2


def test_results_that_are_moved_aside_keep_their_content(s3, tiny, tmp_path):
    flags = [*tiny, f"--job-dir={s3.url}/job", "--train-steps=2"]
    command(*flags)
    s3.write("job/notes.txt", b"mine")
    s3.write("job/model.ckpt-2.index", b"broken")
    export = s3.read("job/export/final/2/saved_model.pb")
    command(*flags)
    copy = s3.get("job", tmp_path)
    assert (copy / "earlier-run-1/export/final/2/saved_model.pb").read_bytes() == export
    assert (copy / "damaged/model.ckpt-2.index").read_bytes() == b"broken" and (
        copy / "notes.txt"
    ).read_text() == "mine"
    assert_same(latest(copy / "earlier-run-1/best"), latest(copy), 0)


def test_evaluating_needs_only_the_right_to_read_and_one_checkpoint(s3, trained, capsys):
    job = s3.put(trained, "job")
    s3.faults.rule, s3.faults.requests = lambda method, path: 403 * (method == "PUT"), []
    command("evaluate", f"--job-dir={job}")
    assert json.loads(capsys.readouterr().out)["global_step"] == 60
    fetched = {path.rpartition("/")[2] for method, path, _ in s3.faults.requests if method == "GET" and "ckpt" in path}
    assert fetched == {"model.ckpt-60.index", "model.ckpt-60.data-00000-of-00001"}


@pytest.mark.slow
def test_a_cluster_shares_nothing_but_the_bucket(gs, tiny, data_dir, tmp_path):
    flags = [*tiny, f"--data-dir={gs.put(data_dir, 'data')}", f"--job-dir={gs.url}/job", "--train-steps=20", "--sync"]
    done = subprocess.run([*MAIN, "launch", "--evaluator", "--", *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    copy = gs.get("job", tmp_path / "copy")
    assert result_of(copy)["global_step"] == 20 and (copy / "export/final/20/saved_model.pb").is_file()
    assert list(copy.glob("worker-0/events.*")) and "20,train" in (copy / "metrics.csv").read_text()
    assert "20,test" in (copy / "evaluator-metrics.csv").read_text()
