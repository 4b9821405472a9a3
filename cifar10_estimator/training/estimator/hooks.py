"""The loop as session hooks."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cifar10_estimator.compat import last_evaluation, saving_listeners, v1
from cifar10_estimator.models.contract import Values
from cifar10_estimator.training.estimator.validation import Validation
from cifar10_estimator.training.loop import Loop, Metrics
from cifar10_estimator.training.step.calls import Calls


class LoopHook(v1.train.CheckpointSaverHook):
    """Drives the Loop. As the checkpoint hook, it is where train_and_evaluate attaches its evaluation."""

    def __init__(
        self,
        folder: Path,
        calls: Calls,
        make_loop: Callable[..., Loop],
        validation: Validation | None,
        last_step: float,
    ) -> None:
        """`make_loop` takes the step, how to read the state, and how to validate."""
        super().__init__(str(folder), save_steps=1)
        self._calls, self._variables, self._make_loop = calls, calls.variables, make_loop
        self._validation, self._last_step = validation, last_step

    def begin(self) -> None:
        for listener in saving_listeners(self):
            listener.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        def validate(step: int, stored: Values | None) -> Metrics | None:
            if self._validation and stored:
                self._validation.offer(session, stored)
            for listener in saving_listeners(self):
                listener.after_save(session, step)
            return last_evaluation(saving_listeners(self), step)

        step = int(session.run(self._variables.step))
        validate(step, None)  # Estimator's listener passes over the first call, as a run's opening checkpoint
        self._loop = self._make_loop(step, lambda: self._variables.read(session), validate)
        self._calls.start(session, step)
        self._loop.start()

    def before_run(self, run_context: Any) -> Any:
        loop = self._loop
        with loop.saving_on_faults():
            most = int(max(1, min(self._calls.most_steps(run_context.session), self._last_step - loop.step)))
        detailed = loop.before_steps(most, self._calls.agreement(run_context.session))
        return self._calls.arguments(loop.next_step - loop.step, detailed)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        loop = self._loop
        try:
            taken = self._calls.taken(run_context.session, run_values.results)
            loop.after_steps(*taken, self._calls.waited_secs)
        except BaseException:
            loop.close()
            raise
        # Estimator's own hook sees the last step coming only if a call is one step.
        if loop.is_stopped or (len(taken.history) > 1 and loop.step >= self._last_step):
            run_context.request_stop()

    def end(self, session: Any) -> None:
        loop = self._loop
        self._calls.close()
        try:
            # Estimator takes this error for the input's end, but our own feed has none.
            if self._validation and loop.step < loop.next_step and (error := sys.exception()):
                raise error
            loop.finish(lambda: int(session.run(self._variables.step)))
        finally:
            loop.close()
        for listener in saving_listeners(self):
            listener.end(session, loop.step)
