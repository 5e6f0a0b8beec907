"""Step and compile time of jaxcl's loop, beside plain JAX.

Both train on 128 random rows of 32 x 32 x 3 with SGD and momentum. The baseline is `lax.conv`,
differentiated and jitted outside any loop. jaxcl runs `er` (64 new and 64 replayed rows), alone,
as one of several seeds, and with evaluation. The contenders take turns, so that drift hits all.
"""

import platform
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from jaxcl import methods
from jaxcl.core.optimizer import Optimizer
from jaxcl.engine.spec import Run
from jaxcl.evaluation.accuracy import block_size
from jaxcl.models.network import ARCHITECTURES, Network
from jaxcl.parallel import compiled
from jaxcl.parallel.sharding import Layout
from jaxcl.streams.stream import in_blocks
from jaxcl.utils.pytree import Tree

SHAPE = (32, 32, 3)
CLASSES = 10
ROWS = 128
PROBE_ROWS = 500
EXAMPLES = 1000
Contender = tuple[float, Callable[[], object], int]  # Compile time, a call, and its steps.


class CNN(nnx.Module):
    """Stock Flax layers, with nothing done for speed."""

    def __init__(self, shape: tuple[int, ...], classes: int, rngs: nnx.Rngs):
        self.first = nnx.Conv(shape[-1], 32, (3, 3), rngs=rngs)
        self.second = nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.hidden = nnx.Linear(64 * (shape[0] // 4) * (shape[1] // 4), 256, rngs=rngs)
        self.head = nnx.Linear(256, classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.max_pool(nnx.relu(self.first(x)), (2, 2), strides=(2, 2))
        x = nnx.avg_pool(nnx.relu(self.second(x)), (2, 2), strides=(2, 2))
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), -1))))


def plain_resnet(params: Tree, x: Array) -> Array:
    """Slim ResNet-18 without jaxcl's row masks or running statistics, which would slow it."""

    def layer(params: Tree, x: Array, stride: int = 1) -> Array:
        kernel = params["conv"]["kernel"]
        norm = params["norm"]
        padding = [(len(kernel) // 2,) * 2] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout)
        return jax.nn.standardize(x, axis=(0, 1, 2)) * norm["scale"] + norm["bias"]

    x = jax.nn.relu(layer(params["stem"], x))
    for block in params["blocks"].values():
        stride = 2 if "shortcut" in block else 1
        shortcut = layer(block["shortcut"], x, stride) if stride > 1 else x
        x = jax.nn.relu(layer(block["first"], x, stride))
        x = jax.nn.relu(layer(block["second"], x) + shortcut)
    return x.mean((1, 2)) @ params["head"]["kernel"] + params["head"]["bias"]


def baseline(network: Network, data: compiled.Examples, steps: int) -> Contender:
    weights = network.init(jax.random.key(0))
    sgd = optax.sgd(0.01, 0.9)
    x = (data[0][:ROWS] - 128.0) / 64
    y = data[1][:ROWS]

    def loss(params: Tree, x: Array, y: Array) -> Array:
        if network.architecture is CNN:
            logits = network.predict(weights.replace(params=params), x)
        else:
            logits = plain_resnet(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def step(params: Tree, momentum: Tree, x: Array, y: Array) -> Tree:
        updates, momentum = sgd.update(jax.grad(loss)(params, x, y), momentum)
        return optax.apply_updates(params, updates), momentum

    state = (weights.params, sgd.init(weights.params))
    began = time.perf_counter()
    program = jax.jit(step).lower(*state, x, y).compile()
    return (
        time.perf_counter() - began,
        lambda: [program(*state, x, y) for _ in range(steps)],
        steps,
    )


def engine(
    network: Network, data: compiled.Examples, steps: int, seeds: int, evaluated: int
) -> Contender:
    run = Run(
        0, methods.er(), Optimizer(learning_rate=0.01), network, EXAMPLES, replay_rows=ROWS // 2
    )
    layout = Layout(tuple(jax.local_devices()[:1]), blocks=seeds, block=1)
    runs = layout.stack([run.replace(seed=seed) for seed in range(seeds)])

    def all_valid(index: np.ndarray) -> compiled.RowNumbers:
        return compiled.RowNumbers(index, np.ones(index.shape, bool), np.ones(seeds, bool))

    everything = all_valid(np.tile(np.arange(EXAMPLES), (seeds, 1)))
    states = compiled.init(layout, runs, data[0][0])
    states = compiled.end_task(layout, runs, states, data, everything)
    rows = all_valid(np.random.default_rng(0).integers(EXAMPLES, size=(seeds, steps, ROWS // 2)))
    probe = np.stack([in_blocks(np.arange(PROBE_ROWS), block_size(network, PROBE_ROWS))] * seeds)
    schedule = compiled.Schedule(steps, np.ones(steps, bool), np.full(steps, evaluated))
    arguments = data, rows, data, probe, schedule
    jax.clear_caches()
    began = time.perf_counter()
    program = compiled.chunk.lower(layout, runs, states, *arguments).compile()

    def call() -> object:
        nonlocal states
        states, log = program(runs, states, *arguments)
        assert log.finite.all()
        return states

    return time.perf_counter() - began, call, steps * seeds


def compare(name: str, contenders: dict[str, Contender], repeats: int) -> None:
    times: dict[str, list[float]] = {label: [] for label in contenders}
    for _ in range(1 + repeats):
        for label, (_, call, steps) in contenders.items():
            began = time.perf_counter()
            jax.block_until_ready(call())
            times[label].append(1000 * (time.perf_counter() - began) / steps)
    reference = statistics.median(next(iter(times.values()))[1:])
    print(f"\n{name:<32}{'compile, s':>11}{'ms a step':>11}{'range':>16}{'ratio':>7}")
    for label, (_warm_up, *measured) in times.items():
        median = statistics.median(measured)
        spread = f"{min(measured):.0f} to {max(measured):.0f}"
        numbers = f"{contenders[label][0]:11.1f}{median:11.0f}{spread:>16}{median / reference:7.2f}"
        print(f"  {label:<30}{numbers}", flush=True)


def run(networks: list[str], seeds: int, steps: int, repeats: int) -> None:
    known = {
        "slim_resnet18": Network(ARCHITECTURES["slim_resnet18"], SHAPE, CLASSES),
        "cnn": Network(CNN, SHAPE, CLASSES, mean=(0.0,), std=(64.0,)),
    }
    print(
        f"jax {jax.__version__}, Python {platform.python_version()}, {jax.devices()[0].device_kind}"
    )
    random = np.random.default_rng(0)
    x = jnp.array(random.integers(256, size=(EXAMPLES, *SHAPE), dtype=np.uint8))
    data = x, jnp.array(random.integers(CLASSES, size=EXAMPLES))
    for name in networks:
        work = known[name], data, steps
        contenders = {
            "single jitted lax.conv step": baseline(*work),
            "jaxcl, one seed": engine(*work, 1, 0),
            f"jaxcl, per seed of {seeds}": engine(*work, seeds, 0),
            f"jaxcl, evaluating {PROBE_ROWS} rows": engine(*work, 1, PROBE_ROWS),
        }
        compare(name, contenders, repeats)
