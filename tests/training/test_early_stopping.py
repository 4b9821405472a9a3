import csv
import os
import signal

import pytest

import cifar10_estimator as ce
from tests.helpers import assert_same, command, events, latest, result_of

pytestmark = pytest.mark.no_exports


class InterruptAt(ce.Callback):
    step = None

    def after_steps(self, run, report):
        if run.step == self.step:
            os.kill(os.getpid(), signal.SIGINT)


def rows_of(job, subset):
    with (job / "metrics.csv").open() as file:
        return {int(row["step"]): row for row in csv.DictReader(file) if row["subset"] == subset}


def test_an_interrupted_run_stops_alike_and_keeps_its_metrics(data_dir, tmp_path, monkeypatch, capsys, refused):
    flags = [f"--data-dir={data_dir}", "--model=tests.networks:Linear", "--batch-size=32", "--seed=1", "--mixup=0.2"]
    flags += [
        "--early-stopping-patience=2",
        "--learning-rate=1",
        "--save-summary-steps=5",
        f"--callbacks={__name__}:InterruptAt",
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command(*flags, f"--job-dir={whole}")
    result, validations = result_of(whole), rows_of(whole, "validation")
    accuracies = [float(row["accuracy"]) for row in validations.values()]
    assert list(validations) == list(range(5, result["global_step"] + 1, 5))  # once an epoch
    assert (
        accuracies.index(max(accuracies)) == len(accuracies) - 3 > 0
        and result["best_step"] == result["global_step"] - 10
    )

    # The best step is saved and not yet validated.
    monkeypatch.setattr(InterruptAt, "step", result["best_step"])
    with pytest.raises(SystemExit):
        command(*flags, f"--job-dir={broken}")
    with (broken / "metrics.csv").open("a") as file:
        file.write("9999,train,1,1,1\n")  # as a killed run leaves it
    for _ in range(2):
        command(*flags, f"--job-dir={broken}")
        assert "Stopping early" in capsys.readouterr().err
        assert_same(latest(broken), latest(whole), 0)
    assert "raise --early-stopping-patience" in refused(*flags, f"--job-dir={broken}", "--learning-rate=0.5")
    assert (broken / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()

    assert float(rows_of(whole, "test")[result["global_step"]]["loss"]) == pytest.approx(result["loss"], rel=1e-5)
    shown, last = (
        events(whole).Scalars("accuracy")[-1].value,
        float(rows_of(whole, "train")[result["global_step"]]["accuracy"]),
    )
    assert 0.1 < shown <= last and "accuracy" in events(whole / "eval_validation").Tags()["scalars"]


def test_a_metrics_file_of_the_users_own_is_left_alone(tmp_path, capsys):
    (tmp_path / "metrics.csv").write_text("mine\n")
    command("--synthetic", "--model=tests.networks:Linear", "--train-steps=1", f"--job-dir={tmp_path}")
    assert (tmp_path / "metrics.csv").read_text() == "mine\n" and "left as it is" in capsys.readouterr().err
