"""Checks of a run before any training: its size, by arithmetic, and the user's code, by tracing."""

import contextlib
import dataclasses
import functools
import math
import os
import sysconfig
import traceback
from collections.abc import Hashable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcl import engine
from jaxcl.config import hashing
from jaxcl.config.fields import value_at
from jaxcl.config.schema import Config, method_named
from jaxcl.core import optimizer
from jaxcl.core.state import Batch, State
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.kernels import debugging
from jaxcl.kernels.normalisation import portable
from jaxcl.methods.method import Traits, parts_with
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.storage.description import CODE_FIELDS
from jaxcl.streams.stream import TaskStream
from jaxcl.utils import bounds, code_version, paths
from jaxcl.utils.pytree import Tree

# Bytes on the host, with the copies that are made on the way.
_PER_STEP = 64  # Its task, its cost, and whether it is evaluated.
_PER_ROW = 10  # Of a task's table of batches.
_PER_ACCURACY = 16

_LIBRARY_FOLDERS = paths.PACKAGE, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
_NOT_THE_USERS = "<", *(os.path.join(folder, "") for folder in _LIBRARY_FOLDERS)


def check_run(config: Config, stream: TaskStream) -> None:
    """Refuse a config of one method if it does not suit the stream, or its runs are too large."""
    (name,) = config.methods
    method = method_named(config.recipes, name)
    traits = Traits(method)
    if traits.needs_new_classes:
        _check_no_class_returns(name, stream)
    classes = stream.dataset.classes
    rows = stream.task_size.astype(float)  # [tasks] About as many as an epoch has.
    if traits.needs_all_data:
        rows = np.cumsum(rows)
    elif method.replay and traits.composes_batches:
        rows += np.minimum(np.cumsum(rows) - rows, config.memory.capacity(classes))
    epochs = [stream.epochs(task) for task in range(stream.tasks)]
    steps = np.ceil(rows / stream.batch_size) * epochs * method.repeats
    check_steps(name, steps.sum(), steps.max() * stream.batch_size)

    seeds = len(config.seeds)
    evaluations = _count_evaluations(config, steps, method.repeats)
    models = 2 if config.evaluation.ema and not method.serve_ema else 1
    counts = (evaluations + stream.tasks) * models * stream.cells.count
    accuracies = (evaluations + stream.tasks) * (stream.tasks + classes)
    per_seed = 4 * steps.sum() + counts + 8 * evaluations
    bounds.check_memory(
        f"The traces of {name}, with {int(evaluations):,} evaluations of {stream.cells.count:,} "
        f"accuracies for each of {seeds:,} seeds,",
        seeds * per_seed + _PER_STEP * steps.sum() + 8 * counts + _PER_ACCURACY * accuracies,
        "Raise evaluation.every, or lower stream.epochs, stream.tasks or the number of seeds.",
    )


def check_steps(name: str, steps: float, rows_at_once: float) -> None:
    """Refuse too many steps. `rows_at_once` are those of all the batches of the longest task."""
    remedy = f"Lower stream.epochs, stream.first_task_epochs or recipes.{name}.repeats."
    if steps > bounds.STEPS:
        raise InputError(
            f"{name} would make {int(steps):,} steps; the limit is {bounds.STEPS:,}. {remedy}"
        )
    size = _PER_STEP * steps + _PER_ROW * rows_at_once
    bounds.check_memory(f"The plan of {int(steps):,} steps of {name}", size, remedy)


def _check_no_class_returns(name: str, stream: TaskStream) -> None:
    y = stream.dataset.train.y
    tasks = np.bincount(np.concatenate([np.unique(y[stream.rows(t)]) for t in range(stream.tasks)]))
    if tasks.max() > 1:
        raise InputError(
            f"{name} needs each class to come in one task, and "
            f"{stream.dataset.class_names[tasks.argmax()]!r} comes in {tasks.max()}. Leave the "
            "method out, or use stream.scenario=classes with no stream.blur or stream.visits."
        )


def _count_evaluations(config: Config, steps: np.ndarray, repeats: int) -> float:
    """Estimate the evaluations of a run whose tasks have `steps[tasks]`."""
    if config.evaluation.last_pass_only:
        steps = steps / (repeats * (config.stream.epochs if config.stream.online else 1))
    dense = config.evaluation.dense_steps
    if dense:  # Each doubling of the gaps brings half as many again.
        return np.minimum(steps, dense * (1 + np.log2(np.maximum(steps / dense, 1)) / 2)).sum()
    return max(len(steps), steps.sum() / (config.evaluation.every or math.inf))


def trace_user_code(
    config: Config, run: Run, example: np.ndarray, task_rows: int, version: Hashable
) -> dict[str, str]:
    """Trace the user's code, and return the hash of each piece by its path in `config`.

    `config` has one method, `example` is one input, and a task's end is given `task_rows` of them.
    `version` must be new whenever the code may be. Raises `InputError` if tracing fails.
    """
    (name,) = config.methods
    recipe = f"recipes.{name}"
    own = hashing.own_code(config)
    if debugging() or (not own and _is_built_in(config, name)):
        return {}
    run = with_code_versions(run, dict.fromkeys(own, version))
    batch = _batch_like(example, config.stream.batch_size)
    hint = ""
    with naming_the_line("The network"):
        if run.network.output_shapes.features is None:
            hint += " If it reads features, the network must return (logits, features)."
    if not run.traits.distils:
        hint += " If it reads the teacher, give its Method teacher=Snapshot()."
    run = run.replace(frozen=run.network.frozen_shapes)
    with naming_the_line(name, hint), code_version.scope(run.version), portable():
        traces = {recipe: _task.trace(name, run, batch, _batch_like(example, task_rows))}
        traces |= {path: _field.trace(path, run, batch) for path in own if path != recipe}
    hashes = {path: hashing.hash_trace(traces[path]) for path in own}
    on_the_host = parts_with(run.method, "task_rows") + parts_with(run.method, "task_batches")
    if on_the_host and recipe in own:
        hashes[recipe] += hashing.hash_source(on_the_host)
    return hashes


def with_code_versions(run: Run, code: Mapping[str, Hashable]) -> Run:
    """Give `run` the versions of its code, by path, so that it shares no program with others."""
    network = run.network
    if network.version != code.get("model.network"):
        network = dataclasses.replace(network, version=code.get("model.network"))
    return run.replace(network=network, version=tuple(code.values()) or None)


@contextlib.contextmanager
def naming_the_line(subject: str, hint: str = "") -> Iterator[None]:
    """Turn an exception into an `InputError` with the user's line. `hint` explains a None."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        reason = str(error).partition("\n")[0].rstrip(".")
        message = f"{subject} fails{where}: {type(error).__name__}: {reason}."
        if isinstance(error, jax.errors.JAXTypeError) or "traced" in reason.lower():
            message += (
                " The learning rate and a part's fields are traced. Declare a field that steers an "
                "`if` or sets a shape with static(default=...)."
            )
        elif "None" in reason:
            message += hint
        raise InputError(message) from error


def _is_built_in(config: Config, name: str) -> bool:
    """Tell whether jaxcl ships this combination of parts and functions, which needs no check."""
    has_functions = any(callable(value_at(config, path)) for path in CODE_FIELDS)
    method = method_named(config.recipes, name).replace(overrides=())
    return not has_functions and jax.tree.structure(method) in _built_in_structures()


@functools.cache
def _built_in_structures() -> list[object]:
    return [jax.tree.structure(recipe().replace(overrides=())) for recipe in BUILT_IN.values()]


def _batch_like(example: np.ndarray, rows: int) -> Batch:
    x = jax.ShapeDtypeStruct((rows, *example.shape), example.dtype)
    y, valid = (jax.ShapeDtypeStruct((rows,), dtype) for dtype in (np.int32, bool))
    return Batch(x, y, valid)  # type: ignore[arg-type]


def _position(batch: Batch) -> jax.Array:
    """Return any two traced numbers: what is computed from constants would not be in the trace."""
    return batch.y[0] + jnp.arange(2)


# These two are jitted for their caches, since a grid has many settings alike.
@functools.partial(jax.jit, static_argnums=0)
def _task(name: str, run: Run, batch: Batch, task: Batch) -> Tree:
    """Call every traced hook of a method, in a task of one step."""
    first = state = engine.init(run, run.network.init(jax.random.key(0)), batch.x[0])
    if run.traits.starts_tasks:
        state = engine.start_task(run, state, jnp.ones(run.network.classes, jnp.int32))
    position = None if run.online else _position(batch)
    state, info = engine.step(run, state, batch, jnp.array(True), position)
    _check_state(name, first, state)
    served = engine.evaluated(run, state, task_ended=False)
    if not run.online:
        state = engine.end_task(run, state, task)
        _check_state(name, first, state)
    served += engine.evaluated(run, state, task_ended=True)
    return state, info, [run.network.predict(run.with_frozen(each), batch.x) for each in served]


@functools.partial(jax.jit, static_argnums=0)
def _field(path: str, run: Run, batch: Batch) -> Tree:
    """Call the function that one of `CODE_FIELDS` holds, with a network's gradient too."""
    if path == "augmentation.transform":
        return run.augmentation.apply(jax.random.key(0), batch.x)
    if path == "optimizer.schedule":
        return optimizer.learning_rate(run.optimizer, None, _position(batch))
    if path == "optimizer.transform":
        rule = optimizer.build(run.optimizer)
        params = optax.tree.zeros_like(run.network.weight_shapes.params)
        return rule.update(params, rule.init(params), params)
    key = jax.random.key(0)
    weights = run.with_frozen(run.network.init(key))

    def trained(params: Tree) -> Tree:
        return run.network.train(weights.replace(params=params), batch.x, batch.valid, None, key)

    output, pull_back, statistics = jax.vjp(trained, weights.params, has_aux=True)
    return run.network.infer(weights, batch.x), statistics, pull_back(output)


def _check_state(name: str, first: State, later: State) -> None:
    """Refuse state that changes its shapes or types, or that a checkpoint cannot hold."""

    def kinds(own: Tree) -> Tree:
        return jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(jnp.shape(a))}", own)

    for part, own in first.parts.items():
        if kinds(own) != kinds(later.parts[part]):
            raise InputError(
                f"In {name}, what {part} keeps must stay as its init made it, {kinds(own)}, and "
                f"became {kinds(later.parts[part])}."
            )
    for keeper, own in [*later.parts.items(), ("the optimiser", later.optimizer)]:
        for leaf in jax.tree.leaves(own):
            if not jnp.size(leaf):
                raise InputError(
                    f"In {name}, {keeper} keeps an empty array, which cannot be saved."
                )
            if jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key):
                raise InputError(
                    f"In {name}, {keeper} keeps a random key, which cannot be saved. Use "
                    "forward.key, or keep jax.random.key_data(key)."
                )
