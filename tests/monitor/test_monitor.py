"""What a monitor takes, what it refuses, and the numbers that come out."""

import csv
import itertools
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from jaxcl.errors import InputError
from jaxcl.monitor import directory, journal
from jaxcl.results import metrics
from tests.monitor.support import (
    LENGTH,
    PROBE,
    STEPS,
    TASKS,
    TEST,
    assert_same,
    example,
    logits,
    loop,
    record,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def accuracy(labels, step, classes):
    return (logits(labels, step).argmax(1) == labels)[np.isin(labels, classes)].mean()


def largest_drop(series, window):
    pairs = itertools.combinations(range(len(series)), 2)
    return max(0, *(series[p] - series[q] for p, q in pairs if q - p < window))


def csv_rows(folder="work"):
    return list(csv.DictReader(Path(folder, "results.csv").read_text().splitlines()))


def test_the_metrics_are_those_of_a_plain_calculation():
    record()
    steps, ends = range(1, STEPS + 1), [12, 24, 36]
    # Each task's accuracy, from its own first step on.
    a = [[accuracy(PROBE, n, task) for n in steps[LENGTH * i :]] for i, task in enumerate(TASKS)]
    minima = [min(series[LENGTH:]) for series in a[:-1]]
    final = [accuracy(TEST, STEPS, task) for task in TASKS]
    so_far = [[accuracy(PROBE, n, t) for t in TASKS[: (n - 1) // LENGTH + 1]] for n in steps]
    by_class = [min(accuracy(PROBE, n, c) for n in steps[ends[c // 2] :]) for c in range(4)]
    expected = {
        "acc": final,
        "class_acc": [accuracy(TEST, STEPS, c) for c in range(6)],
        "val_acc": [series[-1] for series in a],
        "plasticity": [series[:LENGTH] for series in a],
        "min_acc": minima,
        "wc_acc": [*minima, a[-1][-1]],
        "class_min_acc": by_class,
        "class_min_acc_inclusive": [
            min(accuracy(PROBE, n, c) for n in steps[LENGTH * (c // 2) :]) for c in range(6)
        ],
        "aaa": list(map(np.mean, so_far)),
        "forgetting": [accuracy(TEST, ends[i], TASKS[i]) - final[i] for i in range(2)],
        **{f"wf{n}": [largest_drop(series, n) for series in a] for n in (10, 100)},
        **{f"wp{n}": [largest_drop(-np.array(series), n) for series in a] for n in (10, 100)},
    }
    (row,), (written,) = jaxcl.load("work").rows, csv_rows()
    assert (row["status"], row["model"]) == ("done", "student")
    for name, values in expected.items():
        assert float(written[name]) == row[name] == pytest.approx(np.mean(values), abs=1e-12), name


@pytest.mark.parametrize("every", [1, 3])
def test_a_run_too_long_for_one_file_has_the_same_trace_and_metrics(monkeypatch, every):
    def long_run(folder):
        with jaxcl.Monitor(folder, PROBE, every=every) as monitor:
            for task in [*TASKS, [0, 5]]:
                monitor.start_task(task)
                for _ in range(90):
                    monitor.record(logits(PROBE, monitor.step) if monitor.due else None)
                monitor.end_task(TEST, logits(TEST, monitor.step))
        return jaxcl.load(folder).trace(), [float(csv_rows(folder)[0][n] or "nan") for n in names]

    names = metrics.NAMES
    whole, expected = long_run("whole")
    monkeypatch.setattr(journal, "_PART_STEPS", 50)
    monkeypatch.setattr(journal, "_ONE_FILE_ACCURACIES", 0)
    monkeypatch.setattr(directory, "_BLOCK_ACCURACIES", 70)
    pieced, found = long_run("work")
    assert_same(pieced, whole)
    np.testing.assert_equal(found, expected)
    parts = sorted(Path("work/traces/mine/seed-0.parts").iterdir())
    assert len(parts) == 7 and len(np.load("work/traces/mine/seed-0.npz")["loss"]) == 10
    parts[0].unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        jaxcl.load("work")


def test_a_long_run_gets_its_row_without_all_its_accuracies_in_memory(monkeypatch):
    labels = np.arange(1000)
    for seed in 10, 9:
        with jaxcl.Monitor("work", labels, seed=seed) as monitor:
            monitor.record(labels)
    monkeypatch.setattr(journal, "_PART_COUNTS", 2**16)
    monkeypatch.setattr(journal, "_ONE_FILE_ACCURACIES", 0)
    random = np.random.default_rng(0)
    monitor = jaxcl.Monitor("work", labels)
    for task in np.split(labels, 20):
        monitor.start_task(task)
        for _ in range(100):
            monitor.record(labels * (random.random(1000) < 0.9))
    tracemalloc.start()
    monitor.close()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * monitor.step * len(labels) / 3
    assert [row["seed"] for row in csv_rows()] == ["0", "9", "10"]
    written = {name: float(csv_rows()[0][name] or "nan") for name in metrics.NAMES}
    np.testing.assert_equal(written, metrics.compute([jaxcl.load("work").trace(seed=0)]))


@pytest.mark.parametrize(
    "names",
    [
        np.array([10, 20, 30, 40, 50, 60]),
        np.arange(1, 7),
        np.arange(-3, 3),
        np.arange(6.0),
        np.array([10**30 + i for i in range(6)]),
        np.array(list("abcdef"), object),
    ],
    ids=["sparse", "from one", "negative", "floats", "huge", "names"],
)
@pytest.mark.parametrize("as_labels", [False, True])
def test_labels_are_any_whole_numbers_or_names(names, as_labels):
    with jaxcl.Monitor("work", names[PROBE]) as monitor:
        for task in TASKS:
            monitor.start_task(set(names[task]))
            scores = logits(PROBE, 1)
            monitor.record(names[scores.argmax(1)] if as_labels else scores)
    found = jaxcl.load("work").trace().class_accuracy[-1]
    assert found.tolist() == [accuracy(PROBE, 1, c) for c in range(6)]


def test_columns_may_be_in_any_order_or_grow_or_be_more_than_the_classes():
    with jaxcl.Monitor("named", ["cat", "dog"], classes=["dog", "cat", "fox"]) as monitor:
        for predictions in [[0, 1, 0], [1, 0, 2]], ["fox", "dog"]:
            monitor.record(predictions)
    assert jaxcl.load("named").trace().class_accuracy.tolist() == [[1, 0], [0, 1]]
    with jaxcl.Monitor("growing", [1, 2, 3]) as monitor:
        for label, width in (1, 2), (2, 3), (3, 9):
            monitor.start_task(label)
            monitor.record(np.eye(9)[[1, 2, 8], :width])
    assert jaxcl.load("growing").trace().accuracy[-1].tolist() == [1, 1, 0]


def test_jax_arrays_are_taken():
    with jaxcl.Monitor("work", jnp.asarray(PROBE)) as monitor:
        monitor.record(jnp.asarray(np.eye(6)[PROBE], jnp.bfloat16), jnp.bfloat16(0.5))
    trace = jaxcl.load("work").trace()
    assert (trace.accuracy.tolist(), trace.loss.tolist()) == ([[1]], [0.5])


def test_domains_are_scored_apart():
    labels, domains = [0, 1, 0, 1, 1], ["day", "day", "night", "night", "night"]
    with jaxcl.Monitor("work", labels, probe_domains=domains) as monitor:
        for domain in "night", "day":
            monitor.start_task(domains=domain)
            monitor.record([0, 0, 1, 1, 1])
        with pytest.raises(InputError, match="test_domains"):
            monitor.end_task(labels, labels)
        monitor.end_task(labels, [0, 1, 1, 0, 1], test_domains=domains)
    trace = jaxcl.load("work").trace()
    np.testing.assert_equal(trace.accuracy, [[2 / 3, np.nan], [2 / 3, 1 / 2]])
    np.testing.assert_equal(trace.class_accuracy, [[0, 1], [1 / 2, 2 / 3]])
    np.testing.assert_equal(trace.test_accuracy, [[np.nan, np.nan], [1 / 3, 1]])


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every": 5}, [5, 10, 12, 15, 20, 24]),
        ({"every": 0}, [12, 24]),
        ({"dense_steps": 2}, [1, 2, 4, 8, 12, 13, 14, 16, 20, 24]),
    ],
)
def test_a_schedule_says_which_steps_it_wants(options, steps):
    with jaxcl.Monitor("work", PROBE, **options) as monitor:
        for task in TASKS[:2]:
            monitor.start_task(task)
            for _ in range(LENGTH):
                monitor.record(PROBE if monitor.due else None, 1.0)
            monitor.end_task(probe_predictions=PROBE)
    trace = jaxcl.load("work").trace()
    assert trace.step.tolist() == steps and len(trace.loss) == 24


def test_a_task_needs_an_evaluation_and_should_end_with_one():
    monitor = jaxcl.Monitor("work", PROBE)
    for predictions in PROBE, None:
        monitor.record(predictions)
    with pytest.warns(UserWarning, match="last update was not evaluated"):
        monitor.start_task([0])
    monitor.record(None)
    with pytest.raises(InputError, match="No update of task 1 was evaluated"):
        monitor.start_task([1])
    with pytest.warns(UserWarning, match="stays unfinished"):
        monitor.close()
    assert not jaxcl.load("work").rows


def test_a_wrong_call_names_its_cause_and_changes_nothing():
    wrong = {
        r"shape \(43,\), for 44 rows": lambda m: m.record(PROBE[1:]),
        r"shape \(6, 44\)": lambda m: m.record(logits(PROBE, 0).T),
        r"shape \(44, 6, 1\)": lambda m: m.record(logits(PROBE, 0)[..., None]),
        "no column for the class 1": lambda m: m.record(PROBE[:, None]),
        "class 7, which no task has brought": lambda m: m.record(np.full(44, 7)),
        "class '0', which no task": lambda m: m.record(PROBE.astype(str)),
        "whole numbers or all names": lambda m: m.record(PROBE + 0.5),
        "cannot be read": lambda m: m.record([[1], [1, 2]]),
        "loss must be one number": lambda m: m.record(PROBE, [1.0, 2.0]),
        "class 9, of which the probe has no row": lambda m: m.start_task([4, 9]),
        "only if the Monitor was given probe_domains": lambda m: m.start_task(domains=0),
        "test_labels has the class 6": lambda m: m.end_task(TEST + 1, TEST),
        "both test_labels and": lambda m: m.end_task(TEST),
        "no row of task 0": lambda m: m.end_task(TEST[7:], TEST[7:]),
        "must stay the same": lambda m: m.end_task(TEST[1:], TEST[1:]),
        "probe_predictions has the shape": lambda m: m.end_task(TEST, TEST, probe_predictions=[0]),
    }
    with jaxcl.Monitor("work", PROBE) as monitor:
        loop(monitor, until=17)
        for cause, call in wrong.items():
            with pytest.raises(InputError, match=cause):
                call(monitor)
        for step in range(18, 25):
            monitor.record(logits(PROBE, step), 1 / step)
        monitor.end_task(TEST, logits(TEST, 24))
        with pytest.raises(InputError, match="Call start_task"):
            monitor.record(PROBE)
        loop(monitor)
    with pytest.raises(InputError, match="is closed"):
        monitor.record(PROBE)
    assert_same(jaxcl.load("work").trace(), record("plain"))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "My method"},
        {"seed": -1},
        {"every": 0.5},
        {"every": 2, "dense_steps": 2},
        {"resume_at": True},
        {"classes": [0, 1]},
        {"probe_domains": [0]},
        {"probe_labels": []},
        {"probe_labels": [0, None]},
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_before_anything_is_written(options):
    with pytest.raises(InputError):
        jaxcl.Monitor("work", **{"probe_labels": PROBE} | options)
    assert not Path("work").exists()


def test_a_run_that_ends_on_nan_has_diverged_and_one_that_recovers_has_not():
    good, bad = np.eye(6)[PROBE], np.full((44, 6), np.nan)
    runs = [(bad, 1.0), (good, 1.0)], [(good, 1.0), (bad, None)], [(good, np.inf)]
    for seed, updates in enumerate(runs):
        with jaxcl.Monitor("work", PROBE, seed=seed) as monitor:
            for update in updates:
                monitor.record(*update)
    assert [row["status"] for row in csv_rows()] == ["done", "diverged", "diverged"]
    assert jaxcl.load("work").trace(seed=0).accuracy.tolist() == [[0], [1]]


def test_tensorboard_gets_each_step_once(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr(journal, "_PART_STEPS", 6)
    trace = record(tensorboard="logs")
    events = EventAccumulator("logs/work/mine/seed-0").Reload()
    for name, steps, values in [
        ("loss", trace.step, trace.loss),
        ("student_probe/task_1", trace.step[LENGTH:], trace.accuracy[LENGTH:, 1]),
        ("student_test/task_0", trace.task_end, trace.test_accuracy[:, 0]),
    ]:
        assert [event.step for event in events.Scalars(name)] == steps.tolist()
        assert [event.value for event in events.Scalars(name)] == pytest.approx(values)


def test_recording_and_loading_import_neither_jax_nor_pytorch():
    code = """
import sys, jaxcl
from tests.monitor.support import record
record(tensorboard="logs")
assert jaxcl.load("work").rows and jaxcl.AvalanchePlugin
assert not {"jax", "jaxlib", "flax", "torch", "avalanche"} & set(sys.modules)
"""
    root = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})"
    subprocess.run([sys.executable, "-c", root + code], check=True)


def test_the_flax_example():
    exec(example("Flax"), {})
    trace = jaxcl.load("runs/flax").trace()
    assert trace.task_end.tolist() == [30, 60] and trace.accuracy[-1, 1] > 0.7
