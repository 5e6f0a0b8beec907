import csv
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import InputError
from jaxcl.evaluation import schedule
from jaxcl.parallel.wave import Wave
from jaxcl.report.report import summary
from jaxcl.results import metrics
from tests.support import assert_same, run, tiny, traces


def test_what_a_run_leaves():
    results = run(tiny({"evaluation.ema": True}))
    stored = json.loads(Path("work/config.json").read_text())
    assert (stored["format_version"], stored["memory"]["size"], stored["seeds"]) == (7, 20, [0, 1])
    rows = list(csv.DictReader(Path("work/results.csv").read_text().splitlines()))
    measured = *metrics.NAMES, "memory_bytes", "at_chance", *metrics.COSTS
    assert list(rows[0]) == ["method", "seed", "model", "status", *measured]
    assert [tuple(row.values())[:4] for row in rows] == [
        ("er", seed, model, "done") for seed in "01" for model in ("student", "ema")
    ]
    trace = jaxcl.load("work").trace(method="er", seed=1, model="ema")
    assert float(rows[3]["val_acc"]) == results.rows[3]["val_acc"] == trace.accuracy[-1].mean()
    assert trace.step.tolist() == list(range(1, 19))
    assert trace.task.tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert np.array_equal(np.isnan(trace.accuracy), trace.task[:, None] < range(3))
    assert (trace.class_accuracy.shape, trace.loss.shape) == ((18, 6), (18,))
    provenance = json.loads(Path("work/provenance.json").read_text())
    assert provenance["data"]["fingerprint"] == stored["data_fingerprint"]
    assert provenance["commands"][0]["versions"]["numpy"] == np.__version__


def test_the_table_has_the_mean_and_sample_deviation():
    results = run(tiny())
    a, b = (100 * row["aaa"] for row in results.rows)
    assert f"{(a + b) / 2:.1f} ± {abs(a - b) / np.sqrt(2):.1f}" in summary(results)
    assert "probe of 10 rows" in summary(results) and "upper bounds" not in summary(results)


@pytest.mark.parametrize(
    ("choice", "message"),
    [({}, "2 runs"), ({"seed": 7}, r"0 runs.*\[0, 1\]"), ({"seed": 0, "model": "ema"}, "ema=true")],
)
def test_a_trace_must_be_named_exactly(choice, message):
    with pytest.raises(InputError, match=message):
        run(tiny()).trace(**choice)


@pytest.mark.parametrize(
    ("field", "value", "steps"),
    [
        ("every", 0, [6, 12, 18]),
        ("every", 5, [5, 6, 10, 12, 15, 18]),
        ("dense_steps", 1, [1, 2, 4, 6, 7, 8, 10, 12, 13, 14, 16, 18]),
    ],
)
def test_sparser_evaluation_sees_the_same_run(field, value, steps):
    dense, results = run(tiny(), "dense").trace(seed=0), run(tiny({f"evaluation.{field}": value}))
    sparse = results.trace(seed=0)
    assert sparse.step.tolist() == steps
    assert_same((sparse.loss, sparse.accuracy), (dense.loss, dense.accuracy[sparse.step - 1]))
    with open("work/results.csv") as file:
        row = next(csv.DictReader(file))
    assert [row[name] for name in ("wf10", "wf100", "wp10", "wp100")] == [""] * 4
    assert row["memory_bytes"] == str(20 * (64 + 4))
    assert "upper bounds" in summary(results)


def test_gaps_double_each_time_that_the_task_has_doubled_in_length():
    step = np.arange(1, 41)
    due = schedule.due(1, 5, step + 1000, step)
    assert step[due].tolist() == [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40]


def test_two_schedules_are_refused_also_within_a_sweep():
    with pytest.raises(InputError, match="every=5 are two schedules"):
        run(tiny({"evaluation.dense_steps": 2, "sweep": {"evaluation.every": [1, 5]}}))


def test_the_test_set_can_be_skipped_at_all_but_some_tasks_and_the_last():
    dense, results = run(tiny(), "dense").trace(seed=0), run(tiny({"evaluation.test_every": 2}))
    sparse = results.trace(seed=0)
    assert np.isnan(sparse.test_class_accuracy[0]).all() and np.isnan(results.rows[0]["forgetting"])
    assert_same(sparse.test_accuracy[1:], dense.test_accuracy[1:])


def test_64_bit_mode_changes_nothing():
    with jax.enable_x64(True):
        results = run(tiny())
    assert_same(traces(results), traces(run(tiny(), "plain")))


@pytest.mark.slow
def test_sizes_beyond_the_data_mean_all_of_it():
    huge, enough = ({"memory.size": n, "stream.batch_size": n} for n in (2**31 - 1, 150))
    assert_same(traces(run(tiny(huge))), traces(run(tiny(enough), "enough")))


def test_lack_of_memory_is_named(monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(Wave, "advance", fail)
    with pytest.raises(InputError, match=r"does not fit in memory.*9 bytes.*--device-memory"):
        run(tiny())


def test_one_run_diverges_and_its_neighbours_finish():
    rates = {"sweep": {"optimizer.learning_rate": [1e20, 0.05]}, "seeds": "0-3"}
    results = run(tiny(rates))
    assert [row["status"] for row in results.rows] == ["done"] * 4 + ["diverged"] * 4
    healthy = run(tiny(rates | {"sweep": {"optimizer.learning_rate": [0.01, 0.05]}}), "healthy")
    for ours, theirs in zip(results.rows[:4], healthy.rows[4:], strict=True):
        assert ours | {"seconds": 0} == theirs | {"seconds": 0}
    assert (
        "er,0,student,1e+20,diverged" + "," * 19 + "1360,False,,,\n"
        in Path("work/results.csv").read_text()
    )
    trace = results.trace(seed=0, where={"optimizer.learning_rate": 1e20})
    assert np.isfinite(trace.loss).tolist() == [True, False] and trace.step.tolist() == [1]
    text = summary(results)
    assert "Diverged at step 2 of 18: er, optimizer.learning_rate=1e+20, seeds 0, 1, 2, 3." in text
    assert text.splitlines()[2].split() == ["er", "1e+20", "0", "4", *"-----"]  # Seeds, diverged.


@pytest.mark.slow
def test_forward_transfer_is_the_next_domains_accuracy_above_chance():
    # With no rotation the next domain is the present one again.
    domains = {"stream.scenario": "rotated", "stream.rotation": 0, "seeds": "0"}
    assert len(run(tiny(domains), stop_after=20).trace().next_accuracy) == 1
    results = run(tiny(domains))
    trace = results.trace()
    assert trace.next_accuracy.tolist() == trace.test_accuracy[:2, 0].tolist()
    assert results.rows[0]["forward_transfer"] == pytest.approx(trace.next_accuracy.mean() - 1 / 6)
    assert np.isnan(trace.test_accuracy[0, 1]) and trace.test_class_accuracy.max() <= 1
    permuted = run(tiny({"stream.scenario": "permuted", "seeds": "0"}), "permuted").rows[0]
    assert abs(permuted["forward_transfer"]) < 0.2 < results.rows[0]["forward_transfer"]
