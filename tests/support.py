"""A tiny experiment, and a tiny convolutional run. Tests share them to share compilations."""

import dataclasses
import re
import sys
import time
from pathlib import Path

import chex
import jax
import numpy as np
import pandas
import pytest

import jaxcl
from jaxcl.config.fields import converted
from jaxcl.core.optimizer import Optimizer
from jaxcl.data import sources
from jaxcl.data.settings import Data
from jaxcl.engine.spec import Run
from jaxcl.methods import Forward
from jaxcl.models.layers import torch_uniform
from jaxcl.models.network import Network
from jaxcl.models.resnet import ResNet
from jaxcl.parallel import compiled
from jaxcl.parallel.feeding import DeviceData
from jaxcl.parallel.sharding import Layout
from jaxcl.parallel.wave import Wave
from jaxcl.prepare.experiment import Experiment, ResolvedRun
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage import checkpoints
from tests import reference

# Three tasks of 40 rows: batches of 16, 16 and 8, twice over, so 18 steps in all.
TINY = {
    "data.classes": 6,
    "data.train_per_class": 25,
    "stream.tasks": 3,
    "stream.epochs": 2,
    "stream.batch_size": 16,
    "model.width": 16,
    "memory.size": 20,
    "seeds": "0,1",
    "methods": "er",
}
# What `reference` assumes: every row that was ever offered is replayed.
REPLAY_ALL = {"memory.size": 240, "memory.batch_size": 240, "evaluation.ema": True}
TINY_FLAGS = ["--config", "digits", *(f"--config.{key}={value}" for key, value in TINY.items())]
TINY_FLAGS += ["--no-report"]
DOCS = Path(__file__).parents[1] / "docs"
MODULE = [sys.executable, "-m", "jaxcl.main"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")


def tiny(changes=None):
    return jaxcl.load_config("digits", TINY | (changes or {}))


def run(config, workdir="work", **options):
    return jaxcl.run(config, workdir, **{"progress": False, "report": False} | options)


def load(source, data_dir=None, **fields):
    return sources.load(converted(Data(source=source, **fields)), data_dir)


def prepare(config):
    sweep = Sweep(config)
    return sweep.experiment(sweep.runs[0])


def on_one_device(blocks, block=1):
    return Layout(tuple(jax.local_devices()[:1]), blocks, block)


def start(experiment, layout=None, piece_bytes=None):
    if not isinstance(experiment, Experiment):
        experiment = prepare(experiment)
    config = experiment.config
    runs = [ResolvedRun(experiment, seed) for seed in config.seeds]
    layout = layout or on_one_device(len(runs))
    feed = DeviceData(experiment.stream.cells, layout, piece_bytes)
    return Wave(feed, runs, [run.empty_record() for run in runs])


def finish(wave):
    while wave.live:
        wave.advance(1000)
    return wave


def assert_matches_numpy(results, config, rtol=1e-4, atol=0):
    stream, initial = prepare(config).stream, start(config).states().student.params
    (method,) = config.methods
    for row, seed in enumerate(config.seeds):
        params = jax.tree.map(lambda a, row=row: a[row], initial)
        expected = reference.simulate(method, params, config, stream.for_seed(seed))
        for model in results._find(method, seed, None).models:
            trace, which = results.trace(method, seed, model), int(model == "ema")
            np.testing.assert_allclose(trace.loss, expected["loss"], rtol, atol)
            for name in (name for name in expected if "accuracy" in name):
                np.testing.assert_allclose(
                    getattr(trace, name), expected[name][which], err_msg=name
                )
    return expected


def traces(results):
    """Every run's arrays, without the names of its checkpoints or its time."""
    return {
        record.id: {
            k: v for k, v in vars(record).items() if "checkpoint" not in k and k != "seconds"
        }
        for record in results._records
    }


def untimed(folder="work"):
    """results.csv, less the one column that never repeats."""
    return pandas.read_csv(Path(folder, "results.csv")).drop(columns="seconds")


def outcome(results):
    """The traces, and each run's weights, momentum, teacher and memory at its end."""
    states = {}
    for record in results._records:
        stored = checkpoints.read(
            results.workdir / "checkpoints" / record.method / record.checkpoint
        )
        states[record.id] = {name: a[record.checkpoint_row] for name, a in stored.items()}
    return traces(results), states


def example(page, number=0):
    """One of the manual's blocks of Python."""
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)[number]


def files(folder="work"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def flip(file, place, bit=0):
    """In place, as a failing disk does."""
    np.memmap(file, np.uint8, "r+")[place] ^= 1 << bit


def wait_until(condition, processes):
    deadline = time.monotonic() + 180
    while not condition():
        assert all(process.poll() is None for process in processes), "A process has ended."
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


def assert_same(a, b):
    chex.assert_trees_all_equal(a, b)


def forward_with(**fields):
    """A `Forward` with None for all that a test does not give."""
    return Forward(**{field.name: None for field in dataclasses.fields(Forward)} | fields)


def small_resnet(shape, classes, rngs):
    return ResNet(shape, classes, rngs, width=4, stages=2, depth=1, pool=4, init=torch_uniform)


SMALL_RESNET = Network(small_resnet, (8, 8, 3), 4, mean=(128.0,), std=(64.0,))


def chunk_arguments(method, network=SMALL_RESNET, memory_size=12, vmap=False):
    """What `programs.chunk` takes for two runs of four online steps: of six rows, but the last."""
    random = np.random.default_rng(0)
    x = random.integers(256, size=(40, *network.shape), dtype=np.uint8)
    data = x, np.arange(40, dtype=np.int32) % network.classes
    replay_rows = 6 if method.replay else 0
    one = Run(
        0, method, Optimizer(learning_rate=0.05), network, memory_size, replay_rows, online=True
    )
    layout = on_one_device(1, 2) if vmap else on_one_device(2)
    runs = layout.stack([one.replace(seed=seed, evaluate_ema=True) for seed in (0, 1)])
    index = np.tile(np.arange(24).reshape(4, 6), (2, 1, 1))
    return layout, {
        "runs": runs,
        "states": compiled.init(layout, runs, x[0]),
        "data": data,
        "rows": compiled.RowNumbers(index, index < 22, np.ones(2, bool)),
        "probe_data": data,
        "probe": np.tile(np.arange(30, 40).reshape(2, 5), (2, 1, 1)),
        "schedule": compiled.Schedule(4, np.ones(4, bool), np.full(4, 9)),
    }
