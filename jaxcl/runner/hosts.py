"""The processes of one command: they wait for each other, and save and stop together on a signal.

Runs never communicate. So under `jax.distributed` each host trains its share on its own devices,
and the runtime serves only to tell it which share that is, and to pass short messages.
"""

import contextlib
import glob
import itertools
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxcl.errors import InputError

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 30  # For the others to save. Cloud machines get about as long.
_ECHO_SECONDS = 0.5
_COMMANDS = itertools.count()  # Keys are written once, and a process may call `run` again.


class Stopped(Exception):
    """A signal has come, here or on another host, or another host has failed."""


class Hosts:
    """This process's link to the others. With no `client`, it is alone."""

    def __init__(self, client: Any = None, index: int = 0, count: int = 1):
        self.index = index
        self.count = count
        self.signal = 0  # The number of one that is being held back.
        self._client = client
        self._meetings = itertools.count()
        self._prefix = f"jaxcl/{next(_COMMANDS)}" if client else ""
        self._left = False

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Hold Ctrl-C or SIGTERM back until the block ends. A second one takes effect at once.

        Being interrupted within a chunk would lose the state, which has been donated to that call.
        """
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        held = [n for n in handlers if is_main and handlers[n] not in (None, signal.SIG_IGN)]
        times: list[float] = []

        def restore() -> None:
            for number in held:
                signal.signal(number, handlers[number])

        def hold(number: int, _: object) -> None:
            self.signal = self.signal or number
            times.append(time.monotonic())
            # `timeout` and launchers pass one signal on twice: to the process, and to its group.
            if times[-1] - times[0] > _ECHO_SECONDS:
                restore()
                signal.raise_signal(number)

        for number in held:
            signal.signal(number, hold)
        try:
            yield
        finally:
            restore()
        if self.signal:
            signal.raise_signal(self.signal)

    def meet(self, value: str = "-") -> list[str]:
        """Wait for all hosts, however long they take. Returns the `value` of each."""
        if self._client is None:
            return [value]
        name = f"meeting-{next(self._meetings)}"
        self._post(name, value)
        while len(values := self._read_posts(name)) < self.count:
            if self.stopping():
                raise Stopped
            time.sleep(_POLL_SECONDS)
        return values

    def stopping(self) -> bool:
        """Tell whether to save and stop. A signal here is passed on to the others."""
        if self._client and self.signal:
            self._post("stop", str(self.signal))
        return bool(self.signal or (self._client and self._read_posts("stop")))

    def follow(self) -> None:
        """Leave after `Stopped`, with the signal or the error of the host that stopped first."""
        reason = str(self.signal or self._read_posts("stop")[0])
        self.leave()
        if not reason.isdigit():
            raise InputError(reason)
        self.signal = int(reason)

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
    hosts = Hosts()
    if distributed:
        if not jax.distributed.is_initialized():
            _initialize(coordinator, process)
        # Neither JAX nor Orbax exports this key-value store. Their public collectives and barriers
        # block, so a host that trains could not learn from them that another has stopped.
        from jax._src.distributed import global_state

        # Asking JAX would open the devices.
        hosts = Hosts(global_state.client, *(process or (jax.process_index(), jax.process_count())))
    try:
        if distributed and process:
            _share_out_gpus(hosts)
        yield hosts
    except BaseException as error:
        hosts.leave(error)
        raise


def _share_out_gpus(hosts: Hosts) -> None:
    """Divide GPUs among the processes that see them, or else each would take all their memory."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    place = [socket.gethostname(), visible]
    try:
        everyone = map(json.loads, hosts.meet(json.dumps([hosts.index, *place])))
    except Stopped:
        return hosts.follow()
    sharing = sorted(index for index, *its_place in everyone if its_place == place)
    # Asking JAX would open them.
    gpus = range(len(visible.split(",") if visible else glob.glob("/dev/nvidia[0-9]*")))
    if len(sharing) > 1 and gpus and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        own = gpus[sharing.index(hosts.index) % len(gpus) :: len(sharing)]
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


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
