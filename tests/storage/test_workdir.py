"""What a work directory refuses, and what it keeps."""

import dataclasses
import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import optax
import pytest

import jaxcl
from jaxcl import InputError
from jaxcl.config import Axis
from jaxcl.data.dataset import Split
from jaxcl.data.readers import benchmarks
from jaxcl.data.readers import benchmarks as catalog
from jaxcl.models.mlp import MLP
from jaxcl.prepare.sweep import Sweep
from jaxcl.results.results import Reader
from jaxcl.storage.description import conflict
from jaxcl.storage.workdir import Workdir
from tests.support import TINY, files, run, tiny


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
        return Sweep(tiny(changes)).default_workdir()

    same = {"seeds": "9", "methods": "er_ed,mine", "checkpoint.every_seconds": 5}
    same["recipes.mine"] = jaxcl.methods.er_ed(weight=3)
    assert workdir(same | {"recipes.er_ed.distillation.weight": 1}) == workdir({})
    assert workdir(same | {"recipes.er_ed.distillation.weight": 2}) != workdir({})
    assert workdir({"optimizer.reset": False}) != workdir({})
    for field in "memory.size", "data.train_per_class":
        few, many = (workdir({"sweep": {field: values}}) for values in ([30], [25, 30, 40]))
        assert few == many != workdir({})
    assert workdir(same | {"sweep": [Axis({"memory.size": [1, 2]}, methods=["mine"])]}) == workdir(
        {}
    )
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
    Path("work/traces/er/seed-1.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match=r"seed-1\.npz is damaged"):
        jaxcl.load("work")
    assert len(run(tiny(), redo=["er"]).rows) == 2
    Path("work/config.json").write_text('{"format_version": 99}')
    for use in jaxcl.load, lambda path: run(tiny(), path):
        with pytest.raises(InputError, match="format version 99"):
            use("work")


@pytest.mark.parametrize("sweep", [{}, {"data.classes": [4, 5]}])
def test_one_changed_pixel_is_refused(monkeypatch, sweep):
    config, dataset = tiny({"sweep": sweep}), benchmarks.digits()
    Workdir("work").open(Sweep(config).description)
    x = np.array(dataset.train.x)
    x[np.argmin(dataset.train.y), 0, 0] += 1
    changed = dataclasses.replace(dataset, train=Split(x, dataset.train.y))
    monkeypatch.setattr(catalog, "digits", lambda: changed)
    with pytest.raises(InputError, match=r"data_fingerprint.* there and"):
        run(config)


@pytest.mark.filterwarnings("ignore:.*no test set")
def test_the_same_data_may_move_unless_its_place_is_swept():
    def described(source, sweep):
        return Sweep(tiny({"data.source": source, "sweep": sweep})).description

    x = np.random.default_rng(0).random((240, 3), np.float32)
    for name, shift in ("a", 0), ("moved", 0), ("b", 1), ("c", 2):
        np.savez(f"{name}.npz", x=x + shift, y=np.arange(240) % 6)
    for sweep in {}, {"data.train_per_class": [10, 20]}:
        stored = described("a.npz", sweep)
        assert conflict(stored, described("moved.npz", sweep), ()) is None
        assert "data_fingerprint" in conflict(stored, described("b.npz", sweep), ())
    # Runs on the config's own source name none, so those on a.npz would pass for c.npz's.
    stored = described("a.npz", {"data.source": ["a.npz", "b.npz"]})
    wanted = described("c.npz", {"data.source": ["c.npz", "b.npz"]})
    assert "data.source is" in conflict(stored, wanted, ())


OWN_METHOD = """
    import dataclasses, jaxcl, optax
    from jaxcl.methods import Part, Terms

    class Shrink(Part):
        name = "shrink"

        def loss(self, forward, own):
            return Terms(stability=0.01 * optax.tree.norm(forward.params))

    def get_config():
        mine = jaxcl.methods.er().replace(parts=(*jaxcl.methods.er().parts, Shrink()))
        return dataclasses.replace(jaxcl.load_config("digits"), recipes={"mine": mine})
"""


@pytest.mark.slow
def test_an_edited_method_is_refused_until_it_is_redone():
    def written(source):
        Path("mine.py").write_text(textwrap.dedent(source))
        return jaxcl.load_config("mine.py", TINY | {"methods": "er,mine"})

    old = run(written(OWN_METHOD))
    assert run(written(OWN_METHOD.replace("own):", "own):  # Smaller."))).rows == old.rows
    edited = written(OWN_METHOD.replace("0.01", "0.5"))
    with pytest.raises(InputError, match=r"source code of mine changed.*--redo mine\."):
        run(edited)
    new = run(edited, redo=["mine"])
    assert new.rows[:2] == old.rows[:2] and new.rows[2:] != old.rows[2:]
    assert run(edited).rows == new.rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        (
            "model.network",
            lambda shape, classes, rngs, width: MLP(shape, classes, rngs, width),
            lambda shape, classes, rngs, width: MLP(shape, classes, rngs, width + 1),
        ),
        ("optimizer.transform", lambda rate: optax.sgd(rate), lambda rate: optax.sgd(2 * rate)),
    ],
)
def test_an_edited_network_or_optimiser_needs_every_method_redone(path, before, after):
    Workdir("work").open(Sweep(tiny({path: before, "methods": "er,finetune"})).description)
    config = tiny({path: after, "methods": "er,finetune"})
    with pytest.raises(InputError, match=rf"source code of {path} changed.*--redo er,finetune\."):
        run(config, redo=["er"])
    Workdir("work").open(Sweep(config).description, redo=["er", "finetune"])


def test_a_reader_forgets_what_another_process_redoes():
    config = tiny({"methods": "er_ed"})
    run(config)
    reader = Reader(Workdir("work"))
    old = reader.read().rows
    new = run(tiny({"methods": "er_ed", "recipes.er_ed.distillation.weight": 0}), redo=["er_ed"])
    assert reader.read().rows == new.rows != old


def test_the_precision_is_recorded_and_held_to():
    Workdir("work").open(Sweep(tiny()).description)
    stored = json.loads(Path("work/config.json").read_text())
    assert stored["compute"] == {
        "dtype": "float32",
        "matmul_precision": "default",
        "exact_encoder": False,
    }
    with pytest.raises(InputError, match='matmul_precision is "default" there and "highest" here'):
        run(tiny({"compute.matmul_precision": "highest"}))
