"""Coordinate the processes of one command under `jax.distributed`.

Runs never communicate. So each host trains its share on its own devices, and the runtime serves
only to tell it which share that is, to wait for the others, and to stop together.
"""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxcl.errors import InputError

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 30  # For the others to save. Cloud machines get about as long.
_COMMANDS = itertools.count()  # Keys are written once, and a process may call `run` again.


class Stopped(Exception):
    """A signal has come, here or on another host, or another host has failed."""


class Hosts:
    """This process's link to the others. With no `client`, it is alone."""

    def __init__(self, client: Any = None, index: int = 0, count: int = 1):
        self.index, self.count = index, count
        self._client, self._meetings = client, itertools.count()
        self._prefix = f"jaxcl/{next(_COMMANDS)}" if client else ""
        self._left = False

    def meet(self, stopping: Callable[[], bool], value: str = "-") -> list[str]:
        """Wait for all hosts, however long they take. Returns the `value` of each."""
        if self._client is None:
            return [value]
        self._post(name := f"meeting-{next(self._meetings)}", value)
        while len(values := self._read_posts(name)) < self.count:
            if stopping():
                raise Stopped
            time.sleep(_POLL_SECONDS)
        return values

    def stopping(self, local_signal: int) -> bool:
        """Whether to save and stop. A signal here is passed on to the others."""
        if self._client and local_signal:
            self._post("stop", str(local_signal))
        return bool(local_signal or (self._client and self._read_posts("stop")))

    def follow(self) -> None:
        """After `Stopped`: end as the host that stopped first did."""
        reason = self._read_posts("stop")[0]
        self.leave()
        if not reason.isdigit():
            raise InputError(reason)
        signal.raise_signal(int(reason))

    def leave(self, error: BaseException | None = None) -> None:
        """Give the others time to save: the runtime ends every process once one is gone."""
        if self._client is None or self._left:
            return
        self._left = True
        if error is not None:
            self._post("stop", f"Process {self.index} has failed: {str(error) or repr(error)}")
        self._post("left", "-")
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            if len(self._read_posts("left")) == self.count:
                return jax.distributed.shutdown()
            time.sleep(_POLL_SECONDS)

    def _post(self, name: str, value: str) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._client.key_value_set(f"{self._prefix}/{name}/{self.index}", value, True)

    def _read_posts(self, name: str) -> list[str]:
        try:
            return [value for _, value in self._client.key_value_dir_get(f"{self._prefix}/{name}/")]
        except jax.errors.JaxRuntimeError:
            return ["Process 0, which coordinates the others, is gone."] if name == "stop" else []


@contextlib.contextmanager
def connect(
    distributed: bool, coordinator: str | None = None, process: tuple[int, int] | None = None
) -> Iterator[Hosts]:
    """Join the other hosts. Without `distributed`, nothing looks for a cluster."""
    if not distributed:
        yield Hosts()
        return
    if not jax.distributed.is_initialized():
        _initialize(coordinator, process)
    # Its key-value store has no public name. Collectives would, but they wait with a time limit.
    from jax._src.distributed import global_state

    hosts = Hosts(global_state.client, jax.process_index(), jax.process_count())
    try:
        yield hosts
    except BaseException as error:
        hosts.leave(error)
        raise


def _initialize(coordinator: str | None, process: tuple[int, int] | None) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM from us.
    jax.config.update("jax_cpu_collectives_implementation", None)
    index, count = process or (None, None)
    on_loopback = coordinator and coordinator.startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate" if coordinator and process else None,
            coordinator_bind_address=coordinator if on_loopback else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"jax.distributed did not start ({error}). Outside Slurm, Open MPI and TPU pods, add "
            "--coordinator HOST:PORT and --process I/N."
        ) from error
