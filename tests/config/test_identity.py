"""Settings that look alike when stored are still told apart."""

import optax
import pytest

from jaxcl import InputError, methods
from jaxcl.config.restoring import restored
from jaxcl.main import main
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage.description import completed, conflict
from tests.support import TINY_FLAGS, tiny


def described(changes):
    return completed(Sweep(tiny(changes)).description)


def test_optaxs_muon_is_not_jaxcls():
    ours, theirs = (described({"optimizer.transform": own}) for own in ("muon", optax.contrib.muon))
    assert "optax.contrib.muon" in conflict(ours, theirs, ())


class Idle(methods.Part):
    pass


def test_parts_in_another_order_are_another_method():
    parts = methods.CrossEntropy(), methods.PlasticityClipping(), methods.Projection(), Idle()
    changes = [
        {"recipes.mine": methods.Method(own), "methods": "mine"} for own in (parts, parts[::-1])
    ]
    one, other = map(described, changes)
    assert conflict(one, one, ()) is None and "order of the parts" in conflict(one, other, ())
    restored(one, "mine", {}, tiny(changes[0]), "")
    with pytest.raises(InputError, match="order of the parts"):
        restored(one, "mine", {}, tiny(changes[1]), "")


@pytest.mark.parametrize(("changes", "encoder"), [({}, "mine"), ({"data.encoder": "b"}, "b")])
def test_a_run_keeps_its_sentence_encoder(changes, encoder):
    stored = described({})
    stored["data"]["encoder"] = "mine"
    assert restored(stored, "er", changes, None, "").data.encoder == encoder


def test_each_of_several_redo_flags_counts(capsys):
    assert main(["run", *TINY_FLAGS, "--redo", "ewc", "--redo", "er", "--dry-run"]) == 2
    assert "--redo names 'ewc'" in capsys.readouterr().err
