"""Holding back Ctrl-C and SIGTERM until the state is safe on disk."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yields "has a signal come?". The signal takes its usual course on leaving; a second, at once.

    Being interrupted within a chunk would lose the state, which that call has been given to reuse.
    """
    pending: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if in_main_thread and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: FrameType | None) -> None:
        pending.append(number)
        restore()

    for number in previous:
        signal.signal(number, note)
    try:
        yield lambda: bool(pending)
    finally:
        restore()
    if pending:
        signal.raise_signal(pending[0])
