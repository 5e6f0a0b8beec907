import re

import jax
import pytest

from jaxcl import engine, methods
from jaxcl.core.optimizer import Optimizer
from jaxcl.core.replay_buffer import Quantization
from jaxcl.core.state import Batch
from jaxcl.engine.spec import Run
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.models.network import ARCHITECTURES, Network
from jaxcl.parallel import compiled
from tests.support import SMALL_RESNET, assert_same, chunk_arguments, run, start, tiny

MLP = Network(ARCHITECTURES["mlp"], (8, 8, 3), 4, width=8, std=(255.0,))


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.slow
def test_compilations_do_not_grow_with_tasks(compilations, online):
    counts = []
    for tasks in 1, 7:  # Seven tasks of ten whole classes all differ in length.
        jax.clear_caches()
        compilations.clear()
        whole = {"data.classes": None, "data.train_per_class": None, "methods": "er_ed"}
        run(tiny(whole | {"stream.tasks": tasks, "stream.online": online}), f"work{tasks}")
        counts.append(len(compilations))
    assert 3 <= counts[0] == counts[1]


def test_seeds_and_float_settings_do_not_recompile(compilations):
    run(tiny({"methods": "er_ed"}), "first")
    compilations.clear()
    floats = {"optimizer.learning_rate": 0.01, "recipes.er_ed.distillation.weight": 2}
    run(tiny({"methods": "er_ed", "seeds": "5,6"} | floats), "second")
    assert not compilations


@pytest.mark.parametrize("method", ["er_clip", "er_ed", "er_ace", "derpp", "agem", "mir", "stable"])
@pytest.mark.slow
def test_the_step_lowers_for_accelerators_with_native_convolutions(method):
    layout, arguments = chunk_arguments(BUILT_IN[method]())
    leaves, structure = jax.tree.flatten(arguments)
    chunk = compiled.chunk.__wrapped__
    flat = jax.jit(lambda *a: jax.tree.leaves(chunk(layout, **structure.unflatten(a))))
    text = jax.export.export(flat, platforms=["tpu", "cuda"])(*leaves).mlir_module()
    assert "dim_numbers = [f, 0, 1, b]x[i, 0, 1, o]->[0, 1, b, f]" in text  # A weight gradient.
    assert "optimization_barrier" not in text
    assert "callback" not in text


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_dense_step_and_a_boundary_lower_for_accelerators(platform):
    layout, arguments = chunk_arguments(methods.er_ed(), MLP, vmap=True)
    leaves, structure = jax.tree.flatten(arguments)

    def task(*leaves):
        a = structure.unflatten(leaves)
        states, log = compiled.chunk.__wrapped__(layout, **a)
        rows = a["rows"].replace(index=a["rows"].index[:, 0], valid=a["rows"].valid[:, 0])
        states = compiled.end_task.__wrapped__(layout, a["runs"], states, a["data"], rows)
        return jax.tree.leaves((states, log))

    text = jax.export.export(jax.jit(task), platforms=[platform])(*leaves).mlir_module()
    assert "stablehlo.dot_general" in text and "stablehlo.sort" in text


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_ar1_on_latents_lowers_for_accelerators_with_native_convolutions(platform):
    network = Network(ARCHITECTURES["mobilenet_v1"].above(24), (2, 2, 8), 4)
    run = Run(
        0,
        methods.ar1_class_weight(si_weight=1.0),
        Optimizer(),
        network,
        5,
        5,
        quantization=Quantization("uint8"),
    )

    def task(x, y):
        state = engine.start_task(run, engine.init(run, network.init(jax.random.key(0)), x[0]), y)
        state, _ = engine.step(run, state, Batch(x, y, y >= 0, y), True)
        return jax.tree.leaves(engine.end_task(run, state, Batch(x, y, y >= 0)))

    rows = jax.ShapeDtypeStruct((4, 2, 2, 8), "f4"), jax.ShapeDtypeStruct((4,), "i4")
    text = jax.export.export(jax.jit(task), platforms=[platform])(*rows).mlir_module()
    assert "feature_group_count = 8" in text and "callback" not in text


def test_a_chunk_reuses_the_state_and_leaves_the_data_on_the_device():
    layout, arguments = chunk_arguments(methods.er(), MLP)
    arguments = jax.device_put(arguments)
    with jax.transfer_guard("disallow"):
        jax.block_until_ready(compiled.chunk(layout, **arguments))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(arguments["states"]))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU compiler's output")
@pytest.mark.parametrize(("network", "vmap"), [(MLP, True), (MLP, False), (SMALL_RESNET, False)])
@pytest.mark.slow
def test_a_cpu_step_neither_copies_the_memory_nor_has_a_slow_convolution(network, vmap):
    layout, arguments = chunk_arguments(methods.er(), network, memory_size=1237, vmap=vmap)
    text = compiled.chunk.lower(layout, **arguments).compile().as_text()
    assert ("jaxcl_convolve" in text) == (network is SMALL_RESNET)
    assert "dim_labels" not in text  # No convolution is left to XLA.
    whole_memory = r"= u8\[(?:\d+,)*1237,8,8,3\]\S* ([\w-]+)\("
    # The loop over steps is the innermost one that carries the memory.
    bodies = dict(re.findall(r"^%?([\w.-]+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    loops = set(re.findall(r"1237,8,8,3\].* while\(.*body=%?([\w.-]+)", text))
    steps = [b for name, b in bodies.items() if name in loops and "conditional(" in b]
    assert len(steps) == 1
    assert "copy" not in re.findall(whole_memory, steps[0])
    assert "copy" not in "".join(re.findall(r"(\S+) = u8\[(?:\d+,)*1237,8,8,3\]", steps[0]))


def test_results_do_not_depend_on_the_length_of_chunks():
    long, short = start(tiny({"methods": "er_ed"})), start(tiny({"methods": "er_ed"}))
    for wave, steps in (long, 1000), (short, 1), (short, 4):
        for _ in range(8):
            if wave.live:
                wave.advance(steps)
    assert not short.live
    assert_same(long._states, short._states)
    assert_same(vars(long.records[1]), vars(short.records[1]))
