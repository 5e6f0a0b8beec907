"""Compile the chunk of some experiments for an H100, on any machine, and check it.

    python3 -m venv ../cuda && ../cuda/bin/pip install -e . nvidia-cuda-nvcc-cu12
    ../cuda/bin/pip install --no-deps jax-cuda12-pjrt==VERSION jax-cuda12-plugin==VERSION
    ../cuda/bin/python -m tools.gpu_check

VERSION is jaxlib's. It needs no data, driver or cuDNN. It exits 1 if a step or its evaluation waits
for the host, copies the data or the memory, or has a collective. Nothing is tuned or timed.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxcl
from jaxcl import engine
from jaxcl.config.fields import for_method
from jaxcl.evaluation.accuracy import block_size
from jaxcl.parallel import compiled
from jaxcl.parallel.feeding import LONGEST_CHUNK
from jaxcl.parallel.sharding import Layout
from jaxcl.parallel.static_calls import StaticCalls
from jaxcl.prepare import experiment
from jaxcl.prepare.blueprint import Blueprint
from tools.gpu_check.hlo import Chunk

_H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 85_049_802_752,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 minor: 0 }",
}


class Case(NamedTuple):
    config: str
    method: str
    shape: tuple[int, ...]  # Of what the trained layers are given.
    dtype: str
    classes: int
    rows: int
    probe_rows: int


CASES = {
    "digits": Case("digits", "er_ed", (8, 8, 1), "uint8", 10, 1187, 250),
    "cifar10": Case("cifar10", "er_ed", (32, 32, 3), "uint8", 10, 50_000, 2500),
    "mini_imagenet": Case("mini_imagenet", "er_ed", (84, 84, 3), "uint8", 100, 50_000, 2500),
    "core50": Case("core50", "ar1_class_weight", (8, 8, 512), "float32", 50, 119_894, 44_972),
    "stable": Case("cifar10:online", "stable", (32, 32, 3), "uint8", 10, 50_000, 2500),
    "steady": Case("cifar100_survey", "steady", (32, 32, 3), "uint8", 100, 50_000, 2500),
}


def h100s(count: int) -> tuple[Any, ...]:
    nvcc = importlib.util.find_spec("nvidia.cuda_nvcc")
    assert nvcc and nvcc.submodule_search_locations
    folder = next(iter(nvcc.submodule_search_locations))
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={folder}"
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # It loads the plugin.
    card = " ".join(f"{key}: {value}" for key, value in _H100.items())
    text = f'gpu_device_info {{ {card} }} platform_name: "CUDA" device_description_str: "H100"'
    text += " dnn_version_info { major: 9 minor: 22 } runtime_version { major: 12 minor: 9 }"
    shape = f"1x1x{count}"
    return tuple(
        topologies.get_topology_desc("h100", "cuda", target_config=text, topology=shape).devices
    )


def compile_case(case: Case, layout: Layout) -> Iterator[tuple[compiled.Trips, Any, list[str]]]:
    """Compile each call of a chunk that evaluates the whole probe, and find its faults."""
    config = for_method(jaxcl.load_config(case.config), case.method)
    scale = ((0.5,), (0.25,))
    model = dataclasses.replace(config.model, weights=None)  # So `case.shape` is that of latents.
    network = Blueprint(model, config.compute, case.shape, case.dtype, *scale, case.classes).network
    run = experiment.build_run(config, case.method, 0, network)
    example = np.zeros(case.shape, case.dtype)
    state = jax.eval_shape(engine.init, run, network.weight_shapes, example)

    def shaped(tree: Any, *rows: int) -> Any:
        def leaf(a: Any) -> jax.ShapeDtypeStruct:
            shape = (*rows, *np.shape(a))
            dtype = jax.dtypes.result_type(a)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(bool(rows)))

        return jax.tree.map(leaf, tree)

    index = np.zeros((LONGEST_CHUNK, config.stream.batch_size), np.int32)
    rows = compiled.RowNumbers(
        index, index > 0, np.True_, index if run.traits.composes_batches else None
    )
    block = block_size(network, case.probe_rows)
    probe = np.zeros((math.ceil(case.probe_rows / block), block), np.int32)
    data = shaped((example.ravel(), np.int32(0)), len(layout.devices) * case.rows)
    schedule = shaped(compiled.Schedule(np.int32(0), index[:, 0] > 0, index[:, 0]))
    runs, states, rows, probe = shaped((run, state, rows, probe), layout.width)
    kind = {"uint8": "u8", "float32": "f32"}[case.dtype]
    tables = {
        "data": (kind, case.rows * example.size),
        "memory": (kind, layout.per_device * run.memory_size * example.size),
    }
    calls = StaticCalls(probe.shape[1:], network.spatial).cut(np.full(9, case.probe_rows))
    for trips in dict.fromkeys(trips for _, trips in calls):
        arguments = layout, runs, states, data, rows, data, probe, schedule
        program = compiled.chunk.lower(*arguments, trips=trips).compile()
        yield trips, program, Chunk(program.as_text() or "").faults(tables)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    faults = []
    devices = h100s(2)  # With two, a collective would show.
    for name, runs in itertools.product(names, (1, 3)):
        with mock.patch.object(jax, "default_backend", lambda: "gpu"):  # jaxcl decides by it.
            for trips, program, found in compile_case(CASES[name], Layout(devices, 1, runs)):
                chunk = Chunk(program.as_text())
                scratch = program.memory_analysis().temp_size_in_bytes
                print(
                    f"{name}, {runs} a device, {trips}: {scratch / 1e6:,.0f} MB of scratch "
                    f"memory, {chunk.kernels()} kernels, {chunk.waits()} waits. "
                    f"{', '.join(found) or 'No faults'}",
                    flush=True,
                )
                faults += found
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
