"""Locks that need only files, so that they hold across hosts, on NFS and in a bucket.

A process writes a file that names what it wants, and then reads the others'. Of two that overlap,
at least one sees the other. The holder rewrites its file every few seconds. A holder on the same
machine is dead if its process is gone; one elsewhere, if its file stays the same for a whole lease.
"""

import collections
import contextlib
import json
import os
import socket
import threading
import time
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import psutil

from jaxcl.errors import InputError
from jaxcl.storage import files
from jaxcl.storage.files import AnyPath

_HEARTBEAT_SECONDS = 3.0
_LEASE_SECONDS = 30.0
_CLOCK_ERROR_SECONDS = 600.0  # A lock that is older by our clock is dead, with no need to watch.
_PATIENCE_SECONDS = 300.0  # With any one holder.
_POLL_SECONDS = 0.05


class Busy(InputError):
    """A live process has some of the same runs."""


class Lock:
    """A lock on `keys`: paths such as er/seed-0, where "er/" stands for all that start so.

    Entering raises `Busy` if a live process holds one of them or, if `patient`, waits for it.
    """

    def __init__(self, folder: AnyPath, kind: str, keys: Iterable[str], patient: bool = False):
        self.id = uuid.uuid4().hex[:12]
        self._file = folder / f"{kind}-{self.id}.json"
        self._kind = kind
        self._patient = patient
        self._keys = sorted(keys)
        self._held = False
        self._writing = threading.Lock()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._write()
        self._heart.start()
        try:
            self._outlast_rivals()
            self._held = True
            self._renew()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        with contextlib.suppress(Exception):  # If it stays, it is a dead process's lock.
            files.remove(self._file)

    def narrow(self, keys: Iterable[str]) -> None:
        """Keep only these keys."""
        self._keys = sorted(keys)
        self._renew()

    def check(self) -> None:
        """Raise `Busy` if this process was taken for dead, as when suspended. Call it to write."""
        if files.read(self._file) is None:
            raise Busy(
                f"This process's lock {self._file} was removed, so another may have taken its "
                "runs over. Once that has ended, the same command goes on from what was saved."
            )

    def _outlast_rivals(self) -> None:
        watches: dict[str, _Watch] = collections.defaultdict(_Watch)
        while rivals := self._rivals():
            for file, rival in rivals.items():
                watch = watches[file.name]
                alive = watch.alive(rival)
                if alive is False:
                    files.remove(file)
                elif alive and rival["held"] and (watch.overdue or not self._patient):
                    raise Busy(
                        f"Process {rival['pid']} on {rival['host']} is working on some of the same "
                        f"runs in {file.parent.parent}. Wait for it or end it. To share the work, "
                        "give each process its own --shard, --seeds or --methods."
                    )
            # Of those that wait, the first by name stays in view and the others step back.
            if any(file.name < self._file.name and not r["held"] for file, r in rivals.items()):
                self._step_back()
            else:
                time.sleep(_POLL_SECONDS)

    def _step_back(self) -> None:
        with self._writing:
            files.remove(self._file)
            time.sleep(_POLL_SECONDS * (1 + 20 * uuid.uuid4().bytes[0] / 255))
            self._write()

    def _rivals(self) -> dict[AnyPath, dict[str, Any]]:
        rivals = {}
        for file in files.entries(self._file.parent):
            if file.name.startswith(f"{self._kind}-") and file != self._file:
                content = files.read(file)
                with contextlib.suppress(ValueError, KeyError, TypeError):  # Gone, or not a lock.
                    rival = json.loads(content or b"")
                    if _overlap(self._keys, rival["keys"]) or _overlap(rival["keys"], self._keys):
                        rivals[file] = rival
        return rivals

    def _beat(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(InputError):  # The next save reports it.
                self._renew()

    def _renew(self) -> None:
        with self._writing:
            self.check()
            self._write()

    def _write(self) -> None:
        content = {
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "time": time.time(),
            "held": self._held,
            "keys": self._keys,
        }
        files.write(self._file, json.dumps(content).encode())


class _Watch:
    """What we have seen of another's lock. Only our own clock times it."""

    def __init__(self) -> None:
        self._met = self._changed = time.monotonic()
        self._stamp: float | None = None

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self._met > _PATIENCE_SECONDS

    def alive(self, holder: dict[str, Any]) -> bool | None:
        """Tell whether the holder lives, or None while it is too early to say."""
        earlier = self._stamp
        self._stamp = holder["time"]
        if earlier not in (None, self._stamp):
            self._changed = time.monotonic()
            return True
        lives = _process_lives(holder)
        if lives is not None:
            return lives
        silence = time.monotonic() - self._changed
        if silence > _LEASE_SECONDS or time.time() - holder["time"] > _CLOCK_ERROR_SECONDS:
            return False
        if silence > 3 * _HEARTBEAT_SECONDS:
            warnings.warn(
                f"Process {holder['pid']} on {holder['host']} holds a lock but is silent. "
                f"After {_LEASE_SECONDS:.0f} s of that, it is taken for dead.",
                stacklevel=1,
            )
        return None


def owners(folder: AnyPath) -> set[str]:
    """Return the id of each lock in `folder`."""
    return {file.stem.partition("-")[2] for file in files.entries(folder)}


def _overlap(ours: Iterable[str], theirs: Iterable[str]) -> bool:
    taken = set(theirs)
    return any(key in taken or key.partition("/")[0] + "/" in taken for key in ours)


def _process_lives(holder: dict[str, Any]) -> bool | None:
    """Tell whether the holder's process lives, or None if that cannot be seen from here."""
    if holder["machine"] != _machine():
        return None
    try:
        process = psutil.Process(holder["pid"])
        # A process that started after the last heartbeat has only inherited the number.
        is_holder = process.create_time() < holder["time"] + 2
        return is_holder and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None


def _machine() -> str:
    """Identify the processes that see the same pids. Containers may share a host's name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()
