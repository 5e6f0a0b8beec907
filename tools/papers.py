"""Train a paper's whole table, and print it in Markdown beside the paper's values.

    python -m tools.papers distillation runs/papers
    python -m tools.papers balancing runs/papers

These are the full protocols, for an accelerator. Repeat the command to resume it. `--no-training`
prints what the folder holds so far, and `--variant small` is for two cores.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxcl


class Row(NamedTuple):
    config: str
    method: str
    published: tuple[float | None, float | None]  # In %, of the paper's two metrics.
    memory: int | None = None  # Where the experiment sweeps it.


# ACC is from the paper's table 1, and WC-ACC from its text.
_DISTILLATION = [
    Row("cifar10", "er", (36.7, 18)),
    Row("cifar10", "er_ed", (51.4, 29)),
    Row("cifar100", "er", (28.4, 10)),
    Row("cifar100", "er_ed", (33.7, 23)),
    Row("mini_imagenet", "er", (24.4, 5)),
    Row("mini_imagenet", "er_ed", (24.4, 11)),
    *(
        Row(f"{data}:online", method, (acc, None))
        for data, values in [
            ("cifar10", (37.8, 40.4, 47.7)),
            ("cifar100", (27.2, 26.2, 32.5)),
            ("mini_imagenet", (25.5, 26.4, 26.3)),
        ]
        for method, acc in zip(("er", "er_ed", "er_mt_ed"), values, strict=True)
    ),
]
# Tables 2 and 1.
_BALANCING = [
    Row("core50", method, pair, memory)
    for method, pairs in [
        ("ar1", [(64.73, 3.23), (74.48, 4.98), (77.98, 6.17)]),
        ("ar1_undersample", [(73.85, 7.52), (77.11, 9.15), (78.13, 10.04)]),
        ("ar1_class_weight", [(74.50, 9.30), (77.05, 10.42), (77.90, 12.23)]),
    ]
    for memory, pair in zip((500, 1000, 1500), pairs, strict=True)
]
PAPERS = {
    "distillation": (("acc", "wc_acc"), _DISTILLATION),
    "balancing": (("class_acc", "class_min_acc"), _BALANCING),
}


def workdir(folder: Path, config: str) -> Path:
    return folder / config.replace(":", "-").replace(",", "-")


def finished(folder: Path, row: Row) -> list[dict[str, Any]]:
    directory = workdir(folder, row.config)
    runs = jaxcl.load(directory).rows if (directory / "config.json").exists() else []
    own = [run for run in runs if (run["method"], run["model"]) == (row.method, "student")]
    return [run for run in own if run.get("memory.size") == row.memory]


def table(folder: Path, metrics: tuple[str, ...], rows: list[Row]) -> Iterator[list[str]]:
    header = ["Experiment", "Method", "Seeds", *(c for m in metrics for c in (f"`{m}`", "Paper"))]
    yield from (header, ["---"] * len(header))
    for row in rows:
        runs = finished(folder, row)
        done = [run for run in runs if run["status"] == "done"]
        seeds = f"{len(done)}" + f", and {len(runs) - len(done)} diverged" * (done != runs)
        name = f"`{row.config}`" + f", memory {row.memory}" * bool(row.memory)
        cells = [name, f"`{row.method}`", seeds]
        for metric, published in zip(metrics, row.published, strict=True):
            cells += [_summary([100 * run[metric] for run in done]), str(published or "")]
        yield cells


def _summary(values: list[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.1f}" if values else "not run"
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other flags, such as --data-dir and --seeds, go to `jaxcl run`.",
        allow_abbrev=False,
    )
    parser.add_argument("paper", choices=PAPERS)
    parser.add_argument("folder", type=Path, help="gets a work directory for each experiment")
    parser.add_argument("--variant")
    parser.add_argument("--no-training", dest="training", action="store_false")
    args, flags = parser.parse_known_args()
    metrics, rows = PAPERS[args.paper]
    if args.variant:
        varied = {row: row.config + ":,"[":" in row.config] + args.variant for row in rows}
        rows = [row._replace(config=config) for row, config in varied.items()]
    for config in dict.fromkeys(row.config for row in rows) if args.training else ():
        own = f"--config={config}", f"--workdir={workdir(args.folder, config)}"
        status = subprocess.call([sys.executable, "-m", "jaxcl.main", *own, *flags])
        if status not in (0, 3):  # A run that diverged is in the table.
            sys.exit(status)
    for cells in table(args.folder, metrics, rows):
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
