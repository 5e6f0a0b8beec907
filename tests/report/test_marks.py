"""What a table says beside its numbers: runs at chance, undefined metrics, remarks on the data."""

import json
import math
from pathlib import Path

import numpy as np
import pandas
import pytest

import jaxcl
from jaxcl.data import sources
from jaxcl.monitor import journal
from jaxcl.results import metrics
from jaxcl.storage.trace import RunId
from jaxcl.storage.workdir import Workdir
from tests.report.test_options import markdown, selected
from tests.report.test_report import SIZES
from tests.support import load, run, tiny
from tools.benchmark.report import PROBE, fill, made_up

RATE = "optimizer.learning_rate"


@pytest.mark.parametrize(
    ("accuracy", "answers", "expected"),
    [
        ([0] * 9 + [1], 1, True),  # One answer to everything.
        ([0.03, 0.06] + [0] * 7 + [1], 1, True),
        ([0] * 8 + [0.8, 0.7], 1, False),  # It has only forgotten.
        ([0] * 98 + [0.9, 0.9], 1, False),
        ([1, 0, math.nan], 1, True),
        ([0.6, 0.6], 1, False),
        ([1, 0] * 5, 5, True),  # One answer for each task, which it is told.
        ([1, 0] * 5, 1, False),
        ([1], 1, False),
    ],
)
def test_chance_is_what_a_constant_answer_gets(accuracy, answers, expected):
    assert metrics.at_chance(np.array(accuracy, float), answers) is expected


@pytest.mark.slow
def test_the_runs_that_are_marked_are_those_whose_units_have_died():
    changes = {"methods": "er", "seeds": "0-1", "stream.batch_size": 4, "evaluation.every": 0}
    results = run(jaxcl.load_config("digits:online", changes | {"sweep": {RATE: [0.005, 0.1]}}))
    x = load("digits").test.x
    done = [row for row in results.rows if row["status"] == "done"]
    for row in done:
        learner = jaxcl.Learner.from_run("work", seed=row["seed"], where={RATE: row[RATE]})
        # Where every unit of a layer is silent, the logits do not depend on the input.
        _, counts = np.unique(learner.logits(x).round(4), axis=0, return_counts=True)
        assert row["at_chance"] == (counts.max() > len(x) / 2)
    assert {row["at_chance"] for row in done} == {True, False}


def test_a_run_at_chance_is_marked_in_every_table_and_figure(monkeypatch):
    fill(Path("a"), 2, 3, [0.01, 0.2], **SIZES)
    record = made_up(RunId.from_changes("er", {RATE: 0.2}, 1), 1, **SIZES)
    record.probe_correct[-1] = PROBE * (np.arange(SIZES["classes"]) == 0)
    Workdir("a").write_record(record)
    runs = jaxcl.load("a").to_pandas()
    assert runs[runs.at_chance][["method", RATE, "seed"]].values.tolist() == [["er", 0.2, 1]]
    report = jaxcl.Report("a", columns="acc")
    assert "still counted in the means:\n  er, optimizer.learning_rate=0.2, seed 1" in str(report)
    legend = [text.get_text() for text in report.figure("worst_case").legends[0].texts]
    assert ["[1 at chance]" in label for label in legend] == [False, False, False, True]
    assert "at chance" in report.figure("sweep").get_suptitle()
    monkeypatch.setattr("jaxcl.report.figures.FIGURES", {})
    assert report.write("out").read_text("utf-8").count("<th>at chance</th>") == 4
    expected = {"summary": "0001", "differences": "01", "dips": "0001", "switches": "00000011"}
    for name, counts in expected.items():
        titles, *rows = markdown(f"out/tables/{name}.md")
        assert [row[titles.index("at chance")] for row in rows] == list(counts)
        assert pandas.read_csv(f"out/tables/{name}.csv").at_chance.tolist() == [*map(int, counts)]
        assert "& at chance " in Path(f"out/tables/{name}.tex").read_text("utf-8")
    assert jaxcl.Report("a", side_by_side=True).table().filter(like="at_chance").values.sum() == 1


def test_a_failed_run_of_the_tuning_is_named_only_below_the_tuning(monkeypatch):
    selected("a", [0.05] * 5)
    record = made_up(RunId.from_changes("er", {RATE: 0.2}, 1), 1, **SIZES)
    record.probe_correct[-1] = 0
    Workdir("a").write_record(record)
    monkeypatch.setattr("jaxcl.report.figures.FIGURES", {})
    jaxcl.Report("a").write("out")
    named = [f.name for f in Path("out/tables").glob("*.md") if "chance" in f.read_text("utf-8")]
    assert named == ["summary.md"]


@pytest.mark.parametrize("every", [0, 1000])
def test_task_ends_alone_leave_the_means_over_steps_undefined(every):
    dense = run(tiny(), "dense").rows[0]
    (sparse, _) = run(tiny({"evaluation.every": every})).rows
    lost = {name for name in metrics.NAMES if math.isnan(sparse[name]) != math.isnan(dense[name])}
    assert lost == {
        "dip_depth",
        "plasticity",
        "aaa",
        "class_min_acc_inclusive",
        "wf10",
        "wf100",
        "wp10",
        "wp100",
    }
    assert sparse["acc"] == dense["acc"] and sparse["min_acc"] >= dense["min_acc"]
    report = jaxcl.Report("work")
    assert "Plasticity and AAA are undefined" in str(report)
    assert "depths are undefined" in str(report)
    dips = report.table("dips")
    assert dips[["depth", "recovered", "recovery"]].isna().all(axis=None)
    assert dips.lasting[0] == pytest.approx(jaxcl.Report("dense").table("dips").lasting[0])


@pytest.mark.parametrize("metric", ["plasticity", "aaa"])
def test_nothing_is_selected_by_an_undefined_metric(metric):
    grid = {"sweep": {RATE: [0.01, 0.1]}}
    with pytest.raises(jaxcl.InputError, match=r"needs evaluation\.every=1"):
        run(tiny(grid | {"evaluation.every": 0}), select=metric)
    assert not Path("work").exists()
    results = run(tiny(grid | {"evaluation.every": 1}), select=metric)
    assert 0 < results.config["selected"]["er"]["score"] < 1


@pytest.mark.slow
def test_what_was_warned_of_is_in_the_provenance_and_below_every_table(monkeypatch):
    random = np.random.default_rng(0)
    y = np.arange(120) % 3
    x = random.normal(size=(120, 4)).astype(np.float32)
    np.savez("data.npz", x_train=x, y_train=y, x_test=x[:30] + 1, y_test=y[:30])
    read = sources.load
    remark = "Column <script>alert(1)</script> has 100% of\nits rows *left* out."
    monkeypatch.setattr(sources, "load", lambda *a, **k: read(*a, **k).with_notes(remark))
    changes = {"data.source": "data.npz", "methods": "er", "seeds": "0", "stream.epochs": 1}
    with pytest.warns(UserWarning) as warned:
        run(jaxcl.load_config("digits", changes | {"evaluation.task_incremental": True}))
    said = [str(warning.message) for warning in warned]
    assert "so the stream has 3 tasks" in said[0] and "always right" in said[1]
    stored = json.loads(Path("work/provenance.json").read_text("utf-8"))
    assert (stored["data"]["notes"], stored["commands"][0]["notes"]) == ([remark], {"er": said})
    report = jaxcl.Report("work")
    monkeypatch.setattr("jaxcl.report.figures.FIGURES", {})
    page = report.write("out").read_text("utf-8")
    notes = page[: page.index("<h2>Over time")]
    assert "Column &lt;script&gt;" in notes and said[0] in notes and "<script>alert" not in page
    for name in "summary", "dips", "switches":
        assert r"of its rows \*left\* out" in Path(f"out/tables/{name}.md").read_text("utf-8")
        latex = Path(f"out/tables/{name}.tex").read_text("utf-8").splitlines()
        assert {f"% {' '.join(note.split())}" for note in (remark, *said)} <= set(latex)


@pytest.mark.filterwarnings("ignore:A task's last update was not evaluated")
def test_a_monitors_long_run_is_marked_as_a_short_one_is(monkeypatch):
    monkeypatch.setattr(journal, "_PART_STEPS", 5)
    monkeypatch.setattr(journal, "_ONE_FILE_ACCURACIES", 0)
    labels = np.arange(40) % 4
    with jaxcl.Monitor("work", labels, method="mine") as monitor:
        for classes in [0, 1], [2, 3]:
            monitor.start_task(classes)
            for step in range(20):
                monitor.record(np.zeros_like(labels) if step == 10 else None)
    (row,) = pandas.read_csv("work/results.csv").itertuples()
    assert row.at_chance and row.val_acc == 0.25 and np.isnan([row.plasticity, row.aaa]).all()
