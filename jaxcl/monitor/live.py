"""Pass a monitored run's steps on to TensorBoard, under the names that jaxcl's own runs have."""

import dataclasses
import math

from jaxcl.results import tracking
from jaxcl.storage.trace import Record


class Live:
    """A journal's listener. It sends each step after `sent` once."""

    def __init__(self, tracker: tracking.Tracker, sent: int):
        self._tracker, self._sent = tracker, sent

    def __call__(self, latest: Record, before: int, final: int) -> None:
        if final <= self._sent:
            return
        # A chunk counts steps from its record's first loss.
        kept = latest.step <= final
        shifted = latest.replace(
            task_end=latest.task_end - before,
            loss=latest.loss[: final - before],
            step=latest.step[kept] - before,
            probe_correct=latest.probe_correct[kept],
        )
        chunk = tracking.chunk(shifted, max(self._sent - before, 0), {})
        scalars = {  # A loss that was not given is NaN.
            before + step: {name: value for name, value in values.items() if not math.isnan(value)}
            for step, values in chunk.scalars.items()
        }
        self._tracker(dataclasses.replace(chunk, scalars=scalars))
        self._sent = final
