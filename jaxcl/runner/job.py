"""One command's sweep, work directory and options, and which of its runs remain."""

import inspect
import json
import math
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from jaxcl.config.checks import validate
from jaxcl.config.fields import names
from jaxcl.config.restoring import going_on
from jaxcl.config.schema import Config
from jaxcl.errors import InputError
from jaxcl.parallel import planning
from jaxcl.prepare.experiment import ResolvedRun
from jaxcl.prepare.sweep import Sweep
from jaxcl.results.tracking import TensorBoard, Tracker
from jaxcl.runner import progress, selection
from jaxcl.storage.trace import Record, RunId
from jaxcl.storage.workdir import Workdir


class Job:
    """The checked options of `jaxcl.run`. Making one writes nothing to the work directory.

    `config` has been validated. `arguments` is the command line, if there was one, and `shown` is
    whether to report progress. Raises `InputError` if anything is wrong.
    """

    def __init__(
        self,
        config: Config,
        workdir: str | os.PathLike[str] | None = None,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        stop_after: int | None = None,
        redo: Sequence[str] = (),
        accept_edits: bool = False,
        select: str | None = None,
        shard: str | tuple[int, int] | None = None,
        device_memory: float | None = None,
        runs_per_device: int | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        callback: Tracker | None = None,
        arguments: Sequence[str] | None = None,
        shown: bool = False,
    ):
        self.accept_edits = accept_edits
        self.select = select
        self.arguments = arguments
        self.shown = shown
        self.shard, self.shards = (0, 1) if shard is None else parse_part("--shard", shard)
        self.stop = _check_positive("--stop-after", stop_after)
        if device_memory is not None and not 0 < device_memory < math.inf:
            raise InputError(
                f"--device-memory must be a positive number of GB, not {device_memory}."
            )
        self.runs_per_device = _check_positive("--runs-per-device", runs_per_device)
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of a jaxcl.Chunk, not {callback!r}.")
        self.sweep = Sweep(config, data_dir, shown)
        if select is not None:
            selection.check(self.sweep, select)
        self.redo = _methods_to_redo(config.methods, redo, self.shards)
        self.budget = planning.device_bytes(device_memory)  # Of each accelerator, or of the host.
        self.workdir = Workdir(workdir or self.sweep.default_workdir())
        stored = self.workdir._stored()
        begun = going_on(config, stored, self.sweep.description, self.redo) if stored else config
        if begun is not config:
            self.sweep = Sweep(validate(begun), data_dir, shown)
        self._refuse_doubts()
        self.trackers = [] if callback is None else [callback]
        if tensorboard is not None:
            self.trackers.append(TensorBoard(tensorboard, self.workdir.path.name))
        # Dealing the runs out in turn spreads the costly ones over the shards.
        self.runs = self.sweep.resolve(self.sweep.runs[self.shard :: self.shards])
        for group in planning.groups(self.runs):
            planning.check_fit(group[0].experiment, self.budget)

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Make the job from the arguments of `jaxcl.run` or the flags, by their names."""
        return cls(**{k: v for k, v in options.items() if k in inspect.signature(cls).parameters})

    def remaining(
        self, runs: Iterable[ResolvedRun], stored: Iterable[Record]
    ) -> dict[RunId, Record]:
        """Find the runs with steps still to make, and the record of each at its checkpoint."""
        known = {record.id: record for record in stored}
        records = [known.get(run.id) or run.empty_record() for run in runs]
        records = [record.at_checkpoint() for record in records if record.status == "unfinished"]
        return {record.id: record for record in records if self.has_steps_left(record)}

    def has_steps_left(self, record: Record) -> bool:
        return record.status == "unfinished" and len(record.loss) < (self.stop or math.inf)

    def note(self, text: str) -> None:
        if self.shown:
            progress.note(text)

    def _refuse_doubts(self) -> None:
        """Refuse a model that is in doubt, unless the work directory has its runs under way."""
        for each in self.sweep.experiments:
            if each.doubt:
                stored = self.workdir.check(self.sweep.description, self.redo, self.accept_edits)
                planned = stored["planned"] if stored and each.method not in self.redo else []
                grids = [grid["settings"] for grid in planned if grid["method"] == each.method]
                if not any(json.loads(each.setting) in grid for grid in grids):
                    raise InputError(each.doubt)


def parse_part(flag: str, given: str | tuple[int, int]) -> tuple[int, int]:
    """Return I and N, from "I/N" or a pair."""
    text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"{flag} cannot be {text!r}: write I/N with I from 0 to N - 1, as in 0/4.")
    return int(match[1]), int(match[2])


def _check_positive(flag: str, count: int | None) -> int | None:
    if count is not None and operator.index(count) < 1:
        raise InputError(f"{flag} must be 1 or more, not {count}.")
    return count and int(count)


def _methods_to_redo(methods: Sequence[str], redo: Sequence[str], shards: int) -> list[str]:
    chosen = list(dict.fromkeys(names(redo if isinstance(redo, str) else ",".join(redo))))
    strangers = [name for name in chosen if name not in methods]
    if strangers:
        raise InputError(
            f"--redo names {strangers[0]!r}, which is not among the methods to run: "
            f"{', '.join(methods)}."
        )
    if chosen and shards > 1:
        raise InputError(
            "With --redo, each shard would set the others' new runs aside. First run once with "
            "--redo and --stop-after 1 but no --shard, and then the shards with no --redo."
        )
    return chosen
