"""A stored model or trace is read as it was written, or not at all."""

import contextlib
import errno
import os
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import jaxcl
from jaxcl import InputError, Learner
from jaxcl.main import main
from jaxcl.storage import bundles
from jaxcl.storage import files as storage
from jaxcl.storage.workdir import _parsed
from tests.support import assert_same, files, flip, load, run, tiny

X, Y, *_ = load("digits", classes=6, train_per_class=25).train
FIVE = Path(__file__).parents[1] / "formats" / "5"


class Own(nnx.Module):
    def __init__(self, classes, rngs):
        self.last = nnx.Linear(64, classes, rngs=rngs)

    def __call__(self, x):
        return self.last(x.reshape(x.shape[0], -1))


@pytest.fixture(scope="module")
def learner():
    own = Learner(X[:], 6, "finetune", tiny({"model.network": Own, "model.width": None}))
    own.observe(X[:], Y)
    return own


def test_a_changed_weight_in_the_program_is_refused_unless_it_has_no_checksum(learner):
    learner.export("model")
    about, arrays = bundles.read("model/model.safetensors", "model")
    program = Path("model/model.jax")
    flip(program, program.read_bytes().index(arrays["weights-params-last-bias"].tobytes()))
    with pytest.raises(InputError, match=r"model\.jax is damaged"):
        jaxcl.load_model("model")
    assert_same(jaxcl.load_model("model", network=Own).predict(X[:9]), learner.predict(X[:9]))

    older = {key: value for key, value in about.items() if key != "program_sha256"}
    Path("model/model.safetensors").write_bytes(bundles.packed("model", older, arrays))
    assert_same(jaxcl.load_model("model").predict(X[:9]), learner.predict(X[:9]))


def test_an_export_that_met_a_full_disk_or_a_kill_can_be_repeated(learner, monkeypatch):
    def sync(descriptor):
        if Path("model/model.jax").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full, pytest.raises(InputError, match="disk or your quota"):
        full.setattr(os, "fsync", sync)
        learner.export("model")
    assert not files("model")
    learner.export("model")
    Path("model/model.safetensors").unlink()
    learner.export("model")
    assert_same(jaxcl.load_model("model").predict(X[:9]), learner.predict(X[:9]))

    Path("model/model.safetensors").unlink()
    Path("model/model.jax").write_text("another model")
    with pytest.raises(InputError, match=r"already has a model\.jax"):
        learner.export("model")
    assert list(files("model").values()) == [b"another model"]


def test_no_flipped_bit_changes_a_bundle():
    tree = {"a": np.arange(6, dtype=np.int32).reshape(2, 3), "c": np.ones(2, np.float32)}
    Path("file").write_bytes(
        content := bundles.packed("model", {"blueprint": {"compute": {}}}, tree)
    )
    expected = bundles.read("file", "model")
    for place in range(len(content)):
        flip("file", place)
        with contextlib.suppress(InputError):
            assert_same(bundles.read("file", "model"), expected)
        flip("file", place)


def test_no_flipped_bit_changes_a_trace():
    content = (FIVE / "work/traces/stable/seed-0.npz").read_bytes()
    expected = vars(_parsed(content)[0])
    for place in range(content.index(b"PK\x01\x02"), len(content), 2):  # The list of arrays.
        damaged = content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :]
        try:
            found = vars(_parsed(damaged)[0])
        except Exception:
            continue
        np.testing.assert_equal(found | {"scalars": 0}, expected | {"scalars": 0})
        assert found["scalars"].shape == expected["scalars"].shape


def test_an_export_does_not_take_a_changed_normalisation(capsys):
    run(tiny())
    text = (file := Path("work/provenance.json")).read_text()
    flip(file, text.index(".", text.index('"mean"')) - 1)
    assert main(["export", "work", "--seed=0", "--out=model"]) == 2
    assert "provenance.json is missing or damaged" in capsys.readouterr().err


def test_a_path_for_a_config_is_refused(learner):
    learner.save("saved")
    with pytest.raises(InputError, match=r"as jaxcl\.load_config gives, not 'mine\.py'"):
        Learner.load("saved", config="mine.py")


def test_a_reader_gets_a_whole_model_at_each_moment_of_a_replacement(learner, monkeypatch):
    learner.export("model")
    learner.save("saved")
    later = Learner.load("saved", config=tiny({"model.network": Own, "model.width": None}))
    later.observe(X[:16], (Y[:16] + 1) % 6)
    write, read, seen = storage.write, bundles.read, []

    def which():
        logits = jaxcl.load_model("model").logits(X[:1])
        (found,) = (m for m in (learner, later) if np.allclose(m.logits(X[:1]), logits, atol=1e-5))
        return found

    def write_and_look(path, content):
        write(path, content)
        seen.append(which())

    with monkeypatch.context() as watched:
        watched.setattr(storage, "write", write_and_look)
        later.export("model", replace=True)
    assert seen == [learner, later, later]
    assert sorted(path.name for path in files("model")) == ["model.jax", "model.safetensors"]

    def read_and_be_overtaken(path, kind):
        monkeypatch.setattr(bundles, "read", read)
        weights = read(path, kind)
        learner.export("model", replace=True)
        return weights

    monkeypatch.setattr(bundles, "read", read_and_be_overtaken)
    assert which() is learner


def test_only_an_exported_model_is_replaced(learner):
    learner.save("model/model.safetensors")
    before = files("model")
    with pytest.raises(InputError, match="not a model that jaxcl exported"):
        learner.export("model", replace=True)
    assert files("model") == before
