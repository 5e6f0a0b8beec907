"""`jaxcl.AvalanchePlugin`: a `Monitor` that an Avalanche strategy's callbacks drive.

Avalanche finds a plugin's callbacks by name. So the class needs no base, and this module can be
imported without Avalanche or PyTorch.
"""

import os
from typing import Any

from jaxcl.monitor.monitor import Monitor


class AvalanchePlugin:
    """Records an Avalanche strategy's run with a `Monitor`, and changes nothing about that run.

        plugin = jaxcl.AvalanchePlugin("runs/mine", benchmark.valid_stream, method="replay")
        strategy = Replay(model, optimizer, criterion, plugins=[plugin])

    Each experience is a task, and so is each one that an online stream was split from. The run is
    done after the last experience of its stream. A strategy that is loaded from Avalanche's
    checkpoint brings its plugin along, which goes on from there.

    Args:
        workdir: As for `Monitor`.
        probe: The validation set: a stream, or one dataset. It is kept in memory. If the stream's
            experiences share classes, the i-th is the domain of the i-th training experience.
        method: The run's name in reports.
        seed: Tells the runs of one method apart.
        test: A stream or a dataset like `probe`, to evaluate at the end of each task.
        every: As for `Monitor`. A task's last update is always evaluated.
        dense_steps: As for `Monitor`.
        resume_at: As for `Monitor`. 0 replaces an earlier run.
        tensorboard: As for `Monitor`.

    Raises:
        InputError: If `probe` or `test` is of another kind. What a `Monitor` refuses is raised as
            training begins.
    """

    def __init__(
        self,
        workdir: str | os.PathLike[str],
        probe: Any,
        method: str = "mine",
        seed: int = 0,
        *,
        test: Any = None,
        every: int = 1,
        dense_steps: int | None = None,
        resume_at: int | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
    ):
        from jaxcl.monitor.experiences import HeldOut, Progress

        self._held_out, self._progress = HeldOut(probe, test), Progress()
        self._options: dict[str, Any] = {"workdir": workdir, "method": method, "seed": seed}
        self._options |= {"every": every, "dense_steps": dense_steps, "tensorboard": tensorboard}
        self._resume_at = resume_at
        # It opens with the first experience: a plugin that a checkpoint replaces never sees one.
        self._monitor: Monitor | None = None
        self._evaluated = self._task_is_over = False

    def close(self) -> None:
        """Finish the run. Only a loop that stops before its stream's end has to call this."""
        if monitor := self._monitor:
            self._monitor, self._resume_at = None, monitor.step
            monitor.close()

    def before_train_dataset_adaptation(self, strategy: Any, **_: Any) -> None:
        """Avalanche's first callback of an experience. It ends the task before, if that is over."""
        self._end_task(strategy)

    def before_training_exp(self, strategy: Any, **_: Any) -> None:
        """Avalanche's callback. It starts a task, unless the experience continues one."""
        progress, held_out = self._progress, self._held_out
        progress.enter(strategy.experience)
        monitor = self._open(strategy)
        if progress.starts_task:
            domain = progress.number if held_out.by_domain else None
            monitor.start_task(progress.classes, domain)
            held_out.include(progress.classes, domain, strategy)

    def after_training_iteration(self, strategy: Any, **_: Any) -> None:
        """Avalanche's callback. It records the update."""
        monitor = self._open(strategy)
        self._evaluated = monitor.due
        predictions = self._held_out.predict_probe(strategy) if self._evaluated else None
        monitor.record(predictions, strategy.loss)

    def after_training_exp(self, strategy: Any, **_: Any) -> None:
        """Avalanche's callback. The test waits, since later plugins may still change the model."""
        self._task_is_over = self._progress.ends_task

    def after_training(self, strategy: Any, **_: Any) -> None:
        """Avalanche's callback. It ends the task, if that is over."""
        self._end_task(strategy)

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint holds the step to go on from, in place of the open monitor."""
        if self._monitor is None:
            return vars(self)
        self._monitor.flush()
        return vars(self) | {"_monitor": None, "_resume_at": self._monitor.step}

    def _open(self, strategy: Any) -> Monitor:
        if self._monitor is None:
            self._held_out.read(strategy)
            probe = self._held_out.description
            self._monitor = Monitor(**self._options, **probe, resume_at=self._resume_at)
        return self._monitor

    def _end_task(self, strategy: Any) -> None:
        if not self._task_is_over:
            return
        monitor, held_out = self._open(strategy), self._held_out
        probe = None if self._evaluated else held_out.predict_probe(strategy)
        monitor.end_task(**held_out.predict_test(strategy), probe_predictions=probe)
        self._task_is_over = False
        if self._progress.ends_stream:
            self.close()
