"""Absurd values are refused before they are allocated, and large real ones are not."""

import itertools
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from jaxcl import InputError, Learner
from jaxcl.runner.job import Job
from jaxcl.utils import bounds as limits
from jaxcl.utils import machine
from tests.support import DOCS, load, prepare, tiny

BILLION = 10**9
PERMUTED = {"stream.scenario": "permuted"}
RATE = "optimizer.learning_rate"
ROW = np.arange(60_000)
MANY_ROWS = {
    "data.source": {
        "x": ROW / 2,
        "y": ROW % 6,
        "x_test": ROW[::1001] / 2 + 0.25,
        "y_test": ROW[:60] % 6,
    },
    "data.train_per_class": None,
}


@pytest.fixture(autouse=True)
def four_gigabytes(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 4 * BILLION)


def assert_refused_cheaply(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stream.epochs": BILLION}, "stream.epochs cannot be"),
        ({"recipes.er.repeats": BILLION}, "recipes.er.repeats cannot be"),
        ({"stream.first_task_epochs": 10**8}, "300,000,012 steps; the limit"),
        ({"stream.epochs": 10**4, "recipes.er.repeats": 10**4}, "900,000,000 steps; the limit"),
        ({"stream.epochs": 10**7, "methods": "joint"}, "160,000,000 steps; the limit"),
        ({"stream.epochs": 10**7, "evaluation.every": 0}, "The plan of 90,000,000 steps"),
        ({"stream.epochs": 3 * 10**6}, "27,000,000 evaluations"),
        ({"stream.epochs": 10**4, "seeds": "0-9999"}, "each of 10,000 seeds"),
        (PERMUTED | {"stream.tasks": 90_000}, "stream.tasks cannot be 90000"),
        (PERMUTED | {"stream.tasks": 20_000}, "too many to keep 120,000 accuracies"),
        (PERMUTED | {"stream.tasks": 2000} | MANY_ROWS, "2,000 copies of the data"),
        ({"stream.visits": 10**4, "stream.classes_per_task": 1}, "has 60,000 tasks"),
        ({"stream.scenario": "rotated", "stream.rotation": 1e308}, "rotation cannot be"),
        ({"stream.class_order": range(10**30)}, "over 1,000,000 items"),
        ({"seeds": ",".join(["0-599999"] * 2000)}, "over 1,000,000 runs"),
        ({"seeds": "0-9999", "sweep": {"memory.size": range(101)}}, "1,010,000 runs"),
        ({"sweep": {"memory.size": range(BILLION)}}, "over 100,000 values"),
        (
            {"sweep": dict.fromkeys(("memory.size", "stream.epochs", RATE), range(1, 51))},
            "125,000 settings",
        ),
        ({"data.image_size": 4096}, "The limit is 1,024"),
        ({RATE: 1e-300}, "range of float32"),
        ({"optimizer.weight_decay": 1e300}, "range of float32"),
        ({"model.width": 30_000}, "needs at least"),
        ({"methods": "ar1_undersample", "memory.size": BILLION}, "needs at least"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_run_is_refused(changes, message):
    assert_refused_cheaply(lambda: Job(tiny(changes)), message)


@pytest.mark.parametrize(
    ("classes", "changes", "message"),
    [
        (BILLION, {}, "classes must be a whole number from 2 to 1,000,000"),
        (6, {"memory.size": BILLION}, "Lower memory.size"),
        (6, {"stream.batch_size": BILLION}, "Lower memory.size, stream.batch_size"),
        (6, {"model.width": 30_000}, "model.width"),
        pytest.param(6, {"stream.epochs": 10**8}, "1,000,000,000 steps", marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_learner_is_refused(classes, changes, message):
    x, y, *_ = load("digits", classes=6, train_per_class=25).train
    assert_refused_cheaply(
        lambda: Learner(x[:], classes, "er", tiny(changes)).observe(x[:], y), message
    )


@pytest.mark.parametrize(
    "changes",
    [
        PERMUTED | {"stream.tasks": 1000},
        {"stream.epochs": 1000, "recipes.er.repeats": 100},
        {"seeds": "0-9999"},
        {"checkpoint.every_seconds": 1e300},
    ],
    ids=str,
)
def test_what_is_only_large_is_accepted(changes):
    assert prepare(tiny(changes)).stream.tasks == changes.get("stream.tasks", 3)


def test_seeds_without_end_are_refused():
    with pytest.raises(InputError, match="over 1,000,000 items"):
        tiny({"seeds": itertools.count()})


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_ulimit_counts_as_the_memory_there_is():
    script = "from jaxcl.utils import machine; print(machine.memory_bytes())"
    command = ["sh", "-c", 'ulimit -v 900000; exec "$@"', "-", sys.executable, "-c", script]
    assert int(subprocess.check_output(command)) == 900_000 * 1024


def test_the_manual_has_each_limit():
    section = (DOCS / "configuration.md").read_text("utf-8").split("## Limits")[1]
    listed = [int(n.replace(",", "")) for n in re.findall(r"\| ([\d,]+) \|$", section, re.M)]
    assert listed == [value for name, value in vars(limits).items() if re.fullmatch("[A-Z]+", name)]
