"""Keep several devices at work from one thread.

A task is a generator. It yields each call that waits for its devices, and is sent the result. Only
those calls go to other threads, so files, signals and the user's callbacks need no locks.
"""

import contextlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax

Calls = Generator[Callable[[], Any], Any, None]

# Thread-local settings of JAX, which the caller may have changed in a `with` block.
_PER_THREAD = jax.enable_x64, jax.debug_nans, jax.debug_infs, jax.threefry_partitionable


class Task(NamedTuple):
    devices: range
    calls: Calls


def carry_out(tasks: Sequence[Task], failed: Callable[[Exception], object]) -> None:
    """Start each task once the earlier ones on its devices have ended. `failed` gets any errors."""
    waiting, running = list(tasks), dict[Future[Any], Task]()
    one_by_one = all(0 in task.devices for task in tasks)

    settings = [(setting, setting.value) for setting in _PER_THREAD]

    def resume(task: Task, result: Callable[[], Any]) -> None:
        try:
            call = _send(task.calls, result())
            while call and one_by_one:  # No thread is needed, and a debugger sees the whole stack.
                call = _send(task.calls, call())
            if call:
                running[pool.submit(_call_with, settings, call)] = task
        except Exception as error:
            task.calls.close()
            failed(error)

    with ThreadPoolExecutor(jax.local_device_count()) as pool:
        while waiting or running:
            if task := _next_to_start(waiting, list(running.values())):
                waiting.remove(task)
                resume(task, lambda: None)
            else:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    resume(running.pop(future), future.result)


def _send(calls: Calls, result: Any) -> Callable[[], Any] | None:
    """The next call, or None at the task's end."""
    try:
        return calls.send(result)
    except StopIteration:
        return None


def _next_to_start(waiting: Sequence[Task], running: Sequence[Task]) -> Task | None:
    taken = {device for task in running for device in task.devices}
    for task in waiting:
        if taken.isdisjoint(task.devices):
            return task
        taken.update(task.devices)
    return None


def _call_with(settings: Sequence[tuple[Any, Any]], call: Callable[[], Any]) -> Any:
    with contextlib.ExitStack() as stack:
        for setting, value in settings:
            stack.enter_context(setting(value))
        return call()
