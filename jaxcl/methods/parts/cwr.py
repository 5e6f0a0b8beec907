"""CWR* (Lomonaco et al., 2020): a live head that learns, and a consolidated one that remembers."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxcl.core.state import Weights
from jaxcl.errors import InputError
from jaxcl.methods.arguments import Census, Setup
from jaxcl.methods.base import Part
from jaxcl.utils.pytree import Node, static

Rule = Literal["repeated", "once"]


class Consolidated(Node):
    cw: Array  # [features, classes]
    past: Array  # [classes] Rows that earlier tasks had of each class, the memory's included.
    cur: Array  # [classes] The same for this task.
    k: Array  # [classes] How often the update is applied. 0 for a class that is absent.


class CopyWeights(Part):
    """At a task's end, for each class c that the task or the memory has:

        cw_c ← s · cw_c + (1 − s) · (W_c − g)      s = (ρ / (ρ + 1))^k      ρ = sqrt(past_c / cur_c)

    g is the k-weighted mean of those W_c. The published rule is `once`, with k = 1. The authors'
    PyTorch code has it `repeated` for each stored row of the class, and once more for the task.
    """

    name = "cwr"
    rule: Rule = static(default="repeated")
    serve_consolidated: bool = static(default=False)  # Also within a task.

    def init(self, setup: Setup) -> Consolidated:
        if "kernel" not in setup.student.params.get("head", ()):
            raise InputError("CWR* needs a network whose last layer is a dense one named head.")
        cw = jnp.zeros_like(_head(setup.student))
        none = jnp.zeros(cw.shape[1], jnp.int32)
        return Consolidated(cw, none, none, none)

    def start_task(
        self, student: Weights, task: Census, own: Consolidated
    ) -> tuple[Weights, Consolidated]:
        cur = task.new + task.stored
        k = task.stored + (task.new > 0) if self.rule == "repeated" else jnp.minimum(cur, 1)
        return _with_head(student, jnp.where(cur > 0, own.cw, 0)), own.replace(cur=cur, k=k)

    def served(self, student: Weights, own: Consolidated) -> Weights:
        return _with_head(student, own.cw) if self.serve_consolidated else student

    def consolidate(self, student: Weights, own: Consolidated) -> tuple[Weights, Consolidated]:
        w = _head(student)
        g = jnp.average(w.mean(0), weights=own.k)
        rho = jnp.sqrt(own.past / jnp.maximum(own.cur, 1))
        s = jnp.where(own.k > 0, (rho / (rho + 1)) ** own.k.astype(w.dtype), 1)
        cw, past = s * own.cw + (1 - s) * (w - g), own.past + own.cur
        # Classes that have never been seen keep what this task taught them: not to be chosen.
        return _with_head(student, jnp.where(past > 0, cw, w)), own.replace(cw=cw, past=past)


def _head(weights: Weights) -> Array:
    """A bias counts as the weight of one more feature."""
    head = weights.params["head"]
    return jnp.vstack([head["kernel"], head["bias"]]) if "bias" in head else head["kernel"]


def _with_head(weights: Weights, w: Array) -> Weights:
    biased = "bias" in weights.params["head"]
    head = {"kernel": w[:-1], "bias": w[-1]} if biased else {"kernel": w}
    return weights.replace(params=weights.params | {"head": head})
