"""The optimiser: its settings, whose numbers change without a new compilation, and Muon."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcl.errors import InputError
from jaxcl.utils.bounds import Fraction, NonNegative, Positive, PositiveCount
from jaxcl.utils.pytree import Node, Tree, static


class Optimizer(Node, kw_only=True):
    """SGD as PyTorch has it: v ← momentum · v + g + weight_decay · θ, then θ ← θ − rate · v.

    Attributes:
        learning_rate: The rate.
        later_learning_rate: The rate after the first task, if it differs.
        momentum: SGD's.
        weight_decay: Added to the gradient, for every parameter.
        reset: Clear the optimiser's state at each task's end, or with "once" at the first's.
            An online stream never does.
        transform: "adam", "muon", or a function from the rate to an optax optimiser, such as
            `optax.lion`, in place of SGD and its momentum.
        schedule: A factor of the rate within each task: "cosine", or a function of the updates
            made in the task and of all that it will have.
        base_batch_size: The `stream.batch_size` that the rates are for. With another, they change
            in proportion. None leaves them as they are.
    """

    learning_rate: Positive = 0.1
    later_learning_rate: Positive | None = None
    momentum: Fraction = 0.9
    weight_decay: NonNegative = 0.0
    reset: bool | Literal["once"] = static(default=True)
    transform: Literal["adam", "muon"] | Callable[[Any], optax.GradientTransformation] | None = (
        static(default=None)
    )
    schedule: Literal["cosine"] | Callable[[Any, Any], Any] | None = static(default=None)
    base_batch_size: PositiveCount | None = static(default=None)


def for_batch(settings: Optimizer, batch_size: int) -> Optimizer:
    """Scale the rates from `base_batch_size` to this one."""
    if settings.base_batch_size is None:
        return settings
    factor = batch_size / settings.base_batch_size
    later = settings.later_learning_rate
    return settings.replace(
        learning_rate=factor * settings.learning_rate,
        later_learning_rate=later and factor * later,
        base_batch_size=None,
    )


def learning_rate(settings: Optimizer, task: Array | None, position: Array | None) -> Any:
    """Return the next update's rate. `position` is this task's updates so far, and in all."""
    rate: Any = settings.learning_rate
    if settings.later_learning_rate is not None and task is not None:
        rate = jnp.where(task > 0, settings.later_learning_rate, rate)
    if settings.schedule is None or position is None:
        return rate
    schedule = _cosine if settings.schedule == "cosine" else settings.schedule
    return rate * schedule(*position)


def build(settings: Optimizer, rate: Any = None) -> optax.GradientTransformation:
    """Chain the optax rule. Its links are named, because checkpoints store by those names."""
    decay = optax.add_decayed_weights(settings.weight_decay)
    rate = settings.learning_rate if rate is None else rate
    transform = settings.transform
    if isinstance(transform, str):
        transform = {"adam": optax.adam, "muon": muon}[transform]
    if transform is not None:
        return optax.named_chain(("decay", decay), ("transform", transform(rate)))
    momentum = optax.trace(settings.momentum)
    return optax.named_chain(("decay", decay), ("momentum", momentum), ("rate", optax.scale(-rate)))


def reset_entries(settings: Optimizer, state: Tree, params: Tree, masks: Tree) -> Tree:
    """Put the optimiser's `state` back to its first value where `masks`, like `params`, are True.

    Only an array with the place and the shape of a parameter has entries of its own. Any other,
    such as a count of steps or a factored moment, is shared by many entries, and stays.
    """

    def is_like_params(node: Tree) -> bool:
        return isinstance(node, dict) and node.keys() == params.keys()

    def reset_parameter(param: Array, mask: Array, now: Tree, first: Tree) -> Tree:
        # `now` is a tree too: it is empty where a partitioned optimiser leaves this parameter out.
        return jax.tree.map(
            lambda a, b: jnp.where(mask, b, a) if jnp.shape(a) == param.shape else a, now, first
        )

    def reset_node(now: Tree, first: Tree) -> Tree:
        if is_like_params(now):
            return jax.tree.map(reset_parameter, params, masks, now, first)
        if jnp.size(now) == optax.tree.size(params):
            raise InputError(
                "WithStudent's reset cannot find single entries in an optimiser that keeps all "
                "parameters in one array. Leave optax.flatten out of optimizer.transform."
            )
        return now

    return jax.tree.map(reset_node, state, build(settings).init(params), is_leaf=is_like_params)


def _cosine(step: Array, steps: Array) -> Array:
    return (1 + jnp.cos(jnp.pi * step / steps)) / 2


# Muon (Jordan et al., 2024): momentum whose singular values are all brought near to 1.
_QUINTIC = 3.4445, -4.7750, 2.0315  # The authors' coefficients.
_ITERATIONS = 4
_MOMENTUM = 0.9
_DECAY = 0.02  # Decoupled, as in AdamW.
_ADAM_SHARE = 0.1  # Of the rate.


def muon(rate: Any) -> optax.GradientTransformation:
    """Use Muon for the kernels of hidden convolutions, and Adam for all other parameters."""
    hidden = optax.named_chain(
        ("momentum", optax.trace(_MOMENTUM, nesterov=True)),
        ("orthogonal", optax.stateless_with_tree_map(lambda g, _: orthogonalised(g))),
        ("decay", optax.add_decayed_weights(_DECAY)),
        ("rate", optax.scale(-rate)),
    )
    return optax.partition({"muon": hidden, "adam": optax.adam(_ADAM_SHARE * rate)}, _labels)


@jax.default_matmul_precision("highest")  # The Gram matrix squares the error of rounding.
def orthogonalised(kernel: Array) -> Array:
    """Iterate X ← X (a + b XᵀX + c (XᵀX)²) from X of norm 1, after Newton and Schulz.

    Unlike optax's, which the tests compare with, this iterates on the small Gram matrix, so that
    the kernel itself is in only two products.
    """
    a, b, c = _QUINTIC
    x = kernel.reshape(-1, kernel.shape[-1])
    wide = len(x) < x.shape[1]
    if wide:
        x = x.T
    gram = x.T @ x
    identity = jnp.eye(x.shape[1])
    scale = 1 / (jnp.sqrt(jnp.trace(gram)) + 1e-8)
    gram = gram * scale**2
    product = identity * scale
    for _ in range(_ITERATIONS):
        factor = a * identity + b * gram + c * gram @ gram
        gram = factor @ gram @ factor
        product = product @ factor
    x = x @ product
    return (x.T if wide else x).reshape(kernel.shape)


def _labels(params: Tree) -> Tree:
    # A first layer has at most four input channels, and a depthwise one has one.
    return jax.tree.map(lambda a: "muon" if a.ndim == 4 and a.shape[2] > 4 else "adam", params)
