"""Hold back Ctrl-C and SIGTERM until the state is safe on disk."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

_ECHO_SECONDS = 0.5


@contextlib.contextmanager
def defer() -> Iterator[Callable[[], int]]:
    """Hold a signal back until the block ends. A second signal takes effect at once.

    Yields a function that gives the pending signal's number, or 0. Being interrupted within a chunk
    would lose the state, which has been donated to that call.
    """
    pending: list[tuple[int, float]] = []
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
        pending.append((number, time.monotonic()))
        # `timeout` and launchers pass one signal on twice: to the process, and to its group.
        if pending[-1][1] - pending[0][1] > _ECHO_SECONDS:
            restore()
            signal.raise_signal(number)

    for number in previous:
        signal.signal(number, note)
    try:
        yield lambda: pending[0][0] if pending else 0
    finally:
        restore()
    if pending:
        signal.raise_signal(pending[0][0])
