"""Estimator under a tf.distribute strategy in a cluster.

TensorFlow still has the distribute coordinator, but has dropped the module through which Estimator calls it. This
takes that module's place, so Estimator fixes the names of the public functions.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.python.distribute import distribute_coordinator, distribute_coordinator_context, multi_worker_util
from tensorflow.python.training.server_lib import ClusterSpec

# Each task runs the program, or one client drives servers that are already up.
_EACH_TASK = distribute_coordinator.CoordinatorMode.INDEPENDENT_WORKER
_ONE_CLIENT = distribute_coordinator.CoordinatorMode.STANDALONE_CLIENT


def init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    """Decides whether the coordinator runs, for a RunConfig that has a strategy."""
    experimental = config._experimental_distribute
    for name in ("train_distribute", "eval_distribute"):
        if strategy := getattr(experimental, name, None):
            if getattr(config, name):
                raise ValueError(f"{name} is also in experimental_distribute; give it once.")
            setattr(config, f"_{name}", strategy)
    listed = ClusterSpec(tf_config.get("cluster", {}))
    remote = getattr(experimental, "remote_cluster", None)
    if not (config.train_distribute and (remote or (listed and "master" not in listed.jobs))):
        config._distribute_coordinator_mode = None
        config._init_distributed_setting_from_environment_var(tf_config)
        config._maybe_overwrite_session_config_for_distributed_training()
        return
    if remote and listed:
        raise ValueError("Both TF_CONFIG and experimental_distribute.remote_cluster name a cluster; drop one.")
    config._init_distributed_setting_from_environment_var({})  # the coordinator tells each task its place later
    config._cluster_spec = remote or listed
    config._distribute_coordinator_mode = _ONE_CLIENT if remote else _EACH_TASK


def should_run_distribute_coordinator(config: Any) -> bool:
    return getattr(config, "_distribute_coordinator_mode", None) in (_EACH_TASK, _ONE_CLIENT) and bool(
        config.cluster_spec
    )


def _for_this_task(estimator: Any, kind: str, strategy: Any) -> Any:
    """A copy that knows its place in the cluster, and works by itself. `kind` is train or eval."""
    task = distribute_coordinator_context.get_current_worker_context()
    own = copy.deepcopy(estimator)
    config, is_evaluator = own._config, task.task_type == "evaluator"
    cluster = ClusterSpec({}) if is_evaluator else task.cluster_spec
    roles = sorted(cluster.jobs if cluster else (), key=lambda role: (role != "chief", role == "ps", role))
    members = [(role, number) for role in roles for number in range(cluster.num_tasks(role))]
    place = task.task_type, task.task_id
    settings = {
        f"{kind}_distribute": strategy,
        "distribute_coordinator_mode": None,
        "service": None,
        "cluster_spec": cluster,
        "task_type": task.task_type,
        "task_id": task.task_id,
        "is_chief": task.is_chief,
        "master": task.master_target,
        "evaluation_master": task.master_target,
        "num_ps_replicas": sum(role == "ps" for role, _ in members),
        "num_worker_replicas": sum(role in ("chief", "worker") for role, _ in members) or int(not is_evaluator),
        "global_id_in_cluster": None if is_evaluator else members.index(place) if place in members else 0,
    }
    vars(config).update({f"_{name}": value for name, value in settings.items()})
    setattr(own, f"_{kind}_distribution", strategy)
    return own


def _coordinate(config: Any, *functions_and_strategies: Any) -> Any:
    mode = config._distribute_coordinator_mode
    return distribute_coordinator.run_distribute_coordinator(
        *functions_and_strategies,
        mode=mode,
        cluster_spec=config.cluster_spec if mode == _ONE_CLIENT else None,  # else it reads TF_CONFIG
        session_config=config.session_config,
    )


def train_and_evaluate(estimator: Any, train_spec: Any, eval_spec: Any, executor_cls: Any) -> None:
    config = estimator.config

    def train(strategy: Any) -> None:
        own = _for_this_task(estimator, "train", strategy)
        # One client builds a graph for each worker, and a hook can belong to only one graph.
        has_hooks = config._distribute_coordinator_mode == _EACH_TASK or own.config.is_chief
        own.train(train_spec.input_fn, list(train_spec.hooks) if has_hooks else [], max_steps=train_spec.max_steps)

    def evaluate(strategy: Any) -> None:
        executor_cls(_for_this_task(estimator, "eval", strategy), train_spec, eval_spec)._start_continuous_evaluation()

    _coordinate(config, train, config.train_distribute, evaluate, config.eval_distribute)


def _from_one_client(estimator: Any, kind: str, work: Callable[..., Any], hooks: Sequence[Any]) -> Any:
    config = estimator.config
    strategy = getattr(config, f"{kind}_distribute")
    cluster = multi_worker_util.normalize_cluster_spec(config.cluster_spec)
    if (
        config._distribute_coordinator_mode != _ONE_CLIENT
        or "evaluator" in cluster.jobs
        or not strategy
        or strategy.extended.experimental_between_graph
    ):
        raise ValueError("With this strategy and cluster, call tf.estimator.train_and_evaluate, not the Estimator.")

    def run(strategy: Any) -> Any:
        own = _for_this_task(estimator, kind, strategy)
        return work(own, strategy, hooks if own.config.is_chief else [])

    return _coordinate(config, run, strategy)


def estimator_train(estimator: Any, train_distributed_fn: Callable[..., Any], hooks: Sequence[Any]) -> None:
    _from_one_client(estimator, "train", train_distributed_fn, hooks)


def estimator_evaluate(estimator: Any, evaluate_distributed_fn: Callable[..., Any], hooks: Sequence[Any]) -> Any:
    return _from_one_client(estimator, "eval", evaluate_distributed_fn, hooks)
