"""A table's cells, from whatever its work directories hold so far."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxcl
from jaxcl.report.tables import TITLES
from tools.results.tables import Row, Table

RATE = "optimizer.learning_rate"


def workdir(folder: Path, config: str) -> Path:
    return folder / config.replace(":", "-").replace(",", "-")


def ended(directory: Path) -> list[dict[str, Any]]:
    """The students of the runs that are done or have diverged."""
    if not (directory / "config.json").exists():
        return []
    results = jaxcl.load(directory)
    optimizer, memory = results.config["optimizer"], results.config["memory"]
    unswept = {RATE: optimizer["learning_rate"], "memory.size": memory["size"]}
    return [unswept | run for run in results.rows if run["model"] == "student"]


def lines(folder: Path, table: Table) -> Iterator[str]:
    published = max(len(row.published) for row in table.rows)
    header = ["Experiment", "Method", "Seeds"]
    if table.tuning_seeds:
        header.append("Rate")
    for place, metric in enumerate(table.metrics):
        header.append(TITLES[metric])
        if place < published:
            header.append("Paper")
    rows = [header, ["---"] * len(header)]
    for config, config_rows in itertools.groupby(table.rows, lambda row: row.config):
        runs = ended(workdir(folder, config))
        rows += [_cells(table, row, runs, published) for row in config_rows]
    return (f"| {' | '.join(cells)} |" for cells in rows)


def _cells(table: Table, row: Row, runs: list[dict[str, Any]], published: int) -> list[str]:
    runs = [r for r in runs if r["method"] == row.method and row.memory in (None, r["memory.size"])]
    done = [run for run in runs if run["status"] == "done"]
    if len({run["seed"] for run in runs}) < len(runs):
        raise jaxcl.InputError(f"{row.config} has {row.method} with more than one setting.")
    seeds = f"{len(done)}" if done == runs else f"{len(done)}, and {len(runs) - len(done)} diverged"
    name = f"`{row.config}`, memory {row.memory}" if row.memory else f"`{row.config}`"
    cells = [name, f"`{row.method}`", seeds if runs else "not run"]
    if table.tuning_seeds:
        cells.append(f"{runs[0][RATE]:g}" if runs else "")
    for place, metric in enumerate(table.metrics):
        cells.append(_summary([100 * run[metric] for run in done]))
        if place < published:
            cells.append(f"{row.published[place]:g}" if place < len(row.published) else "")
    return cells


def _summary(values: list[float]) -> str:
    if len(values) < 2:
        return f"{values[0]:.1f}" if values else ""
    return f"{np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}"
