"""Tracing the user's own code once before any training, so that its faults are named in time."""

import contextlib
import functools
import os
import sysconfig
import traceback
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import engine
from jaxcl.config.schema import Config
from jaxcl.constants import Run
from jaxcl.errors import InputError
from jaxcl.kernels import debugging
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.pytree import Tree
from jaxcl.state import Batch, State

_NOT_THE_USERS = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(__file__), *map(sysconfig.get_path, ("stdlib", "purelib")))
)


def needed(config: Config, name: str) -> bool:
    """Whether there is code of the user's, or a combination of parts that jaxcl does not ship."""
    if config.model.network or config.optimizer.transform:
        return True
    shipped = (jax.tree.structure(recipe()) for recipe in BUILT_IN.values())
    return name in config.recipes and jax.tree.structure(config.recipes[name]) not in shipped


def rehearse(name: str, run: Run, example: np.ndarray, rows: int) -> None:
    """Raises `InputError` if a step on `rows` new rows, or a boundary, cannot be compiled."""
    if debugging():
        return

    x = jax.ShapeDtypeStruct((rows, *example.shape), example.dtype)
    with _naming_the_line("The network"):
        featureless = run.network.output_shapes.features is None
    hint = " If it reads features, the network must return (logits, features)." * featureless
    hint += " If it reads the teacher, give its Method teacher=Snapshot()." * (
        not run.method.distils
    )
    with _naming_the_line(name, hint):
        _task.eval_shape(name, run, x, jax.ShapeDtypeStruct((rows,), jnp.int32))


@functools.partial(jax.jit, static_argnums=0)  # For its cache: a grid has many settings alike.
def _task(name: str, run: Run, x: Array, y: Array) -> None:
    batch = Batch(x, y, y >= 0)
    first = state = engine.init(run, run.network.init(jax.random.key(0)), x[0])
    if run.method.uses("start_task"):
        state = engine.start_task(run, state, jnp.ones(run.network.classes, jnp.int32))
    state, _ = engine.step(run, state, batch, jnp.array(True))
    _check_unchanged(name, first, state)
    _check_storable(name, state)
    engine.served(run, state)
    if not run.online:
        _check_unchanged(name, first, engine.end_task(run, state, batch))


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
def _naming_the_line(subject: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith((*_NOT_THE_USERS, "<"))]
        where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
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
