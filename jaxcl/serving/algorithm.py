"""A method as pure functions, for a training loop of your own."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl import engine
from jaxcl.config.schema import Config
from jaxcl.core.state import Batch, FrozenParams, State, Weights
from jaxcl.engine import Info
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.evaluation.accuracy import masked
from jaxcl.kernels import tuned
from jaxcl.serving.standalone import Standalone, first_state


class AlgorithmState(NamedTuple):
    seed: Array
    learnt: State
    encoder: Weights | None
    frozen: FrozenParams | None


class Algorithm:
    """A method as a pure `init` and `step`, to put under your own `jit`, `scan` and `vmap`.

        algorithm = jaxcl.Algorithm(x, classes=10, method="er")
        state = algorithm.init(seed=0)
        state, info = lax.scan(lambda state, batch: algorithm.step(state, *batch), state, (xs, ys))

    The state is a pytree. A step takes its gradients itself, and cannot be differentiated.

    Args:
        sample: Some typical inputs, which set the shape, the type and the normalisation.
        classes: The units of the head. Labels are whole numbers below this.
        method: A built-in name, or one of `config.recipes`.
        config: The network, optimiser, augmentation and memory. A step replays
            `memory.batch_size` examples, or else `stream.batch_size`.
        boundaries: Whether you will call `start_task` and `end_task`. If not, the stream is online.

    Raises:
        InputError: For a method that plans its tasks on the host, as `ar1` and `joint` do.
    """

    def __init__(
        self,
        sample: Any,
        classes: int,
        method: str = "stable",
        config: Config | None = None,
        *,
        boundaries: bool = False,
    ):
        self._setup = Standalone.for_sample(sample, classes, method, config, 0)
        self._run = self._setup.run.replace(online=not boundaries)
        if self._run.traits.plans_tasks:
            raise InputError(f"{method} plans its tasks on the host. Use Learner.observe_task.")
        if self._run.traits.needs_boundaries and not boundaries:
            raise InputError(f"{method} needs task boundaries. Pass boundaries=True.")

    def init(self, seed: Array | int) -> AlgorithmState:
        """Return the state before the first step. `seed` decides the weights and all draws."""
        setup = self._setup
        learnt = first_state(self._run.replace(seed=seed), setup.example, setup.initial)  # type: ignore[arg-type]
        return AlgorithmState(jnp.asarray(seed, jnp.int32), learnt, setup.encoder, self._run.frozen)

    def step(
        self,
        state: AlgorithmState,
        x: Array,
        y: Array,
        valid: Array | None = None,
        *,
        last_pass: Array | bool = True,
        position: tuple[Any, Any] | None = None,
    ) -> tuple[AlgorithmState, Info]:
        """Train on one mini-batch and a draw from the memory, `Method.repeats` times.

        Args:
            state: The latest.
            x: [rows, ...] Inputs of the sample's shape and type.
            y: [rows] Labels.
            valid: [rows] False for padding.
            last_pass: False if this mini-batch will come again, so that it is not stored yet.
            position: The steps made in this task and all that it will have, for a schedule.

        Returns:
            The next state, and the last update's `loss` and `scalars`.
        """
        if position is None and self._run.optimizer.schedule:
            raise InputError("optimizer.schedule needs position=(step in the task, its steps).")
        run = self._run_of(state)
        batch = self._batch(state, x, y, valid)
        repeats = run.method.repeats

        def update(learnt: State, turn: Array) -> tuple[State, Info]:
            place = None if position is None else (jnp.array(position) * repeats).at[0].add(turn)
            return tuned(engine.step)(run, learnt, batch, (turn == repeats - 1) & last_pass, place)

        learnt, infos = lax.scan(update, state.learnt, jnp.arange(repeats))
        return state._replace(learnt=learnt), jax.tree.map(lambda values: values[-1], infos)

    def start_task(self, state: AlgorithmState, y: Array) -> AlgorithmState:
        """Start a task whose labels are `y[rows]`, and return the next state."""
        run = self._run_of(state, at_boundary=True)
        counts = jnp.bincount(y, length=run.network.classes)
        return state._replace(learnt=engine.start_task(run, state.learnt, counts))

    def end_task(self, state: AlgorithmState, x: Array, y: Array) -> AlgorithmState:
        """End a task, given all its examples to offer to the memory, and return the next state."""
        rows = self._batch(state, x, y, None)
        run = self._run_of(state, at_boundary=True)
        return state._replace(learnt=tuned(engine.end_task)(run, state.learnt, rows))

    def logits(self, state: AlgorithmState, x: Array) -> Array:
        """Return the served model's `[rows, classes]` logits. A class not trained on has -1e30."""
        run = self._run_of(state)
        evaluated = functools.partial(engine.evaluated, task_ended=False)
        weights = tuned(evaluated)(run, state.learnt)[-1]
        logits = tuned(run.network.predict)(run.with_frozen(weights), self._inputs(state, x))
        return masked(logits, run.active_classes(state.learnt))

    def _run_of(self, state: AlgorithmState, at_boundary: bool = False) -> Run:
        if at_boundary and self._run.online:
            raise InputError("start_task and end_task need Algorithm(..., boundaries=True).")
        return self._run.replace(seed=state.seed, frozen=state.frozen)

    def _batch(self, state: AlgorithmState, x: Array, y: Array, valid: Array | None) -> Batch:
        if jnp.shape(y) != (len(x),) or not jnp.issubdtype(jnp.result_type(y), jnp.integer):
            raise InputError(f"y must have a whole number for each of {len(x)} rows.")
        valid = jnp.ones(len(x), bool) if valid is None else jnp.asarray(valid)
        return Batch(self._inputs(state, x), jnp.asarray(y, jnp.int32), valid)

    def _inputs(self, state: AlgorithmState, x: Array) -> Array:
        """Check the shape and type of `x`, which may be traced, and run any frozen layers."""
        blueprint = self._setup.blueprint
        x = jnp.asarray(x)
        if (*x.shape[1:], 1) == blueprint.shape:  # Grey images.
            x = x[..., None]
        if blueprint.dtype == "int32":
            suits = bool(jnp.issubdtype(x.dtype, jnp.integer))
        else:
            suits = (x.dtype == "uint8") == (blueprint.dtype == "uint8")
        if x.shape[1:] != blueprint.shape or not suits:
            wanted = f"{blueprint.dtype}(rows, {', '.join(map(str, blueprint.shape))})"
            raise InputError(f"x is {x.dtype}{x.shape}, and by the sample it must be {wanted}.")
        x = x.astype(blueprint.dtype)
        return tuned(blueprint.encoder.encode)(state.encoder, x) if blueprint.encoder else x
