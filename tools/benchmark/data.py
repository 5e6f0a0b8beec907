"""Time to open cached data, or memory to train on mapped data.

`train` first fills its folder with synthetic images, unless it has some. It needs Linux.
"""

import os
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from tools.benchmark.processes import measure, measure_run

CLASSES = 10
SHAPE = (64, 64, 3)

OPEN = """
import sys, time
began = time.perf_counter()
from jaxcl.data import inputs, settings, sources
imported = time.perf_counter()
wanted = settings.Data(source=sys.argv[1], image_size=int(sys.argv[3]) or None)
data = sources.load(wanted, sys.argv[2] or None)
opened = time.perf_counter()
[block.max() for split in (data.train, data.test) for block in inputs.blocks(split.x)]
print(imported - began, opened - imported, time.perf_counter() - opened)
"""


def time_opening(source: str, data_dir: str, side: int) -> None:
    """Time opening the data in new processes. The first may decode, and is not counted."""
    command = [sys.executable, "-c", OPEN, source, data_dir, str(side)]
    first, *times = ([*map(float, measure(command, stderr=None).output.split())] for _ in range(6))
    imports, opening, reading = map(statistics.median, zip(*times, strict=True))
    print(f"First opening: {first[1]:.2f} s. Then, as medians of {len(times)}:")
    print(f"imports {imports:.3f} s, opening {opening:.3f} s, reading every pixel {reading:.3f} s")


def write(folder: Path, gigabytes: float) -> None:
    """Noise over a pattern for each class, so that there is something to learn. No test set."""
    random = np.random.default_rng(0)
    rows = int(gigabytes * 1e9 / np.prod(SHAPE))
    patterns = random.integers(32, size=(CLASSES, *SHAPE), dtype=np.uint8)
    y = np.arange(rows) % CLASSES
    folder.mkdir(parents=True, exist_ok=True)
    x = np.lib.format.open_memmap(folder / "x_train.npy", "w+", np.uint8, (rows, *SHAPE))
    for part in np.array_split(np.arange(rows), rows // 4096 + 1):
        x[part] = patterns[y[part]] + random.integers(224, size=(len(part), *SHAPE), dtype=np.uint8)
    x.flush()
    np.save(folder / "y_train.npy", y)


def watch_training(folder: Path, flags: list[str]) -> None:
    """Samples what is resident and is not a mapped file's page, which the kernel may drop."""
    kilobytes = [0]

    def sample(pid: int) -> None:
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            status = Path(f"/proc/{pid}/status").read_text()
            kilobytes.append(sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+) kB", status))))
            time.sleep(0.01)

    usual = "--config=split_mnist", f"--config.data.source={folder}"
    spent = measure_run(*usual, *flags, "--no-report", watch=sample, stdout=None, stderr=None)
    gigabytes = max(kilobytes) * 1024 / 1e9
    print(f"Exit {spent.status} in {spent.seconds:.0f} s, with at most {gigabytes:.2f} GB")


def run(
    action: str, source: str, data_dir: str, image_size: int, gigabytes: float, flags: list[str]
) -> None:
    if action == "open":
        return time_opening(source, data_dir, image_size)
    if not (folder := Path(source).absolute()).joinpath("y_train.npy").exists():
        write(folder, gigabytes)
    watch_training(folder, flags)
