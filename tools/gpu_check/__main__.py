"""Compile the chunk of four experiments for an H100, on any machine, and check its loop.

    python3 -m venv ../cuda && ../cuda/bin/pip install -e . nvidia-cuda-nvcc-cu12
    ../cuda/bin/pip install --no-deps jax-cuda12-pjrt==VERSION jax-cuda12-plugin==VERSION
    ../cuda/bin/python -m tools.gpu_check

VERSION is jaxlib's. It needs no data, driver or cuDNN. It exits 1 if a step copies the data or the
memory, or if the program has a collective or a host callback. Nothing is tuned or timed.
"""

import argparse
import dataclasses
import importlib.util
import math
import os
import sys
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxcl
from jaxcl import engine
from jaxcl.evaluation.accuracy import block_size
from jaxcl.parallel import compiled
from jaxcl.parallel.feeding import LONGEST_CHUNK
from jaxcl.parallel.sharding import Layout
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
    "cifar10": Case("cifar10", "er_ed", (32, 32, 3), "uint8", 10, 50_000, 2500),
    "mini_imagenet": Case("mini_imagenet", "er_ed", (84, 84, 3), "uint8", 100, 50_000, 2500),
    "core50": Case("core50", "ar1_class_weight", (8, 8, 512), "float32", 50, 119_894, 44_972),
    "stable": Case("cifar10:online", "stable", (32, 32, 3), "uint8", 10, 50_000, 2500),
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


def compile_case(case: Case, layout: Layout) -> tuple[Any, dict[str, tuple[str, int]]]:
    """Compile the chunk with one run on each device, and list the tables that it must not copy."""
    config = jaxcl.load_config(case.config)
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
    data = shaped((example.ravel(), np.int32(0)), layout.width * case.rows)
    schedule = shaped(compiled.Schedule(np.int32(0), index[:, 0] > 0, index[:, 0]))
    runs, states, rows, probe = shaped((run, state, rows, probe), layout.width)
    program = compiled.chunk.lower(layout, runs, states, data, rows, data, probe, schedule)
    kind = {"uint8": "u8", "float32": "f32"}[case.dtype]
    counts = (case.rows, run.memory_size)
    tables = zip(("data", "memory"), counts, strict=True)
    return program.compile(), {name: (kind, count * example.size) for name, count in tables}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    names = parser.parse_args().cases
    faults = []
    layout = Layout(h100s(2), blocks=1, block=1)  # With two, a collective would show.
    for name in names:
        with mock.patch.object(jax, "default_backend", lambda: "gpu"):  # jaxcl decides by it.
            program, tables = compile_case(CASES[name], layout)
        chunk = Chunk(program.as_text())
        report = program.memory_analysis()
        (step, loops) = chunk.kernels()
        found = chunk.faults(tables)
        print(
            f"{name}: {report.temp_size_in_bytes / 1e6:,.0f} MB of scratch memory, {step} kernels "
            f"a step, and {loops} a turn of its inner loops. {', '.join(found) or 'No faults'}",
            flush=True,
        )
        faults += found
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
