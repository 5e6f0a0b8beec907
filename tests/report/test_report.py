import csv
import json
import shlex
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas
import pytest

import jaxcl
from jaxcl.main import main
from jaxcl.report import formats
from jaxcl.report.formats import Cell, ReportTable
from jaxcl.report.page import commands
from jaxcl.report.plot_data import colours
from jaxcl.report.report import replace_files
from jaxcl.storage.description import identity
from jaxcl.storage.trace import RunId
from jaxcl.storage.workdir import Workdir
from tests.support import TINY_FLAGS, example, run, tiny, untimed
from tools.benchmark.report import RATE, fill, made_up

FORMATS = Path(__file__).parents[1] / "formats"
SIZES = {"steps": 30, "tasks": 3, "classes": 6}
AWKWARD = "=</script><img src=x onerror=alert(1)> $a^$ 50% | b_&"


def edited(folder, change):
    file = Path(folder, "config.json")
    change(config := json.loads(file.read_text()))
    file.write_text(json.dumps(config))


def test_a_run_ends_with_a_report_that_names_its_command():
    arguments = ["run", *TINY_FLAGS[:-1], "--workdir", "a b", "--stop-after=9"]
    assert main(arguments) == 0
    assert {path.name for path in Path("a b/figures").iterdir()} == {
        f"{name}.{suffix}"
        for name in ("accuracy", "worst_case", "heat_map", "current_task")
        for suffix in ("png", "pdf")
    }
    page = Path("a b/report.html").read_text("utf-8")
    assert "er [2 unfinished]" in page and "Unfinished at step 9 of 18: er, seeds 0, 1." in page
    assert commands(jaxcl.load("a b")) == [shlex.join(["jaxcl", *arguments])]


def test_the_command_of_a_run_from_python_makes_the_same_run():
    changes = {"stream.task_classes": "1,0/2,3/4,5", "recipes.er.ema.momentum": 0.5}
    for rates in [0.05, 0.1], [0.1, 0.2]:
        results = run(tiny(changes | {"sweep": {RATE: rates}, "seeds": "0"}))
    (command,) = commands(results)
    assert main([*shlex.split(command)[1:], "--workdir=again", "--no-report"]) == 0
    assert identity(jaxcl.load("again").config) == identity(results.config)
    assert jaxcl.load("again").config["recipes"] == results.config["recipes"]
    pandas.testing.assert_frame_equal(untimed("again"), untimed("work"), rtol=1e-5)


def test_the_manuals_example():
    fill(Path("runs/example"), 2, 2, [], **SIZES)
    exec(example("reports.md"), scope := {})
    (axes,) = scope["figure"].axes
    accuracy = [scope["results"].trace("er", seed).accuracy[:, 1] for seed in (0, 1)]
    np.testing.assert_allclose(axes.lines[1].get_ydata(), 100 * np.mean(accuracy, 0), rtol=1e-5)
    assert Path("gap.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("folder", ["1/mlp", "2/sweep", "3/domains", "4/features", "5/work"])
def test_every_format_has_its_tables_and_figures(folder):
    report = jaxcl.Report(FORMATS / folder)
    assert "Unfinished at step" in str(report) and report.table().seeds.any()
    recorded = ["gradients", "logits"] * (folder == "5/work") + ["sweep"] * (folder == "2/sweep")
    for name in "accuracy", "worst_case", "switches", "heat_map", *recorded:
        assert report.figure(name).axes[0].has_data()


def test_directories_join_their_seeds_and_show_what_differs(capsys):
    fill(Path("a"), 2, 2, [], **SIZES)
    fill(Path("b"), 2, 3, [], **SIZES)
    assert jaxcl.Report("a", "b").table().equals(jaxcl.Report("b").table())
    assert "count once: 4 of them" in str(jaxcl.Report("a", "b"))
    edited("b", lambda config: config["memory"].update(size=7))
    table = jaxcl.Report("a", "b").table("differences")
    assert table[["memory.size", "pairs"]].values.tolist() == [[1000, 2], [7, 3]]
    assert jaxcl.Report("a", "b").figure("sweep").axes[0].get_xlabel() == "memory.size"
    edited("b", lambda config: config["optimizer"].update(momentum=0))
    with pytest.raises(jaxcl.InputError, match="all else being equal"):
        jaxcl.Report("a", "b").figure("sweep")
    for name in "ab":
        edited(name, lambda config, name=name: config["source_fingerprints"].update(x=name))
    assert len(set(jaxcl.Report("a", "b").table().directory)) == 2

    edited("b", lambda config: config.update(data_fingerprint="other"))
    assert main(["report", "a", "b"]) == 2 and "their data differ" in capsys.readouterr().err
    edited("b", lambda config: config["stream"].update(tasks=2))
    assert main(["report", "a", "b"]) == 2
    assert "stream.tasks is 5 in the first and 2 in the second" in capsys.readouterr().err
    assert not Path("report").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--baseline=fintune", "Did you mean 'finetune'"),
        ("--task=3", "they are 0 to 2"),
        ("--span=2-1", "in that order"),
        ("--classes=6", "Unknown class '6'"),
        ("--classes=1 --task=1", "not both"),
        ("--metrics=accuracy", "Unknown metric"),
    ],
)
def test_a_wrong_option_is_named(flags, message, capsys):
    fill(Path("a"), 1, 1, [], **SIZES)
    assert main(["report", "a", *flags.split()]) == 2 and message in capsys.readouterr().err


def test_a_report_replaces_only_an_earlier_ones_files(capsys):
    fill(Path("a"), 1, 0, [], **SIZES)
    fill(Path("b"), 1, 0, [], **SIZES)
    replace_files(Path("report"), {"figures/sweep.pdf": b"stale", "../listed.txt": b"mine"})
    for name in "figures/logits.pdf", "report.html":
        Path("report", name).write_text("mine")
    assert main(["report", "a", "b"]) == 2
    assert "report.html is not from an earlier report" in capsys.readouterr().err
    Path("report/report.html").unlink()
    assert main(["report", "a", "b"]) == main(["report", "a", "b"]) == 0
    assert "No run has saved" in Path("report/report.html").read_text("utf-8")
    assert [path.read_text() for path in Path("report/figures").iterdir()] == ["mine"]
    assert Path("listed.txt").exists()


def test_the_last_shard_reports_and_a_failure_costs_no_results(monkeypatch):
    monkeypatch.setattr(jaxcl.Report, "write", lambda *_: 1 / 0)
    run(tiny({"seeds": "5,6"}), stop_after=2)
    with warnings.catch_warnings(action="error", category=UserWarning):
        run(tiny(), shard=(0, 2), report=True)
    with pytest.warns(UserWarning, match="No report was written.*division by zero"):
        assert len(run(tiny(), shard=(1, 2), report=True).rows) == 2


def test_a_field_whose_values_are_of_several_types_is_sorted():
    fill(Path("a"), 1, 0, [], **SIZES)
    edited("a", lambda config: config["sweep"].append({"values": {"optimizer.reset": []}}))
    for value in "once", False:
        record = made_up(RunId.from_changes("finetune", {"optimizer.reset": value}, 0), 0, **SIZES)
        Workdir("a").write_record(record)
    assert jaxcl.Report("a").table()["optimizer.reset"].tolist() == [False, "once"]


def test_words_stay_words_in_each_format():
    cell = Cell(-0.01, "-1.0 [-3.0, +1.0]", {"low": -0.03, "high": 0.01})
    table = ReportTable({"a": "a_b", "d": "d"}, [{"a": AWKWARD, "d": cell}], [])
    assert list(csv.reader(formats.as_csv(table).splitlines()))[1] == [
        f"'{AWKWARD}", "-0.01", "-0.03", "0.01",
    ]  # fmt: skip
    assert formats.as_latex(table).splitlines()[2:5:2] == [
        r"a\_b & d \\",
        r"=\textless{}/script\textgreater{}\textless{}img src=x onerror=alert(1)\textgreater{} "
        r"\$a\textasciicircum{}\$ 50\% \textbar{} b\_\& & $-$1.0 [$-$3.0, +1.0] \\",
    ]
    assert formats.as_markdown(table).splitlines()[2] == (
        r"| =\</script\>\<img src=x onerror=alert(1)\> \$a^\$ 50% \| b\_\& | -1.0 [-3.0, +1.0] |"
    )


def test_ten_methods_have_ten_colours_and_the_usual_ones_keep_theirs():
    found = colours([*"abcdefg", "er", "stable", "ar1"])
    assert len(set(found.values())) == 10 and found["er"] == colours(["er"])["er"]


def test_an_interval_is_shown_in_points_with_its_signs():
    # The standard error is 0.01, and t with one degree of freedom is 12.706.
    assert str(formats.interval([-0.02, 0.0])) == "-1.0 [-13.7, +11.7]"
    assert [str(formats.interval(values)) for values in ([0.02], [])] == ["+2.0", "-"]


@pytest.mark.slow
def test_the_page_works_offline_and_toggles_a_method():
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("There is no chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    folder = Path("<b>&amp;")
    fill(folder, 2, 2, [], **SIZES)
    names = {"data": {"class_names": [AWKWARD, *"abcde"]}}
    (folder / "provenance.json").write_text(json.dumps(names))
    url = jaxcl.Report(folder, classes=[AWKWARD]).write("out").as_uri()
    faults, requests = [], []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        drawn = page.locator(".scatterlayer .trace")  # A line and its band's two edges.
        expect(drawn).to_have_count(6)
        assert page.inner_text("h1") == folder.name
        assert AWKWARD[:30] in page.locator(".ytitle").text_content()
        page.get_by_label("finetune").uncheck()
        expect(drawn).to_have_count(3)
        page.select_option("#view", "WC-ACC, %")
        name, values = page.evaluate("[chart.data[2].name, chart.data[2].y]")
    table = jaxcl.Report(folder).table()
    assert name == "er" and values[-1] == pytest.approx(100 * table.wc_acc[1], rel=1e-5)
    assert not faults and [own for own in requests if not own.startswith("data:")] == [url]
