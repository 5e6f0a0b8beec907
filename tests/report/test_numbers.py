"""Curves and tables, against loops written from the manual's words and worked examples."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxcl
from jaxcl.report import curves
from jaxcl.report.curves import Band
from jaxcl.storage.trace import RunId
from jaxcl.storage.workdir import Workdir
from tools.benchmark.report import RATE, fill, made_up

SIZES = {"steps": 60, "tasks": 3, "classes": 6}


def test_a_worked_dip():
    """Task 0 stands at 0.9, falls to 0.4 and comes back. Then the mean of two falls for good."""
    first = [0.5, 0.9, 0.6, 0.4, 0.84, 0.86, 0.8, 0.6, 0.5]
    second = [np.nan, np.nan, 0, 0, 0, 0, 1.0, 0.8, 0.9]
    record = made_up(RunId.from_changes("er", {}, 0), 0, 9, 3, 3).replace(
        task_end=np.array([2, 7, 9])
    )
    found = curves.measure_switches(record, np.transpose([first, second, np.zeros(9)]))
    np.testing.assert_allclose(found[:3], [[0.5, 0.2], [0.1, 0.2], [4, np.nan]])
    np.testing.assert_array_equal(found.close_up[0], [np.nan] * 8 + first[:7])

    seen = [1, 4, 6, 8]  # Evaluated more rarely, the bottom is missed.
    sparse = curves.measure_switches(
        record.replace(step=record.step[seen]), np.transpose([first] * 3)[seen]
    )
    np.testing.assert_allclose(sparse.depth, [0.1, 0.3])
    np.testing.assert_allclose(sparse.close_up[0][9:13], [0.9, 0.88, 0.86, 0.84])
    rising = curves.measure_switches(record, np.linspace([0] * 3, [1] * 3, 9))
    np.testing.assert_array_equal([rising.depth, rising.recovery], [[0, 0], [np.nan] * 2])


def test_what_was_not_measured_is_not_drawn(tmp_path):
    fill(tmp_path, 1, 0, [], **SIZES)
    record = made_up(RunId.from_changes("finetune", {}, 0), 0, **SIZES)
    ends = record.replace(step=record.task_end, probe_correct=record.probe_correct[19::20])
    Workdir(tmp_path).write_record(ends)
    with pytest.raises(jaxcl.InputError, match="with evaluations within it"):
        jaxcl.Report(tmp_path).figure("switches")


def test_the_curves_are_the_mean_of_the_traces_and_end_at_the_metrics(tmp_path):
    fill(tmp_path, 1, 3, [], **SIZES)
    results, report = jaxcl.load(tmp_path), jaxcl.Report(tmp_path, classes=[0, "3"])
    (line,), traces = report._plot.lines, [results.trace(seed=seed) for seed in range(3)]
    worst = [
        [
            np.mean([a[n, k], *(a[: n + 1][trace.task[: n + 1] > i, i].min() for i in range(k))])
            for n, k in enumerate(trace.task)
        ]
        for trace, a in ((trace, trace.accuracy) for trace in traces)
    ]
    assert line.worst_case.mean[-1] == pytest.approx(100 * results.to_pandas().wc_acc.mean())
    assert line.average.mean.mean() == pytest.approx(100 * results.to_pandas().aaa.mean())
    for band, unit, expected in [
        (line.worst_case, 100, worst),
        (line.tasks, 100, [trace.accuracy for trace in traces]),
        (
            report._plot.followed(line),
            100,
            [np.nanmean(t.class_accuracy[:, [0, 3]], 1) for t in traces],
        ),
        (line.scalar("stability_norm"), 1, [trace.scalars["stability_norm"] for trace in traces]),
    ]:
        np.testing.assert_allclose(band.mean / unit, np.mean(expected, 0), atol=1e-6)
        np.testing.assert_allclose(band.deviation / unit, np.std(expected, 0, ddof=1), atol=1e-6)
    around = [(t.accuracy[10:40, 0] + t.accuracy[30:60, :2].mean(1)) / 2 for t in traces]
    close_up = report._plot.close_up(line)
    assert close_up.time.tolist() == list(range(-9, 21))
    np.testing.assert_allclose(close_up.mean, 100 * np.mean(around, 0))


def test_seeds_whose_tasks_differ_in_length_meet_at_the_switches():
    one = made_up(RunId.from_changes("er", {}, 0), 0, 6, 2, 2)
    records = [one.replace(task_end=np.array([end, 6])) for end in (2, 4)]
    band = curves.band(records, lambda record: record.step)
    np.testing.assert_allclose(band.time, np.arange(1, 9) / 4)
    np.testing.assert_allclose(
        2 * band.mean, np.add([1, 1, 2, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 5, 6, 6])
    )


@given(st.integers(1, 3000), st.integers(30, 200), st.data())
def test_thinning_keeps_every_dip(length, points, data):
    mean, dips = np.random.default_rng(0).uniform(0.5, 1, length), np.arange(0, length, 301)
    dips = (dips + data.draw(st.integers(0, 300)))[:-1]
    mean[dips] = 0.1
    curve = Band(np.arange(length) + 1.0, mean, np.zeros(length))
    thin = curves.thin(curve, points)
    assert len(thin.time) <= points + 2 and set(dips + 1) <= set(thin.time)
    assert (thin.mean.min(), thin.mean.max(), thin.mean[-1]) == (mean.min(), mean.max(), mean[-1])
    columns = Band(curve.time, mean[:, None], mean[:, None])
    assert curves.pool_minima(columns, np.linspace(0, length, points)).min() == pytest.approx(
        mean.min()
    )
    coarse, lowest = curves.by_task(curve._replace(time=curve.time / 50), np.fmin)
    assert lowest.tolist() == [mean[i : i + 50].min() for i in range(0, length, 50)]
    assert coarse.mean[0] == pytest.approx(mean[:50].mean())


def test_differences_are_paired_by_seed_and_setting_and_leave_failed_runs_out(tmp_path):
    fill(tmp_path, 2, 5, [0.01, 0.2], **SIZES)
    for seed, status in (1, "diverged"), (3, "unfinished"):
        record = made_up(RunId.from_changes("er", {RATE: 0.2}, seed), 0, **SIZES)
        Workdir(tmp_path).write_record(record.replace(status=status))
    report, runs = jaxcl.Report(tmp_path, baseline="finetune"), jaxcl.load(tmp_path).to_pandas()
    wc_acc = runs[runs[RATE] == 0.2].pivot(index="seed", columns="method", values="wc_acc").dropna()
    interval = scipy.stats.ttest_rel(wc_acc.er, wc_acc.finetune).confidence_interval()
    row = report.table("differences").iloc[1]
    assert (row.method, row[RATE], row.pairs) == ("er", 0.2, 3)
    assert (row.wc_acc_low, row.wc_acc_high) == pytest.approx(tuple(interval))
    row = report.table().iloc[3]
    assert (row.seeds, row.diverged, row.unfinished) == (3, 1, 1)
    assert (row.wc_acc, row.wc_acc_std) == pytest.approx((wc_acc.er.mean(), wc_acc.er.std()))
    assert (
        report._plot.lines[3].label == "er [less 1 diverged, less 1 unfinished], learning_rate=0.2"
    )
    drawn = report.figure("sweep").axes[1].containers[1].lines[0].get_xydata()
    np.testing.assert_allclose(drawn.astype(float)[1], [0.2, 100 * wc_acc.er.mean()])
    each, overall = report.table("switches"), report.table("dips")
    assert overall.depth[3] == pytest.approx(each.depth[6:].mean()) and each.seeds[7] == 3
