"""The networks that a student is distilled from, and when each is refreshed."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.core.state import State, Weights
from jaxcl.utils.bounds import Count, Fraction, Positive
from jaxcl.utils.pytree import Node


class Ema(Node):
    """The exponential moving average: θ_ema ← m θ_ema + (1 − m) θ, statistics included.

    m is lower at first, so that the random initial weights are soon forgotten.

    Attributes:
        momentum: m.
        warmup_momentum: m in the first steps.
        warmup_steps: How many those are.
        share: Lower m so that the average spans at most this share of the steps so far. It takes
            the place of the warm-up.
    """

    momentum: Fraction = 0.99
    warmup_momentum: Fraction = 0.9
    warmup_steps: Count = 100
    share: Positive | None = dataclasses.field(default=None, kw_only=True)

    def momentum_at(self, step: Array) -> Array:
        """Return m. `step` counts the updates before this one."""
        if self.share is not None:
            return jnp.minimum(self.momentum, 1 - 1 / (1 + self.share * (step + 1)))
        return jnp.where(step < self.warmup_steps, self.warmup_momentum, self.momentum)

    def update(self, average: Weights, student: Weights, step: Array) -> Weights:
        """Move the average towards the student. `step` counts the updates before this one."""
        moved = optax.incremental_update(student, average, 1 - self.momentum_at(step))
        # A user's network may keep a counter, which has no average.
        return jax.tree.map(lambda a, new: a if a.dtype == new.dtype else new, moved, student)


class Teacher(Node):
    """No teacher. Subclasses say where the weights are, and keep `State.known` in step."""

    def init(self, state: State) -> State:
        """Put the teacher's weights into the run's first state."""
        return state

    def weights(self, state: State) -> Weights | None:
        """Return the teacher's weights, or None."""
        return None

    def after_step(self, state: State, last_pass: Array, online: bool) -> State:
        """Follow an update. `last_pass` is whether the learner is done with the mini-batch."""
        return state

    def end_task(self, state: State) -> State:
        """Follow a task boundary."""
        return state


class Snapshot(Teacher):
    """The student at the end of the previous task or, online, of the previous mini-batch."""

    is_fixed_within_a_task = True  # So its outputs can be kept. A subclass must say so anew.

    def init(self, state: State) -> State:
        """Start as a copy of the student."""
        return state.replace(snapshot=state.student)

    def weights(self, state: State) -> Weights | None:
        """Return the latest copy."""
        return state.snapshot

    def after_step(self, state: State, last_pass: Array, online: bool) -> State:
        """Copy the student after the last pass over a mini-batch, if the stream is online."""
        if not online:
            return state
        snapshot = optax.tree.where(last_pass, state.student, state.snapshot)
        known = jnp.where(last_pass, state.seen, state.known)
        return state.replace(snapshot=snapshot, known=known)

    def end_task(self, state: State) -> State:
        """Copy the student, and know the classes that it has seen."""
        return state.replace(snapshot=state.student, known=state.seen)


class MeanTeacher(Teacher):
    """The moving average of the student. It knows the classes of earlier mini-batches."""

    def init(self, state: State) -> State:
        """Start the average at the student."""
        return state.replace(ema=state.student)

    def weights(self, state: State) -> Weights | None:
        """Return the average, which `Method.ema` updates."""
        return state.ema

    def after_step(self, state: State, last_pass: Array, online: bool) -> State:
        """Know a mini-batch's classes too, after the last pass over it."""
        return state.replace(known=jnp.where(last_pass, state.seen, state.known))
