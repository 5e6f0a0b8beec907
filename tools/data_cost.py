"""What data costs: the time to open a cached source, and the memory to train on a mapped one.

python tools/data_cost.py open cifar10 [--data-dir DIR] [--image-size N]
python tools/data_cost.py train FOLDER [--gigabytes 10] [-- FLAGS OF jaxcl run]

`train` first fills FOLDER with synthetic images, unless it has some. It needs Linux.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CLASSES, SHAPE = 10, (64, 64, 3)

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
    """Each time in a new process. The first may decode, and is not counted."""
    command = sys.executable, "-c", OPEN, source, data_dir, str(side)
    first, *times = ([*map(float, subprocess.check_output(command).split())] for _ in range(6))
    imports, opening, reading = map(statistics.median, zip(*times, strict=True))
    print(f"First opening: {first[1]:.2f} s. Then, as medians of {len(times)}:")
    print(f"imports {imports:.3f} s, opening {opening:.3f} s, reading every pixel {reading:.3f} s")


def write(folder: Path, gigabytes: float) -> None:
    """Noise over a pattern for each class, so that there is something to learn. No test set."""
    random, rows = np.random.default_rng(0), int(gigabytes * 1e9 / np.prod(SHAPE))
    patterns, y = (
        random.integers(32, size=(CLASSES, *SHAPE), dtype=np.uint8),
        np.arange(rows) % CLASSES,
    )
    folder.mkdir(parents=True, exist_ok=True)
    x = np.lib.format.open_memmap(folder / "x_train.npy", "w+", np.uint8, (rows, *SHAPE))
    for own in np.array_split(np.arange(rows), rows // 4096 + 1):
        x[own] = patterns[y[own]] + random.integers(224, size=(len(own), *SHAPE), dtype=np.uint8)
    x.flush()
    np.save(folder / "y_train.npy", y)


def watch_training(folder: Path, flags: list[str]) -> None:
    """Samples what is resident and is not a mapped file's page, which the kernel may drop."""
    peak, began = 0, time.monotonic()
    with tempfile.TemporaryDirectory() as workdir:
        own = "--config=split_mnist", f"--config.data.source={folder}", f"--workdir={workdir}"
        process = subprocess.Popen(
            [sys.executable, "-m", "jaxcl.main", *own, *flags, "--no-report"]
        )
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+) kB", status))))
            time.sleep(0.01)
    seconds, gigabytes = time.monotonic() - began, peak * 1024 / 1e9
    print(f"Exit {process.returncode} in {seconds:.0f} s, with at most {gigabytes:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=("open", "train"))
    parser.add_argument("source")
    parser.add_argument("--data-dir", default="")
    parser.add_argument("--image-size", type=int, default=0)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_intermixed_args()
    if args.action == "open":
        return time_opening(args.source, args.data_dir, args.image_size)
    if not (folder := Path(args.source).absolute()).joinpath("y_train.npy").exists():
        write(folder, args.gigabytes)
    watch_training(folder, args.flags)


if __name__ == "__main__":
    main()
