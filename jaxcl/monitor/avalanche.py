"""`jaxcl.AvalanchePlugin`: a `Monitor` that an Avalanche strategy's callbacks drive.

Avalanche finds a plugin's callbacks by name. So the class needs no base, and this module can be
imported without Avalanche or PyTorch.
"""

import functools
import os
import warnings
from typing import Any

from jaxcl.errors import InputError
from jaxcl.monitor.monitor import Monitor


class AvalanchePlugin:
    """Records an Avalanche strategy's run with a `Monitor`, and changes nothing about that run.

        plugin = jaxcl.AvalanchePlugin("runs/mine", benchmark.valid_stream, method="replay")
        strategy = Replay(model, optimizer, criterion, plugins=[plugin])

    Predictions are those of the strategy's own `eval`, whose effects on the strategy are undone.
    Each experience is a task, and so is each one that an online stream was split from. The run is
    done after the last experience of its stream. A strategy that is loaded from Avalanche's
    checkpoint brings its plugin along, which goes on from there. Avalanche calls all the methods
    but `close`.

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
            training begins, and so is a strategy whose `eval` fails or gives no class scores.
    """

    _updated = True  # Whether the latest task has had an update. Older checkpoints do not say.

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

        _reach_packnet()
        self._held_out = HeldOut(probe, test)
        self._progress = Progress()
        self._options: dict[str, Any] = {"workdir": workdir, "method": method, "seed": seed}
        self._options |= {"every": every, "dense_steps": dense_steps, "tensorboard": tensorboard}
        self._resume_at = resume_at
        # It opens with the first experience: a plugin that a checkpoint replaces never sees one.
        self._monitor: Monitor | None = None
        self._task_is_over = False

    def close(self) -> None:
        """Finish the run. Only a loop that stops before its stream's end has to call this."""
        monitor = self._monitor
        if monitor:
            self._monitor = None
            self._resume_at = monitor.step
            monitor.close()

    def before_training(self, strategy: Any, **_: Any) -> None:
        """Move this plugin behind the others, to where the metrics have their turn."""
        plugins = [plugin for plugin in strategy.plugins if plugin is not self]
        plugins.insert(plugins.index(strategy.evaluator), self)
        strategy.plugins = plugins
        _intercept_next_experience(strategy)  # A checkpoint may be from before its task's test.

    def before_training_exp(self, strategy: Any, **_: Any) -> None:
        """Start a task, unless the experience continues one."""
        self._progress.enter(strategy)
        if self._progress.starts_task:
            classes, domains = self._held_out.include(self._progress, strategy)
            if self._monitor is None:
                self._check(strategy)
            self._open(strategy).start_task(classes, domains)
            self._updated = False

    def after_training_iteration(self, strategy: Any, **_: Any) -> None:
        """Record the update."""
        monitor = self._open(strategy)
        monitor.record(self._predict_if_able(strategy) if monitor.due else None, strategy.loss)
        self._updated = True

    def after_training_epoch(self, strategy: Any, **_: Any) -> None:
        """Note a task's last epoch, for a checkpoint that follows."""
        is_last = strategy.clock.train_exp_epochs + 1 == strategy.train_epochs
        self._task_is_over = is_last and self._progress.ends_task

    def after_training_exp(self, strategy: Any, **_: Any) -> None:
        """Note a task's end. Its test waits, since the strategy may still change the model."""
        self._task_is_over = self._progress.ends_task
        _intercept_next_experience(strategy)

    def after_training(self, strategy: Any, **_: Any) -> None:
        """End the task, if that is over."""
        vars(strategy).pop("_before_training_exp", None)
        self._end_task(strategy)

    def __getstate__(self) -> dict[str, Any]:
        """Give a checkpoint the step to go on from, in place of the open monitor."""
        if self._monitor is None:
            return vars(self)
        self._monitor.flush()
        return vars(self) | {"_monitor": None, "_resume_at": self._monitor.step}

    def _open(self, strategy: Any) -> Monitor:
        if self._monitor is None:
            probe = self._held_out.read(strategy)
            self._monitor = Monitor(**self._options, **probe, resume_at=self._resume_at)
        return self._monitor

    def _check(self, strategy: Any) -> None:
        """Evaluate once before the first update, so that what would fail later is refused now."""
        try:
            self._held_out.predict_probe(strategy)
        except InputError:
            raise
        except Exception as error:
            if self._options["every"]:
                raise InputError(
                    f"{type(strategy).__name__}.eval fails on the probe as training begins: "
                    f"{error!r}. If it can predict only once a task has ended, give the plugin "
                    "every=0."
                ) from error

    def _predict_if_able(self, strategy: Any) -> Any:
        """Return None in a phase where the strategy cannot predict, as PackNet's after pruning."""
        try:
            return self._held_out.predict_probe(strategy)
        except Exception as error:
            warnings.warn(
                f"Some updates have no evaluation, as {type(strategy).__name__}.eval failed "
                f"there: {error!r}",
                stacklevel=1,
            )
            return None

    def _end_task(self, strategy: Any) -> None:
        if not self._task_is_over:
            return
        monitor = self._open(strategy)
        if not self._updated:  # A strategy may do all its learning as the experience ends.
            monitor.record(None)
        probe = self._held_out.predict_probe(strategy)
        monitor.end_task(**self._held_out.predict_test(strategy), probe_predictions=probe)
        self._task_is_over = False
        if self._progress.ends_stream:
            self.close()


def _reach_packnet() -> None:
    """Have `PackNet` call this plugin. It nests the list that it is given, and so calls none."""
    from avalanche.training import PackNet

    def before_training(strategy: Any, **options: Any) -> None:
        nested = [each for given in strategy.plugins if isinstance(given, list) for each in given]
        ours = [each for each in nested if isinstance(each, AvalanchePlugin)]
        strategy.plugins += [each for each in ours if each not in strategy.plugins]
        super(PackNet, strategy)._before_training(**options)

    PackNet._before_training = before_training


def _intercept_next_experience(strategy: Any) -> None:
    """End the task before a strategy prepares the next, which no callback is early enough for."""
    strategy._before_training_exp = functools.partial(_end_task_and_go_on, strategy)


def _end_task_and_go_on(strategy: Any, **options: Any) -> None:
    del strategy._before_training_exp
    for plugin in strategy.plugins:
        if isinstance(plugin, AvalanchePlugin):
            plugin._end_task(strategy)
    strategy._before_training_exp(**options)
