"""Tracing the user's own code before any training: to name its faults, and to identify it."""

import contextlib
import dataclasses
import functools
import os
import sysconfig
import traceback
from collections.abc import Hashable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcl import engine
from jaxcl.config import jaxpr_hash, source_hash
from jaxcl.config.fields import value_at
from jaxcl.config.restoring import own_code
from jaxcl.config.schema import Config, method_named
from jaxcl.core import optimizer
from jaxcl.core.state import Batch, State
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.kernels import debugging
from jaxcl.kernels.normalisation import portable
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.methods.traits import parts_with
from jaxcl.storage.description import CODE_FIELDS
from jaxcl.utils import code_version, paths
from jaxcl.utils.pytree import Tree

_NOT_THE_USERS = tuple(
    os.path.join(folder, "")
    for folder in (str(paths.PACKAGE), *map(sysconfig.get_path, ("stdlib", "purelib")))
)


def _needed(config: Config, name: str) -> bool:
    """Whether it combines things in a way that jaxcl does not ship."""
    if any(callable(value_at(config, path)) for path in CODE_FIELDS):
        return True
    shipped = (jax.tree.structure(recipe().replace(overrides=())) for recipe in BUILT_IN.values())
    method = method_named(config.recipes, name).replace(overrides=())
    return jax.tree.structure(method) not in shipped


def trace_user_code(
    config: Config, run: Run, example: np.ndarray, task_rows: int, version: Hashable
) -> dict[str, str]:
    """The hash of what each piece of the user's code computes, by its path in `config`.

    `config` has one method, and `task_rows` is what a boundary is given. `version` must be new
    whenever the code may be. Raises `InputError` if a step or a boundary cannot be compiled.
    """
    (name,), users = config.methods, own_code(config)
    if debugging() or not (users or _needed(config, name)):
        return {}
    run = with_code_versions(run, dict.fromkeys(users, version))
    batch, task = (_rows(count, example) for count in (config.stream.batch_size, task_rows))
    with naming_the_line("The network"):
        featureless = run.network.output_shapes.features is None
    hint = (
        " If it reads features, the network must return (logits, features)." if featureless else ""
    )
    run = run.replace(frozen=run.network.frozen_shapes)
    if not run.traits.distils:
        hint += " If it reads the teacher, give its Method teacher=Snapshot()."
    with naming_the_line(name, hint), code_version.scope(run.version), portable():
        traces = {f"recipes.{name}": _task.trace(name, run, batch, task)}
        traces |= {path: _TRACERS[path].trace(run, batch) for path in users if path in _TRACERS}
    hashes = {
        path: jaxpr_hash.hash_trace(traced) for path, traced in traces.items() if path in users
    }
    on_the_host = [*parts_with(run.method, "task_rows"), *parts_with(run.method, "task_batches")]
    if on_the_host and f"recipes.{name}" in users:
        hashes[f"recipes.{name}"] += source_hash.hash_source(on_the_host).reached
    return hashes


def with_code_versions(run: Run, code: Mapping[str, Hashable]) -> Run:
    """`run`, with its programs kept apart from those of any other `code`, which is by path."""
    network = run.network
    if network.version != code.get("model.network"):
        network = dataclasses.replace(network, version=code.get("model.network"))
    return run.replace(network=network, version=tuple(code.values()) or None)


def _rows(count: int, example: np.ndarray) -> Batch:
    x = jax.ShapeDtypeStruct((count, *example.shape), example.dtype)
    y, valid = (jax.ShapeDtypeStruct((count,), dtype) for dtype in (np.int32, bool))
    return Batch(x, y, valid)  # type: ignore[arg-type]


# These are jitted for their caches, since a grid has many settings alike.
@functools.partial(jax.jit, static_argnums=0)
def _task(name: str, run: Run, batch: Batch, task: Batch) -> Tree:
    first = state = engine.init(run, run.network.init(jax.random.key(0)), batch.x[0])
    if run.traits.starts_tasks:
        state = engine.start_task(run, state, jnp.ones(run.network.classes, jnp.int32))
    state, info = engine.step(
        run, state, batch, jnp.array(True), None if run.online else _position(batch)
    )
    _check_unchanged(name, first, state)
    _check_storable(name, state)
    served = engine.evaluated(run, state, task_ended=False)
    if not run.online:
        _check_unchanged(name, first, state := engine.end_task(run, state, task))
    served += engine.evaluated(run, state, task_ended=True)
    return (
        state,
        info,
        [run.network.predict(run.with_frozen(weights), batch.x) for weights in served],
    )


def _position(batch: Batch) -> jax.Array:
    """Any two traced numbers. What is computed from constants would not show in the trace."""
    return batch.y[0] + jnp.arange(2)


def _network(run: Run, batch: Batch) -> Tree:
    network, key = run.network, jax.random.key(0)
    weights = run.with_frozen(network.init(key))

    def trained(params: Tree) -> Tree:
        return network.train(weights.replace(params=params), batch.x, batch.valid, None, key)

    output, pull_back, statistics = jax.vjp(trained, weights.params, has_aux=True)
    return network.infer(weights, batch.x), statistics, pull_back(output)


def _optimizer(run: Run, batch: Batch) -> Tree:
    rule, params = (
        optimizer.build(run.optimizer),
        optax.tree.zeros_like(run.network.weight_shapes.params),
    )
    return rule.update(params, rule.init(params), params)


def _schedule(run: Run, batch: Batch) -> Tree:
    return optimizer.learning_rate(run.optimizer, None, _position(batch))


def _augmentation(run: Run, batch: Batch) -> Tree:
    return run.augmentation.apply(jax.random.key(0), batch.x)


_TRACERS = dict(
    zip(CODE_FIELDS, map(jax.jit, (_network, _optimizer, _schedule, _augmentation)), strict=True)
)


def _check_unchanged(name: str, first: State, later: State) -> None:
    def kinds(own: Tree) -> Tree:
        return jax.tree.map(lambda a: f"{jnp.result_type(a)}{list(jnp.shape(a))}", own)

    for part, own in first.parts.items():
        if kinds(own) != kinds(later.parts[part]):
            raise InputError(
                f"In {name}, what {part} keeps must stay as its init made it, {kinds(own)}, and "
                f"became {kinds(later.parts[part])}."
            )


def _check_storable(name: str, state: State) -> None:
    for keeper, own in [*state.parts.items(), ("the optimiser", state.optimizer)]:
        for leaf in map(jnp.asarray, jax.tree.leaves(own)):
            if not leaf.size:
                raise InputError(
                    f"In {name}, {keeper} keeps an empty array, which cannot be saved."
                )
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                raise InputError(
                    f"In {name}, {keeper} keeps a random key, which cannot be saved. Use "
                    "forward.key, or keep jax.random.key_data(key)."
                )


@contextlib.contextmanager
def naming_the_line(subject: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        users = [f for f in frames if not f.filename.startswith((*_NOT_THE_USERS, "<"))]
        where = f" at {users[-1].filename}, line {users[-1].lineno}" if users else ""
        reason = str(error).partition("\n")[0].rstrip(".")
        hint = hint if "None" in reason else ""
        if isinstance(error, jax.errors.JAXTypeError) or "traced" in reason.lower():
            hint = (
                " The learning rate and a part's fields are traced. Declare a field that steers an "
                "`if` or sets a shape with static(default=...)."
            )
        raise InputError(
            f"{subject} fails{where}: {type(error).__name__}: {reason}.{hint}"
        ) from error
