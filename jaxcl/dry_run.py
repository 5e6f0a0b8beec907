"""What an experiment would do and cost, from shapes and arithmetic alone."""

import json

import jax
import numpy as np
from rich.filesize import decimal

from jaxcl import engine
from jaxcl.experiment import Experiment
from jaxcl.pytree import Tree
from jaxcl.state import Weights
from jaxcl.workdir import Workdir


def describe(experiment: Experiment, workdir: Workdir, stop: int) -> str:
    config, stream, dataset = experiment.config, experiment.stream, experiment.stream.dataset
    weights = experiment.network.weight_shapes
    seeds, steps = len(config.seeds), int(stream.task_end[-1])
    lines = [
        json.dumps(experiment.description(), indent=2),
        "",
        f"Work directory: {workdir.path}",
        experiment.overview(),
        f"Runs: {seeds * len(config.methods)} (methods × seeds = {len(config.methods)} × {seeds})",
        f"Steps: {steps:,} a run, in {stream.tasks} tasks"
        + f", stopping at {stop}" * (stop < steps),
        "Estimates, for all seeds of a method:",
    ]
    evaluations = int(np.count_nonzero(experiment.probe_rows()))
    trace = 4 * (steps + evaluations * dataset.classes * (1 + config.evaluation.ema))
    for method in config.methods:
        run = experiment.run(method, 0)
        state = _bytes(jax.eval_shape(engine.init, run, weights, dataset.train.x[0]))
        # Seeds take turns, on a working copy of their state.
        device = _bytes((dataset.train, dataset.test)) + (seeds + 1) * state
        device += _activation_bytes(experiment, weights, stream.batch_size + run.replay_rows)
        disk = seeds * (state + trace)
        training, evaluation = (work[:stop].sum() for work in experiment.work(method))
        lines.append(
            f"  {method}: device memory {decimal(device)}, disk {decimal(disk)}, "
            f"evaluation {evaluation / (training + evaluation):.0%} of the arithmetic"
        )
    return "\n".join(lines)


def _activation_bytes(experiment: Experiment, weights: Weights, rows: int) -> int:
    """What the backward pass would keep if the compiler fused nothing."""
    network = experiment.network

    def residuals(weights: Weights, x: jax.Array, valid: jax.Array) -> Tree:
        return jax.vjp(lambda w: network.train(w, x, valid)[0], weights)[1]

    x = jax.ShapeDtypeStruct((rows, *network.shape), np.uint8)
    return _bytes(jax.eval_shape(residuals, weights, x, jax.ShapeDtypeStruct((rows,), bool)))


def _bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
