import sys
import types
from pathlib import Path

import hypothesis
import optax
import pytest

from jaxcl import methods
from jaxcl.config import code_hash
from jaxcl.models.resnet import resnet32

SOURCE = '''
import dataclasses, functools, hypothesis, jax, helpers, optax, types, numpy as np
from flax import linen, nnx
from jaxcl.methods.base import Part
from jaxcl.utils.pytree import Node, static

SCALE, TABLE, UNUSED = 2.0, np.array([1, 2]), 7
KEY, SPACE = jax.random.key(21), types.SimpleNamespace(k=23)
CLIP, RATE = optax.clip_by_global_norm(25.0), optax.linear_schedule(27.0, 0, 5)
SLOPE = jax.vmap(jax.grad(lambda x: 29 * x))

@dataclasses.dataclass(slots=True)
class Helper:
    k: int = 31

    def __getitem__(self, i):
        return i + 33

HELPER = Helper(35)

class Held(Node):
    def size(self):
        return 37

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
    held: Held = Held()
    squash: object = static(default=lambda x: x / 39)
    twice = functools.partial(scaled(11))

    def loss(self, forward, own):
        """The formula."""
        from helpers import late
        print(late, KEY, SPACE, CLIP, RATE, SLOPE, HELPER, hypothesis.given)
        return [inner(a) + helpers.extra() + TABLE[0] for a in forward]  # Why.

class Net(nnx.Module):
    def __init__(self):
        self.depth = 13

    def __call__(self, x):
        return nnx.relu(x)

class Small(linen.Module):
    drop: float = 0.43

    @linen.compact
    def __call__(self, x):
        return linen.Dense(45)(x)

@dataclasses.dataclass
class Rule:
    decay: int

    def __call__(self, rate):
        return rate

MADE = Rule(47), linen.Dropout(0.49), optax.constant_schedule(51), functools.partial(Net, 53)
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
        texts = "def extra():\n    return 17\ndef other():\n    return 19\nlate = 41", SOURCE
        assert old in "".join(texts)
        helpers, main = (text.replace(old, new) for text in texts)
        module("helpers", helpers, helpers)
        own = module("own", main, saved(main))
        return code_hash.hash_code((own.Mine(), own.Net, own.Small, *own.MADE))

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
        *((str(number), str(number + 1)) for number in (13, 17, *range(21, 54, 2))),
        ("clip_by_global_norm", "clip"),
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
        ("import dataclasses", "\n\nimport dataclasses"),
        ("min(x, 6)", "min(\n x, 6,\n)"),
        ("]), 7", "]), 8"),
        ("19", "20"),
        ("1.5", "2.5"),  # A setting: config.json has it, and the error can name it.
    ],
)
def test_what_cannot_change_a_result_does_not(hashed, old, new):
    assert hashed() == hashed(old, new)


def test_jaxcls_own_code_has_none():
    assert code_hash.hash_code((methods.er_ed(), resnet32, optax.adam)) is None


def test_an_installed_package_is_not_followed(hashed, monkeypatch):
    before = hashed()
    monkeypatch.setattr(hypothesis.given, "__code__", (lambda: 0).__code__)
    assert hashed() == before
