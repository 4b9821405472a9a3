"""tf.contrib.learn's RunConfig, Experiment and learn_runner, over train_and_evaluate."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from cifar10_estimator import compat
from cifar10_estimator.compat import EvalSpec, TrainSpec, tf, v1


class RunConfig(compat.RunConfig):
    def __init__(
        self,
        master: str | None = None,
        num_cores: int = 0,
        log_device_placement: bool = False,
        gpu_memory_fraction: float = 1,
        *,
        evaluation_master: str = "",
        **settings: Any,
    ) -> None:
        """`settings` are those of tf.estimator.RunConfig."""
        if settings.get("save_checkpoints_secs") == 0:  # it meant the default
            del settings["save_checkpoints_secs"]
        super().__init__(**settings)
        self._master: str = self.master if master is None else master
        self._evaluation_master: str = evaluation_master or self.evaluation_master
        self.environment = json.loads(os.environ.get("TF_CONFIG") or "{}").get("environment", "local")
        # As in TensorFlow 1, these reach a tf.estimator.Estimator only if the script makes them its session_config.
        self.tf_config = v1.ConfigProto(
            log_device_placement=log_device_placement,
            inter_op_parallelism_threads=num_cores,
            intra_op_parallelism_threads=num_cores,
            gpu_options={"per_process_gpu_memory_fraction": gpu_memory_fraction},
        )


class Experiment:
    """Its public methods are the schedules. Each checkpoint is evaluated, whatever the arguments on frequency say."""

    def __init__(
        self,
        estimator: Any,
        train_input_fn: Callable[..., Any],
        eval_input_fn: Callable[..., Any],
        eval_metrics: None = None,
        train_steps: int | None = None,
        eval_steps: int | None = 100,
        train_monitors: Sequence[Any] | None = None,
        eval_hooks: Sequence[Any] | None = None,
        local_eval_frequency: int | None = None,
        eval_delay_secs: float = 120,
        continuous_eval_throttle_secs: float = 60,
        min_eval_frequency: int | None = None,
        delay_workers_by_global_step: bool = False,
        export_strategies: Any = None,
        train_steps_per_iteration: int | None = None,
        checkpoint_and_export: bool = False,
        saving_listeners: Sequence[Any] | None = None,
        check_interval_secs: float = 5,
    ) -> None:
        """`train_monitors` are hooks, and `export_strategies` are tf.estimator's exporters."""
        if eval_metrics:
            raise ValueError("An Experiment takes no eval_metrics; return them from the model_fn as eval_metric_ops.")
        self.estimator, self.train_steps, self.eval_steps = estimator, train_steps, eval_steps
        self._training = TrainSpec(train_input_fn, train_steps, train_monitors, saving_listeners)
        self._evaluation = EvalSpec(eval_input_fn, eval_steps, None, eval_hooks, export_strategies, throttle_secs=0)
        self._pause_secs = continuous_eval_throttle_secs

    def extend_train_hooks(self, additional_hooks: Sequence[Any]) -> None:
        self._training = self._training._replace(hooks=(*self._training.hooks, *additional_hooks))

    def train_and_evaluate(self) -> Any:
        """In a cluster, each task does its own part."""
        results = compat.train_and_evaluate(self.estimator, self._training, self._evaluation)
        had_finished = results and results[0] is None  # running such a job again is how people evaluate it
        return (self._evaluate(None), []) if had_finished else results

    continuous_train_and_eval = local_run = run_std_server = train_and_evaluate

    def train(self, delay_secs: float | None = None) -> Any:
        if self.estimator.config.cluster_spec:  # a task needs its server
            return self.train_and_evaluate()
        input_fn, max_steps, hooks, listeners = self._training
        return self.estimator.train(input_fn, hooks, max_steps=max_steps, saving_listeners=listeners)

    def _evaluate(self, name: str | None, checkpoint: str | None = None) -> dict[str, Any]:
        spec = self._evaluation
        return self.estimator.evaluate(spec.input_fn, spec.steps, spec.hooks, checkpoint, name)

    def evaluate(self, delay_secs: float | None = None, name: str | None = None) -> dict[str, Any]:
        return self._evaluate(name or "one_pass")

    def continuous_eval(self, delay_secs: float | None = None, name: str = "continuous") -> None:
        for checkpoint in tf.train.checkpoints_iterator(self.estimator.model_dir, self._pause_secs):
            if self._evaluate(name, checkpoint)["global_step"] >= (self.train_steps or float("inf")):
                return


def run(
    experiment_fn: Callable[..., Experiment],
    output_dir: str | None = None,
    schedule: str | None = None,
    run_config: RunConfig | None = None,
    hparams: Any = None,
) -> Any:
    if (output_dir is None) == (run_config is None):
        raise ValueError("learn_runner.run needs either output_dir or run_config; give one of them.")
    arguments = {"run_config": run_config, "hparams": hparams} if run_config else {"output_dir": output_dir}
    experiment = experiment_fn(**arguments)
    if not callable(method := getattr(experiment, schedule or "train_and_evaluate", None)):
        raise ValueError(f"The schedule {schedule} is not provided; use train_and_evaluate, train or evaluate.")
    return method()
