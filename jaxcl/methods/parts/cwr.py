"""CWR* (Lomonaco et al., 2020): a live head that learns, and a consolidated one that remembers."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcl import InputError
from jaxcl.methods import (
    Batch,
    Context,
    Needs,
    Part,
    Setup,
    Weights,
    WithStudent,
    layer_matrices,
    static,
    with_layer_matrices,
)

Rule = Literal["repeated", "once"]


class Consolidated(NamedTuple):
    cw: Array  # [features, classes]
    past: Array  # [classes] Rows that earlier tasks had of each class, the memory's included.
    cur: Array  # [classes] The same for this task.
    k: Array  # [classes] How often the update is applied. 0 for a class that is absent.


class CopyWeights(Part):
    """CWR*'s head. At a task's end, for each class c that the task or the memory has:

        cw_c ← s · cw_c + (1 − s) · (W_c − g)      s = (ρ / (ρ + 1))^k      ρ = sqrt(past_c / cur_c)

    g is the k-weighted mean of those W_c. The network's last layer must be a dense one named head.

    Attributes:
        rule: The published rule is "once", with k = 1. The authors' PyTorch code has it "repeated"
            for each stored example of the class, and once more for the task.
        serve_consolidated: Evaluate the consolidated head within a task too.
    """

    name = "cwr"
    needs = Needs(inputs=False)
    rule: Rule = static(default="repeated")
    serve_consolidated: bool = static(default=False)

    def init(self, setup: Setup) -> Consolidated:
        """The consolidated head and the classes' counts, at zero."""
        if "head" not in layer_matrices(setup.student.params):
            raise InputError("CWR* needs a network whose last layer is a dense one named head.")
        cw = jnp.zeros_like(_head(setup.student))
        none = jnp.zeros(cw.shape[1], jnp.int32)
        return Consolidated(cw, none, none, none)

    def start_task(self, context: Context, counts: Array, own: Consolidated) -> WithStudent:
        """Reset the live head: to cw for classes in the task or the memory, and else to zero."""
        stored = context.stored_counts
        cur = counts + stored
        k = stored + (counts > 0) if self.rule == "repeated" else jnp.minimum(cur, 1)
        student = _with_head(context.student, jnp.where(cur > 0, own.cw, 0))
        return WithStudent(own._replace(cur=cur, k=k), student)

    def eval_weights(self, context: Context, weights: Weights, own: Consolidated) -> Weights:
        """With `serve_consolidated`, the student with the consolidated head."""
        live = context.model == "student" and not context.task_ended
        return _with_head(weights, own.cw) if self.serve_consolidated and live else weights

    def end_task(self, context: Context, rows: Batch, own: Consolidated) -> WithStudent:
        """Update cw, and copy it into the student."""
        w = _head(context.student)
        g = jnp.average(w.mean(0), weights=own.k)
        rho = jnp.sqrt(own.past / jnp.maximum(own.cur, 1))
        s = jnp.where(own.k > 0, (rho / (rho + 1)) ** own.k.astype(w.dtype), 1)
        cw, past = s * own.cw + (1 - s) * (w - g), own.past + own.cur
        # Classes that have never been seen keep what this task taught them: not to be chosen.
        student = _with_head(context.student, jnp.where(past > 0, cw, w))
        return WithStudent(own._replace(cw=cw, past=past), student)


def _head(weights: Weights) -> Array:
    return layer_matrices(weights.params)["head"]


def _with_head(weights: Weights, w: Array) -> Weights:
    return weights.replace(params=with_layer_matrices(weights.params, {"head": w}))
