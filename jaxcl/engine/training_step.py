"""One update: draw from the memory, augment, differentiate, step, and store."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl.core import optimizer
from jaxcl.core.state import Batch, Output, State, Weights
from jaxcl.engine import hooks, replay
from jaxcl.engine.spec import KeyPurpose, Run, in_its_scope, key_for
from jaxcl.evaluation.diagnostics import gradient_balance
from jaxcl.kernels import normalisation
from jaxcl.methods.arguments import Context, Forward, Terms
from jaxcl.utils import branching
from jaxcl.utils.pytree import Node, Tree


class Info(Node):
    """What a step reports.

    Attributes:
        loss: The training loss, before the update.
        scalars: What the parts log, and the gradients' diagnostics.
    """

    loss: Array
    scalars: dict[str, Array]


@in_its_scope
def step(
    run: Run,
    state: State,
    batch: Batch,
    last_pass: Array,
    position: Array | None = None,
    skip_padding: bool = False,
    look_up: Callable[[Array], Output] | None = None,
) -> tuple[State, Info]:
    """Make one update on `batch` and a draw from the memory.

    `last_pass` is whether this is the last update on this mini-batch. `position` is the updates
    made in this task and all that it will have. `skip_padding` adds a shorter pass for steps that
    replay nothing. `look_up(slots)` is the teacher's output for the batch and those slots.
    """
    rows, slots = replay.with_replay(run, state, batch, position)
    state = replay.having_seen(state, rows)
    context = hooks.context(run, state, KeyPurpose.NOISE, position)
    x = run.augmentation.apply(key_for(run.seed, KeyPurpose.AUGMENT, state.step), rows.x)
    rows = hooks.transform_batch(run, state, context, rows.replace(x=x))
    teacher = look_up(slots) if look_up else teacher_output(run, state, rows.x)
    notes = replay.stored_notes(state, slots, len(batch.y))

    objective = _Objective(run, state, context, rows, teacher, notes, len(batch.y), skip_padding)
    info, gradient, output, statistics = objective.on_needed_rows(objective.differentiate)
    params = state.student.params
    forward = objective.forward(params, output).replace(_loss_at=objective.loss_at)
    info = info.replace(scalars=info.scalars | hooks.log(run, state, forward))

    gradient, state = hooks.transform_gradient(run, state, gradient, forward)
    rule = optimizer.build(run.optimizer, context.learning_rate)
    updates, moments = rule.update(gradient, state.optimizer, params)
    student = Weights(optax.apply_updates(params, updates), statistics)
    state = state.replace(student=student, optimizer=moments)
    state = hooks.after_step(run, state, forward, gradient)

    if state.ema is not None:
        state = state.replace(ema=run.method.ema.update(state.ema, state.student, state.step))
    state = state.replace(step=state.step + 1)
    state = run.method.teacher.after_step(state, last_pass, run.online)
    if run.stores_each_step:
        state = replay.store_after_step(run, state, batch, output, info.loss, last_pass)
    return state, info


def teacher_output(run: Run, state: State, x: Array) -> Output | None:
    """Run any teacher on `x[rows, ...]`. Its output is zero until it knows a class."""
    teacher = run.method.teacher.weights(state)
    if teacher is None:
        return None
    shapes = run.network.output_shapes
    with jax.named_scope("teaches"):  # `train_flops` finds this branch and "replays" by name.
        return branching.cond(
            state.known.any(),
            lambda: run.network.infer(run.with_frozen(teacher), x),
            lambda: jax.tree.map(lambda a: jnp.zeros((len(x), *a.shape[1:]), a.dtype), shapes),
        )


@dataclasses.dataclass(frozen=True)
class _Objective:
    """The method's loss on one step's rows, as a function of the student's parameters."""

    run: Run
    state: State
    context: Context
    rows: Batch
    teacher: Output | None
    notes: Tree
    new_rows: int
    skip_padding: bool

    def on_needed_rows(self, function: Callable[[int], Tree]) -> Tree:
        """Call `function` with the number of rows that the network has to see."""
        all_rows = len(self.rows.y)
        if not self.skip_padding:
            return function(all_rows)
        replays = self.rows.valid[self.new_rows :].any()
        with jax.named_scope("replays"):
            return lax.cond(replays, lambda: function(all_rows), lambda: function(self.new_rows))

    def differentiate(self, passed: int) -> tuple[Info, Tree, Output, Tree]:
        """Return the loss, its gradient, the network's output and its new statistics."""
        run = self.run
        loss, pull_back, (output, statistics) = jax.vjp(
            lambda params: self.losses(params, passed), self.state.student.params, has_aux=True
        )

        def backward(plasticity: float, stability: float) -> Tree:
            return pull_back(jnp.array([plasticity, stability]))[0]

        if run.traits.splits_gradient:
            terms = Terms(backward(1.0, 0.0), backward(0.0, 1.0))
            gradient = hooks.gradients(run, self.state, terms)
        else:
            gradient = backward(1.0, 1.0)
            if run.log_gradients:  # By subtraction, so that the update is that of a run without.
                stability = backward(0.0, 1.0)
                terms = Terms(optax.tree.sub(gradient, stability), stability)
        scalars = gradient_balance(terms.plasticity, terms.stability) if run.log_gradients else {}
        return Info(loss.sum(), scalars), gradient, output, statistics

    def loss_at(self, params: Tree, first_order: bool) -> Array:
        return self.on_needed_rows(lambda passed: self.losses(params, passed, first_order)[0].sum())

    def losses(self, params: Tree, passed: int, first_order: bool = True) -> tuple[Array, Tree]:
        """Return [plasticity, stability], with the network's output and its new statistics.

        The network sees the first `passed` rows. The others must be padding.
        """
        run = self.run
        views = hooks.one_pass_views(run, self.state, self.context, self.rows.x)
        x = jnp.concatenate([view[:passed] for view in (self.rows.x, *views.values())])
        valid = jnp.tile(self.rows.valid[:passed], 1 + len(views))
        key = key_for(run.seed, KeyPurpose.DROPOUT, self.state.step)
        weights = run.with_frozen(self.state.student.replace(params=params))
        with normalisation.first_order() if first_order else contextlib.nullcontext():
            output, statistics = run.network.train(weights, x, valid, self.rows.renorm, key)
        if views:
            output = _first_view(output, list(views))
        skipped = len(self.rows.y) - passed
        if skipped:  # Not filled with zeros, which a loss may divide by.
            output = jax.tree.map(lambda a: jnp.pad(a, [(0, skipped), (0, 0)], "edge"), output)
        return hooks.loss(run, self.state, self.forward(params, output)), (output, statistics)

    def forward(self, params: Tree, output: Output) -> Forward:
        """Describe a pass to the hooks. It still has the notes of all parts."""
        assert self.rows.replayed is not None
        student = self.context.student.replace(params=params)
        return Forward(
            params=params,
            logits=output.logits,
            features=output.features,
            exposed=output.exposed,
            teacher_logits=self.teacher.logits if self.teacher else None,
            teacher_features=self.teacher.features if self.teacher else None,
            x=self.rows.x,
            y=self.rows.y,
            valid=self.rows.valid,
            replayed=self.rows.replayed,
            weight=self.rows.weight,
            seen=self.context.seen,
            known=self.state.known,
            own_params=None,
            note=self.notes,
            key=self.context.key,
            step=self.context.step,
            context=self.context.replace(student=student, _renorm=self.rows.renorm),
        )


def _first_view(output: Output, names: list[str]) -> Output:
    """Cut a pass down to its first view, and expose the features of the others by name."""
    assert output.features is not None
    first_features, *others = jnp.split(output.features, 1 + len(names))
    first: Output = jax.tree.map(lambda a: a[: len(first_features)], output)
    return first.replace(exposed=(first.exposed or {}) | dict(zip(names, others, strict=True)))
