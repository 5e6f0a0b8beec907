"""A progress bar with the time left and the live accuracy, or plain lines without a terminal."""

import contextlib
import datetime
import sys
import time
from typing import Self

import rich.console
import rich.progress

_SECONDS_BETWEEN_LINES = 10


def note(text: str) -> None:
    # Ctrl-C also ends the `tee` that reads us, just when there is a state to save.
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


class Progress:
    """Counts work rather than steps, since a step costs more the more tasks it evaluates."""

    def __init__(self, work: float, shown: bool):
        self._total, self._done, self._shown = work, 0.0, shown
        self._timed_work = self._timed_seconds = 0.0
        self._last_line = time.monotonic()
        self._apart = 0.0, 0.0  # The first share that `show_apart` was given, and when.
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not (shown and sys.stderr.isatty() and console.is_interactive),
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        """Print a line that stays above the bar."""
        if self._shown:
            note(text)

    def advance(self, work: float, seconds: float | None = None) -> None:
        """`seconds` is what the work took, or None if that says nothing about the rest."""
        self._done += work
        if seconds is not None:
            self._timed_work += work
            self._timed_seconds += seconds

    def show(self, status: str, milestone: bool = False) -> None:
        self._apart = 0.0, 0.0
        if self._timed_work:
            left = max(self._total - self._done, 0) * self._timed_seconds / self._timed_work
            status += f"  {datetime.timedelta(seconds=round(left))} left"
        self._display(max(self._done, 0) / max(self._total, 1), status, milestone)

    def show_apart(self, status: str, share: float) -> None:
        """Of work that is not in the total. What is reported first may have been done before."""
        if not self._apart[0]:
            self._apart = share, time.monotonic()
        first, began = self._apart
        if share > first:
            left = (1 - share) * (time.monotonic() - began) / (share - first)
            status += f"  {datetime.timedelta(seconds=round(left))} left"
        self._display(share, status, False)

    def _display(self, share: float, status: str, milestone: bool) -> None:
        self._bar.update(self._task, completed=share, description=status)
        due = milestone or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._bar.disable and due:
            self.note(f"{share:4.0%}  {status}")
            self._last_line = time.monotonic()
