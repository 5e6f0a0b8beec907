"""Fill each `<!-- table NAME -->` ... `<!-- end -->` of a page from the recorded runs."""

import re
from collections.abc import Sequence
from pathlib import Path

import jaxcl
from jaxcl.config import loading
from jaxcl.report.tables import TITLES
from jaxcl.results.ledger import LedgerLine, pooled
from jaxcl.utils.text import aligned
from tools.results.tables import PAPER, TABLES, Row, Table

_ROOT = Path(__file__).parents[2]
PAGES = _ROOT / "README.md", _ROOT / "docs/concepts.md", _ROOT / "docs/results.md"
_TITLES = TITLES | {"plasticity": "Plasticity", "val_acc": "Probe", "class_acc": "Class ACC"}
_TITLES |= {"class_min_acc": "Class min-ACC", "class_min_acc_inclusive": "Inclusive class min-ACC"}


def filled(page: str, lines: Sequence[LedgerLine]) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"<!-- table {match[1]} -->\n{text(TABLES[match[1]], lines)}\n<!-- end -->"

    return re.sub(r"<!-- table (\w+) -->\n.*?<!-- end -->", fill, page, flags=re.S)


def text(table: Table, lines: Sequence[LedgerLine]) -> str:
    if table.as_printed:
        return "\n".join(["```text", *aligned(_printed(table, lines)), "```"])
    titles = [_title(column) for column in table.columns]
    body = [
        [_cell(column, row, runs(row, lines)) for column in table.columns] for row in table.rows
    ]
    if table.columns[0] == "Experiment":  # It is named once for each stretch of rows.
        names = [cells[0] for cells in body]
        for cells, before in zip(body[1:], names, strict=False):
            cells[0] = "" if cells[0] == before else cells[0]
    rows = titles, ["---"] * len(titles), *body
    return "\n".join(f"| {' | '.join(cells)} |".replace("  ", " ") for cells in rows)


def runs(row: Row, lines: Sequence[LedgerLine]) -> list[LedgerLine]:
    found = [
        line
        for line in lines
        if (line.experiment, line.method) == (row.experiment, row.method)
        and line.setting in (row.setting, row.also)
        and row.model in (None, line.model)
    ]
    if len({(line.data, line.model) for line in found}) > 1:
        raise jaxcl.InputError(f"{row.command} has runs on several copies, or of several models.")
    return found


def published(row: Row) -> dict[str, str]:
    experiment = row.published_as or row.experiment
    return {
        metric: str(figure)
        for each in loading.published(experiment)
        if (each.experiment, each.method) == (experiment, row.method) and row.model != "ema"
        for metric, figure in each.figures.items()
    }


def _title(column: str) -> str:
    return "Paper" if column.startswith(PAPER) else _TITLES.get(column, column)


def _cell(column: str, row: Row, found: Sequence[LedgerLine]) -> str:
    if column.startswith(PAPER):
        return published(row).get(column.removeprefix(PAPER), "")
    about = {
        "Experiment": f"`{row.experiment}`",
        "Method": row.label or f"`{row.method}`",
        "Seeds": _seeds(found),
        "Data": found[0].data if found else "",
    }
    return about[column] if column in about else str(pooled(found, column) or "")


def _seeds(found: Sequence[LedgerLine]) -> str:
    done = sum(len(line.seeds) for line in found if line.status == "done")
    diverged = sum(len(line.seeds) for line in found) - done
    return f"{done}, and {diverged} diverged" if diverged else str(done or "not run")


def _printed(table: Table, lines: Sequence[LedgerLine]) -> list[list[str]]:
    """Lay a table out as `jaxcl run` prints it."""
    cells = [["method", "seeds", *(TITLES.get(metric, metric) for metric in table.columns)]]
    for row in table.rows:
        found = runs(row, lines)
        name = row.method + (" (ema)" if any(line.model == "ema" for line in found) else "")
        cells.append([name, _seeds(found), *(str(pooled(found, m) or "") for m in table.columns)])
    return cells
