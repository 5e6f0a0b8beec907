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
from jaxcl.storage.trace import Record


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
            evaluations accuracies such as `student_probe/average` and `student_test/task_0`.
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
    new = slice(np.searchsorted(record.step, since, "right"), None)
    latest = record.replace(step=record.step[new], probe_correct=record.probe_correct[new])
    for model in record.models:
        trace = latest.trace(model)
        probed = zip(trace.step, trace.accuracy, strict=True)
        tested = zip(trace.task_end, trace.test_accuracy, strict=False)
        for kind, rows in ("probe", probed), ("test", tested):
            for step, row in rows:
                if step > since and (row == row).any():
                    tasks = np.flatnonzero(row == row)
                    found[step][f"{model}_{kind}/average"] = float(row[tasks].mean())
                    found[step] |= {f"{model}_{kind}/task_{i}": float(row[i]) for i in tasks}
    return Chunk(
        method=record.method, seed=record.seed, setting=setting, status=record.status, scalars=found
    )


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
