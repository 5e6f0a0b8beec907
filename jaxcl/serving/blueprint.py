"""All that it takes to build a model again, less its weights. Its fields are a stored format."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxcl.config.fields import as_dict
from jaxcl.config.schema import Compute, Config, Model
from jaxcl.core.state import Weights
from jaxcl.data import column_names
from jaxcl.data.column_names import Names
from jaxcl.data.readers import arrays
from jaxcl.data.summary import summarise
from jaxcl.errors import InputError
from jaxcl.models.backbones import BACKBONES, Backbone
from jaxcl.models.network import Network
from jaxcl.models.pretrained import Pretrained, check_images
from jaxcl.prepare import build


@dataclasses.dataclass(frozen=True)
class Blueprint:
    model: Model
    compute: Compute
    shape: tuple[int, ...]  # Of one input, with channels last.
    dtype: str
    mean: tuple[float, ...]  # The first layer is given (x − mean) / std.
    std: tuple[float, ...]
    classes: int  # Units of the head.
    relu_cap: float | None = None  # As a backbone's pretrained weights have it.

    @classmethod
    def from_json(cls, stored: dict[str, Any], network: Callable[..., Any] | None) -> Self:
        """From `as_json`, and the user's own network if there was one."""
        model = Model(**stored["model"] | {"network": network})
        plain: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
        return cls(**plain | {"model": model, "compute": Compute(**stored["compute"])})

    @classmethod
    def fitted(cls, config: Config, sample: Any, classes: int) -> Self:
        """For inputs like those of `sample`."""
        array = arrays.as_array("sample", sample)
        dtype = np.dtype(np.uint8 if array.dtype in (np.uint8, bool) else np.float32)
        x = arrays.inputs("sample", array, dtype, config.data.channels)
        if config.data.channels == "first" and x.shape == array.shape and array.ndim == 4:
            raise InputError(
                f"In batches of shape {array.shape}, nothing tells the channels. Pass them last."
            )
        if config.model.weights:
            check_images(x)
        found, shape = summarise(x, np.zeros(1), x[:1], np.zeros(1), {}), x.shape[1:]
        return cls(config.model, config.compute, shape, dtype.name, found.mean, found.std, classes)

    def pretrained(self, weights: Pretrained) -> tuple[Self, Weights | None]:
        """With the preprocessing of these weights, and those of its frozen layers."""
        changed = dataclasses.replace(
            self, dtype="uint8", mean=weights.mean, std=weights.std, relu_cap=weights.backbone.cap
        )
        layer = self.model.latent_layer
        return changed, None if layer is None else weights.weights(weights.backbone.up_to(layer))

    def as_json(self) -> dict[str, Any]:
        return as_dict(self)

    @functools.cached_property
    def frozen(self) -> Network | None:
        """The layers below `model.latent_layer`."""
        if self.model.latent_layer is None or self._backbone is None:
            return None
        lower = self._backbone.up_to(self.model.latent_layer)
        return Network(lower, self.shape, 0, None, self.mean, self.std)

    @functools.cached_property
    def network(self) -> Network:
        shape, scale = self.shape, (self.mean, self.std)
        if self.frozen:
            shape, scale = self.frozen.output_shapes.logits.shape[1:], ((0.0,), (1.0,))
        network = build.network(
            self.model, self.compute, shape, self.classes, scale, self._backbone
        )
        # Its programs are traced at any later time, so nobody else may rely on what they hold.
        return dataclasses.replace(network, version=object()) if self.model.network else network

    @property
    def stored_dtype(self) -> str:
        """Of what the trained layers are given."""
        return "float32" if self.frozen else self.dtype

    @property
    def _backbone(self) -> Backbone | None:
        if self.model.weights is None:
            return None
        return dataclasses.replace(BACKBONES[self.model.name], cap=self.relu_cap)


def rows(
    x: Any, shape: tuple[int, ...], dtype: str, columns: Names, where: str = "x"
) -> np.ndarray:
    """A batch as the network stores its inputs, or an error that says how it differs."""
    array = arrays.as_array(where, x, may_be_empty=True)
    if not len(array):
        return np.zeros((0, *shape), dtype)
    array = column_names.reorder(array, column_names.from_table(x), columns, where)
    first = len(shape) == 3 and array.shape[1:] == (shape[2], *shape[:2]) != shape
    inputs = arrays.inputs(where, array, np.dtype(np.float32), "first" if first else "last")
    if inputs.shape[1:] != shape:
        one = " For a single example, pass x[None]." if array.shape in (shape, shape[:-1]) else ""
        wanted = ", ".join(map(str, ("rows", *shape)))
        raise InputError(f"{where} has shape {array.shape}, and the model takes ({wanted}).{one}")
    values = inputs[:]
    if dtype == "uint8" and (values != values.clip(0, 255).round()).any():
        raise InputError(
            f"The model takes bytes, whole numbers from 0 to 255, and {where} has others, from "
            f"{values.min():.4g} to {values.max():.4g}. Pass the images unscaled."
        )
    return values.astype(dtype)
