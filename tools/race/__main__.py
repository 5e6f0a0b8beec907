"""Time jaxcl, Avalanche and a hand-written PyTorch loop on the same work. Needs Linux or macOS.

    python3 -m venv ../peers && ../peers/bin/pip install torch torchvision avalanche-lib
    python -m tools.race --peers ../peers/bin/python

Each contender is a new process, and they take turns, so that drift hits all. A first round, which
gives only the column "first, s", fills jaxcl's caches, but for any latents. They use any one GPU.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from jaxcl.utils import machine
from tools.race.plan import Plan
from tools.race.processes import child, side_by_side

_WORKS = ["digits", "split_mnist", "cifar10", "cifar100", "mini_imagenet", "small_batches"]
_WORKS += ["cifar100_nic", "core50", "steady", "steady_training", "full_width"]
_COLUMNS = ["ms a step", "range", "ratio", "of peak", "first, s", "process, s", "host GB"]
_COLUMNS += ["device GB", "probe"]


def race(name: str, folder: Path, args: argparse.Namespace) -> None:
    plan = Plan.read(folder)
    tuned = child(args.peers, "tuning", folder)
    peer = folder, tuned["threads"], tuned["block"]
    entries: dict[str, tuple[Any, ...]]
    entries = {f"jaxcl in {python}": (1, python, "with_jaxcl", folder) for python in args.also}
    entries = {"jaxcl": (1, sys.executable, "with_jaxcl", folder)} | entries
    loop = "with_steady" if plan.method == "steady" else "with_loop"
    entries["PyTorch loop"] = tuned["at_once"], args.peers, loop, *peer
    if plan.method == "er" and args.avalanche and name != "full_width":  # It replays 1 for 1.
        entries["Avalanche"] = tuned["at_once"], args.peers, "with_avalanche", *peer
    if tuned["bfloat16"] or args.bfloat16:
        entries["jaxcl, bfloat16"] = *entries["jaxcl"], "--bfloat16"
        entries["PyTorch loop, bfloat16 autocast"] = *entries["PyTorch loop"], 1

    def run(*entry: Any) -> dict[str, Any]:
        for latents in folder.glob("cache/decoded/latents-*"):  # The peers compute theirs too.
            shutil.rmtree(latents)
        return side_by_side(*entry, cache=str(folder / "cache"))

    first = {name: run(*entry)["process"] for name, entry in entries.items() if "jaxcl" in name}
    rounds = [[run(*entry) for entry in entries.values()] for _ in range(args.repeats)]
    print(
        f"\n{name}: {len(plan.timed)} steady steps. The peers take {tuned['threads']} "
        f"threads and blocks of {tuned['block']} rows, and run {tuned['at_once']} seeds at once; "
        f"jaxcl runs {plan.seeds}. The peak is {tuned['rate'] / 1e9:.0f} GFLOP/s."
    )
    print("".join(f"{column:>20}" for column in _COLUMNS))
    ours = statistics.median(each[0]["seconds"] for each in rounds)
    for entry, answers in zip(entries, zip(*rounds, strict=True), strict=True):
        answers = tuple(each | {"first": first.get(entry)} for each in answers)
        cells = _cells(answers, len(plan.timed), ours, tuned["floor"])
        print("".join(f"{cell:>20}" for cell in cells), f" {entry}", flush=True)
    if args.profile:
        shares = child(sys.executable, "with_jaxcl", folder, "--profile")["profile"]
        print(", ".join(f"{kind} {share:.0%}" for kind, share in shares.items()), flush=True)


def _cells(answers: tuple[dict[str, Any], ...], steps: int, ours: float, floor: float) -> list[str]:
    def median(key: str, form: str, unit: float = 1) -> str:
        values = [each[key] for each in answers]
        return "-" if None in values else format(statistics.median(values) / unit, form)

    times = sorted(each["seconds"] for each in answers)
    return [
        median("seconds", ".5g", steps / 1000),
        f"{1000 * times[0] / steps:.5g} to {1000 * times[-1] / steps:.5g}",
        median("seconds", ".2f", ours),
        f"{floor / statistics.median(times):.0%}",
        median("first", ".1f"),
        median("process", ".1f"),
        median("host_bytes", ".2f", 1e9),
        median("device_bytes", ".2f", 1e9),
        median("accuracy", ".1%"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flag = parser.add_argument
    flag("--peers", required=True, metavar="PYTHON", help="with torch and avalanche-lib")
    flag("--also", nargs="+", default=[], metavar="PYTHON", help="with jaxcl on another JAX")
    flag("--works", nargs="+", choices=_WORKS, default=_WORKS)
    flag("--repeats", type=int, default=3)
    flag("--no-avalanche", dest="avalanche", action="store_false")
    flag("--bfloat16", action="store_true", help="race it even where the processor lacks it")
    flag("--profile", action="store_true", help="also show jaxcl's time by kind of operation")
    args = parser.parse_args()
    machine.as_devices()  # As the command does.
    for name in args.works:
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, so that this one holds no device, and no memory to inherit.
            subprocess.run([sys.executable, "-m", "tools.race.works", name, folder], check=True)
            race(name, Path(folder), args)


if __name__ == "__main__":
    main()
