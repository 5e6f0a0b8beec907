import csv
import dataclasses
import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl import InputError, checkpoints, metrics
from jaxcl.group import Group
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.table import summary
from jaxcl.workdir import Workdir
from tests.support import assert_same, run, tiny


def traces(results, method="er", seeds=(0, 1)):
    return [vars(results.trace(method, seed)) for seed in seeds]


def files(folder="work"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_what_a_run_leaves():
    results = run(tiny({"evaluation.ema": True}))
    stored = json.loads(Path("work/config.json").read_text())
    assert (stored["format_version"], stored["memory"]["size"], stored["seeds"]) == (1, 20, [0, 1])
    rows = list(csv.DictReader(Path("work/results.csv").read_text().splitlines()))
    assert list(rows[0]) == ["method", "seed", "model", "status", *metrics.NAMES]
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


@pytest.mark.parametrize(("every", "steps"), [(0, [6, 12, 18]), (5, [5, 6, 10, 12, 15, 18])])
def test_sparser_evaluation_sees_the_same_run(every, steps):
    dense, results = run(tiny(), "dense").trace(seed=0), run(tiny({"evaluation.every": every}))
    sparse = results.trace(seed=0)
    assert sparse.step.tolist() == steps
    assert_same((sparse.loss, sparse.accuracy), (dense.loss, dense.accuracy[sparse.step - 1]))
    assert Path("work/results.csv").read_text().endswith(",,,,\n")
    assert "upper bounds" in summary(results)


@pytest.mark.parametrize(
    ("method", "online"),
    [*((name, False) for name in BUILT_IN), ("er_ed", True), ("er_mt_ed", True)],
)
def test_stopping_and_going_on_changes_nothing(method, online):
    config = tiny({"methods": method, "stream.online": online})
    for stop in 6, 9, 9:  # At a boundary, between two passes, and with nothing to do.
        results = run(config, stop_after=stop)
        assert len(results.trace(seed=1).loss) == stop and not results.rows
    assert f"Unfinished at step 9 of 18: {method}, seeds 0, 1." in summary(results)
    assert_same(traces(run(config), method), traces(run(config, "undisturbed"), method))
    assert len(list(Path("work/checkpoints", method).iterdir())) == 1


def test_seeds_may_go_on_apart_and_under_any_path():
    path = "p[lr=0.1]/é 100% #*"
    run(tiny(), path, stop_after=8)
    run(tiny({"seeds": "1"}), path)
    results, expected = run(tiny(), path), run(tiny(), "undisturbed")
    for seed in 0, 1:
        np.testing.assert_allclose(
            results.trace(seed=seed).loss, expected.trace(seed=seed).loss, 1e-4
        )


@pytest.mark.parametrize(("owner", "name"), [(checkpoints, "save"), (Workdir, "write_record")])
def test_dying_while_saving_loses_only_the_last_steps(monkeypatch, owner, name):
    config, calls, real = tiny({"checkpoint.every_seconds": 1e-9}), [], getattr(owner, name)

    def dies_the_third_time(*args):
        calls.append(args)
        if len(calls) == 3:
            raise SystemExit
        real(*args)

    monkeypatch.setattr(owner, name, dies_the_third_time)
    with pytest.raises(SystemExit):
        run(config)
    assert 0 < len(jaxcl.load("work").trace(seed=0).loss) < 18
    assert_same(traces(run(config)), traces(run(tiny(), "undisturbed")))


def test_ctrl_c_saves_first(monkeypatch):
    advance = Group.advance

    def interrupted(group, steps):
        signal.raise_signal(signal.SIGINT)
        advance(group, steps)

    monkeypatch.setattr(Group, "advance", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run(tiny({"methods": "er,finetune"}))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert jaxcl.load("work").trace(seed=0).step.tolist() == [1]


def test_one_seed_diverges_and_the_other_finishes(monkeypatch):
    healthy, stack = run(tiny(), "healthy"), jaxcl.programs.stack

    def with_one_wild_rate(runs):
        wild = runs[0].optimizer.replace(learning_rate=1e20)
        return stack([runs[0].replace(optimizer=wild), *runs[1:]])

    monkeypatch.setattr(jaxcl.programs, "stack", with_one_wild_rate)
    results = run(tiny())
    assert [row["status"] for row in results.rows] == ["diverged", "done"]
    assert results.rows[1] == healthy.rows[1]
    assert "er,0,student,diverged" + "," * 13 + "\n" in Path("work/results.csv").read_text()
    trace = results.trace(seed=0)
    assert np.isfinite(trace.loss).tolist() == [True, False] and trace.step.tolist() == [1]
    assert "Diverged at step 2 of 18: er, seed 0." in summary(results)
    assert summary(results).splitlines()[1].split()[:2] == ["er", "1"]


def test_64_bit_mode_changes_nothing():
    with jax.enable_x64(True):
        results = run(tiny())
    assert_same(traces(results), traces(run(tiny(), "plain")))


def test_sizes_beyond_the_data_mean_all_of_it():
    huge, enough = ({"memory.size": n, "stream.batch_size": n} for n in (2**31 - 1, 150))
    assert_same(traces(run(tiny(huge))), traces(run(tiny(enough), "enough")))


def test_lack_of_memory_is_named(monkeypatch):
    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(Group, "advance", fail)
    with pytest.raises(InputError, match=r"does not fit in memory.*9 bytes.*--seeds"):
        run(tiny())


def test_finished_runs_are_kept_and_new_ones_added():
    run(tiny())
    before = files("work/traces") | files("work/checkpoints")
    results = run(tiny({"seeds": "1-3"}))
    assert [row["seed"] for row in results.rows] == results.config["seeds"] == [0, 1, 2, 3]
    assert before.items() <= files().items()


def test_another_experiment_is_refused_and_nothing_is_touched():
    run(tiny({"methods": "er_ed"}), stop_after=1)
    before = files()
    for changes, message in [
        ({"memory.size": 21}, "memory.size is 20 there and 21 here"),
        ({"data.train_per_class": 30}, "data_fingerprint"),
        (
            {"recipes.er_ed.distillation.weight": 2},
            "weight is 1.0 there and 2.0 here.*--redo er_ed",
        ),
        ({"recipes.er_ed": jaxcl.methods.er_lwf(temperature=1)}, "ElasticDistillation"),
    ]:
        with pytest.raises(InputError, match=message):
            run(tiny({"methods": "er_ed"} | changes))
    assert files() == before


def test_redo_sets_runs_aside_whole():
    config = tiny({"methods": "er,er_ed"})
    old, kept = run(config), files("work/traces/er")
    changed = dataclasses.replace(config, recipes={"er_ed": jaxcl.methods.er_ed(weight=0.1)})
    new = run(changed, redo=["er_ed"])
    (aside,) = Path("work/set-aside").iterdir()
    assert jaxcl.load(aside).rows == old.rows[2:] != new.rows[2:]
    assert jaxcl.load(aside).config == old.config and files("work/traces/er") == kept


def test_the_default_workdir_follows_what_changes_results():
    def workdir(changes):
        return jaxcl.experiment.Experiment.prepare(tiny(changes)).default_workdir()

    same = {"seeds": "9", "methods": "er_ed,mine", "checkpoint.every_seconds": 5}
    same["recipes.mine"] = jaxcl.methods.er_ed(weight=3)
    assert workdir(same | {"recipes.er_ed.distillation.weight": 1}) == workdir({})
    assert workdir(same | {"recipes.er_ed.distillation.weight": 2}) != workdir({})
    assert workdir({"optimizer.reset": False}) != workdir({})
    assert run(tiny(), None, stop_after=1).workdir == Path.cwd() / workdir({})


def test_a_users_files_are_not_overwritten():
    Path("work").mkdir()
    for name in "results.csv", "config.json":
        Path("work", name).write_text('{"mine": 1}')
        with pytest.raises(InputError, match=name):
            run(tiny())
    assert set(files().values()) == {b'{"mine": 1}'}


def test_damage_is_named_with_its_remedy():
    run(tiny(), stop_after=3)
    shutil.copy("work/traces/er/seed-0.npz", "work/traces/er/seed-0 copy.npz")
    assert len(jaxcl.load("work").trace(seed=0).loss) == 3
    for path in files("work/checkpoints"):
        path.write_bytes(b"")
    with pytest.raises(InputError, match=r"Cannot resume.*--redo er"):
        run(tiny())
    Path("work/traces/er/seed-1.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"seed-1\.npz is damaged"):
        jaxcl.load("work")
    assert len(run(tiny(), redo=["er"]).rows) == 2
    Path("work/config.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        jaxcl.load("work")
