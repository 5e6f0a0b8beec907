import ast
import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcl
from jaxcl import engine, methods
from jaxcl.core.state import Batch
from jaxcl.engine.batch_plan import BatchPlan
from jaxcl.methods import Method, Part, Terms
from jaxcl.methods.parts.cross_entropy import CrossEntropy
from jaxcl.parallel import compiled
from jaxcl.streams.cells import ProbeChoice
from jaxcl.streams.stream import Batches, TaskStream
from tests.support import (
    REPLAY_ALL,
    assert_matches_numpy,
    assert_same,
    chunk_arguments,
    finish,
    prepare,
    run,
    start,
    tiny,
)

ONLINE = {"stream.online": True}
ROTATED = {"stream.scenario": "rotated", "stream.rotation": 50, "data.train_per_class": 7}
VARIATIONS = [
    ("er", {"recipes.er.nearest_mean": True, "optimizer.learning_rate": 0.2}),
    ("stable", ONLINE | {"recipes.stable.serve_ema": False}),
    ("er_mt_ed", {"stream.epochs": 13, "optimizer.learning_rate": 0.01}),  # Past the warm-up.
    ("er", {"optimizer.reset": False, "optimizer.weight_decay": 0.05}),
    ("er_mt_ed", {"seeds": "0-8"}),  # Enough to be vectorised, and with a row of padding.
    ("er_ed", {"model.mask_unseen": False, "memory.policy": "reservoir"}),
    ("er_ed", {"evaluation.task_incremental": True, "stream.class_order": "shuffled"}),
    ("er_ed", {"stream.visits": 2, "stream.blur": 0.2, "stream.first_task_classes": 3}),
    ("er", {"stream.task_classes": "4,1/0,1/4,2,1", "memory.size": 80}),
    ("er_ed", ROTATED | {"stream.domain_order": "shuffled"}),
]


@pytest.mark.filterwarnings("ignore:The stream has 4 of")
@pytest.mark.parametrize(
    ("method", "changes"),
    [
        *((method, ONLINE) for method in ("er", "er_ed", "er_mt_ed", "derpp", "stable")),
        *(pytest.param(*variation, marks=pytest.mark.slow) for variation in VARIATIONS),
    ],
    ids=str,
)
def test_whole_runs_match_numpy(method, changes):
    config = tiny(REPLAY_ALL | {"methods": method} | changes)
    assert_matches_numpy(run(config), config)


@pytest.mark.parametrize("method", ["er_ed", pytest.param("stable", marks=pytest.mark.slow)])
def test_online_run_is_unchanged_when_task_identities_are_hidden(method, monkeypatch):
    experiment = prepare(tiny(ONLINE | {"methods": method}))
    real, told = experiment.stream, finish(start(experiment))

    class Hidden(TaskStream):
        task_end = real.task_end[-1:]

    def as_one_long_task(plan, task):
        tasks = [real.for_seed(plan.stream.seed).batches(t) for t in range(3)]
        return Batches(np.vstack([b.index for b in tasks]), np.vstack([b.valid for b in tasks]))

    monkeypatch.setattr(BatchPlan, "batches", as_one_long_task)
    stream = Hidden.build(real.dataset, dataclasses.replace(real.settings, tasks=1), ProbeChoice())
    blind = finish(start(dataclasses.replace(experiment, stream=stream)))
    assert blind.step == told.step == 18
    assert_same(blind._states, told._states)
    assert_same([r.loss for r in blind.records], [r.loss for r in told.records])


def test_only_the_memory_reaches_the_past_and_nothing_trains_on_the_probe():
    experiment = prepare(tiny({"methods": "er_ed", "seeds": "0"}))
    x, y, probe = *experiment.stream.dataset.train[:2], experiment.stream.probe

    def final_state(poisoned_from_start, poisoned_after_first_task):
        wave, pixels = start(experiment), np.asarray(x)
        for rows in poisoned_from_start, poisoned_after_first_task:
            pixels[rows] = 255
            data = wave._device_data._whole["train"] = pixels.copy(), y
            wave._windows = [window._replace(data=data) for window in wave._windows]
            wave.advance(6)
        return finish(wave)._states

    clean = final_state([], [])
    assert_same(final_state(probe, y < 2), clean)
    with pytest.raises(AssertionError):
        assert_same(final_state([], y < 4), clean)


def test_replay_without_a_memory_is_finetuning():
    results = run(tiny({"methods": "er,finetune", "memory.size": 0}))
    np.testing.assert_array_equal(results.trace("er", 0).loss, results.trace("finetune", 0).loss)


@pytest.mark.parametrize("online", [False, True])
def test_the_memory_ends_full_and_balanced(online):
    memory = finish(start(tiny({"stream.online": online})))._states.memory
    for labels in memory.rows["y"]:
        assert np.bincount(labels).tolist() == [4, 4, 3, 3, 3, 3]


def test_the_engine_imports_no_particular_part():
    allowed = {f"jaxcl.methods.{name}" for name in ("arguments", "base", "method")}
    for file in Path(engine.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxcl.methods"):
                assert node.module in allowed, file.name


class Anchor(Part):
    """A part that the engine has never heard of: stay near the weights of the last boundary."""

    name = "anchor"
    weight: float = 3.0

    def init(self, setup):
        return setup.student.params

    def loss(self, forward, own):
        distance = optax.tree.norm(optax.tree.sub(forward.params, own), squared=True)
        return Terms(stability=self.weight * distance)

    def end_task(self, context, rows, own):
        return context.student.params


ANCHORED = {"recipes.anchored": Method((CrossEntropy(), Anchor())), "methods": "anchored"}


def test_a_new_part_keeps_state_and_adds_a_loss():
    wave, plain = start(tiny(ANCHORED)), start(tiny())
    initial = jax.device_get(wave._states.student.params)
    for each in wave, plain:
        each.advance(1)
    params = jax.device_get(wave._states.student.params)
    moved = jax.tree.map(lambda a, b: a[0] - b[0], params, initial)
    for each in wave, plain:
        each.advance(5)
    penalty = wave.records[0].loss[1] - plain.records[0].loss[1]
    assert penalty == pytest.approx(3 * sum(np.sum(a**2) for a in jax.tree.leaves(moved)), rel=1e-3)
    assert_same(wave._states.parts["anchor"], wave._states.student.params)


def test_a_method_that_needs_boundaries_is_refused_online():
    with pytest.raises(jaxcl.InputError, match="anchored needs task boundaries"):
        tiny(ANCHORED | ONLINE)


@pytest.mark.slow
def test_the_compiled_chunk_is_the_plain_step_driven_from_the_host():
    """With batch normalisation and native convolutions, one run at a time."""
    layout, arguments = chunk_arguments(methods.er_mt_ed())
    one, state = jax.tree.map(lambda a: jnp.array(a[1]), (arguments["runs"], arguments["states"]))
    states, log = compiled.chunk(layout, **arguments)
    (x, y), step = arguments["data"], jax.jit(engine.step)
    for i, rows in enumerate(arguments["rows"].index[1]):
        state, info = step(one, state, Batch(x[rows], y[rows], arguments["rows"].valid[1, i]), True)
        assert log.loss[1, i] == pytest.approx(float(info.loss), rel=1e-4)
    for ours, plain in zip(jax.tree.leaves(states), jax.tree.leaves(state), strict=True):
        np.testing.assert_allclose(ours[1], plain, rtol=1e-3, atol=1e-5)
    for model, weights in enumerate([state.student, state.ema]):
        hits = one.network.predict(weights, x[30:39]).argmax(1) == y[30:39]
        np.testing.assert_array_equal(log.correct[1, -1, model], np.bincount(y[30:39], hits))


@pytest.mark.slow
def test_evaluation_and_padding_leave_weights_and_statistics_alone():
    layout, arguments = chunk_arguments(methods.er_mt_ed())
    expected, _ = compiled.chunk(layout, **arguments)
    assert not np.allclose(expected.student.statistics["stem"]["norm"]["mean"], 0)

    _, arguments = chunk_arguments(methods.er_mt_ed())
    arguments["schedule"] = arguments["schedule"].replace(probe_rows=np.zeros(4, int))
    states, log = compiled.chunk(layout, **arguments)
    assert not log.correct.any()
    assert_same(states, expected)

    _, arguments = chunk_arguments(methods.er_mt_ed())
    arguments["rows"].index[:, -1, -2:] = 27
    assert_same(compiled.chunk(layout, **arguments)[0], expected)
