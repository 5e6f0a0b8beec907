"""One run as pure functions: `init`, `step` and a task's two ends. No method is named here."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcl.core import optimizer, replay_buffer
from jaxcl.core.augmentation import augment
from jaxcl.core.replay_buffer import ReplayBuffer
from jaxcl.core.state import HEAD, PARTS, Batch, Output, State, Weights
from jaxcl.engine import hook_checks
from jaxcl.engine.spec import Purpose, Run, key_for, key_of
from jaxcl.evaluation.diagnostics import gradient_balance
from jaxcl.kernels.normalisation import first_order
from jaxcl.methods.arguments import Census, Context, Forward, Setup, Terms, Update
from jaxcl.methods.base import Part
from jaxcl.methods.parts.step_limit import restrained
from jaxcl.methods.teachers import MeanTeacher
from jaxcl.utils import code_version
from jaxcl.utils.pytree import SECOND, Node, Tree

P = ParamSpec("P")
T = TypeVar("T")


class Info(Node):
    loss: Array
    scalars: dict[str, Array]  # What the parts log, and the diagnostics.


def _in_version(function: Callable[Concatenate[Run, P], T]) -> Callable[Concatenate[Run, P], T]:
    """For what calls the user's code."""

    @functools.wraps(function)
    def wrapped(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with code_version.scope(run.version):
            return function(run, *args, **kwargs)

    return wrapped


@_in_version
def init(run: Run, student: Weights, example: Array) -> State:
    """The state before the first step. `example` is one input, as it is stored."""
    method, zero = run.method, jnp.zeros((), jnp.int32)

    def setup(part: Part, turn: int) -> Setup:
        features = run.network.output_shapes.features
        key = jax.random.split(key_of(part, key_for(run.seed, Purpose.SETUP, None)))[turn]
        return Setup(
            student, run.network.classes, None if features is None else features.shape[1], key
        )

    if trained := {part.name: part.params(setup(part, 0)) for part in method.using("params")}:
        student = student.replace(params=student.params | {PARTS: trained})
    state = State(
        student=student,
        optimizer=optimizer.build(run.optimizer).init(student.params),
        snapshot=None,
        ema=student if "ema" in run.models else None,
        memory=replay_buffer.init(stored_row(run, example), run.memory_size)
        if run.replay_rows
        else None,
        parts={p.name: None for p in method.parts}
        | {k: p.init(setup(p, 1)) for p in method.using("init") for k in _keys(run, p).values()},
        seen=jnp.zeros(run.network.classes, bool),
        known=jnp.zeros(run.network.classes, bool),
        step=zero,
        task=zero if run.counts_tasks else None,
    )
    # Donation needs each leaf to have a buffer of its own. A Python number would be weakly typed.
    return jax.tree.map(lambda a: jnp.array(a, jnp.result_type(a)), method.teacher.init(state))


@_in_version
def stored_row(run: Run, example: Array) -> Tree:
    """What the memory keeps of one example."""
    rows = {"x": run.quantization.pack(example[None]), "y": jnp.zeros(1, jnp.int32)}
    if run.method.uses("note"):
        rows |= _notes(run, optax.tree.zeros_like(run.network.output_shapes))
    return jax.tree.map(lambda a: a[0], rows)


@_in_version
def start_task(run: Run, state: State, counts: Array) -> State:
    """Before a task's first step. `counts[classes]` are the rows that it will train on."""
    assert state.task is not None
    stored = jnp.zeros_like(counts)
    if state.memory is not None:
        used = jnp.arange(run.memory_size) < state.memory.size
        stored = stored.at[state.memory.rows["y"]].add(used)
    student, own, task = state.student, dict(state.parts), Census(state.task, counts, stored)
    for part in run.method.using("start_task"):
        student, own[part.name] = part.start_task(student, task, own[part.name])
    return state.replace(student=student, parts=own)


@_in_version
def step(
    run: Run,
    state: State,
    batch: Batch,
    last_pass: Array,
    skip_padding: bool = False,
    look_up: Callable[[Array], Output] | None = None,
) -> tuple[State, Info]:
    """One update on `batch` and a draw from the memory.

    `last_pass` is whether this is the last update on this mini-batch. No task is named.
    `skip_padding` adds a shorter pass for steps that replay nothing. `look_up(slots)`, if given, is
    the teacher's output for the batch and those slots of the memory.
    """
    assert batch.x.shape == (len(batch.y), *run.network.shape), batch.x.shape
    method, new_rows = run.method, len(batch.y)
    rows, replayed, slots = _with_replay(run, state, batch)
    state = _having_seen(state, rows)
    key = key_for(run.seed, Purpose.AUGMENT, state.step)
    rows = rows.replace(x=augment(run.augmentation, key, rows.x))
    teacher = look_up(slots) if look_up else teacher_output(run, state, rows.x)
    notes = _notes_of(state, slots, new_rows)
    passing = functools.partial(_differentiate, run, state, rows, replayed, notes, teacher)
    if skip_padding:
        replays = rows.valid[new_rows:].any()
        result = lax.cond(replays, lambda: passing(len(rows.y)), lambda: passing(new_rows))
    else:
        result = passing(len(rows.y))
    info, gradient, forward, statistics = result
    serves_teacher = method.serve_ema and isinstance(method.teacher, MeanTeacher)
    if serves_teacher and run.optimizer.transform is None:
        rate = run.optimizer.rate(state.task) / (1 - run.optimizer.momentum)
        gradient = restrained(gradient, forward, rate)

    params, rule = state.student.params, optimizer.build(run.optimizer, state.task)
    updates, moments = rule.update(gradient, state.optimizer, params)
    student = Weights(optax.apply_updates(params, updates), statistics)
    ema = None if state.ema is None else method.ema.update(state.ema, student, state.step)
    own = _after_step(run, state, rows.x, Update(forward, student.params, gradient))
    state = state.replace(
        student=student, optimizer=moments, ema=ema, parts=own, step=state.step + 1
    )

    state = method.teacher.after_step(state, last_pass, run.online)
    if run.stores_each_step:
        # A diverged run stores blanks. The point is the dependency, which orders this write after
        # the draw: without one, XLA keeps them apart by copying the whole memory at every step.
        x, y = (jnp.where(jnp.isfinite(info.loss), a, 0) for a in (batch.x, batch.y))
        new = jax.tree.map(lambda a: a[: len(y)], Output(forward.logits, forward.features))
        state = _remember(run, state, Batch(x, y, batch.valid), last_pass, _notes(run, new))
    return state, info


@_in_version
def end_task(run: Run, state: State, rows: Batch) -> State:
    """A boundary, with the training rows of the task that ends. An online stream has none."""
    student, own = state.student, dict(state.parts)
    for part in run.method.using("consolidate"):
        student, own[part.name] = part.consolidate(student, own[part.name])
    state = state.replace(student=student, parts=own)
    context = _context(run, state, Purpose.HOOKS)
    ended = {p.name: p.end_task(context, rows, own[p.name]) for p in run.method.using("end_task")}
    state = run.method.teacher.end_task(state.replace(parts=own | ended))
    state = state if run.stores_each_step else _remember(run, state, rows)
    cleared = optimizer.build(run.optimizer).init(student.params)
    if run.optimizer.reset == "once":
        cleared = optax.tree.where(state.task == 0, cleared, state.optimizer)
    return state.replace(
        optimizer=cleared if run.optimizer.reset else state.optimizer,
        task=None if state.task is None else state.task + 1,
    )


@_in_version
def remember(
    run: Run,
    stored: ReplayBuffer,
    batch: Batch,
    step: Array,
    task: Tree,
    due: Array | bool = True,
    notes: Tree = None,
) -> ReplayBuffer:
    """The memory after it has been offered `batch`."""
    rows = {"x": run.quantization.pack(batch.x), "y": batch.y} | (notes or {})
    for part in run.method.using("admit"):
        # By task and not by step, so that methods with steps of their own store the same rows.
        return part.admit(stored, key_for(run.seed, Purpose.OFFER, task), rows, batch.valid, task)
    group = batch.y if run.class_balanced else jnp.zeros_like(batch.y)
    key = key_for(run.seed, Purpose.OFFER, step)
    groups = run.network.classes if run.class_balanced else 1
    return replay_buffer.offer(stored, key, rows, group, groups, batch.valid, due)


def active_classes(run: Run, state: State) -> Array:
    """The units of the head that take part in training and prediction."""
    return state.seen if run.mask_unseen else state.seen | True


@_in_version
def evaluated(run: Run, state: State) -> list[Weights]:
    """The weights of `run.models`."""
    models: list[Weights] = [getattr(state, name) for name in run.models]
    for part in run.method.using("head"):
        context, keys = _context(run, state, Purpose.HOOKS), _keys(run, part)
        for i, (name, weights) in enumerate(zip(run.models, models, strict=True)):
            head = part.head(context, weights, state.parts[keys.get(name, part.name)])
            models[i] = weights.replace(params=weights.params | {HEAD: head})
    return models


@_in_version
def served(run: Run, state: State) -> list[Weights]:
    """The same within a task, where a part may stand in for some of the student."""
    student = state.student
    for part in run.method.using("served"):
        student = part.served(student, state.parts[part.name])
    return evaluated(run, state.replace(student=student))


def teacher_output(run: Run, state: State, x: Array) -> Output | None:
    """Zeros until the teacher knows a class."""
    if (teacher := run.method.teacher.weights(state)) is None:
        return None
    shapes = run.network.output_shapes
    return lax.cond(
        state.known.any(),
        lambda: run.network.infer(teacher, x),
        lambda: jax.tree.map(lambda a: jnp.zeros((len(x), *a.shape[1:]), a.dtype), shapes),
    )


def _context(run: Run, state: State, purpose: Purpose) -> Context:
    seen, rate = active_classes(run, state), run.optimizer.rate(state.task)
    key = key_for(run.seed, purpose, state.step)
    return Context(run.network, run.quantization, state.student, state.memory, seen, rate, key)


def _keys(run: Run, part: Part) -> dict[str, str]:
    """The part's entries in `State.parts`, by the model that each is about."""
    models = run.models if part._own_per_model else ("student",)
    return dict(zip(models, (part.name, part.name + SECOND), strict=False))


def _after_step(run: Run, state: State, x: Array, update: Update) -> dict[str, Tree]:
    """What the parts keep. `state` is from before the update."""
    own, forward = dict(state.parts), update.forward
    for part in run.method.using("after_step"):
        for model, key in _keys(run, part).items():
            features = _ema_features(run, state, x, forward) if model == "ema" else forward.features
            seen = update.replace(forward=_as_seen_by(part, forward), features=features)
            own[key] = part.after_step(seen, own[key])
    return own


def _ema_features(run: Run, state: State, x: Array, forward: Forward) -> Array | None:
    """A mean teacher has computed them, except on the first mini-batch."""
    assert state.ema is not None and forward.features is not None
    if isinstance(run.method.teacher, MeanTeacher) and forward.teacher_features is not None:
        return jnp.where(forward.known.any(), forward.teacher_features, forward.features)
    return run.network.infer(state.ema, x).features


def _having_seen(state: State, rows: Batch) -> State:
    return state.replace(seen=state.seen.at[rows.y].max(rows.valid))


def _with_replay(run: Run, state: State, batch: Batch) -> tuple[Batch, Array, Array]:
    """All the rows of a step, which of them are replayed, and the slots that were drawn."""
    new, none = Batch(batch.x, batch.y, batch.valid), jnp.zeros(0, jnp.int32)
    if state.memory is None:
        return new, jnp.zeros_like(new.valid), none
    context = _context(run, _having_seen(state, new), Purpose.DRAW)
    if batch.slot is not None:
        old, replayed = context.stored(batch.slot, new.valid), batch.slot >= 0
        x = jnp.where(jnp.expand_dims(replayed, range(1, new.x.ndim)), old.x, new.x)
        return Batch(x, jnp.where(replayed, old.y, new.y), new.valid), replayed, none
    chooser, *_ = *run.method.using("choose"), Part()
    chosen = chooser.choose(context, new, run.replay_rows, state.parts.get(chooser.name))
    slots, valid = hook_checks.choice(chooser, chosen, run.replay_rows)
    joined = jax.tree.map(lambda *a: jnp.concatenate(a), new, context.stored(slots, valid))
    return joined, jnp.arange(len(joined.y)) >= len(new.y), slots


def _notes_of(state: State, slots: Array, new_rows: int) -> Tree:
    """For all the rows of a step. The new ones have zeros."""

    def of_all_rows(stored: Array) -> Array:
        return jnp.pad(stored[slots], [(new_rows, 0)] + [(0, 0)] * (stored.ndim - 1))

    if state.memory is None or not len(slots):
        return None
    return jax.tree.map(of_all_rows, state.memory.rows.get("notes"))


def _notes(run: Run, output: Output) -> Tree:
    notes = {part.name: part.note(output) for part in run.method.using("note")}
    return {"notes": notes} if notes else {}


def _remember(
    run: Run, state: State, batch: Batch, due: Array | bool = True, notes: Tree = None
) -> State:
    if state.memory is None:
        return state
    stored = remember(run, state.memory, batch, state.step, state.task, due, notes)
    return state.replace(memory=stored)


def _as_seen_by(part: Part, forward: Forward) -> Forward:
    """`forward` has the notes of all parts."""
    params = forward.params.get(PARTS, {}).get(part.name)
    note = (forward.note or {}).get(part.name)
    return forward.replace(own_params=params, note=note, key=key_of(part, forward.key))


def _differentiate(
    run: Run,
    state: State,
    rows: Batch,
    replayed: Array,
    notes: Tree,
    teacher: Output | None,
    passed: int,
) -> tuple[Info, Tree, Forward, Tree]:
    """The loss, its gradient as the method wants it applied, the pass, and the new statistics.

    The network sees the first `passed` rows. The others must be padding.
    """
    method, own = run.method, state.parts
    x, valid = rows.x[:passed], rows.valid[:passed]
    renorm = next((part.renorm(own[part.name]) for part in method.using("renorm")), None)
    factors = [part.weigh(rows.y, own[part.name]) for part in method.using("weigh")]
    key = key_for(run.seed, Purpose.DROPOUT, state.step)

    def losses(params: Tree) -> tuple[Array, Tree]:
        weights = state.student.replace(params=params)
        with first_order():
            output, statistics = run.network.train(weights, x, valid, renorm, key)
        if spared := len(rows.y) - passed:  # Not zeros, which a loss may divide by.
            output = jax.tree.map(lambda a: jnp.pad(a, [(0, spared), (0, 0)], "edge"), output)
        forward = Forward(
            params=params,
            logits=output.logits,
            features=output.features,
            teacher_logits=teacher.logits if teacher else None,
            teacher_features=teacher.features if teacher else None,
            y=rows.y,
            valid=rows.valid,
            replayed=replayed,
            seen=active_classes(run, state),
            known=state.known,
            weight=jnp.stack(factors).prod(0) if factors else None,
            note=notes,
            key=key_for(run.seed, Purpose.NOISE, state.step),
        )
        terms = [
            hook_checks.loss(p, p.loss(_as_seen_by(p, forward), own[p.name]))
            for p in method.using("loss")
        ]
        return jnp.array(terms or [[0.0, 0.0]]).sum(0), (forward, statistics)

    loss, pull_back, (forward, statistics) = jax.vjp(losses, state.student.params, has_aux=True)
    gradient, scalars = _combined(run, own, lambda *shares: pull_back(jnp.array(shares))[0])
    for part in method.using("log"):
        scalars |= hook_checks.log(part, part.log(_as_seen_by(part, forward), own[part.name]))
    return Info(loss.sum(), scalars), gradient, forward, statistics


def _combined(
    run: Run, own: Tree, gradient_of: Callable[[float, float], Tree]
) -> tuple[Tree, dict[str, Array]]:
    """The gradient to apply, and its diagnostics. Each `gradient_of` is a backward pass."""
    if run.method.uses("gradients"):
        terms = changed = Terms(gradient_of(1.0, 0.0), gradient_of(0.0, 1.0))
        for part in run.method.using("gradients"):
            changed = hook_checks.gradients(part, part.gradients(changed, own[part.name]), terms)
        total = optax.tree.add(changed.plasticity, changed.stability)
    else:
        total = gradient_of(1.0, 1.0)
        if run.log_gradients:  # By subtraction, so that the update is that of a run without.
            stability = gradient_of(0.0, 1.0)
            terms = Terms(optax.tree.sub(total, stability), stability)
    return total, gradient_balance(terms.plasticity, terms.stability) if run.log_gradients else {}
