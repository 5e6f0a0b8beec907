"""One command: a sweep, its directory, and the options that choose what to do of it now."""

import dataclasses
import math
import operator
import os
import re
from collections.abc import Sequence
from typing import Self

import jax

from jaxcl.config.fields import names
from jaxcl.config.schema import Config
from jaxcl.errors import InputError
from jaxcl.parallel import planning, scheduling
from jaxcl.prepare.sweep import Sweep
from jaxcl.results.results import Results
from jaxcl.runner import selection
from jaxcl.runner.tracking import TensorBoard, Tracker
from jaxcl.storage.trace import Record, RunId
from jaxcl.storage.workdir import Workdir


@dataclasses.dataclass(frozen=True)
class Job:
    sweep: Sweep
    workdir: Workdir
    stop: int | None
    redo: Sequence[str]
    accept_edits: bool
    select: str | None
    shard: tuple[int, int]
    budget: float  # Bytes of each accelerator's memory, or of the host's.
    runs_per_device: int | None
    trackers: Sequence[Tracker]
    arguments: Sequence[str] | None  # Of the command line, if it came from one.

    @classmethod
    def prepare(
        cls,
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
    ) -> Self:
        """Raises `InputError` if anything is wrong. Writes nothing to the work directory."""
        part = (0, 1) if shard is None else part_of("--shard", shard)
        if stop_after is not None and (stop_after := operator.index(stop_after)) < 1:
            raise InputError(f"--stop-after must be 1 or more, not {stop_after}.")
        if device_memory is not None and not 0 < device_memory < math.inf:
            raise InputError(
                f"--device-memory must be a positive number of GB, not {device_memory}."
            )
        if runs_per_device is not None and (runs_per_device := operator.index(runs_per_device)) < 1:
            raise InputError(f"--runs-per-device must be 1 or more, not {runs_per_device}.")
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function of a jaxcl.Chunk, not {callback!r}.")
        sweep = Sweep(config, data_dir, shown)
        if select is not None:
            selection.check(sweep, select)
        redo = _methods_to_redo(sweep.config.methods, redo, shards=part[1])
        directory, budget = workdir or sweep.default_workdir(), planning.device_bytes(device_memory)
        place, trackers = Workdir(directory), [] if callback is None else [callback]
        if tensorboard is not None:
            trackers.append(TensorBoard(tensorboard, place.path.name))
        job = cls(
            sweep,
            place,
            stop_after,
            redo,
            accept_edits,
            select,
            part,
            budget,
            runs_per_device,
            trackers,
            arguments,
        )
        for group in planning.groups(sweep, job.runs):
            planning.check_fit(group, budget)
        return job

    @property
    def runs(self) -> list[RunId]:
        """This shard's. Dealing them out in turn gives each shard its part of the costly ones."""
        return self.sweep.runs[self.shard[0] :: self.shard[1]]

    def remaining(self, runs: Sequence[RunId], stored: Results | None) -> dict[RunId, Record]:
        """Those of `runs` with steps still to make, each as it was at its checkpoint."""
        known = {record.id: record for record in stored._records} if stored else {}
        records = [known.get(run) or self.sweep.experiment(run).empty_record(run) for run in runs]
        records = [record.rewound() for record in records if record.status == "unfinished"]
        return {r.id: r for r in records if len(r.loss) < (self.stop or math.inf)}

    def of_host(self, runs: Sequence[RunId], host: int, hosts: int) -> Sequence[RunId]:
        if hosts == 1:
            return runs
        devices = jax.device_count() // jax.process_count()  # The same on every host.
        return scheduling.of_host(planning.groups(self.sweep, runs), host, hosts, devices)


def part_of(flag: str, given: str | tuple[int, int]) -> tuple[int, int]:
    """I and N, from "I/N" or a pair."""
    text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"{flag} cannot be {text!r}: write I/N with I from 0 to N - 1, as in 0/4.")
    return int(match[1]), int(match[2])


def _methods_to_redo(methods: Sequence[str], redo: Sequence[str], shards: int) -> list[str]:
    chosen = list(dict.fromkeys(names(redo) if isinstance(redo, str) else redo))
    if strangers := [name for name in chosen if name not in methods]:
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
