"""What every recipe must keep to. One test holds it all, so that a recipe is compiled once."""

import ast
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl.config.fields import override
from jaxcl.engine.batch_plan import BatchPlan
from jaxcl.methods import Batches
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.utils.pytree import named
from tests.models import peers
from tests.reference import RAR_REPEATS
from tests.support import (
    REPLAY_ALL,
    assert_matches_numpy,
    assert_same,
    finish,
    outcome,
    prepare,
    run,
    start,
    tiny,
)

pytestmark = [
    pytest.mark.usefixtures("unoptimised"),
    pytest.mark.filterwarnings("ignore:.*(does not use memory.batch_size|sets stream.epochs)"),
]

PARTS = sorted(Path(jaxcl.methods.parts.__file__).parent.glob("[a-z]*.py"))
_ONLY_NEW_ROWS = {"cross_entropy.new_weight": 1, "cross_entropy.replay_weight": 0}
# The settings that switch a method's idea off, and the method that is then left, with any settings.
AT_ZERO = {
    "er_lwf": ({"distillation.weight": 0}, "er"),
    "er_ed": ({"distillation.weight": 0}, "er"),
    "er_mt_ed": ({"distillation.weight": 0}, "er"),
    "er_clip": ({"clipping.max_norm": 1e9}, "er"),
    "derpp": ({"dark_replay.weight": 0, "cross_entropy.replay_weight": 0}, "finetune"),
    "agem": ({"cross_entropy.replay_weight": 0}, "finetune"),
    "ewc": ({"fisher.weight": 0}, "finetune"),
    "rar": ({"repeats": 1}, "er"),
    "er_ace": (_ONLY_NEW_ROWS, "er_ace", {"replay": False}),
    "stable": ({"distillation.weight": 0, "store_early": False}, "er"),
    "lpr": ({"proximal.omega": 0}, "er"),
    "cbp": ({"unit_replacement.rate": 0}, "finetune"),
}
SMALLER = {"rar": {"repeats": RAR_REPEATS}, "ranpac": {"ridge.size": 50}}
SMALLER |= {"random_lda": {"random_lda.size": 50}, "gem": {"constraints.tasks": 2}}
SMALLER |= {"cbp": {"unit_replacement.rate": 0.05, "unit_replacement.maturity": 2}}
# An MLP could not learn 8 × 8 digits from views that are cropped and mirrored.
SMALLER |= {"mkd": {"distillation.resized_crop": 0, "distillation.flip": False}}
# These are held to NumPy in the other files here, and in models/test_tuning.py.
ELSEWHERE = "ar1", "er_undersample", "ncm", "slda", "ranpac", "fecam", "lora", "l2p", "cbp"
ELSEWHERE += ("random_lda",)
LEARN = "scr", "icarl", "gem", "lpr", "ocar", "mkd", "steady"
ELSEWHERE += LEARN
# So that no other file is handed a program of this one, which may round differently.
OWN_WIDTH = {"model.width": 15}


def configured(method, own=None):
    own = SMALLER.get(method, {}) | (own or {})
    if method in ("lora", "l2p"):
        weights = peers.write_miniature("vit", "w")
        own |= {"model.name": "vit", "model.weights": weights, "model.width": None}
        own |= {"model.latent_layer": 1, "model.image_size": 8, "model.std": 0.03, "model.mean": 0}
    settings = {f"recipes.{method}.{path}": value for path, value in own.items()}
    return tiny(REPLAY_ALL | OWN_WIDTH | {"methods": method} | settings)


def kinds(state):
    return {name: (a.shape, a.dtype, a.weak_type) for name, a in named(state).items()}


def keeps_its_structure_and_starts_finite(config):
    """Returns the wave at its end."""
    wave = start(config)
    first = kinds(wave._states)
    assert wave._states.memory is None or not wave._states.memory.size.any()
    wave.advance(1)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(wave._states))
    assert kinds(finish(wave)._states) == first
    assert [record.status for record in wave.records] == ["done"] * 2
    return wave


def ignores_padding(config, expected):
    """Padding names a row of the last class, and the memory's free slots hold that too."""
    batches, offered = BatchPlan.batches, BatchPlan.offered
    padded = []

    def spoilt(plan, index, valid):
        padded.append(not valid.all())
        return np.where(valid, index, plan.stream.dataset.train.y.argmax()).astype(index.dtype)

    def spoilt_batches(plan, task):
        usual = batches(plan, task)
        return Batches(spoilt(plan, usual.index, usual.valid), usual.valid, usual.slot)

    def spoilt_offer(plan, task):
        index, valid = offered(plan, task)
        return spoilt(plan, index, valid), valid

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchPlan, "batches", spoilt_batches)
        patch.setattr(BatchPlan, "offered", spoilt_offer)
        wave = start(config)
        memory = wave._states.memory
        if memory is not None:
            rows = memory.rows | {"x": memory.rows["x"] + 9, "y": memory.rows["y"] + 5}
            wave._states = wave._states.replace(memory=memory.replace(rows=rows))
        finish(wave)
    assert any(padded)
    assert_same(wave._states.replace(memory=None), expected._states.replace(memory=None))
    assert_same(vars(wave.records[1]), vars(expected.records[1]))


def resumes_exactly(config, expected, stop):
    """Returns the results of a command that was stopped once, to equal the undisturbed wave's."""
    assert len(run(config, stop_after=stop).trace(seed=0).loss) == stop
    results = run(config)
    traces, states = outcome(results)
    for row, record in enumerate(expected.records):
        assert_same(states[record.id], {k: a[row] for k, a in named(expected.states()).items()})
        for name in "loss", "probe_correct", "test_correct":
            assert_same(traces[record.id][name], getattr(record, name))
    return results


def first_boundary(config):
    return int(prepare(config).batch_plan(0).task_end[0])


@pytest.mark.parametrize("method", BUILT_IN)
def test_contract(method):
    config = configured(method)
    wave = keeps_its_structure_and_starts_finite(config)
    ignores_padding(config, wave)
    results = resumes_exactly(config, wave, first_boundary(config) + 1)
    if not method.startswith(ELSEWHERE):
        assert_matches_numpy(results, config)


@pytest.mark.slow
@pytest.mark.parametrize("method", BUILT_IN)
def test_it_resumes_at_a_boundary_learns_and_can_be_switched_off(method):
    config = configured(method)
    wave = finish(start(config))
    resumes_exactly(config, wave, first_boundary(config))
    if method in LEARN:  # The last task alone would give a third.
        assert run(override(config, "stream.epochs", 30), "longer").rows[0]["acc"] > 0.5
    if method in AT_ZERO:
        zero, *plain = AT_ZERO[method]
        off, expected = (finish(start(c)) for c in (configured(method, zero), configured(*plain)))
        np.testing.assert_allclose(off.records[0].loss, expected.records[0].loss, rtol=1e-4)
        assert not np.allclose(wave.records[0].loss[:18], off.records[0].loss, rtol=1e-4)


def test_online_and_with_shifts():
    online = {"methods": "stable", "stream.online": True, "augmentation.crop_padding": 1}
    config = tiny(OWN_WIDTH | online)
    wave = keeps_its_structure_and_starts_finite(config)
    ignores_padding(config, wave)
    resumes_exactly(config, wave, first_boundary(config) + 1)


def test_every_recipe_with_a_weight_is_reduced():
    weighted = {
        name
        for name, recipe in BUILT_IN.items()
        if any("weight" in path for path in named(recipe()))
    }
    # No other method has prompts, a second view or Muon.
    assert weighted and weighted - {"l2p", "mkd", "steady"} <= set(AT_ZERO)


@pytest.mark.parametrize("file", PARTS, ids=lambda file: file.stem)
def test_a_part_uses_only_public_names(file):
    public = {name: getattr(jaxcl, name).__all__ for name in ("config", "methods", "models")}
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("jaxcl") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("jaxcl")):
            names = public.get(node.module.removeprefix("jaxcl."), [])
            assert {a.name for a in node.names} <= set(
                jaxcl.__all__ if node.module == "jaxcl" else names
            )
        elif isinstance(node, ast.Attribute):
            assert node.attr not in ("network", "memory")
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            assert is_own or node.attr == "_replace" or not node.attr.startswith("_")
