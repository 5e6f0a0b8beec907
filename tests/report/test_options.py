"""A report as a paper's author wants it: chosen, named, in bold, and side by side."""

import shutil
import subprocess
from pathlib import Path

import pandas
import pytest

import jaxcl
from jaxcl.main import main
from jaxcl.report import notes
from jaxcl.storage.trace import RunId
from jaxcl.storage.workdir import Workdir
from tests.report.test_report import AWKWARD, SIZES, edited
from tools.benchmark.report import RATE, fill, made_up

FIVE = "finetune", "er", "er_lwf", "er_clip", "er_ed"


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr("jaxcl.report.figures.FIGURES", {})


def markdown(path):
    lines = [line for line in Path(path).read_text("utf-8").splitlines() if line.startswith("|")]
    return [line[2:-2].split(" | ") for line in lines if "---" not in line]


def selected(folder, choices, rates=(0.01, 0.05, 0.2)):
    """A sweep of five methods, and reruns at each one's chosen rate."""
    fill(Path(folder), 5, 2, list(rates), **SIZES)
    entries = {}
    for number, (method, rate) in enumerate(zip(FIVE, choices, strict=True)):
        entries[method] = {"metric": "val_acc", "score": 0.5, "setting": {RATE: rate}}
        entries[method]["seeds"] = [1000, 1001, 1002]
        for seed in entries[method]["seeds"]:
            run = RunId.from_changes(method, {RATE: rate}, seed)
            Workdir(folder).write_record(made_up(run, number, **SIZES))
    edited(folder, lambda config: config.update(selected=entries))


def test_methods_and_columns_are_chosen_ordered_and_named(capsys, no_figures):
    fill(Path("a"), 5, 2, [], **SIZES)
    record = made_up(RunId.from_changes("er_clip", {}, 0), 0, **SIZES)
    Workdir("a").write_record(record.replace(status="diverged"))
    flags = "--methods=er_ed,er", "--name=er_ed=ER + ED=", "--columns=wc_acc,forgetting", "--bold"
    assert main(["report", "a", *flags]) == 0
    assert "er_clip" not in capsys.readouterr().out
    titles, *rows = markdown("a/tables/summary.md")
    assert titles == ["method", "WC-ACC", "forgetting"]
    assert [row[0] for row in rows] == ["ER + ED=", "er"]
    means = jaxcl.load("a").to_pandas().groupby("method")[["wc_acc", "forgetting"]].mean()
    means = means.loc[["er_ed", "er"]].reset_index()
    for column, best in (1, means.wc_acc.idxmax()), (2, means.forgetting.idxmin()):
        assert [row[column].startswith("**") for row in rows] == [i == best for i in (0, 1)]
    assert rows[0][1].strip("*").startswith(f"{100 * means.wc_acc[0]:.1f} ±")
    assert pandas.read_csv("a/tables/summary.csv").method.tolist() == ["er_ed", "er"]
    assert markdown("a/tables/differences.md")[1][:2] == ["ER + ED=", "er"]
    assert jaxcl.Report("a", names={"er": "ER"}).table("differences").baseline[0] == "er"
    assert "diverged" in str(jaxcl.Report("a", columns="acc")).splitlines()[0]


def test_the_selected_rows_stand_alone_and_first(capsys, no_figures):
    selected("a", [0.05, 0.05, 0.01, 0.05, 0.2])
    assert main(["report", "a"]) == 0
    assert [row[:3] for row in markdown("a/tables/selected.md")[1:]] == [
        [method, rate, "3"]
        for method, rate in zip(FIVE, ["0.05", "0.05", "0.01", "0.05", "0.2"], strict=True)
    ]
    assert [row[2] for row in markdown("a/tables/summary.md")[1:]] == ["2"] * 15
    assert [len(markdown(f"a/tables/{name}.md")) for name in ("differences", "dips")] == [5, 6]
    runs = jaxcl.load("a").to_pandas().query("stage == 'selected'")
    table = pandas.read_csv("a/tables/selected.csv")
    assert table.acc.tolist() == pytest.approx(
        runs.groupby("method", sort=False).acc.mean().tolist()
    )
    assert jaxcl.Report("a").table().stage.value_counts().tolist() == [15, 5]
    page = Path("a/report.html").read_text("utf-8")
    assert page.index("Selected settings") < page.index("<table") < page.index("<h2>Tuning")
    warned = [line for line in capsys.readouterr().out.splitlines() if "edge of its grid" in line]
    assert [
        ("er_lwf's" in w and "lowest" in w, "er_ed's" in w and "highest" in w) for w in warned
    ] == [
        (True, False),
        (False, True),
    ]


def test_a_method_that_was_not_tuned_stands_beside_the_selected_ones():
    selected("a", [0.05] * 5)
    fill(Path("b"), 6, 2, [], **SIZES)
    table = jaxcl.Report("a", "b", methods="er,er_mt_ed").table("selected")
    assert table[["method", "stage"]].values.tolist() == [
        ["er", "selected"], ["er", "sweep"], ["er_mt_ed", "sweep"],
    ]  # fmt: skip


def test_zero_is_no_edge():
    selected("a", [0, 0, 0, 0.05, 0.05], rates=(0, 0.05, 0.2))
    assert "edge" not in "".join(notes.grid_warnings(jaxcl.load("a")))


def test_data_sets_stand_side_by_side(capsys):
    selected("a", [0.05] * 5)
    fill(Path("b"), 2, 2, [], steps=20, tasks=2, classes=4)
    edited("b", lambda config: config.update(data_fingerprint="other"))
    assert main(["report", "a", "b"]) == 2 and "--side-by-side" in capsys.readouterr().err
    flags = "--side-by-side", "--name=./b/=B & b", "--methods=er_ed,er", "--columns=acc", "--bold"
    assert main(["report", "a", "b", *flags]) == 0
    a, b = (jaxcl.Report(name).table(kind) for name, kind in [("a", "selected"), ("b", "summary")])
    table = pandas.read_csv("report/tables/summary.csv").set_index("method")
    assert table.loc["er", ["a/acc", "B & b/acc"]].tolist() == pytest.approx([a.acc[1], b.acc[1]])
    titles, first, second = markdown("report/tables/summary.md")
    assert titles == ["method", "a ACC", r"B \& b ACC"]
    assert (first[0], first[2]) == ("er_ed", "-") and second[2].startswith("**")
    assert r"\multicolumn{1}{c}{B \& b}" in Path("report/tables/summary.tex").read_text("utf-8")
    record = made_up(RunId.from_changes("er", {}, 0), 0, 20, 2, 4)
    Workdir("b").write_record(record.replace(status="diverged"))
    assert jaxcl.Report("a", "b", side_by_side=True).table()["b/diverged"].sum() == 1
    with pytest.raises(jaxcl.InputError, match="no figures"):
        jaxcl.Report("a", "b", side_by_side=True).figure()


def test_figures_overlay_and_lose_their_caption_and_settings():
    selected("a", [0.05, 0.05, 0.01, 0.05, 0.2])
    usual = jaxcl.Report("a").figure()
    assert len(usual.axes) == 5 and "learning_rate=0.05" in usual.axes[0].get_title("left")
    assert "seeds" in usual.get_suptitle()
    bare = {"overlay": True, "caption": False, "settings": False}
    report = jaxcl.Report("a", names={"er": "ER"}, **bare)
    for name in "accuracy", "switches":
        figure = report.figure(name)
        assert len(figure.axes) == 1 and not figure.get_suptitle()
        assert [text.get_text() for text in figure.legends[0].texts] == [
            "finetune",
            "ER",
            *FIVE[2:],
        ]
    fill(Path("b"), 1, 1, [0.01, 0.2], **SIZES)  # Here the settings are all that differs.
    figure = jaxcl.Report("b", **bare).figure()
    assert len({text.get_text() for text in figure.legends[0].texts}) == 2
    assert len({line.get_linestyle() for line in figure.axes[0].lines}) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods=err", "Did you mean 'er'"),
        ("--methods=,", "at least one method"),
        ("--methods=finetune --baseline=er", "Unknown baseline"),
        ("--name=derpp=DER++", "Unknown method to name"),
        ("--name=er=", "must be some text"),
        ("--name=er", "must be some text"),
        ("--name=er=finetune", "Give each its own name"),
        ("--columns=ACC", "Unknown column"),
        ("--side-by-side --task=1", "has no baseline, task"),
    ],
)
def test_a_wrong_choice_is_named(flags, message, capsys):
    fill(Path("a"), 2, 1, [], **SIZES)
    assert main(["report", "a", *flags.split()]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_the_latex_tables_compile(no_figures):
    if not shutil.which("pdflatex"):
        pytest.skip("There is no pdflatex on the PATH")
    selected("a", [0.05] * 5)
    fill(Path("b"), 2, 2, [], **SIZES)
    names = {"er": AWKWARD, "er_ed": "[1] {ED}", "er_clip": "*clip", "finetune": "naïve"}
    jaxcl.Report("a", names=names, bold=True).write("one")
    jaxcl.Report("a", "b", names=names | {"a": "#1"}, bold=True, side_by_side=True).write("two")
    inputs = [rf"\input{{{file.as_posix()}}}\par" for file in Path().glob("*/tables/*.tex")]
    assert len(inputs) == 6
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    Path("paper.tex").write_text("\n".join([start, *inputs, r"\end{document}"]))
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout[-2000:]


@pytest.mark.slow
@pytest.mark.parametrize("width", [1024, 1400])
def test_the_page_hides_no_column_or_row(width, no_figures):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("There is no chromium on the PATH")
    from playwright.sync_api import sync_playwright

    selected("a", [0.05] * 5)
    swept = "optimizer.momentum", "optimizer.weight_decay", "recipes.er_ed.distillation.temperature"
    edited(
        "a",
        lambda config: config["sweep"].extend(
            {"values": {path: []}, "methods": None} for path in swept
        ),
    )
    url = jaxcl.Report("a").write("a").as_uri()
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_page()
        page.set_viewport_size({"width": width, "height": 720})
        page.goto(url)
        boxes = [table.bounding_box() for table in page.locator("table:visible").all()]
        scrolls = "e => getComputedStyle(e).overflow != 'visible'"
        assert not page.evaluate(f"[...document.querySelectorAll(':has(table)')].some({scrolls})")
    assert len(boxes) == 4 and all(box["x"] + box["width"] <= width for box in boxes)
    assert boxes[0]["y"] + boxes[0]["height"] < 720
