"""The manual's tables are the recorded runs', and a run is recorded as it was made."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl.main import main
from jaxcl.results import ledger
from jaxcl.results.ledger import Figure, LedgerLine
from tests.support import TINY_FLAGS
from tools.results import markdown, recording
from tools.results.tables import PAPER, TABLES, Row, Table


def line(seeds, *acc, status="done", data="PNG"):
    figures = {"acc": Figure(*acc)} if acc else {}
    return LedgerLine(
        "cifar10", "er", seeds, {}, "student", status, "abcdef0", data, "a, b", figures
    )


@pytest.mark.parametrize("page", markdown.PAGES, ids=lambda page: page.name)
def test_the_pages_have_the_recorded_figures(page):
    text = page.read_text("utf-8")
    assert text == markdown.filled(text, ledger.read()), "Run python -m tools.results."
    assert text != markdown.filled(text, [])


def test_every_table_is_on_a_page_and_every_row_and_run_can_be_repeated():
    text, lines = "".join(page.read_text("utf-8") for page in markdown.PAGES), ledger.read()
    assert [name for name in TABLES if f"<!-- table {name} -->" not in text] == []
    rows = [row for table in TABLES.values() for row in table.rows]
    for each in [*rows, *lines]:
        jaxcl.load_config(each.experiment, {**each.setting, "methods": each.method})


def test_a_table_pools_lines_of_one_and_of_several_seeds():
    values = [30.0, 33.5, 41.25, 20.0]
    several = line((0, 1, 2), np.mean(values[:3]), np.std(values[:3], ddof=1))
    recording.write([several, line((7,), values[3]), line((8,), status="diverged")], Path("r.csv"))
    rows = [
        Row("cifar10", "er"),
        Row("cifar10", "er_ed"),
        Row("cifar10", "er", {"memory.size": "1"}),
    ]
    table = Table(("Seeds", "acc", f"{PAPER}acc"), rows)
    mean, std = np.mean(values), np.std(values, ddof=1)
    assert markdown.text(table, ledger.read(Path("r.csv"))).splitlines()[2:] == [
        f"| 4, and 1 diverged | {mean:.1f} ± {std:.1f} | 36.7 ± 1.2 |",
        "| not run | | 51.4 ± 1.5 |",
        "| not run | | 36.7 ± 1.2 |",
    ]
    with pytest.raises(jaxcl.InputError, match="several copies"):
        markdown.text(table, [several, line((7,), 1, data="JPEG")])


def test_a_run_replaces_the_lines_that_have_its_seed():
    old, new = [line((0, 1), 1, 1), line((2,), 2)], line((1,), 3)
    assert recording.merged(old, iter([new])) == [old[1], new]


def test_a_recorded_command_makes_its_run_again():
    flags = "--sweep=optimizer.learning_rate=0.02,0.1", "--workdir=work"
    assert main(["run", *TINY_FLAGS, *flags]) == 0
    file = Path("work/provenance.json")
    stored = json.loads(file.read_text())
    for commit in "abcdef0123-dirty", "abcdef0123":
        stored["commands"][0]["commit"] = commit
        file.write_text(json.dumps(stored))
        if commit.endswith("dirty"):
            with pytest.raises(jaxcl.InputError, match="code of one commit"):
                list(recording.lines(Path("work"), "original", "a CPU"))
    *_, last = lines = list(recording.lines(Path("work"), "original", "a CPU"))
    assert len(set(map(recording.command, lines))) == 4 and last.commit == "abcdef0"
    assert main([*shlex.split(recording.command(last))[1:], "--workdir=again", "--no-report"]) == 0
    (row,) = jaxcl.load("again").rows
    assert last.figures["aaa"].mean == round(100 * row["aaa"], 2)
