import collections
import csv
import math
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import InputError
from jaxcl.config import Axis
from jaxcl.config.checks import validate
from jaxcl.main import main
from jaxcl.methods import CrossEntropy, Method, Part
from jaxcl.parallel import planning
from jaxcl.parallel.wave import Wave
from jaxcl.prepare.experiment import build_run
from jaxcl.prepare.sweep import Sweep
from jaxcl.report.report import summary
from jaxcl.results import metrics
from jaxcl.runner.job import Job
from jaxcl.utils.pytree import size_in_bytes
from tests.support import (
    TINY_FLAGS,
    assert_matches_numpy,
    assert_same,
    files,
    prepare,
    run,
    tiny,
    traces,
    untimed,
)

RATE, WEIGHT = "optimizer.learning_rate", "recipes.er_ed.distillation.weight"


@pytest.fixture
def waves(monkeypatch):
    """The runs of each wave that is trained."""
    started, init = [], Wave.__init__

    def noting(wave, *args):
        init(wave, *args)
        started.append([record.id for record in wave.records])

    monkeypatch.setattr(Wave, "__init__", noting)
    return started


@pytest.mark.slow
def test_a_run_in_a_sweep_is_that_run_alone(waves):
    grid = {RATE: [0.01, 0.1], WEIGHT: [0.5, 2], "memory.size": [10, 20]}
    results = run(tiny({"methods": "er_ed", "sweep": grid}))
    assert [len(wave) for wave in waves] == [8, 8]
    losses = set()
    for i, row in enumerate(results.rows):
        where = {path: row[path] for path in grid}
        inside = results.trace(seed=row["seed"], where=where)
        losses.add(inside.loss.tobytes())
        if i % 3 == 0:
            alone = run(tiny({"methods": "er_ed", "seeds": [row["seed"]], **where}), f"alone{i}")
            np.testing.assert_allclose(inside.loss, alone.trace().loss, rtol=1e-4)
            np.testing.assert_allclose(inside.accuracy, alone.trace().accuracy)
    assert len(losses) == 16


@pytest.fixture
def calls(monkeypatch):
    """How often a config is validated and a `Run` is built, through any module's import."""
    counts = collections.Counter()
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxcl.")]
    for real in validate, build_run:

        def counted(*args, real=real):
            counts[real.__name__] += 1
            return real(*args)

        for module in modules:
            if vars(module).get(real.__name__) is real:
                monkeypatch.setattr(module, real.__name__, counted)
    return counts


def test_a_config_is_validated_once_and_each_methods_run_is_built_once(calls):
    config = tiny({"methods": "er,er_ed"})
    calls.clear()
    assert len(run(config, stop_after=1)._records) == 4
    assert calls == {"validate": 1, "build_run": 2}
    calls.clear()
    assert main(["run", *TINY_FLAGS, "--stop-after=1", "--workdir=command"]) == 0
    assert calls == {"validate": 1, "build_run": 1}


def test_a_thousand_seeds_share_each_points_checks_and_its_run(calls):
    config = tiny({"seeds": "0-999", "sweep": {RATE: [0.01, 0.1]}})
    calls.clear()
    (group,) = planning.groups(Job(config).runs)
    assert [each.spec.seed for each in group] == [*range(1000)] * 2
    assert calls == {"validate": 2, "build_run": 2}


class Thinning(Part):
    kept: float = 1.0

    def task_rows(self, task, rows):
        return rows[: int(self.kept * len(rows))]


@pytest.mark.slow
def test_each_run_of_a_wave_plans_its_tasks_with_its_own_floats(waves):
    own = {"recipes.thin": Method([CrossEntropy(), Thinning()]), "methods": "thin", "seeds": "0"}
    kept = "recipes.thin.thinning.kept"
    inside = run(tiny(own | {"sweep": {kept: [1.0, 0.4]}})).trace(where={kept: 0.4})
    assert len(waves[0]) == 2 and len(inside.loss) == 6  # Two epochs of one batch, for each task.
    alone = run(tiny(own | {kept: 0.4, "seeds": "0,1"}), "alone").trace(seed=0)
    np.testing.assert_allclose(inside.loss, alone.loss, rtol=1e-4)


@pytest.mark.slow
def test_the_table_has_a_column_for_each_swept_field():
    grid = {WEIGHT: [2, 1], "memory.batch_size": [None, 16]}
    results = run(tiny({"methods": "er,er_ed", "sweep": grid}), runs_per_device=2)
    rows = list(csv.reader(Path("work/results.csv").read_text().splitlines()))
    measured = *metrics.NAMES, "memory_bytes", "at_chance", *metrics.COSTS
    assert rows[0] == ["method", "seed", "model", *grid, "status", *measured]
    assert [(row[0], *row[3:5]) for row in rows[1::2]] == [
        (method, weight, size)
        for method, weight in [("er", ""), ("er_ed", "1.0"), ("er_ed", "2.0")]
        for size in ("None", "16")
    ]
    assert math.isnan(results.rows[0][WEIGHT]) and results.rows[0]["memory.batch_size"] is None
    assert summary(results).splitlines()[1].split()[:4] == ["er", "-", "None", "2"]
    for where, message in [
        ({WEIGHT: 2}, r"2 runs.*one value of each of.*\[None, 16\]"),
        ({WEIGHT: 3, "memory.batch_size": 16}, "0 runs"),
        ({WEIGHT: np.array([1, 2])}, "where must look like"),
        ("memory.size", "where must look like"),
        ({"memory.batchsize": 16}, "Did you mean 'memory.batch_size'"),
    ]:
        with pytest.raises(InputError, match=message):
            results.trace("er_ed", 0, where=where)
    assert results.trace("er", 0, where={"memory.batch_size": 16, "memory.size": 20})
    full, as_headed = (
        results.trace("er_ed", 0, where={path: 2, "memory.batch_size": 16})
        for path in (WEIGHT, WEIGHT.removeprefix("recipes."))
    )
    assert (full.loss == as_headed.loss).all()


def test_a_grid_grows_by_what_is_new(waves):
    run(tiny())
    before = files("work/traces") | files("work/checkpoints")
    run(tiny({"sweep": {RATE: [0.05, 0.1]}}))
    results = run(tiny({"sweep": {RATE: [0.1, 0.2], "optimizer.momentum": [0.9]}}))
    assert [[(run.changes, run.seed) for run in wave] for wave in waves[1:]] == [
        [({RATE: rate}, 0), ({RATE: rate}, 1)] for rate in (0.1, 0.2)
    ]
    assert [row[RATE] for row in results.rows] == [0.05, 0.05, 0.1, 0.1, 0.2, 0.2]
    assert before.items() <= files().items()


def test_an_axis_can_be_added_over_a_field_that_a_flag_has_set(waves):
    flags = ["run", *TINY_FLAGS, f"--config.{RATE}=0.02", "--workdir=w"]
    assert main(flags) == main([*flags, f"--sweep={RATE}=0.02,0.1"]) == 0
    assert [wave[0].changes for wave in waves] == [{}, {RATE: 0.1}]


@pytest.mark.slow
def test_data_can_be_swept():
    results = run(tiny({"sweep": {"data.train_per_class": [25, 30]}}))
    alone = run(tiny({"data.train_per_class": 30}), "alone")
    assert_same(
        vars(results.trace(seed=1, where={"data.train_per_class": 30})), vars(alone.trace(seed=1))
    )
    fingerprints = {"data.train_per_class=30": alone.config["data_fingerprint"]}
    assert results.config["swept_data_fingerprints"] == fingerprints


@pytest.mark.slow
def test_many_waves_compile_as_often_as_one_run(compilations, monkeypatch, waves):
    monkeypatch.setattr(planning, "_MOST_PER_DEVICE", 8)
    counts = []
    for name, changes in (
        ("one", {"seeds": "0"}),
        ("many", {"seeds": "0-4", "sweep": {RATE: np.linspace(0.01, 0.1, 6)}}),
    ):
        jax.clear_caches()
        compilations.clear()
        run(tiny(changes), name)
        counts.append(len(compilations))
    assert [len(wave) for wave in waves] == [1, 8, 8, 8, 6]
    assert counts == [5, 5]  # The weights, the states, a chunk, the test and a boundary.


@pytest.mark.slow
def test_waves_shrink_to_what_the_compiler_says_will_fit(capsys, waves):
    # Activations, which no shape of the state shows, take most of the memory here.
    changes = {"seeds": "0-7", "model.width": 64, "stream.batch_size": 120, "memory.size": 120}
    sweep = Sweep(tiny(changes))
    (group,) = planning.groups(sweep.resolve(sweep.runs))
    whole, needed = planning.fit(group, 1e12)
    assert whole.layout.width == 8
    assert needed > 2 * 8 * size_in_bytes(group[0].experiment.state_shapes)
    budget = 0.6 * needed
    feed, fitted = planning.fit(group, budget)
    assert feed.layout.width == 4 and fitted <= budget
    flags = [*TINY_FLAGS, *(f"--config.{k}={v}" for k, v in changes.items())]
    assert main(["run", *flags, f"--device-memory={budget / 1e9}", "--dry-run"]) == 0
    assert "er: 8 runs in 2 waves of up to 4 on 1 device" in capsys.readouterr().out
    assert len(run(tiny(changes), device_memory=budget / 1e9).rows) == 8
    assert [len(wave) for wave in waves] == [4, 4]


@pytest.mark.parametrize("devices", [1, 3, 4])
@pytest.mark.parametrize("most", [1, 9, 128])
def test_every_layout_holds_its_runs_within_its_limit(devices, most):
    for runs in [*range(1, 40), 1000]:
        layout = planning._balanced(runs, range(devices), most, 8, 8)
        assert 1 <= layout.per_device <= most and len(layout.devices) == min(runs, devices)
        rows = layout.rows(min(runs, layout.width))
        assert len(set(rows)) == len(rows) and rows.max() < layout.width
        assert np.ptp(np.bincount(rows // layout.per_device)) <= 1


@pytest.mark.slow
def test_shards_are_disjoint_and_merge(waves):
    config = tiny({"methods": "er,finetune", "sweep": {RATE: [0.01, 0.05, 0.1]}})
    parts = [run(config, shard=(i, 3)) for i in (2, 0, 1)]
    assert [len(results.rows) for results in parts] == [4, 8, 12]
    assert "Nothing saved yet: 4 runs of er, 4 runs of finetune." in summary(parts[0])
    assert "Nothing saved" not in summary(parts[2])
    assert sorted(run for wave in waves for run in wave) == sorted(Sweep(config).runs)
    assert_same(traces(jaxcl.load("work")), traces(run(config, "whole")))
    assert untimed().equals(untimed("whole"))
    assert len(run(config, shard=(99, 100)).rows) == 12


# Whole classes differ in size, so with batches of 4 each order has its own task ends.
SHUFFLED = {
    "stream.class_order": "shuffled",
    "data.train_per_class": None,
    "stream.batch_size": 4,
    "stream.epochs": 1,
    "memory.size": 1000,
    "memory.batch_size": 1000,
    "model.mask_unseen": False,
    "optimizer.learning_rate": 0.01,
    "evaluation.ema": True,
    "methods": "er_ed",
    "seeds": "0-7",
}


@pytest.mark.slow
def test_runs_with_their_own_class_orders_match_numpy_in_one_wave(waves):
    config = tiny(SHUFFLED)
    run(config, stop_after=63)
    results = run(config)
    assert [len(wave) for wave in waves] == [8, 8]
    ends = np.array([record.task_end for record in results._records])
    assert all(len(set(column)) > 1 for column in ends.T)
    assert_matches_numpy(results, config, rtol=1e-3, atol=1e-5)
    for record in results._records:
        assert record.checkpoint.startswith(f"step-{record.task_end[-1]}-")


def test_axes_for_some_methods_and_fields_that_vary_together():
    axes = [
        Axis({"memory.size": (10, 20), "stream.batch_size": (4, 8)}),
        Axis({RATE: (0.1, 0.2)}),
        Axis({RATE: (0.3,)}, methods=["finetune"]),
        Axis({WEIGHT: (2, 3)}),
    ]
    sweep = Sweep(tiny({"methods": "finetune,er,er_ed", "seeds": "7", "sweep": axes}))
    found = []
    for each in sweep.runs:
        experiment = sweep.experiment(each)
        one = experiment.spec
        weight = getattr(one.method.parts[-1], "weight", None)
        sizes = experiment.config.memory.size, experiment.stream.batch_size
        found.append((each.method, *sizes, one.optimizer.learning_rate, weight))
    pairs = (10, 4), (20, 8)
    assert found == [
        *(("finetune", *pair, 0.3, None) for pair in pairs),
        *(("er", *pair, rate, None) for pair in pairs for rate in (0.1, 0.2)),
        *(("er_ed", *pair, rate, w) for pair in pairs for rate in (0.1, 0.2) for w in (2, 3)),
    ]
    assert len(planning.groups(sweep.resolve(sweep.runs))) == 6


def test_an_override_pins_a_swept_field_and_a_flag_replaces_its_values(capsys):
    Path("mine.py").write_text(
        "from jaxcl.config import Axis, Config\n"
        "def get_config():\n"
        "    axes = Axis({'memory.size': (1, 2)}), Axis({'optimizer.momentum': (0, 0.5, 0.9)})\n"
        "    return Config(methods=('er',), sweep=axes)\n"
    )
    sweep = Sweep(jaxcl.load_config("mine.py", {"memory.size": 7}))
    assert [sweep.experiment(run).config.memory.size for run in sweep.runs] == [7] * 3
    flags = "--config", "mine.py", *TINY_FLAGS[2:], "--sweep", "optimizer.momentum=0.1"
    assert main(["run", *flags, "--workdir", "w"]) == 0
    assert [row["optimizer.momentum"] for row in jaxcl.load("w").rows] == [0.1, 0.1]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("memory.size", "must be a list"),
        ([Axis({"memory.size": (1, 2), RATE: (0.1,)})], "2 of memory.size, 1 of optimizer"),
        ([Axis({"memory.size": 5})], "needs a list of values"),
        ([Axis("memory.size")], "maps fields to their values"),
        ([Axis({"memory.size": (1, 2)}, methods=["err"])], "Did you mean 'er'"),
        ([Axis({WEIGHT: (1, 2)}, methods=["er"])], "leave er_ed out"),
        ({"recipes.er": [jaxcl.methods.er()]}, "Name a setting"),
        ({"memory": [jaxcl.config.Memory()]}, "name one field"),
        ({"checkpoint.every_seconds": [1, 2]}, "changes no result"),
        ({"memory.size": range(1001), "stream.epochs": range(1, 501)}, "500,500 settings"),
    ],
)
def test_bad_sweeps(sweep, message):
    with pytest.raises(InputError, match=message):
        Sweep(tiny({"sweep": sweep}))


def test_a_users_data_that_gives_a_network_few_steps_gets_a_warning(recwarn):
    x = np.random.default_rng(0).normal(size=(320, 3))
    y = np.arange(320) % 4
    arrays = {"x_train": x[:240], "y_train": y[:240], "x_test": x[240:], "y_test": y[240:]}
    settings = {"data.source": arrays, "stream.tasks": 2, "stream.batch_size": 48}

    def notes(method, epochs):
        changes = settings | {"methods": method, "stream.epochs": epochs}
        return prepare(jaxcl.load_config("digits", changes)).notes

    (note,) = notes("er", 4)  # A task has 96 rows besides the probe.
    assert "No task has 10 steps" in note and note in [str(each.message) for each in recwarn]
    assert notes("er", 5) == notes("ncm", 4) == ()
