"""Time work without the tracing and compiling in it, which only the first run of a kind pays."""

import time
from typing import Self

import jax


class Stopwatch:
    seconds = 0.0

    def __enter__(self) -> Self:
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_time_span_listener(self._note)
        self._began = time.time()  # JAX's clock.
        return self

    def __exit__(self, *_: object) -> None:
        now = time.time()
        jax.monitoring.unregister_event_time_span_listener(self._note)
        reached = self._began
        for start, end in [*sorted(self._spans), (now, now)]:  # They nest.
            self.seconds += max(0, start - reached)
            reached = max(reached, end)

    def _note(self, event: str, start_time: float, end_time: float, **_: object) -> None:
        if "/compile/" in event:
            self._spans.append((start_time, end_time))
