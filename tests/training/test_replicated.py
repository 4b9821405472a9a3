"""The step as GPUs take it, on logical CPU devices, where its numbers can be checked."""

import dataclasses
import errno
import functools
import os
import threading

import numpy as np
import pytest

import cifar10_estimator as ce
from cifar10_estimator.compat import tf, v1
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.tools.tower_check import replicas_after
from cifar10_estimator.training.plan import make_plan
from cifar10_estimator.training.state import starting_values, state_layout
from tests import rounding
from tests.helpers import (
    SMOOTH,
    SMOOTH_PLAIN,
    TINY,
    TINY_PLAIN,
    assert_same,
    events,
    latest,
    result_of,
    with_slow,
)

pytestmark = pytest.mark.no_exports

REPLICATED = {"variable_strategy": "replicated"}
LIKE_GPUS = REPLICATED | {"xla": True, "data_format": "channels_first"}


@pytest.fixture(scope="module")
def config(data_dir):
    usual = {"data_dir": data_dir, "model": SMOOTH, "num_gpus": 3, "train_batch_size": 10, "seed": 1}
    return lambda **settings: ce.make_config(**usual | {"learning_rate": 0.01} | settings)


def test_the_compiled_step_matches_the_plain_one_and_replicas_stay_equal_for_50_steps(config):
    plain, compiled = make_plan(config()), make_plan(config(**LIKE_GPUS, steps_per_call=16))
    assert (plain.steps_per_call, compiled.steps_per_call) == (1, 16)
    (expected,), replicas = replicas_after(plain, 50), replicas_after(compiled, 50)
    assert len(replicas) == 3 and set(replicas[0]) == set(expected) and replicas[0]["global_step"] == 50
    rounding.assert_same_update(replicas[0], expected, starting_values(plain), 50**0.5 * rounding.SMOOTH)
    for replica in replicas[1:]:
        assert_same(replica, replicas[0], 0)


@pytest.mark.parametrize(
    "settings",
    with_slow(
        [{"cache_mb": 0, "mixup": 1, "random_erasing": 0.5, "xla": True}, {"sync_batch_norm": True, "xla": True}],
        [
            {"cutmix": 1, "auto_augment": "trivialaugment", "xla": True},
            {"num_gpus": 1},
            {"num_gpus": 2, "accumulate_steps": 3},
            {"model": "resnet_theta", "num_layers": 8, "center": True, "optimizer": "nesterov"},
            {
                "model": SMOOTH_PLAIN,
                "pruning_hparams": "pruning_frequency=3,sparsity_structure=2:4",
                "per_example_clip": 1,
            },
        ],
    ),
    ids=str,
)
def test_streamed_input_and_other_arrangements_match_the_plain_step(settings, config):
    plain, replicated = (make_plan(config(**settings, **more)) for more in ({}, REPLICATED | {"steps_per_call": 4}))
    (expected,), actual = replicas_after(plain, 7), replicas_after(replicated, 7)[-1]
    limit = rounding.KINKED if "center" in settings else 7**0.5 * rounding.SMOOTH
    rounding.assert_same_update(actual, expected, starting_values(plain), limit)


def test_weights_that_are_treated_alike_share_one_vector(config):
    def vectors(**settings):
        return len(state_layout(make_plan(config(model="resnet", num_layers=20, **REPLICATED, **settings)))[0])

    assert vectors() == 4  # weights, momentum, means, variances
    assert vectors(optimizer="adam", weight_decay_pattern="kernel") == 8
    assert vectors(optimizer="muon") == 2 * 19 + 3 + 2


class Calls(ce.Callback):
    def __init__(self):
        self.ends, self.losses = [], []

    def next_due(self, run):
        return None

    def after_steps(self, run, report):
        self.ends.append(run.step)
        self.losses += [scalars["loss"] for scalars in report.history]


class Ends(Calls):
    def after_steps(self, run, report):
        (run.folder / "ends" / str(run.step)).mkdir(parents=True)


@pytest.fixture(scope="module")
def busy_run(config, tmp_path_factory):
    """Each kind of event has a pace of its own."""

    @functools.cache
    def run(**settings):
        job, calls = tmp_path_factory.mktemp("busy"), Calls()
        paces = {"save_summary_steps": 9, "save_checkpoints_steps": 13, "eval_every_steps": 26, "train_steps": 33}
        paces["pruning_hparams"] = "pruning_frequency=11,sparsity_function_end_step=22"
        more = {"gradient_histograms": True, "param_histograms": "bias", "activation_summaries": "rms"}
        ce.train(config(job_dir=job, **paces, **more, **settings), [calls])
        return job, calls

    return run


def untimed_summaries(job):
    read = events(job)
    tags = [tag for tag in read.Tags()["scalars"] if not tag.startswith(("time/", "throughput/"))]
    found = {tag: [(point.step, point.value) for point in read.Scalars(tag)] for tag in tags}
    for tag in read.Tags()["histograms"]:
        found[tag] = [(point.step, point.histogram_value.sum_squares) for point in read.Histograms(tag)]
    return found


@pytest.mark.parametrize("steps_per_call", [5, pytest.param(None, marks=pytest.mark.slow)])
def test_nothing_depends_on_the_steps_in_a_call(steps_per_call, busy_run):
    (one, single), (job, calls) = (busy_run(**LIKE_GPUS, steps_per_call=steps) for steps in (1, steps_per_call))
    assert single.ends == list(range(1, 34)) and calls.losses == single.losses
    assert {1, 9, 11, 13, 18, 22, 26, 27, 33} <= set(calls.ends) and len(calls.ends) < 20
    assert max(np.diff(calls.ends)) <= (steps_per_call or 9)
    assert checkpoints.saved_steps(job) == [13, 26, 33]
    assert [point.step for point in events(job / "eval_validation").Scalars("accuracy")] == [26, 33]
    assert_same(latest(job), latest(one), 0)
    assert untimed_summaries(job) == untimed_summaries(one)


def test_its_summaries_and_results_are_the_plain_steps(busy_run):
    plain, job = busy_run()[0], busy_run(**LIKE_GPUS, steps_per_call=5)[0]
    expected, actual = untimed_summaries(plain), untimed_summaries(job)
    assert set(actual) == set(expected) and [step for step, _ in actual["conv1/kernel_ORG"]] == [1, 9, 18, 27, 33]
    for tag, points in expected.items():
        np.testing.assert_allclose(actual[tag], points, rtol=2e-3, atol=1e-5, err_msg=tag)
    assert result_of(job)["loss"] == pytest.approx(result_of(plain)["loss"], rel=1e-4)
    assert result_of(job)["eval_examples"] == 37


def test_a_resume_in_the_middle_of_a_chunk_ends_with_the_same_bits(config, tmp_path):
    settings = REPLICATED | {"steps_per_call": 8, "model": TINY}
    for job, steps in (("whole", 20), ("halves", 11), ("halves", 20)):
        ce.train(config(job_dir=tmp_path / job, train_steps=steps, **settings))
    assert_same(latest(tmp_path / "halves"), latest(tmp_path / "whole"), 0)


def test_the_live_replicas_validate_as_the_checkpoints_do(busy_run):
    for own, plain in zip(
        *(
            events(busy_run(**more)[0] / "eval_validation").Scalars("loss")
            for more in (LIKE_GPUS | {"steps_per_call": 5}, {})
        ),
        strict=True,
    ):
        assert (own.step, own.value) == (plain.step, pytest.approx(plain.value, rel=1e-4))


def test_validation_may_take_the_training_precision_and_the_test_never_does(config, tmp_path):
    def losses(**more):
        job = tmp_path / str(len(more))
        result = ce.train(config(job_dir=job, train_steps=2, model=TINY, precision="bfloat16", **REPLICATED, **more))
        return events(job / "eval_validation").Scalars("loss")[0].value, result["loss"]

    exact, quick = losses(), losses(validate_in_training_precision=True)
    assert exact[1] == quick[1] and 1e-6 < abs(exact[0] - quick[0]) < 0.05


@pytest.mark.exports
def test_steps_go_on_while_files_are_written_and_the_best_is_a_link(config, tmp_path, monkeypatch):
    released, write = threading.Event(), checkpoints.write

    class Release(ce.Callback):
        def after_steps(self, run, report):
            if run.step == 7:
                assert not checkpoints.saved_steps(tmp_path)
                released.set()

    monkeypatch.setattr(checkpoints, "write", lambda *given: released.wait(60) and write(*given))
    settings = {"job_dir": tmp_path, "train_steps": 8, "eval_every_steps": 2, "model": TINY}
    best = ce.train(config(**settings, **REPLICATED), [Release()])["best_step"]
    assert checkpoints.saved_steps(tmp_path) == [2, 4, 6, 8] and os.listdir(tmp_path / "export/best") == [str(best)]
    (linked,) = tmp_path.glob("best/*.data-*")
    assert linked.samefile(tmp_path / linked.name) and linked.name.startswith(f"model.ckpt-{best}.")


def test_a_write_that_fails_beside_the_steps_ends_the_run(config, tmp_path, monkeypatch):
    def fail(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "write_tensors", fail)
    with pytest.raises(OSError, match="No space left"):
        ce.train(config(job_dir=tmp_path, train_steps=10**6, eval_every_steps=2, model=TINY, **REPLICATED))
    assert not list(tmp_path.glob("best/*"))


def test_an_estimator_on_our_input_takes_many_steps_a_call_and_stops_where_it_is_told(config, tmp_path):
    settings = {"model": TINY, "train_steps": 30, "callbacks": "tests.training.test_replicated:Ends"} | REPLICATED
    own = config(job_dir=tmp_path / "own", **settings)
    ce.make_estimator(own).train(ce.make_input_fn(own), steps=7).train(ce.make_input_fn(own), max_steps=19)
    assert checkpoints.saved_steps(tmp_path / "own") == [7, 19] and len(os.listdir(tmp_path / "own/ends")) < 9
    wrapped = config(job_dir=tmp_path / "wrapped", **settings)
    ce.make_estimator(wrapped).train(lambda: ce.make_input_fn(wrapped)(), steps=19)
    assert len(os.listdir(tmp_path / "wrapped/ends")) == 19
    assert_same(latest(tmp_path / "own"), latest(tmp_path / "wrapped"), 0)


def test_a_nan_is_named_by_its_own_step(config, tmp_path):
    def message(**settings):
        rate = {"lr_boundary_steps": [12], "lr_factors": [1, 1e38], "model": TINY_PLAIN, "train_steps": 50}
        with pytest.raises(ce.UserError, match="The loss became NaN") as error:
            ce.train(config(job_dir=tmp_path, **rate, **settings))
        return str(error.value)

    assert "at step 14; nothing was saved" in message() == message(**REPLICATED)


def test_callbacks_and_hooks_of_your_own_see_every_step(config, tmp_path):
    class Each(Calls):
        next_due = ce.Callback.next_due

    class Hook(v1.train.SessionRunHook):
        def after_run(self, context, values):
            seen.append(context.session.run(v1.train.get_global_step()))

    each, seen, settings = Each(), [], config(job_dir=tmp_path / "a", train_steps=9, steps_per_call=4, **REPLICATED)
    ce.train(settings, [each])
    settings = dataclasses.replace(settings, job_dir=str(tmp_path / "b"))
    ce.make_estimator(settings).train(ce.make_input_fn(settings), [Hook()], max_steps=9)
    assert each.ends == seen == list(range(1, 10))
    assert_same(latest(tmp_path / "a"), latest(tmp_path / "b"))


def test_calls_grow_no_longer_than_a_second(config, tmp_path, monkeypatch):
    class SlowClock:
        """Each call seems to take a quarter of a second for each step."""

        began = False

        def perf_counter(self):
            self.began = not self.began
            return 0 if self.began else 0.25 * (next_steps[-1] - next_steps[-2])

    class Watch(Calls):
        def before_steps(self, run):
            next_steps.append(run.next_step)

    next_steps = [0]
    monkeypatch.setattr("cifar10_estimator.training.step.calls.time", SlowClock())
    ce.train(config(job_dir=tmp_path, train_steps=14, model=TINY, **REPLICATED), [Watch()])
    assert next_steps == [0, 1, 5, 9, 13, 14]


def test_where_the_flag_cannot_apply_it_says_why(config, tmp_path, capfd):
    ce.train(config(job_dir=tmp_path, train_steps=1, model=TINY, steps_per_call=9, eager=True))
    assert "--steps-per-call has no effect with parameter servers or --eager" in capfd.readouterr().err


@pytest.mark.parametrize("settings", [{}, LIKE_GPUS], ids=str)
def test_bfloat16_follows_float32_with_no_loss_scale(settings, config):
    exact, half = (
        replicas_after(make_plan(config(**more)), 2)[0] for more in ({}, settings | {"precision": "bfloat16"})
    )
    assert set(half) == set(exact) and all(value.dtype == exact[name].dtype for name, value in half.items())
    name = "conv1/kernel/momentum"
    assert 1e-4 < np.linalg.norm(half[name] - exact[name]) / np.linalg.norm(exact[name]) < 0.1


class Steep(ce.Network):
    """Its outputs are small, and its gradients `STEEPNESS` times the usual."""

    STEEPNESS = 2.0**7

    def logits(self, net, x):
        logits = tf.cast(net.dense("logits", net.global_pool(x), self.num_classes), tf.float32)
        return tf.stop_gradient(logits) + (logits - tf.stop_gradient(logits)) * self.STEEPNESS


class Cliff(Steep):
    STEEPNESS = 2.0**30


@pytest.mark.parametrize("settings", with_slow([REPLICATED], [{}]), ids=str)
def test_skipped_float16_steps_are_counted_and_a_run_of_nothing_else_stops(settings, config, tmp_path):
    settings = settings | {"precision": "mixed", "learning_rate": 1e-5}
    result = ce.train(config(model=f"{__name__}:Steep", job_dir=tmp_path / "a", train_steps=20, **settings))
    halvings = np.log2(2**12 / latest(tmp_path / "a")["loss_scale/scale"])
    assert 0 < result["skipped_steps"] == halvings == events(tmp_path / "a").Scalars("skipped_steps")[-1].value
    for steps, last in ((5, 5), (500, 50)):
        with pytest.raises(ce.UserError, match=f"Every update from step 1 to {last} was skipped.*bfloat16"):
            ce.train(config(model=f"{__name__}:Cliff", job_dir=tmp_path / "b", train_steps=steps, **settings))
    assert checkpoints.saved_steps(tmp_path / "b") == []


def test_compiled_predictions_from_two_checkpoints_can_be_read_in_turns(config, busy_run):
    job = busy_run(**LIKE_GPUS, steps_per_call=5)[0]

    def predictions(**settings):
        chosen = config(job_dir=job, eval_batch_size=7, **settings)
        estimator = ce.Estimator(
            ce.make_model_fn(chosen), config=ce.RunConfig(session_config=ce.make_session_config(chosen))
        )
        paths = [f"{job}/model.ckpt-{step}" for step in (13, 33)]
        streams = [estimator.predict(ce.make_input_fn(chosen, "eval"), checkpoint_path=path) for path in paths]
        found = np.array([[next(stream)["probabilities"] for stream in streams] for _ in range(37)])
        for stream in reversed(streams):  # their graphs are nested
            stream.close()
        return found

    expected = predictions()
    assert expected.shape == (37, 2, 10) and np.abs(expected[:, 0] - expected[:, 1]).max() > 0.01
    np.testing.assert_allclose(predictions(**LIKE_GPUS), expected, atol=1e-5)
