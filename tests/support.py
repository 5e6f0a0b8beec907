"""A tiny experiment, and a tiny convolutional run. Tests share them to share compilations."""

import jax
import numpy as np

import jaxcl
from jaxcl import programs
from jaxcl.engine import Run
from jaxcl.experiment import Experiment
from jaxcl.group import DeviceData, Group
from jaxcl.models.layers import torch_uniform
from jaxcl.models.network import Network
from jaxcl.models.resnet import ResNet
from jaxcl.optimizer import Optimizer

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
TINY_FLAGS = ["--config", "digits", *(f"--config.{key}={value}" for key, value in TINY.items())]


def tiny(changes=None):
    return jaxcl.load_config("digits", TINY | (changes or {}))


def run(config, workdir="work", **options):
    return jaxcl.run(config, workdir, progress=False, **options)


def start(experiment):
    if not isinstance(experiment, Experiment):
        experiment = Experiment.prepare(experiment)
    config = experiment.config
    records = [experiment.empty_record(config.methods[0], seed) for seed in config.seeds]
    return Group(experiment, DeviceData.of(experiment), None, records)


def finish(group):
    while group.training:
        group.advance(1000)
    return group


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, a, b)


def small_resnet(shape, classes, rngs):
    return ResNet(shape, classes, rngs, width=4, stages=2, depth=1, pool=4, init=torch_uniform)


SMALL_RESNET = Network(small_resnet, (8, 8, 3), 4, mean=(128.0,), std=(64.0,))


def chunk_arguments(method, network=SMALL_RESNET, seeds=(0, 1), memory_size=12):
    """What `programs.chunk` takes for four online steps of six rows; the last has only four."""
    random = np.random.default_rng(0)
    x = random.integers(256, size=(40, *network.shape), dtype=np.uint8)
    data = x, np.arange(40, dtype=np.int32) % network.classes
    replay_rows = 6 if method.replay else 0
    one = Run(
        0, method, Optimizer(learning_rate=0.05), network, memory_size, replay_rows, online=True
    )
    runs = programs.stack([one.replace(seed=seed, evaluate_ema=True) for seed in seeds])
    index = np.tile(np.arange(24).reshape(4, 6), (len(seeds), 1, 1))
    probe = np.tile(np.arange(30, 40).reshape(2, 5), (len(seeds), 1, 1))
    valid = np.arange(24).reshape(4, 6) < 22
    schedule = programs.Schedule(4, valid, np.ones(4, bool), np.full(4, 9))
    states = programs.init(runs, x[0])
    return dict(runs=runs, states=states, data=data, index=index, probe=probe, schedule=schedule)  # noqa: C408
