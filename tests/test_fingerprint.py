import sys
import types
from pathlib import Path

import pytest

from jaxcl import fingerprint, methods
from jaxcl.models.resnet import resnet32

SOURCE = '''
import functools, jax, helpers, numpy as np
from flax import nnx
from jaxcl.methods.base import Part

SCALE, TABLE, UNUSED = 2.0, np.array([1, 2]), 7

@jax.jit
def inner(x, power=3):
    return x**power * SCALE

def scaled(by):
    return lambda x: x * by

class Base(Part):
    limit = 5

    @staticmethod
    def clip(x):
        return min(x, 6)

class Mine(Base):
    """What it does."""
    name = "mine"
    weight: float = 1.5
    twice = functools.partial(scaled(11))

    def loss(self, forward, own):
        """The formula."""
        return [inner(a) + helpers.extra() + TABLE[0] for a in forward]  # Why.

class Net(nnx.Module):
    def __init__(self):
        self.depth = 13

    def __call__(self, x):
        return nnx.relu(x)
'''


@pytest.fixture
def hashed(monkeypatch):
    def module(name, text, saved):
        made, path = types.ModuleType(name), Path(f"{name}.py").absolute()
        path.write_text(saved)
        monkeypatch.setitem(sys.modules, name, made)
        exec(compile(text, path, "exec"), vars(made))
        return made

    def of(old="", new="", saved=lambda text: text):
        texts = "def extra():\n    return 17\ndef other():\n    return 19\n", SOURCE
        assert old in "".join(texts)
        helpers, main = (text.replace(old, new) for text in texts)
        module("helpers", helpers, helpers)
        own = module("own", main, saved(main))
        return fingerprint.of(own.Mine, own.Net)

    return of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("inner(a) +", "inner(a) -"),
        ("2.0", "2.5"),
        ("[1, 2]", "[3, 2]"),
        ("power=3", "power=4"),
        ("x**power", "x*power"),
        ("limit = 5", "limit = 4"),
        ("min(x, 6)", "max(x, 6)"),
        ("scaled(11)", "scaled(12)"),
        ("17", "18"),
        ("13", "14"),
        ("relu", "gelu"),
    ],
)
def test_an_edit_changes_it(hashed, old, new):
    assert hashed() != hashed(old, new)
    for saved in lambda _: "", lambda _: SOURCE:  # With no file, and with one that is out of date.
        assert hashed(saved=saved) != hashed(old, new, saved)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# Why.", ""),
        ("The formula.", "Another."),
        ('"""What it does."""', ""),
        ("import functools", "\n\nimport functools"),
        ("min(x, 6)", "min(\n x, 6,\n)"),
        ("]), 7", "]), 8"),
        ("19", "20"),
        ("1.5", "2.5"),  # A setting: config.json has it, and the error can name it.
    ],
)
def test_what_cannot_change_a_result_does_not(hashed, old, new):
    assert hashed() == hashed(old, new)


def test_jaxcls_own_code_has_none():
    assert fingerprint.of(*map(type, methods.er_ed().parts), resnet32) is None
