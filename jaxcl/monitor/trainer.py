"""`jaxcl.TransformersCallback`: a `Monitor` that Hugging Face's `Trainer` drives.

The trainer finds a callback's events by name. So the class needs no base, and this module can be
imported without transformers or PyTorch.
"""

import bisect
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.errors import InputError, unknown
from jaxcl.evaluation import schedule
from jaxcl.monitor.monitor import Monitor

_AVERAGE = "jaxcl_ema.safetensors"
_PASSES = 2.5  # Forward passes that a step costs: 3 with all weights trained, and 2 with adapters.


class TransformersCallback:
    """Records each probe's loss a token while a `Trainer` runs, and changes nothing in that run.

        Trainer(..., callbacks=[jaxcl.TransformersCallback("runs/mine", {"wiki": dataset})])

    The losses before the first step are the baseline. A loss that is not finite gets a warning,
    and ends the record as diverged. The trainer calls all the methods but `save_ema`.

    Args:
        workdir: As for `Monitor`.
        probes: A small data set for each domain, with rows like the training rows.
        method: The run's name in reports.
        seed: Tells the runs of one method apart. By default the trainer's.
        trains_on: The probes of the domains that this run trains on, which count in no mean dip.
            A run that resumes with others starts a new task.
        ema: Also score a moving average of the trained weights, which keeps this share of itself
            at each step, such as 0.99.
        share: Of the training time, about the most that evaluation takes. It decides `dense_steps`,
            by the numbers of tokens and steps.
        every: As for `Monitor`, in place of `share`.
        dense_steps: Likewise.
        replace: Replace an earlier run of this method and seed, unless the trainer resumes it.
        tensorboard: As for `Monitor`.

    Raises:
        InputError: If an argument is wrong. A probe with no labels, sharded weights, and what a
            `Monitor` refuses are raised as training begins.
    """

    def __init__(
        self,
        workdir: str | os.PathLike[str],
        probes: Mapping[str, Iterable[Any]],
        method: str = "mine",
        seed: int | None = None,
        *,
        trains_on: str | Sequence[str] = (),
        ema: float | None = None,
        share: float = 0.08,
        every: int | None = None,
        dense_steps: int | None = None,
        replace: bool = False,
        tensorboard: str | os.PathLike[str] | None = None,
    ):
        if not (isinstance(probes, Mapping) and probes):
            raise InputError('probes is a data set for each domain, as in {"wiki": dataset}.')
        self._trains_on = [trains_on] if isinstance(trains_on, str) else list(trains_on)
        for name in self._trains_on:
            if name not in probes:
                raise unknown("probe in trains_on", name, probes)
        if ema is not None and not (isinstance(ema, float) and 0 < ema < 1):
            raise InputError(f"ema must be between 0 and 1, such as 0.99, not {ema!r}.")
        if not (isinstance(share, float | int) and 0 < share < math.inf):
            raise InputError(f"share must be above 0, as 0.08 is for 8%, not {share!r}.")
        self._datasets = dict(probes)
        self._options: dict[str, Any] = {"workdir": workdir, "method": method, "seed": seed}
        self._options |= {"every": every, "dense_steps": dense_steps, "tensorboard": tensorboard}
        self._decay = ema
        self._share = share
        self._replace = replace
        self._monitor: Monitor | None = None
        self._average: Any = None
        self._is_evaluated = True  # The latest update.
        self._has_diverged = False

    def save_ema(self, folder: str | os.PathLike[str]) -> None:
        """Write the moving average as the model's `save_pretrained` writes the model."""
        if not self._decay:
            raise InputError("There is no moving average without ema=.")
        if self._average:  # Only one process of many has it.
            with self._average.in_place_of_the_weights():
                self._model.save_pretrained(folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Open the run, at the trainer's step."""
        from jaxcl.monitor.moving_average import MovingAverage
        from jaxcl.monitor.token_losses import Probes

        if args.fsdp or args.deepspeed:
            raise InputError("TransformersCallback needs the whole model in one process.")
        if not state.is_world_process_zero:
            return
        if self._monitor:  # An exception has ended the last call of train().
            self._monitor.close(finished=False)
        step = state.global_step
        self._model = given["model"]
        self._probes = Probes(self._datasets, self._model, given["train_dataloader"], args)
        self._average = self._decay and MovingAverage(self._model, self._decay)
        if self._average and step:
            self._load_average(args, step)
        options = {"seed": args.seed, "resume_at": step or (0 if self._replace else None)}
        options |= {key: value for key, value in self._options.items() if value is not None}
        if not {"every", "dense_steps"} & options.keys():
            options["dense_steps"] = self._dense_steps(args, state.max_steps)
        try:
            self._monitor = Monitor(**options, metric="loss", lower_is_better=True, unit="nats")
        except InputError as error:
            raise InputError(_in_the_trainers_terms(str(error))) from error
        self._has_diverged = False
        if not step:
            self._monitor.baseline(self._probes.losses())
        elif ("ema" in self._monitor._journal.table.models) != bool(self._decay):
            self._monitor.close(finished=False)
            raise InputError("Resume with ema= if the run began with it, and else without.")
        self._monitor.start_task(domains=self._trains_on)  # The same ones continue a resumed task.

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Record the update."""
        if self._average:
            self._average.update()
        if self._monitor:
            self._is_evaluated = self._monitor.due or control.should_training_stop
            scores = self._scores() if self._is_evaluated else {}
            self._monitor.record(loss=math.nan if self._has_diverged else None, **scores)
        self._before_a_checkpoint(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Evaluate a run that may stop early, before the trainer loads its best model."""
        # Early stopping decides after the trainer's own evaluation, which is yet to come.
        may_stop = control.should_training_stop or control.should_evaluate
        if self._monitor and may_stop and not self._is_evaluated:
            self._monitor._evaluate_latest(**self._scores())
            self._is_evaluated = True
        self._before_a_checkpoint(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Move the moving average into the checkpoint."""
        beside, within = _average_files(args, state.global_step)
        if self._average and within.parent.is_dir():
            if not beside.exists():  # A later callback has asked for this checkpoint.
                self._average.save(beside)
            beside.replace(within)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Finish the run."""
        if self._monitor:
            self._monitor.close()
            self._monitor = None

    def __getattr__(self, event: str) -> Callable[..., None]:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *_, **__: None

    def _scores(self) -> dict[str, Any]:
        """Return the arguments for the monitor, or none once a loss has not been finite."""
        if self._has_diverged:
            return {}
        scores = {"scores": self._probes.losses()}
        if self._average:
            with self._average.in_place_of_the_weights():
                scores["ema_scores"] = self._probes.losses()
        for name, loss in (pair for own in scores.values() for pair in own.items()):
            if not math.isfinite(loss):
                warnings.warn(f"The loss of {name!r} is {loss}, so the record ends.", stacklevel=1)
                self._has_diverged = True
                return {}
        return scores

    def _dense_steps(self, args: Any, steps: int) -> int:
        """Find the most that `share` allows. By a clock, a resumed run would have another trace."""
        rows = args.train_batch_size * args.gradient_accumulation_steps
        cost = self._probes.size_in_rows() * (1 + bool(self._decay)) / (_PASSES * rows * steps)
        step = np.arange(1, steps + 1)

        def share(dense: int) -> float:
            return cost * (2 + schedule.due(1, dense, step, step).sum())

        dense = bisect.bisect(range(1, steps + 1), self._share, key=share)
        if not dense:
            warnings.warn(
                f"Even the sparsest schedule takes about {share(1):.0%} of the training time. "
                f"Make the probes {share(1) / self._share:.1f} times smaller, or raise share.",
                stacklevel=1,
            )
        return max(dense, 1)

    def _before_a_checkpoint(self, args: Any, state: Any, control: Any) -> None:
        """Save first, so that whatever checkpoint a kill leaves can be resumed."""
        if control.should_save and self._monitor:
            self._monitor.flush()
        if control.should_save and self._average:
            self._average.save(_average_files(args, state.global_step)[0])

    def _load_average(self, args: Any, step: int) -> None:
        beside, within = _average_files(args, step)
        named = args.resume_from_checkpoint
        places = [within, beside, *([Path(named, _AVERAGE)] if isinstance(named, str) else [])]
        found = next(filter(Path.exists, places), None)
        if found is None:
            raise InputError(
                f"{within} is missing, so the moving average cannot go on. If the checkpoint is "
                "elsewhere, name it in the training arguments' resume_from_checkpoint too."
            )
        self._average.load(found)


def _in_the_trainers_terms(message: str) -> str:
    """Reword what a monitor says of `resume_at`, which the callback sets by itself."""
    if "recorded already" in message:
        remedy = "Pass resume_from_checkpoint to train(), or replace=True or another method here."
        return f"{message.partition(' After a restart')[0]} {remedy}"
    if "but there is no" in message:
        return f"There is no{message.partition('there is no')[2]} A resumed run needs its record."
    return message


def _average_files(args: Any, step: int) -> tuple[Path, Path]:
    """Name the average's file until its checkpoint is written, and afterwards."""
    folder = Path(args.output_dir)
    return folder / f"{step}-{_AVERAGE}", folder / f"checkpoint-{step}" / _AVERAGE
