"""The hash of the user's source, which decides where traces cannot be compared."""

import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import optax
import pytest

from jaxcl import methods
from jaxcl.config.hashing import hash_source, own_code
from tests.support import tiny

SOURCE = '''
import dataclasses, functools, jax, helpers, optax, types, numpy as np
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
        print(KEY, SPACE, CLIP, RATE, SLOPE, HELPER, "a" in {"a", "b", "c"})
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
SUBJECT = Mine(), Net, Small, *MADE
'''
HELPERS = "def extra():\n    return 17\n"


@pytest.fixture
def hashed(monkeypatch):
    def module(name, text, in_a_file):
        made = types.ModuleType(name)
        if in_a_file:
            made.__file__ = f"{name}.py"
            Path(made.__file__).write_text(text)
        monkeypatch.setitem(sys.modules, name, made)
        exec(text, vars(made))
        return made

    def of(in_a_file, old="", new=""):
        assert old in HELPERS + SOURCE
        module("helpers", HELPERS.replace(old, new), True)
        return hash_source(module("own", SOURCE.replace(old, new), in_a_file).SUBJECT)

    return of


@pytest.mark.parametrize("in_a_file", [True, False])
def test_an_edit_changes_it_and_comments_and_layout_do_not(hashed, in_a_file):
    before = hashed(in_a_file)
    for edit in [
        ("inner(a) +", "inner(a) -"),
        ("2.0", "2.5"),
        ("[1, 2]", "[3, 2]"),
        ("power=3", "power=4"),
        ("x**power", "x*power"),
        ("limit = 5", "limit = 4"),
        ("min(x, 6)", "max(x, 6)"),
        ("scaled(11)", "scaled(12)"),
        *((str(n), str(n + 1)) for n in (13, 17, *range(21, 40, 2), *range(43, 54, 2))),
        ("clip_by_global_norm", "clip"),
        ("relu", "relu6"),
    ]:
        assert hashed(in_a_file, *edit) != before, edit
    for edit in [
        ("# Why.", ""),
        ("import dataclasses", "\n\nimport dataclasses"),
        ("min(x, 6)", "min(x,6,)"),
    ]:
        assert hashed(in_a_file, *edit) == before, edit


def test_a_file_has_the_hash_that_format_6_stored(hashed):
    hashed(True)
    assert hash_source(sys.modules["helpers"].extra) == "0310431ae42a4c36"


def test_without_a_file_what_the_code_does_not_name_does_not_count(hashed):
    assert hashed(False) == hashed(False, "]), 7", "]), 8")


@pytest.mark.slow
def test_each_process_gives_a_command_the_same_hash():
    Path("helpers.py").write_text(HELPERS)
    script = SOURCE + "from jaxcl.config import hashing; print(hashing.hash_source(SUBJECT))"
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | seed)
        for seed in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})
    )
    assert first == second


PROJECT = {
    "mine/project_parts/__init__.py": "",
    "mine/project_parts/rules.py": "from .rates import RATE\nimport project_library\n"
    "def rule(rate):\n    from project_late import factor\n",
    "mine/project_parts/rates.py": "from project_parts import rules\nRATE = 1\n",
    "mine/project_late.py": "factor = 1\n",
    "mine/project_unused.py": "",
    "elsewhere/project_library.py": "import project_internals\n",
    "elsewhere/project_internals.py": "",
}


@pytest.mark.parametrize(
    ("installed", "counted"),
    [(False, {"rules", "rates", "project_late", "project_library"}), (True, {"rules"})],
)
def test_imports_are_followed_in_the_users_folder_and_one_step_beyond(
    installed, counted, monkeypatch
):
    for name, text in PROJECT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    if installed:
        Path("mine/project-1.0.dist-info").mkdir()
    for folder in "mine", "elsewhere":
        monkeypatch.syspath_prepend(Path(folder).absolute())
    rule = importlib.import_module("project_parts.rules").rule
    try:
        for file in (Path(name) for name in PROJECT if "__init__" not in name):
            before = hash_source(rule)
            file.write_text(file.read_text() + "EDITED = True\n")
            assert (hash_source(rule) != before) == (file.stem in counted), file
    finally:
        for name in [name for name in sys.modules if name.startswith("project_")]:
            del sys.modules[name]


def test_jaxcls_and_optaxs_code_is_not_the_users():
    assert not own_code(tiny({"recipes.er": methods.er_ed(), "optimizer.transform": optax.adam}))
