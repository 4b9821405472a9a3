"""Real clusters on loopback."""

import contextlib
import json
import os
import re
import signal
import subprocess
from types import SimpleNamespace

import pytest

from cifar10_estimator import FlatWorker, create_network, make_config
from cifar10_estimator.cluster import evaluator
from cifar10_estimator.jobs import checkpoints
from cifar10_estimator.jobs.directory import JobDirectory
from tests import rounding
from tests.helpers import (
    MAIN,
    PYTHON,
    ROOT,
    SMOOTH,
    SMOOTH_LARGE,
    SMOOTH_PLAIN,
    TINY,
    Steps,
    events,
    free_addresses,
    latest,
    result_of,
    unflatten,
    wait_until,
    with_slow,
)

pytestmark = pytest.mark.no_exports

SLOW = pytest.mark.slow


@pytest.fixture
def flags(data_dir, tmp_path):
    return [f"--data-dir={data_dir}", f"--job-dir={tmp_path}", "--num-gpus=0", "--seed=1", "--learning-rate=0.01"]


def run_cluster(flags, own_flags, absent=(), cluster=None, entries=None):
    """`own_flags` has an entry for each task, such as "worker-0". Returns each one's exit code and log.

    A `cluster` that is given is used as it is. `entries` are added to each TF_CONFIG.
    """
    processes, names, cluster = {}, [] if cluster else [*own_flags, *absent], cluster or {}
    for name, address in zip(names, free_addresses(len(names))):
        cluster.setdefault(name.split("-")[0], []).append(address)
    try:
        for name, own in own_flags.items():
            config = json.dumps(
                {"cluster": cluster, "task": dict(zip(("type", "index"), name.split("-")))} | (entries or {})
            )
            environment = {**os.environ, "TF_CONFIG": config}
            processes[name] = subprocess.Popen(
                [*MAIN, *flags, *own], cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True
            )
        logs = {name: process.communicate(timeout=200)[1] for name, process in processes.items()}
        return {name: (process.returncode, logs[name]) for name, process in processes.items()}
    finally:
        for process in processes.values():
            process.kill()


def assert_all_succeed(outcomes):
    assert all(code == 0 for code, _ in outcomes.values()), outcomes


@pytest.mark.parametrize("others", [("ps-0", "ps-1"), ()], ids=["ps", "collective"])
def test_two_synchronous_workers_equal_two_towers(others, flags, data_dir, tmp_path):
    pruning = "pruning_frequency=3,sparsity_function_end_step=9"
    flags += [f"--model={SMOOTH}", "--sync", "--train-steps=10", "--train-batch-size=8", f"--pruning_hparams={pruning}"]
    outcomes = run_cluster(flags, dict.fromkeys(("chief-0", "worker-0"), ()) | dict.fromkeys(others, ["--job-dir="]))
    assert_all_succeed(outcomes)
    assert "This is worker 0" in outcomes["worker-0"][1]
    settings = {"data_dir": data_dir, "model": SMOOTH, "learning_rate": 0.01, "pruning_hparams": pruning}
    Steps(10, num_gpus=2, train_batch_size=16, **settings).assert_reached_by(latest(tmp_path))
    assert result_of(tmp_path)["global_step"] == 10 and not checkpoints.saved_steps(tmp_path / "worker-0")
    for folder in (tmp_path, tmp_path / "worker-0"):
        assert {"time/gradient_secs", "time/waiting_secs", "time/staleness_steps"} <= set(
            events(folder).Tags()["scalars"]
        )


@pytest.mark.parametrize(
    ("more", "limit"),
    with_slow(
        [([], rounding.SMOOTH)],
        [(["--worker-transforms=tests.networks:Unchanged"], rounding.SMOOTH), (["--half-messages"], 2**-10)],
    ),
    ids=str,
)
def test_replicas_of_all_workers_meet_in_calls_of_many_steps_as_gpus_do(more, limit, flags, data_dir, tmp_path):
    flags += [f"--model={SMOOTH_PLAIN}", "--train-steps=12", "--variable-strategy=replicated", "--mixup=1", *more]
    own = {
        "chief-0": ["--train-batch-size=9", "--num-gpus=3", "--save-checkpoints-steps=7", "--xla"],
        "worker-0": ["--train-batch-size=7", "--num-gpus=2", "--steps-per-call=5", "--cache-mb=0"],
    }
    assert_all_succeed(run_cluster(flags, own))
    alone = Steps(12, data_dir=data_dir, model=SMOOTH_PLAIN, learning_rate=0.01, train_batch_size=16, mixup=1)
    rounding.assert_same_update(latest(tmp_path), alone.after, alone.before, limit)
    assert checkpoints.saved_steps(tmp_path) == [7, 12]
    if "--half-messages" in more:
        with pytest.raises(AssertionError):
            rounding.assert_same_update(latest(tmp_path), alone.after, alone.before, rounding.SMOOTH / 10)


@SLOW
@pytest.mark.parametrize("others", [["--num-gpus=2"], ["--accumulate-steps=2", "--xla"]], ids=str)
def test_gradients_that_are_sent_during_the_backward_pass_give_the_same_update(others, flags, data_dir, tmp_path):
    flags += [f"--model={SMOOTH_LARGE}", "--train-steps=6", "--variable-strategy=replicated", "--train-batch-size=8"]
    assert_all_succeed(run_cluster(flags, {"chief-0": ["--num-gpus=2", "--xla"], "worker-0": others}))
    alone = Steps(6, data_dir=data_dir, model=SMOOTH_LARGE, learning_rate=0.01, train_batch_size=16, num_gpus=4)
    alone.assert_reached_by(latest(tmp_path))


@pytest.mark.parametrize("others", [pytest.param({"ps-0": []}, marks=SLOW), {}], ids=["ps", "collective"])
def test_unequal_batches_and_scales_are_weighted_by_examples(others, flags, data_dir, tmp_path):
    flags += [f"--model={SMOOTH_PLAIN}", "--sync", "--train-steps=10", "--optimizer=sgd"]
    own = {
        "master-0": ["--train-batch-size=96", "--num-gpus=2"],
        "worker-0": ["--train-batch-size=32", "--gradient-scale=3"],
    }
    assert_all_succeed(run_cluster(flags, own | others))

    # Batches of 32 make up those of 128, four to a step. The last of each four is the second worker's.
    config = make_config(data_dir=data_dir, model=SMOOTH_PLAIN, seed=1, train_batch_size=32, sync=True)
    quarters = [FlatWorker(config, index=index, batch_sizes=[32] * 4) for index in range(4)]
    weights, before = quarters[0].get_weights(), create_network(config)[1]
    for _ in range(10):
        weights = weights - 0.01 * sum(s * q.compute_gradients(weights) for s, q in zip((1, 1, 1, 3), quarters)) / 4
    rounding.assert_same_update(latest(tmp_path), unflatten(weights, before, list(before)), before, rounding.SMOOTH)


@pytest.mark.exports
def test_asynchronous_workers_count_their_own_batches_and_an_evaluator_reports(flags, tmp_path):
    flags += [f"--model={TINY}", "--train-steps=800", "--train-batch-size=8", "--save-checkpoints-steps=300"]
    outcomes = run_cluster(flags, dict.fromkeys(("chief-0", "worker-0", "ps-0", "evaluator-0"), ()))
    assert_all_succeed(outcomes)
    stored = latest(tmp_path)
    counts = [int(stored[f"workers/{worker}/batches"]) for worker in range(2)]
    assert min(counts) > 0
    # The other worker may be in mid-step when the chief stops and saves.
    assert abs(sum(counts) - stored["global_step"]) <= 2 and 800 <= result_of(tmp_path)["global_step"] <= 804
    assert "test accuracy" in outcomes["evaluator-0"][1] and "accuracy" not in outcomes["chief-0"][1]


BARE_SERVER = "import json, sys, tensorflow as tf; tf.distribute.Server(json.loads(sys.argv[1]), 'ps', 0).join()"


@pytest.mark.exports
def test_a_cluster_as_platforms_start_it(flags, data_dir, tmp_path, monkeypatch):
    """A bare parameter server, an evaluator that is not listed, model_dir, and a proxy at which nothing listens."""
    *addresses, proxy = free_addresses(4)
    cluster = {role: [address] for role, address in zip(("master", "worker", "ps"), addresses)}
    flags = [flag for flag in flags if not flag.startswith("--job-dir")]
    flags += [f"--model={SMOOTH_PLAIN}", "--sync", "--train-steps=10", "--train-batch-size=8"]
    server = subprocess.Popen([PYTHON, "-c", BARE_SERVER, json.dumps(cluster)], stderr=subprocess.DEVNULL)
    monkeypatch.setenv("https_proxy", f"http://{proxy}")
    monkeypatch.delenv("no_proxy", raising=False)
    try:
        tasks = dict.fromkeys(("master-0", "worker-0", "evaluator-0"), ())
        outcomes = run_cluster(flags, tasks, cluster=cluster, entries={"model_dir": f"{tmp_path}/"})
    finally:
        server.kill()
    assert_all_succeed(outcomes)
    assert not any("starting again" in log for _, log in outcomes.values())
    assert "Exported" in outcomes["master-0"][1] and "Exported" not in outcomes["evaluator-0"][1]
    assert events(tmp_path / "eval_evaluator").Scalars("accuracy")[-1].step == 10
    settings = {"data_dir": data_dir, "model": SMOOTH_PLAIN, "learning_rate": 0.01}
    Steps(10, num_gpus=2, train_batch_size=16, **settings).assert_reached_by(latest(tmp_path))


@pytest.mark.parametrize("victim", [None, *(pytest.param(name, marks=SLOW) for name in ("ps-1", "worker-1"))])
def test_kubeflows_sparse_cluster(victim, flags, data_dir, tmp_path):
    """A server is told only its own address, and a worker its own and the servers'."""
    addresses, steps = free_addresses(4), 200 if victim else 10
    workers, servers = addresses[:2], addresses[2 : 4 if victim else 3]
    flags += [f"--model={SMOOTH_PLAIN}", "--sync", f"--train-steps={steps}", "--batch-size=4", "--num-workers=2"]
    views = {f"worker-{i}": {"worker": {i: own}, "ps": servers} for i, own in enumerate(workers)}
    views |= {f"ps-{i}": {"worker": {}, "ps": [own]} for i, own in enumerate(servers)}

    def start(name):
        given = {"cluster": views[name], "task": dict(zip(("type", "index"), name.split("-")))}
        words = [*MAIN, *flags, "--save-checkpoints-steps=20", "--eval-every-steps=1000"]
        return subprocess.Popen(words, cwd=ROOT, env={**os.environ, "TF_CONFIG": json.dumps(given)})

    processes = {name: start(name) for name in views}
    try:
        if victim:
            wait_until(lambda: checkpoints.saved_steps(tmp_path), processes[victim])
            processes[victim].kill()
            processes[victim].wait()
            processes[victim] = start(victim)
        assert [process.wait(200) for process in processes.values()] == [0] * len(views)
    finally:
        for process in processes.values():
            process.kill()
    settings = {"data_dir": data_dir, "model": SMOOTH_PLAIN, "learning_rate": 0.01}
    Steps(steps, num_gpus=2, train_batch_size=8, **settings).assert_reached_by(latest(tmp_path))


@pytest.mark.slow
def test_a_chief_that_starts_again_clears_a_bare_server(flags, data_dir, tmp_path):
    cluster = {role: [address] for role, address in zip(("chief", "worker", "ps"), free_addresses(3))}
    flags += [f"--model={SMOOTH_PLAIN}", "--sync", "--train-batch-size=8"]
    server = subprocess.Popen([PYTHON, "-c", BARE_SERVER, json.dumps(cluster)], stderr=subprocess.DEVNULL)
    try:
        for steps in (4, 10):
            tasks = dict.fromkeys(("chief-0", "worker-0"), [f"--train-steps={steps}"])
            assert_all_succeed(run_cluster(flags, tasks, cluster=cluster))
    finally:
        server.kill()
    settings = {"data_dir": data_dir, "model": SMOOTH_PLAIN, "learning_rate": 0.01}
    Steps(10, num_gpus=2, train_batch_size=16, **settings).assert_reached_by(latest(tmp_path))


def test_an_evaluator_waits_for_as_long_as_a_lone_chief_holds_the_job(flags, tmp_path, monkeypatch, refused):
    given = {"cluster": {"chief": free_addresses(1)}, "task": {"type": "evaluator"}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(given))
    polls = []
    with contextlib.ExitStack() as chief:
        chief.enter_context(JobDirectory(tmp_path).in_use())
        clock = SimpleNamespace(
            monotonic=lambda: len(polls), sleep=lambda _: polls.append(len(polls) < 20 or chief.close())
        )
        monkeypatch.setattr(evaluator, "time", clock)
        assert "has been away" in refused(*flags, f"--model={TINY}", "--cluster-timeout=2")
    assert len(polls) == 23


@pytest.mark.slow
def test_launch_names_a_suspended_evaluator_and_does_not_wait_for_ever(flags, tmp_path):
    flags += [f"--model={TINY}", "--train-steps=2", "--cluster-timeout=30"]
    words = [*MAIN, "launch", "--workers=1", "--ps=0", "--evaluator", "--", *flags]
    with subprocess.Popen(words, cwd=ROOT, stderr=subprocess.PIPE, text=True) as launcher:
        while not (started := re.search(r"started evaluator-0 as process (\d+)", launcher.stderr.readline())):
            assert launcher.poll() is None
        os.kill(int(started[1]), signal.SIGSTOP)
        log = launcher.stderr.read()
    assert launcher.returncode == 1 and f"kill -CONT {started[1]}" in log and "has been suspended for 30" in log


def test_a_peer_that_never_comes_up_is_named(flags):
    ((code, log),) = run_cluster([*flags, "--cluster-timeout=2"], {"chief-0": []}, absent=["ps-0"]).values()
    assert code == 1 and re.search(r"Error: ps-0 at 127.0.0.1:\d+ did not come up within 2 seconds", log)


def test_workers_that_disagree_all_stop_with_the_difference(flags):
    for code, log in run_cluster(flags, {"chief-0": [], "worker-0": ["--momentum=0.5"]}).values():
        assert code == 1 and "--momentum is 0.5 on worker-0 and 0.9 on the chief" in log


@pytest.mark.parametrize(
    ("mode", "victims"),
    [
        ("--sync", ["ps-0"]),
        pytest.param("--sync", ["worker-0", "chief-0"], marks=SLOW),
        pytest.param("--nosync", ["chief-0", "ps-0", "worker-0"], marks=SLOW),
        pytest.param("--variable-strategy=collective", ["worker-0", "chief-0"], marks=SLOW),
    ],
)
def test_the_job_survives_kill_9(mode, victims, flags, data_dir, tmp_path):
    steps = 100 + 100 * len(victims)
    flags += [f"--model={SMOOTH_PLAIN}", f"--train-steps={steps}", "--train-batch-size=4", mode]
    flags += ["--save-checkpoints-steps=20", "--eval-every-steps=1000"]
    log = tmp_path / "launch.log"
    with log.open("w") as sink:
        launcher = subprocess.Popen([*MAIN, "launch", "--workers=2", "--", *flags], cwd=ROOT, stderr=sink)
    try:
        saved_at_kills = [0]
        for victim in victims:
            # Two checkpoints on, so that one which was being written at the last kill does not count.
            wait_until(lambda: max(checkpoints.saved_steps(tmp_path), default=0) > saved_at_kills[-1] + 30, launcher)
            saved_at_kills.append(checkpoints.saved_steps(tmp_path)[-1])
            os.kill(int(re.findall(rf"started {victim} as process (\d+)", log.read_text())[-1]), signal.SIGKILL)
        assert launcher.wait(200) == 0, log.read_text()
    finally:
        launcher.kill()
    resumed = [int(step) for step in re.findall(r"\[chief-0\] Resuming from step (\d+)", log.read_text())]
    assert resumed and all(step >= saved for step, saved in zip(resumed, saved_at_kills[1:]))
    assert result_of(tmp_path)["global_step"] >= steps
    if mode != "--nosync":
        settings = {"data_dir": data_dir, "model": SMOOTH_PLAIN, "learning_rate": 0.01}
        Steps(steps, num_gpus=2, train_batch_size=8, **settings).assert_reached_by(latest(tmp_path))
