"""Random sweeps and selections, whose every table, note and curve is recomputed from the traces.

Only the training is replaced. Its stand-in draws a run's counts from the hyperparameters that the
engine would have been given, and keeps those as the truth that the report is held to.
"""

import itertools
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
import scipy.stats

import jaxcl
from jaxcl.config import Axis
from jaxcl.runner.loop import Trainer
from jaxcl.storage.workdir import Workdir
from tests.report.test_options import markdown
from tests.support import run, tiny

RATE = "optimizer.learning_rate"
OWN_RATE = f"recipes.steady.{RATE}"
WEIGHT = "recipes.er_ed.distillation.weight"
RATES = 0.003, 0.01, 0.02, 0.05, 0.1  # With steady's own, mkd's here, and the experiment's.
METHODS = "er", "er_ed", "steady", "mkd"
FRESH = 1000, 1001


@pytest.fixture
def trained(monkeypatch):
    """Each run's record, by directory, method, rate, distillation weight and seed."""
    truth = {}

    def train(self, groups, remaining):
        folder = self._job.workdir.path
        for id, empty in remaining.items():
            spec = self._job.sweep.experiment(id).spec
            weight = spec.method.parts[-1].weight if id.method == "er_ed" else None
            key = folder.name, id.method, spec.optimizer.learning_rate, weight, id.seed
            assert key not in truth, "A run was trained twice."
            random = np.random.default_rng(list(repr(key).encode()))
            step = np.arange(1, empty.task_end[-1] + 1)
            shape = len(step), 1, len(empty.probe_size)
            truth[key] = empty.replace(
                status="done",
                step=step,
                loss=random.random(len(step)),
                probe_correct=random.integers(2, empty.probe_size + 1, shape),
                test_correct=random.integers(0, empty.test_size + 1, (3, *shape[1:])),
            )
            Workdir(folder).write_record(truth[key])

    monkeypatch.setattr(Trainer, "train", train)
    return truth


def by_task(counts, size):
    """[lines, tasks] The stream's three tasks have two classes each."""
    return counts[:, 0].reshape(-1, 3, 2).sum(2) / size.reshape(3, 2).sum(1)


def measured(record):
    a = by_task(record.probe_correct, record.probe_size)
    ends = record.task_end
    lowest = [a[ends[i] :, i].min() for i in (0, 1)]
    old = [a[ends[i] - 1 : ends[i + 1], : i + 1].mean(1) for i in (0, 1)]
    return {
        "acc": by_task(record.test_correct, record.test_size)[-1].mean(),
        "val_acc": a[-1].mean(),
        "min_acc": np.mean(lowest),
        "wc_acc": np.mean([*lowest, a[-1, -1]]),
        "depth": np.mean([curve[0] - curve.min() for curve in old]),
        "first_task": a[:, 0],
    }


def random_sweep(random, style):
    """Return axes, and the rates and weights that they should give each method."""
    shared, own = (random.choice(RATES, 3, replace=False).tolist() for _ in range(2))
    axes = {
        "shared": [Axis({RATE: shared})],
        "limited": [Axis({RATE: shared}, methods=["er", "er_ed"]), Axis({OWN_RATE: own})],
        "both": [Axis({OWN_RATE: own}), Axis({RATE: shared})],
    }[style]
    rates = dict.fromkeys(METHODS, shared)
    rates["steady"] = shared if style == "shared" else own
    rates["mkd"] = [0.02] if style == "limited" else shared
    grids = {m: list(itertools.product(rates[m], [None])) for m in METHODS}
    grids["er_ed"] = list(itertools.product(shared, [0.5, 1.0]))
    return [*axes, Axis({WEIGHT: (0.5, 1.0)})], grids


def config(changes):
    return tiny({"methods": METHODS, f"recipes.mkd.{RATE}": 0.02} | changes)


def values(trained, key, name, seeds=FRESH):
    return np.array([measured(trained[*key, seed])[name] for seed in seeds])


def select(trained, folder, random, style, changes=None):
    """Run one command. Return the key and the score of each method's best setting."""
    axes, grids = random_sweep(random, style)
    metric = str(random.choice(["val_acc", "wc_acc"]))
    run(config({"sweep": axes} | (changes or {})), folder, select=metric)
    chosen = {}
    for method, grid in grids.items():
        keys = [(folder, method, *point) for point in grid]
        scores = [values(trained, key, metric, (0, 1)).mean() for key in keys]
        # Counts are whole numbers, so settings can tie up to rounding.
        stored = jaxcl.load(folder).config["selected"][method]["setting"]
        key = folder, method, stored[RATE], stored.get(WEIGHT)
        assert scores[keys.index(key)] == pytest.approx(max(scores))
        chosen[key] = f"({metric} {100 * scores[keys.index(key)]:.1f})"
    return chosen


def check_tables(report, trained, chosen):
    tables = [report.table(name) for name in ("selected", "differences", "dips")]
    selected, differences, dips = (table.query("stage == 'selected'") for table in tables)
    assert selected[["method", RATE]].values.tolist() == [list(key[1:3]) for key in chosen]
    for name, table in ("acc", selected), ("min_acc", selected), ("depth", dips):
        expected = [values(trained, key, name) for key in chosen]
        np.testing.assert_allclose(table[name], np.mean(expected, 1))
        np.testing.assert_allclose(table[f"{name}_std"], np.std(expected, 1, ddof=1), atol=1e-12)
    bases = {key[0]: key for key in chosen if key[1] == "er"}
    others = [key for key in chosen if key[1] != "er"]
    for key, row in zip(others, differences.itertuples(), strict=True):
        ours, theirs = (values(trained, each, "acc") for each in (key, bases[key[0]]))
        interval = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
        assert (row.method, row.pairs) == (key[1], 2)
        assert (row.acc, row.acc_low) == pytest.approx(((ours - theirs).mean(), interval.low))


def check_curves(report, trained, chosen):
    figure = report.figure("accuracy")
    drawn = [line.get_ydata() for ax in figure.axes for line in ax.lines]
    curves = [y for y in drawn if len(y) > 2][: len(chosen)]
    expected = [100 * values(trained, key, "first_task").mean(0) for key in chosen]
    np.testing.assert_allclose(curves, expected, rtol=1e-5)
    assert "on fresh seeds" in figure.get_suptitle()


def check_files(report, trained, chosen, monkeypatch):
    monkeypatch.setattr("jaxcl.report.figures.FIGURES", {})
    page = report.write("out").read_text("utf-8").replace("\u00a0", " ")
    latex = Path("out/tables/selected.tex").read_text("utf-8").replace(r"$\pm$", "±")
    texts = page, latex, Path("out/tables/selected.md").read_text("utf-8"), str(report)
    for (key, score), text in itertools.product(chosen.items(), texts):
        acc = 100 * values(trained, key, "acc")
        assert f"{acc.mean():.1f} ± {acc.std(ddof=1):.1f}" in text
        (note,) = set(re.findall(rf"\s{key[1]}: ([^\n<]*?{re.escape(score)})", text))
        assert re.findall(r"learning_rate=([\d.]+)", note) == [str(key[2])]
        assert re.findall(r"weight=([\d.]+)", note) == ([str(key[3])] if key[3] else [])
    for method in "steady", "mkd":
        (alone,) = re.findall(rf"For {method} alone: (.*)\.", str(report))
        rates = {key[2] for key in trained if key[1] == method}
        said = re.findall(rf"{RATE}=([\d.]+)", alone)
        assert said == ([str(*rates)] if len(rates) == 1 else [])
    assert len(markdown("out/tables/differences.md")) == len(chosen)  # Titles, and no `er`.
    assert len(markdown("out/tables/dips.md")) == 1 + len(chosen)


def check_tuning(report, trained, chosen):
    table = report.table("summary").query("stage == 'sweep'")
    tuned = {key[:-1] for key in trained if key[-1] == 0}
    assert len(table) == len(tuned)
    for _, row in table.iterrows():
        key = "a", row.method, row[RATE], row[WEIGHT] if row.method == "er_ed" else None
        assert row.acc == pytest.approx(values(trained, key, "acc", (0, 1)).mean())
    panel = next(ax for ax in report.figure("sweep").axes if ax.get_xlabel() == RATE)
    expected = []
    for _, method, _, weight in chosen:
        keys = sorted(key for key in tuned if (key[1], key[3]) == (method, weight))
        points = [(key[2], 100 * values(trained, key, "acc", (0, 1)).mean()) for key in keys]
        expected += [points] if len(points) > 1 else []
    for bars, points in zip(panel.containers, expected, strict=True):
        np.testing.assert_allclose(bars.lines[0].get_xydata().astype(float), points)


@pytest.mark.parametrize(
    ("seed", "styles"),
    list(enumerate(["shared", "limited", "both", "limited,shared", "shared,limited", "both,both"])),
)
def test_all_that_is_reported_is_of_the_latest_choice(seed, styles, trained, monkeypatch):
    random = np.random.default_rng(seed)
    for style in styles.split(","):
        chosen = select(trained, "a", random, style)
    rows = pandas.read_csv("a/results.csv").query("stage == 'selected'")
    assert rows[["method", RATE, "seed"]].values.tolist() == [
        [*key[1:3], seed] for key in chosen for seed in FRESH
    ]
    report = jaxcl.Report("a")
    check_tables(report, trained, chosen)
    check_curves(report, trained, chosen)
    check_tuning(report, trained, chosen)
    check_files(report, trained, chosen, monkeypatch)


@pytest.mark.slow
def test_each_directory_has_its_own_choice_and_baseline(trained):
    random = np.random.default_rng(0)
    chosen = select(trained, "a", random, "limited")
    chosen |= select(trained, "b", random, "shared", {"memory.size": 30})
    report = jaxcl.Report("a", "b")
    check_tables(report, trained, chosen)
    check_curves(report, trained, chosen)
    beside = jaxcl.Report("a", "b", side_by_side=True).table().set_index("method")
    for key, score in chosen.items():
        assert beside[f"{key[0]}/acc"][key[1]] == pytest.approx(values(trained, key, "acc").mean())
        assert re.search(rf"{key[0]}: {key[1]}: {RATE}={key[2]}.* {re.escape(score)}", str(report))


def test_a_method_that_was_not_selected_is_never_paired_with_the_tuning(trained, monkeypatch):
    select(trained, "a", np.random.default_rng(0), "limited")
    run(tiny({"methods": "finetune", "sweep": {RATE: RATES[:4]}}), "a")
    report = jaxcl.Report("a")
    assert "not selected: finetune" in report.figure().get_suptitle()
    assert "Not selected, and so not on fresh seeds: finetune." in str(report)
    assert "same setting and stage: finetune." in str(report)
    monkeypatch.setattr("jaxcl.report.figures.FIGURES", {})
    report.write("out")
    rows = markdown("out/tables/differences.md")[1:]
    assert [row[0] for row in rows] == ["er_ed", "steady (ema)", "mkd"]


def test_the_tuning_never_stands_in_for_reruns_that_have_not_started(trained):
    select(trained, "a", np.random.default_rng(0), "limited")
    for file in Path("a/traces/steady").rglob("seed-100?.npz"):
        file.unlink()
    report = jaxcl.Report("a")
    assert report.table("selected").method.tolist() == ["er", "er_ed", "mkd"]
    assert "Nothing saved yet: 2 runs of steady." in str(report)


def test_a_stored_run_keeps_its_own_rate_when_the_shared_one_is_swept(trained):
    run(tiny({"methods": "steady"}), "a")
    results = run(tiny({"methods": "steady", "sweep": {RATE: [0.05, 0.1]}}), "a")
    assert [row[RATE] for row in results.rows] == [0.01, 0.01, 0.05, 0.05, 0.1, 0.1]
    for row in results.rows:
        truth = trained["a", "steady", row[RATE], None, row["seed"]]
        assert row["acc"] == pytest.approx(measured(truth)["acc"])


def test_a_better_setting_that_the_latest_grid_left_out_is_named(trained):
    changes = {"methods": "steady"}
    first = run(tiny(changes | {"sweep": {RATE: RATES}}), "a", select="val_acc")
    best = first.config["selected"]["steady"]["setting"][RATE]
    assert "better" not in str(jaxcl.Report("a"))
    others = [rate for rate in RATES if rate != best]
    run(tiny(changes | {"sweep": {RATE: others}}), "a", select="val_acc")
    assert f"steady's {RATE}={best} has a better val_acc" in str(jaxcl.Report("a"))
    again = run(tiny(changes | {"sweep": {RATE: RATES}}), "a", select="val_acc")
    assert again.config["selected"] == first.config["selected"]
    assert "better" not in str(jaxcl.Report("a"))


def test_a_field_that_is_swept_under_two_paths_has_one_column(trained, monkeypatch):
    axes = [Axis({RATE: RATES[:2]}), Axis({OWN_RATE: RATES[2:4]})]
    run(tiny({"methods": "er,steady", "sweep": axes}), "a")
    report = jaxcl.Report("a")
    monkeypatch.setattr("jaxcl.report.figures.FIGURES", {})
    report.write("out")
    titles, *rows = markdown("out/tables/summary.md")
    assert titles[:3] == ["method", RATE, "seeds"]
    assert tuple(float(row[1]) for row in rows) == RATES[:4]


def test_a_method_that_only_one_directory_selected_is_told_apart(trained):
    run(tiny({"methods": "er", "sweep": {RATE: RATES[:2]}}), "a", select="val_acc")
    run(tiny({"methods": "er", "memory.size": 30}), "b")
    report = jaxcl.Report("a", "b")
    assert "b: Not selected, and so not on fresh seeds: er." in str(report)
    assert "memory.size=30" in report.figure().get_suptitle()


def test_a_selection_of_format_2_keeps_its_reruns():
    report = jaxcl.Report(Path(__file__).parents[1] / "formats/2/sweep", methods="er_ed")
    rows = report.table("selected")[["model", RATE, "stage"]].values.tolist()
    assert rows == [["student", 0.05, "selected"], ["ema", 0.05, "selected"]]


def test_directories_that_differ_in_a_methods_own_rate_name_it(trained):
    run(tiny({"methods": "steady"}), "a")
    run(tiny({"methods": "steady", OWN_RATE: 0.003}), "b")
    assert jaxcl.Report("a", "b").table()[OWN_RATE].tolist() == [0.01, 0.003]
