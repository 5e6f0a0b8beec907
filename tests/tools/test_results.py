"""`tools.results` prints what the work directories hold, and chooses rates by the probe."""

from pathlib import Path

import pytest

import jaxcl
from tests.support import run, tiny
from tools.results import __main__ as tool
from tools.results.markdown import RATE, lines
from tools.results.tables import TABLES, Row, Table


def test_a_table_has_the_runs_beside_the_published_values():
    config = tiny({"methods": "er", "seeds": "0,1", "evaluation.ema": True})
    students = [row for row in run(config, "digits").rows if row["model"] == "student"]
    a, b = (100 * row["acc"] for row in students)
    table = Table(("acc",), [Row("digits", "er", (12.5,)), Row("digits:online", "er")])
    by_memory = [Row("digits", "er", memory=config.memory.size + more) for more in (0, 1)]
    seeds = [line.split(" | ")[2] for line in lines(Path(), Table(("acc",), by_memory))]
    assert seeds[2:] == ["2", "not run"]
    assert list(lines(Path(), table))[2:] == [
        f"| `digits` | `er` | 2 | {(a + b) / 2:.1f} ± {abs(a - b) / 2**0.5:.1f} | 12.5 |",
        "| `digits:online` | `er` | not run |  |  |",
    ]


def test_settings_are_not_averaged_as_if_they_were_seeds():
    run(tiny({"methods": "er", "seeds": "0", "sweep": {RATE: [0.01, 0.02]}}), "digits")
    with pytest.raises(jaxcl.InputError, match="more than one setting"):
        list(lines(Path(), Table(("acc",), [Row("digits", "er")])))


def test_the_rate_is_the_probes_best_and_divergence_counts_against_it():
    keys = "method", RATE, "status", "val_acc", "acc"
    trials = [
        ("er", 0.1, "done", 0.9, 0.9),
        ("er", 0.1, "diverged", float("nan"), float("nan")),
        ("er", 0.02, "done", 0.8, 0.5),
        ("er", 0.01, "done", 0.7, 0.99),
        ("mir", 0.01, "done", 1.0, 1.0),
    ]
    assert tool.best_rate([dict(zip(keys, trial, strict=True)) for trial in trials], "er") == 0.02


def test_every_row_is_an_experiment_and_a_method():
    for row in (row for table in TABLES.values() for row in table.rows):
        assert jaxcl.load_config(row.config, {"methods": row.method}).methods == (row.method,)


@pytest.mark.parametrize("missing", [0, 1])
def test_each_method_is_rerun_at_its_own_rate_once_all_trials_have_ended(monkeypatch, missing):
    trials = [
        {"method": method, RATE: rate, "status": "done", "val_acc": float(rate == best)}
        for method, best in [("er", 0.1), ("mir", 0.025)]
        for rate in (0.0125, 0.025, 0.05, 0.1)
    ]
    calls = []
    monkeypatch.setattr(tool, "run", lambda config, directory, *rest: calls.append(rest))
    monkeypatch.setattr(tool, "ended", lambda directory: trials[missing:])
    table = Table(("acc",), [Row("digits", "er"), Row("digits", "mir")], tuning_seeds="100")
    tool.train(Path(), table, "digits", [])
    reruns = [(["mir"], f"--sweep={RATE}=0.025"), (["er"], f"--sweep={RATE}=0.1")]
    assert calls[1:] == ([] if missing else reruns)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("digits", "no folder digits"),
        (". digits --methods=er", "decides --methods"),
        (". digits --only cifar10", "--only takes"),
    ],
)
def test_bad_arguments_train_nothing(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        tool.main(arguments.split())
    assert message in capsys.readouterr().err
