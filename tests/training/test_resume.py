import contextlib
import os
import signal
import subprocess

import numpy as np
import pytest

from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.reporting.summaries import Summaries
from tests.helpers import MAIN, ROOT, TINY, assert_same, command, events, latest, result_of, wait_until

pytestmark = pytest.mark.no_exports


@pytest.fixture
def flags(small, tmp_path):
    return [*small, f"--model={TINY}", f"--job-dir={tmp_path / 'job'}", "--learning-rate=0.01"]


def start(*words):
    return subprocess.Popen([*MAIN, *words], cwd=ROOT, stderr=subprocess.PIPE, text=True)


@pytest.mark.exports
def test_killed_and_interrupted_runs_end_with_the_same_bits(flags, tmp_path, refused):
    job = tmp_path / "job"
    flags += ["--train-steps=400", "--save-checkpoints-steps=20", "--eval-every-steps=1000"]
    flags += ["--pruning_hparams=sparsity_function_end_step=300,threshold_decay=0.5"]
    for number, code in ((signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)):
        known, process = checkpoints.saved_steps(job), start(*flags)
        wait_until(lambda known=known: checkpoints.saved_steps(job)[-1:] > known[-1:], process)
        os.kill(pid := int((job / ".lock").read_text().split()[1]), signal.SIGSTOP)
        assert f"in use by process {pid}" in refused(*flags)
        os.kill(pid, number)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
        log = process.communicate()[1]
        assert process.returncode == code and "Traceback" not in log
        assert not (job / "result.json").exists()
    for process in (start(*flags), start(*flags, f"--job-dir={tmp_path / 'alone'}")):
        assert process.wait() == 0, process.stderr.read()
    assert_same(latest(job), latest(tmp_path / "alone"), 0)


def test_a_signal_saves_the_step_that_it_came_in(flags, tmp_path):
    process = start(*flags)
    while "step 1/" not in process.stderr.readline():
        assert process.poll() is None
    process.terminate()
    last_line = process.communicate()[1].splitlines()[-1]
    (step,) = checkpoints.saved_steps(tmp_path / "job")
    assert f"saved at step {step};" in last_line


@pytest.mark.parametrize("damaged", ["data-00000-of-00001", "index"])
def test_a_half_written_checkpoint_falls_back_to_the_one_before(flags, tmp_path, damaged, capsys):
    flags += ["--train-steps=4", "--save-checkpoints-steps=2", "--eval-every-steps=9"]
    command(*flags)
    whole, path = latest(tmp_path / "job"), tmp_path / "job" / f"model.ckpt-4.{damaged}"
    path.write_bytes(path.read_bytes()[:100])
    command(*flags)
    assert "Resuming from step 2" in capsys.readouterr().err
    assert_same(latest(tmp_path / "job"), whole, 0)


def test_a_nan_names_its_step_and_keeps_the_last_good_checkpoint(flags, tmp_path, refused):
    command(*flags, "--train-steps=2")
    line = refused(
        *flags, "--train-steps=50", "--learning-rate=1e30", "--gradient-scale=1e30", "--save-checkpoints-steps=1"
    )
    assert "NaN or infinite at step 3; the checkpoint of step 2 is kept" in line
    assert all(np.isfinite(value).all() for value in latest(tmp_path / "job").values())


def test_checkpoints_move_between_towers_formats_and_eager_mode(flags, tmp_path):
    flags += ["--sync-batch-norm", "--save-summary-steps=1"]
    command(*flags, "--train-steps=8", f"--job-dir={tmp_path / 'graph'}")
    for steps, change in enumerate(
        ["--num-gpus=3", "--eager", "--data-format=channels_first --variable-strategy=replicated", "--eager=function"],
        1,
    ):
        command(*flags, f"--train-steps={2 * steps}", *change.split())
    assert_same(latest(tmp_path / "job"), latest(tmp_path / "graph"))
    losses = [[point.value for point in events(tmp_path / job).Scalars("loss")] for job in ("job", "graph")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and len(losses[0]) == 8


def test_runs_that_begin_in_one_second_keep_each_others_summaries(tmp_path):
    for step in range(5):
        with contextlib.closing(Summaries(tmp_path)) as summaries:
            summaries.values(step, {"loss": step})
    assert [point.value for point in events(tmp_path).Scalars("loss")] == [0, 1, 2, 3, 4]


def test_print_works_inside_an_eager_network(tmp_path, capsys):
    command(
        "--synthetic",
        "--eager",
        "--model=tests.networks:Talkative",
        "--train-steps=2",
        "--num-gpus=2",
        f"--job-dir={tmp_path}",
    )
    assert capsys.readouterr().out.count("mean input") == 4


def test_a_finished_job_only_reports_again_and_keeps_its_drawn_seed(tmp_path, capsys):
    flags = ["--synthetic", f"--model={TINY}", "--train-steps=2", f"--job-dir={tmp_path}"]
    command(*flags)
    before = (tmp_path / "config.json").read_text(), result_of(tmp_path)
    command(*flags)
    assert ((tmp_path / "config.json").read_text(), result_of(tmp_path)) == before
    assert "already at step 2" in capsys.readouterr().err
