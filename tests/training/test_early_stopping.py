import csv
import os
import signal

import numpy as np
import pytest

import cifar10_estimator as ce
from tests.helpers import assert_same, command, events, latest, result_of, serve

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

    assert float(rows_of(whole, "test")[result["best_step"]]["loss"]) == pytest.approx(result["loss"], rel=1e-5)
    shown, last = (
        events(whole).Scalars("accuracy")[-1].value,
        float(rows_of(whole, "train")[result["global_step"]]["accuracy"]),
    )
    assert 0.1 < shown <= last and "accuracy" in events(whole / "eval_validation").Tags()["scalars"]


@pytest.mark.exports
def test_the_jobs_model_is_its_best(data_dir, tmp_path):
    settings = {"data_dir": data_dir, "model": "tests.networks:Linear", "batch_size": 32, "seed": 1, "mixup": 0.2}
    result = ce.train(ce.make_config(**settings, job_dir=tmp_path / "job", early_stopping_patience=2, learning_rate=1))
    job, best, last = (ce.open_job(tmp_path / "job", *choice) for choice in ([], ["best"], ["latest"]))
    assert job.step == result["model_step"] == result["best_step"] == last.step - 10 == result["global_step"] - 10
    assert result["loss"] == pytest.approx(best.evaluate()["loss"], rel=1e-5)
    assert result["loss"] != pytest.approx(last.evaluate()["loss"], rel=1e-3)
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    for folder in (result["export_dir"], job.export()):
        served = serve(folder, image=images)["logits"]
        np.testing.assert_allclose(served, best.predict(images)["logits"], rtol=1e-4, atol=1e-4)
    started = ce.create_network(ce.make_config(**settings, warm_start_from=tmp_path / "job"))[1]
    assert_same(started, ce.load_model(tmp_path / "job", "best")[1], 0)


def test_the_unit_of_a_number_does_not_decide_which_checkpoint_is_best(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (120, 4, 4, 1), np.uint8)
    numbers = np.column_stack([images[:, 0, 0, 0] / 255, rng.normal(size=120)])  # only the first can be learnt
    settings = {"model": "tests.networks:Linear", "task": "regression", "seed": 1, "train_steps": 30, "batch_size": 16}
    settings |= {"eval_every_steps": 2, "learning_rate": 0.02, "preprocessing": "none"}
    steps, by_mean_error = [], []
    for number, units in enumerate(([1000, 1], [1, 1000])):
        job = tmp_path / str(number)
        steps.append(
            ce.train(ce.make_config(**settings, job_dir=job), images=images, labels=numbers * units)["best_step"]
        )
        rows = rows_of(job, "validation")
        by_mean_error.append(min(rows, key=lambda step: float(rows[step]["mean_absolute_error"])))
    assert steps[0] == steps[1] and by_mean_error[0] != by_mean_error[1]


def test_a_metrics_file_of_the_users_own_is_left_alone(tmp_path, capsys):
    (tmp_path / "metrics.csv").write_text("mine\n")
    command("--synthetic", "--model=tests.networks:Linear", "--train-steps=1", f"--job-dir={tmp_path}")
    assert (tmp_path / "metrics.csv").read_text() == "mine\n" and "left as it is" in capsys.readouterr().err
