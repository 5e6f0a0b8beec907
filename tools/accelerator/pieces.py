"""What all pieces share: the folder, the options, and a way to call the command."""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Its "status" is "done", "saved" to go on later, "skipped", "out of time" or "failed".
Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Site:
    out: Path
    platform: str
    data_dir: str
    peers: str
    small: bool

    def claim(self) -> str:
        """Name the device, and refuse a folder with results of another device or size."""
        ask = f"import jax; print(jax.devices({self.platform!r})[0].device_kind)"
        found = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True)
        if found.returncode:
            sys.exit(f"JAX has no {self.platform}: {found.stderr.strip().splitlines()[-1]}")
        file = self._in("results", "device.txt")
        device = found.stdout.strip() + (", at a reduced size\n" if self.small else "\n")
        if file.exists() and file.read_text() != device:
            sys.exit(f"{self.out} is for {file.read_text().strip()}. Name another folder.")
        file.write_text(device)
        return device.strip()

    def result(self, piece: str) -> Path:
        return self._in("results", f"{piece}.json")

    def read(self, piece: str) -> Result:
        """Empty if it has not been tried."""
        file = self.result(piece)
        return json.loads(file.read_text() or "{}") if file.exists() else {}

    def log(self, piece: str) -> Path:
        return self._in("logs", f"{piece}.txt")

    def work(self, name: str) -> Path:
        return self._in("work", name)

    def start(self, workdir: Path, *flags: str, reference: bool = False) -> subprocess.Popen[bytes]:
        """Start `jaxcl run`. The reference is the CPU with XLA's own operations."""
        platform = "cpu" if reference else self.platform
        where = f"--workdir={workdir}", f"--platform={platform}", f"--data-dir={self.data_dir}"
        environment = os.environ | ({"JAXCL_KERNELS": "xla"} if reference else {})
        command = [sys.executable, "-m", "jaxcl.main", *where, "--no-report", *flags]
        return subprocess.Popen(command, env=environment)

    def _in(self, folder: str, name: str) -> Path:
        (self.out / folder).mkdir(parents=True, exist_ok=True)
        return self.out / folder / name


Piece = Callable[[Site], Result]


def succeed(*processes: subprocess.Popen[bytes]) -> None:
    """Wait for the processes. A failure's message is the last lines of the log."""
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit(1)


def provenance(workdir: Path) -> dict[str, Any]:
    command = json.loads((workdir / "provenance.json").read_text())["commands"][-1]
    return {key: command[key] for key in ("devices", "versions", "commit")}
