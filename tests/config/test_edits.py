"""An edit to the user's code never passes for the code before it."""

import json
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import jaxcl
from jaxcl.config import hashing
from jaxcl.main import main
from jaxcl.methods import CrossEntropy, Method, Part, Terms
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage.description import conflict, merged
from jaxcl.storage.workdir import Workdir
from tests.support import MODULE, TINY, run, small_resnet, tiny

SOURCE = '''
import argparse, collections, functools, os, pathlib
import jax, jax.numpy as jnp, numpy as np, optax
from flax import linen
import jaxcl
from jaxcl.methods import CrossEntropy, Method, Part, Terms, static

ARGS = argparse.Namespace(hidden=12, unused=1)
ACTIVATIONS = [linen.relu, linen.tanh, linen.relu]
GROUPS = [[0.5, 0.25], [2.0]]
QUEUE = collections.deque([0.125])
INIT = linen.initializers.variance_scaling(1.0, "fan_in", "normal")
TABLE = np.array([1, 2, 3, 4, 5, 6], np.uint8)
SCHEDULE = optax.linear_schedule(1.0, 0.5, 7)

@jax.custom_vjp
def damped(x):
    return x
damped.defvjp(lambda x: (x, None), lambda _, g: (0.75 * g,))

@jax.jit
def squashed(x):
    return x / (1 + QUEUE[0])

class Net(linen.Module):
    classes: int

    @linen.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), -1)
        for activation in ACTIVATIONS:
            x = activation(linen.Dense(ARGS.hidden, kernel_init=INIT)(x))
        x = linen.Dropout(0.1, deterministic=not train)(damped(x))
        return linen.Dense(self.classes)(x)

class Decay(Part):
    """Keeps the logits small."""
    mode: str = static(default="square")

    def init(self, setup):
        return jnp.float32(1)

    def loss(self, forward, own):
        size = forward.logits**2 if self.mode == "square" else 3 * abs(forward.logits)
        factor = sum(max(group) for group in GROUPS) * float(os.environ.get("NO_SUCH", "0.01"))
        weighted = squashed(size) * (TABLE - 2)  # A comment.
        return Terms(stability=own * factor * forward.mean(weighted.mean(-1)) / 100)

    def end_task(self, context, rows, own):
        return own * 1.5

def rule(rate):
    return optax.sgd(lambda step: rate * SCHEDULE(step), nesterov=False, momentum=0.5)

def get_config():
    own = {"model.network": Net, "model.width": None, "optimizer.transform": rule}
    own |= {"recipes.mine": Method([CrossEntropy(), Decay()]), "methods": "mine", "seeds": "0"}
    return jaxcl.load_config("digits", TINY | own)
'''.replace("TINY", repr(TINY))

HARMFUL = [
    ("hidden=12", "hidden=4"),
    ("tanh, linen.relu]", "tanh, linen.tanh]"),
    ("[[0.5, 0.25], [2.0]]", "[[0.5], [0.25], [2.0]]"),
    ("[0.125]", "[0.5]"),
    ('"fan_in"', '"fan_out"'),
    ('"normal"', '"uniform"'),
    ("np.uint8", "np.int8"),
    ("0.5, 7)", "0.5, 3)"),
    ("0.75 * g", "0.5 * g"),
    ("Dropout(0.1", "Dropout(0.3"),
    ('"0.01"', '"0.02"'),
    ("own * 1.5", "own * 9.5"),
    ("nesterov=False", "nesterov=True"),
]
HARMLESS = [
    ("# A comment.", ""),
    ("Keeps the logits small.", "Decays."),
    ("unused=1", "unused=2"),
    ("import jaxcl\n", "import jaxcl\nmean = 0.93\n"),
    ("weighted", "scaled"),
    ("squashed", "shrunk"),
    ("3 * abs", "4 * abs"),  # In a branch that is not taken.
]


def edited(*edits, changes=None):
    text = SOURCE
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    Path("mine.py").write_text(text)
    return jaxcl.load_config("mine.py", changes)


def described(*edits, changes=None):
    return Sweep(edited(*edits, changes=changes)).description


def before_an_upgrade(description):
    """As another JAX would have written it."""
    stored = json.loads(json.dumps(description))
    for entry in filter(None, stored["code_fingerprints"].values()):
        entry |= {"tracer": "older", "traces": dict.fromkeys(entry["traces"], "older")}
    return stored


@pytest.mark.slow
def test_each_edit_that_matters_is_refused_also_after_an_upgrade_and_no_other():
    stored = described()
    older = before_an_upgrade(stored)
    for edit in HARMFUL:
        wanted = described(edit)
        assert "--redo" in (conflict(stored, wanted, ()) or ""), edit
        assert "--accept-edits" in (conflict(older, wanted, ()) or ""), edit
    for edit in HARMLESS:
        assert conflict(stored, described(edit), ()) is None, edit


@pytest.mark.slow
def test_a_directory_is_refused_just_when_a_fresh_process_gives_other_losses():
    def fresh(folder):
        flags = "--config=mine.py", f"--workdir={folder}", "--no-report"
        subprocess.run([*MODULE, *flags], check=True, capture_output=True)
        return jaxcl.load(folder).trace().loss

    edited()
    original = fresh("work")

    @settings(max_examples=6, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(
        st.lists(st.sampled_from(HARMFUL), max_size=2, unique=True),
        st.lists(st.sampled_from(HARMLESS), min_size=1, max_size=3, unique=True),
    )
    def holds(harmful, harmless):
        edited(*harmful, *harmless)
        differs = not np.array_equal(fresh(tempfile.mkdtemp(dir=".")), original)
        assert main(["run", "--config=mine.py", "--workdir=work", "--no-report"]) == 2 * differs

    holds()


def test_in_a_notebook_the_source_tells_each_edit_that_matters(monkeypatch):
    def hashes(old="", new=""):
        notebook = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", notebook)
        exec(SOURCE.replace(old, new), vars(notebook))
        return hashing.fingerprints(notebook.get_config(), {})["source_fingerprints"]

    before = hashes()
    for edit in HARMFUL:
        assert hashes(*edit) != before, edit
    assert hashes("import jaxcl\n", "import jaxcl\nmean = 0.93  # Another cell.\n") == before


def test_an_upgrade_strands_nothing():
    wanted = described(HARMLESS[0])
    Workdir("work").open(before_an_upgrade(described()))
    with pytest.warns(UserWarning, match="only by its source"):
        Workdir("work").open(wanted)
    assert Workdir("work").description()["code_fingerprints"] == wanted["code_fingerprints"]
    # Format 5 has only a hash that can no longer be computed, and format 6 that of the files too.
    files = wanted["source_fingerprints"]["recipes.mine"]
    entry = {"traces": {"{}": "older"}, "tracer": "older", "reached": "gone", "files": files}
    own = list(wanted["source_fingerprints"])
    format_5 = wanted | {"source_fingerprints": dict.fromkeys(own, "gone"), "code_fingerprints": {}}
    format_6 = format_5 | {"format_version": 6, "code_fingerprints": dict.fromkeys(own, entry)}
    Path("work/config.json").write_text(json.dumps(format_6))
    assert Workdir("work").check(wanted, ())
    assert "--accept-edits" in conflict(format_5, wanted, ())
    assert conflict(merged(format_5, wanted), wanted, ()) is None


@pytest.mark.slow
def test_what_code_reads_as_it_runs_counts_and_so_does_each_swept_branch(monkeypatch):
    swept = {"sweep": {"recipes.mine.decay.mode": ["square", "absolute"]}}
    stored = described(changes=swept)
    assert "--redo mine" in conflict(stored, described(("3 * abs", "4 * abs"), changes=swept), ())
    monkeypatch.setenv("NO_SUCH", "0.5")
    other_rates = {"sweep": {"optimizer.learning_rate": [0.011, 0.012]}}
    assert "--redo mine" in conflict(stored, described(changes=other_rates), ())


@pytest.mark.slow
def test_code_that_a_library_has_wrapped_is_still_the_users():
    wrapped = [('"model.network": Net', '"model.network": linen.remat(Net)')]
    wrapped += [("x, train):", "x):"), ("not train)", "True)")]
    wrapped += [('transform": rule', 'transform": optax.inject_hyperparams(rule)')]
    stored = described(*wrapped)
    assert "model.network" in conflict(stored, described(*wrapped, HARMFUL[0]), ())
    assert "optimizer.transform" in conflict(stored, described(*wrapped, HARMFUL[-1]), ())


@pytest.mark.slow
def test_the_hash_is_the_same_with_and_without_kernels(monkeypatch):
    x = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    y = np.arange(60) % 6
    data = {"x_train": x[12:], "y_train": y[12:], "x_test": x[:12], "y_test": y[:12]}
    changes = {"data.source": data, "methods": "mine"}
    changes |= {"model.network": lambda shape, classes, rngs: small_resnet(shape, classes, rngs)}
    config = tiny(changes | {"model.width": None, "recipes.mine": Method([CrossEntropy(), Pull()])})
    with_kernels = Sweep(config).description
    monkeypatch.setenv("JAXCL_KERNELS", "xla")
    assert Sweep(config).description == with_kernels


def test_a_function_on_the_host_counts_by_its_source():
    def hashed(factor):
        def on_the_host(x):
            return jax.pure_callback(lambda a: a * factor, x, x)

        return hashing.hash_trace(jax.jit(on_the_host).trace(np.float32(1)))

    assert hashed(2) == hashed(2) != hashed(3)


@pytest.mark.parametrize("in_a_file", [True, False])
def test_an_edit_to_a_hook_on_the_host_is_refused(in_a_file, monkeypatch):
    def description(step):
        module = types.ModuleType("thinning")
        monkeypatch.setitem(sys.modules, "thinning", module)
        text = "import jaxcl\nclass Thin(jaxcl.methods.Part):\n"
        text += f"    def task_rows(self, task, rows): return rows[::STEP]\nSTEP = {step}"
        if in_a_file:
            module.__file__ = "thinning.py"
            Path("thinning.py").write_text(text)
        exec(text, vars(module))
        method = Method([CrossEntropy(), module.Thin()])
        return Sweep(tiny({"recipes.mine": method, "methods": "mine"})).description

    stored = description(2)
    assert conflict(stored, description(2), ()) is None
    assert "--accept-edits" in conflict(stored, description(3), ())


KNOBS = {"pull": 0.0, "gain": 1.0}


@jax.jit
def pulled(logits):
    return KNOBS["pull"] * (logits**2).sum(-1)


class Pull(Part):
    def loss(self, forward, own):
        return Terms(stability=forward.mean(pulled(forward.logits)))


class Linear(nnx.Module):
    def __init__(self, shape, classes, rngs):
        self.head = nnx.Linear(int(np.prod(shape)), classes, rngs=rngs)

    def __call__(self, x):
        return KNOBS["gain"] * self.head(x.reshape(len(x), -1))


def mine():
    changes = {"recipes.mine": Method([CrossEntropy(), Pull()]), "methods": "mine", "seeds": "0"}
    return tiny(changes | {"model.network": Linear, "model.width": None})


@pytest.mark.slow
def test_in_one_process_each_run_has_the_code_of_its_time(monkeypatch, compilations):
    first = run(mine(), "first").trace().loss
    compilations.clear()
    np.testing.assert_array_equal(run(mine(), "again").trace().loss, first)
    assert not compilations
    for knob in KNOBS:
        monkeypatch.setitem(KNOBS, knob, 0.3)
        warm = run(mine(), knob).trace().loss
        assert not np.allclose(warm, first)
        jax.clear_caches()
        np.testing.assert_array_equal(first := run(mine(), f"{knob}, cold").trace().loss, warm)


@pytest.mark.slow
def test_each_learner_and_loaded_model_has_the_code_of_its_time(monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(32, 8)), np.arange(32) % 4
    idle, learner = (jaxcl.Learner(x, 4, "mine", mine()) for _ in range(2))
    losses = learner.observe(x, y).loss
    learner.export("model")
    learner.save("learner.safetensors")
    logits = jaxcl.load_model("model", network=Linear).logits(x)
    with monkeypatch.context() as edit:
        edit.setitem(KNOBS, "pull", 0.3)
        edit.setitem(KNOBS, "gain", 2.0)
        assert jaxcl.Learner(x, 4, "mine", mine()).observe(x, y).loss[0] > losses[0]
        doubled = jaxcl.load_model("model", network=Linear).logits(x)
        np.testing.assert_allclose(doubled, 2 * logits, rtol=1e-5)
        with pytest.warns(UserWarning, match="has changed since then"):
            jaxcl.Learner.load("learner.safetensors", config=mine())
        idle.observe(x, y)  # What it compiles now must serve no other.
    np.testing.assert_array_equal(jaxcl.Learner(x, 4, "mine", mine()).observe(x, y).loss, losses)


@pytest.mark.slow
def test_an_accepted_edit_goes_on_and_is_on_record(monkeypatch):
    run(mine(), stop_after=3)
    monkeypatch.setitem(KNOBS, "pull", 1e-9)
    with pytest.raises(jaxcl.InputError, match=r"of mine changed.*--redo mine.*--accept-edits"):
        run(mine())
    results = run(mine(), accept_edits=True)
    assert [edit["code"] for edit in results.config["accepted_edits"]] == [["recipes.mine"]]
    assert "runs went on after edits to recipes.mine" in str(jaxcl.Report("work"))
    assert run(mine()).config == results.config and results.rows[0]["status"] == "done"
