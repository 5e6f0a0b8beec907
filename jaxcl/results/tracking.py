"""Pass each run's latest scalars to TensorBoard or to a callback."""

import dataclasses
import hashlib
import os
import time
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.errors import InputError
from jaxcl.storage import files
from jaxcl.storage.trace import Record, Trace


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """One run's latest steps, as the `callback` of `jaxcl.run` gets them every 1 to 10 seconds.

    After a kill, the steps since the last checkpoint come again.

    Attributes:
        method: The method's name.
        seed: The run's seed.
        setting: The run's values of the swept fields, by dotted path.
        status: `"unfinished"`, and in the run's last chunk `"done"` or `"diverged"`.
        scalars: By step, from 1, and then by name: `loss`, what the method's parts log, and at
            evaluations accuracies such as `student_probe/average` and `student_test/task_0`, and
            with `evaluation.loss` such as `student_probe_loss/average`.
    """

    method: str
    seed: int
    setting: Mapping[str, Any]
    status: str
    scalars: Mapping[int, Mapping[str, float]]


Tracker = Callable[[Chunk], object]


def chunk(record: Record, since: int, setting: Mapping[str, Any]) -> Chunk:
    """Collect what a run has recorded after step `since`."""
    steps = range(since + 1, len(record.loss) + 1)
    found = {step: {"loss": float(record.loss[step - 1])} for step in steps}
    for step, values in enumerate(record.scalars[since:].tolist(), since + 1):
        found[step].update(zip(record.scalar_names, values, strict=True))
    latest = record.at_evaluations(slice(np.searchsorted(record.step, since, "right"), None))
    metric = record.metric
    for model in record.models:
        trace = latest.trace(model)
        columns = record.domain_names or [f"task_{i}" for i in range(len(record.task_end))]
        for kind, (at, table) in _by_kind(trace, metric).items():
            for step, row in zip(at, table, strict=False):
                if (step > since or (metric and not since)) and (row == row).any():
                    known = np.flatnonzero(row == row)
                    named = {"average": row[known].mean()} | {columns[i]: row[i] for i in known}
                    own = {f"{model}_{kind}/{name}": float(value) for name, value in named.items()}
                    found.setdefault(int(step), {}).update(own)
    found = dict(sorted(found.items()))
    return Chunk(
        method=record.method, seed=record.seed, setting=setting, status=record.status, scalars=found
    )


def _by_kind(trace: Trace, metric: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each kind of evaluation's [n] steps, and its [n, tasks or domains] values."""
    if trace.score is not None and trace.baseline is not None:
        baseline = trace.baseline.reshape(-1, trace.score.shape[1] or 1)
        steps = np.append(np.zeros(len(baseline), int), trace.step)
        return {metric: (steps, np.array([*baseline, *trace.score]))}
    kinds = {"probe": (trace.step, trace.accuracy), "test": (trace.task_end, trace.test_accuracy)}
    losses = {} if trace.probe_loss is None else {"probe_loss": (trace.step, trace.probe_loss)}
    return kinds | losses


class TensorBoard:
    """A tracker that appends each run's scalars to an event file in a folder of the run's own."""

    def __init__(self, folder: str | os.PathLike[str], experiment: str):
        try:
            import tensorboard  # noqa: F401
        except ImportError:
            raise InputError("--tensorboard needs that package: pip install tensorboard.") from None
        place = files.locate(folder)
        if not isinstance(place, Path) or place.is_file():
            raise InputError(f"--tensorboard takes a local folder, which {folder} is not.")
        self._folder = place / experiment
        self._started: set[Path] = set()
        self._name = f"events.out.tfevents.{time.time_ns() / 1e9:.6f}.{os.getpid()}"

    def __call__(self, chunk: Chunk) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        words = ",".join(f"{path}={value}" for path, value in chunk.setting.items())
        folder = self._folder / chunk.method / _as_folder(words) / f"seed-{chunk.seed}"
        now = time.time()
        events = []
        if folder not in self._started:
            # A resumed run goes back to its checkpoint. This tells a reader to drop what followed.
            start = SessionLog(status=SessionLog.START)
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
            events.append(Event(wall_time=now, step=min(chunk.scalars), session_log=start))
        for step, values in chunk.scalars.items():
            summary = [{"tag": name, "simple_value": value} for name, value in values.items()]
            events.append(Event(wall_time=now, step=step, summary={"value": summary}))
        with files.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / self._name).open("ab") as file:
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())
        self._started.add(folder)


def _as_folder(words: str) -> str:
    name = urllib.parse.quote(words, "=,", errors="replace")
    if len(name) <= 200:
        return name
    return f"{name[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
