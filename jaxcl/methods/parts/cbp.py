"""Continual backprop (Dohare et al., 2024): keep replacing the hidden units that do least."""

import itertools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcl import InputError
from jaxcl.methods import Part, Setup, Update, Weights, WithStudent, bounds, static

# The arrays of jaxcl's MLP and ResNets, and the layer that alone reads a layer's units in them.
_KNOWN = r"(first|second|head)-(kernel|bias)|(stem|(blocks|layers)-\d+(-\w+)?)-(conv|norm)-\w+"
_READERS = [
    ("^first$", "second"),
    ("^second$", "head"),
    ("first-conv$", "second-conv"),
    ("second-conv$", "third-conv"),
]
_FIRST_VALUES = {"bias": 0, "scale": 1, "mean": 0, "variance": 1}


class HiddenUnits(NamedTuple):
    utility: Array  # [units]
    age: Array  # [units] Updates since each was drawn.
    due: Array  # The share of a replacement that the layer has built up.
    bound: Array  # Of a uniform distribution with the variance of the layer's first weights.


class UnitReplacement(Part):
    """Replace the mature units of least utility, at a steady rate in each hidden layer:

        u ← η u + (1 − η) mean_rows |h| Σ |w_out|        ranked by u / (1 − η^age)

    A new unit has random input weights of the layer's first scale, no bias and no output weights.
    Its batch normalisation and the optimiser's state for it start afresh. It costs a forward pass.
    This is the paper's Algorithm 1. The authors' code also adds an old unit's mean output to the
    next layer's bias, and restarts Adam's count of steps for a new one. Here that count stays, so
    Adam's first steps on a new unit are several times the rate.

    It knows jaxcl's MLP and ResNets by the names of their layers. In a ResNet it replaces the
    channels within each block, and none of those that the shortcuts carry on.

    Attributes:
        rate: The share of a layer's mature units that is replaced, for each update.
        decay: η.
        maturity: The updates for which a new unit is spared.
        layers: For a network of your own without normalisation, such as "fc1,fc2,head": dense or
            convolutional layers, each of whose units feed the next one and nothing else.
    """

    rate: bounds.Fraction = 1e-4
    decay: bounds.Fraction = 0.99
    maturity: bounds.Count = 100
    layers: tuple[str, ...] = static(default=())

    def init(self, setup: Setup) -> dict[str, HiddenUnits]:
        """Start each unit with no utility and no age."""
        arrays = _by_name(setup.student)
        own = {}
        for layer in self._readers(arrays):
            kernel = arrays[f"{layer}-kernel"]
            zeros = jnp.zeros(kernel.shape[-1])
            bound = jnp.sqrt(3 * jnp.square(kernel).mean())
            own[layer] = HiddenUnits(zeros, zeros.astype(jnp.int32), jnp.zeros(()), bound)
        return own

    def after_step(self, update: Update, own: dict[str, HiddenUnits]) -> WithStudent:
        """Update the utilities, and replace the units that are due."""
        forward = update.forward
        context = forward.context
        inputs, _ = context.layer_gradients(context.student, forward.x, forward.valid)
        arrays = _by_name(update.student)
        reset: dict[str, Any] = dict.fromkeys(arrays, False)
        own = dict(own)

        def restart(name: str, mask: Array, value: Array | int) -> None:
            arrays[name] = jnp.where(mask, value, arrays[name])
            reset[name] |= jnp.broadcast_to(mask, arrays[name].shape)

        for number, (layer, reader) in enumerate(self._readers(arrays).items()):
            if reader not in inputs:
                raise InputError(f"cbp needs {reader} ungrouped, and outside jit, remat and scan.")
            contribution = _contribution(inputs[reader], forward.valid, arrays[f"{reader}-kernel"])
            key = jax.random.fold_in(forward.key, number)
            own[layer], kernel = self._renewed(
                own[layer], contribution, arrays[f"{layer}-kernel"], key
            )
            is_new = own[layer].age == 0
            restart(f"{layer}-kernel", is_new, kernel)
            restart(f"{reader}-kernel", is_new[:, None], 0)
            norm = re.sub("-conv$", "-norm", layer)
            for field, value in _FIRST_VALUES.items():
                for name in sorted({f"{layer}-{field}", f"{norm}-{field}"} & arrays.keys()):
                    restart(name, is_new, value)
        student = Weights(_like(update.after, arrays), _like(update.student.statistics, arrays))
        return WithStudent(own, student, _like(update.after, reset))

    def _renewed(
        self, units: HiddenUnits, contribution: Array, kernel: Array, key: Array
    ) -> tuple[HiddenUnits, Array]:
        """Age one layer's units, and draw new columns of `kernel` for those that are due."""
        utility = self.decay * units.utility + (1 - self.decay) * contribution
        age = units.age + 1
        corrected = utility / (1 - self.decay ** age.astype(jnp.float32))
        due = units.due + self.rate * (age > self.maturity).sum()

        # A loop draws only the weights that are needed, which on most steps are none.
        def replace_one(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            age, kernel = carry
            least = jnp.where(age > self.maturity, corrected, jnp.inf).argmin()
            drawn = jax.random.uniform(jax.random.fold_in(key, turn), kernel.shape[:-1], minval=-1)
            return age.at[least].set(0), kernel.at[..., least].set(units.bound * drawn)

        age, kernel = lax.fori_loop(0, due.astype(jnp.int32), replace_one, (age, kernel))
        return HiddenUnits(jnp.where(age > 0, utility, 0), age, due % 1, units.bound), kernel

    def _readers(self, arrays: dict[str, Array]) -> dict[str, str]:
        """Map each layer whose units can be replaced to the one layer that reads them."""
        names = [name for name in arrays if not name.startswith("_parts")]
        layers = [name.removesuffix("-kernel") for name in names if name.endswith("-kernel")]
        if self.layers:
            readers = dict(itertools.pairwise(self.layers))
            is_known = all(name.rpartition("-")[0] in layers for name in names)
        else:
            named = ((layer, re.sub(a, b, layer)) for layer in layers for a, b in _READERS)
            readers = {a: b for a, b in named if a != b and b in layers}
            is_known = all(re.fullmatch(_KNOWN, name) for name in names)
        fit = all(
            {a, b} <= {*layers}
            and arrays[f"{a}-kernel"].shape[-1] == arrays[f"{b}-kernel"].shape[-2]
            for a, b in readers.items()
        )
        if not (readers and is_known and fit):
            raise InputError(
                "cbp needs the trained hidden layers of jaxcl's MLP or ResNets. For a network "
                "without normalisation, set its unit_replacement.layers to two or more that each "
                f"feed only the next, unit for unit. The trained ones are {', '.join(layers)}."
            )
        return readers


def _contribution(inputs: Array, valid: Array, kernel: Array) -> Array:
    """Compute mean |h| Σ |w_out|, [units], from the reader's `inputs[rows, positions, inputs]`."""
    outgoing = jnp.abs(kernel).sum(-1).reshape(-1, kernel.shape[-2])  # [taps of a window, units]
    sizes = jnp.abs(inputs[..., : outgoing.size]).mean(1)
    mean = jnp.where(valid[:, None], sizes, 0).sum(0) / jnp.maximum(valid.sum(), 1)
    return (mean.reshape(outgoing.shape) * outgoing).sum(0)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="-")


def _by_name(weights: Weights) -> dict[str, Array]:
    return {_name(path[1:]): leaf for path, leaf in jax.tree.leaves_with_path(weights)}


def _like(tree: Any, by_name: dict[str, Any]) -> Any:
    return jax.tree.map_with_path(lambda path, _: by_name[_name(path)], tree)
