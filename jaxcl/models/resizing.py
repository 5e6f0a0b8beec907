"""Resize images on the device, so that small ones are never stored large."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

Interpolation = Literal["bilinear", "bicubic"]


@dataclasses.dataclass(frozen=True)
class Resize:
    """Scale so that the share `crop` of the shorter side is `size`, and keep the central square.

    With no `crop`, both sides are stretched to `size`. The arithmetic is Pillow's, roundings
    included, since that is what the published networks were trained and scored with. The field
    names are a stored format.
    """

    size: int
    crop: float | None = None
    interpolation: Interpolation = "bicubic"
    rounds_margin_down: bool = False  # As transformers does. torchvision rounds it to even.

    @property
    def scaled_side(self) -> int:
        """Return the shorter side, after scaling and before the crop."""
        return int(self.size / (self.crop or 1) + 1e-6)

    def apply(self, x: Array) -> Array:
        """Resize x[rows, height, width, channels], of values from 0 to 255, to `size` a side."""
        shorter = min(x.shape[1:3])
        # Columns first. Recent versions of Pillow turn that round where the height shrinks most.
        for axis, formula in (2, "nhwc,vw->nhvc"), (1, "nhwc,vh->nvwc"):
            side = x.shape[axis]
            scaled = self.scaled_side * side // shorter if self.crop else self.size
            margin = (scaled - self.size) / 2
            first = int(margin) if self.rounds_margin_down else round(margin)
            weights = pillow_weights(side, scaled, self.interpolation)[first : first + self.size]
            x = _in_fixed_point(formula, x, weights)
        return x


def _in_fixed_point(formula: str, x: Array, weights: np.ndarray) -> Array:
    """Apply weights of 22 bits, as Pillow does, in two halves that float32 sums exactly.

    A few pixels that are one level off would move a ViT's features by over 1e-3.
    """
    fixed = np.trunc(weights * 2**22 + np.sign(weights) / 2)
    upper = np.round(fixed / 2**11)
    high, low = (
        jnp.einsum(formula, x, half.astype(np.float32), precision="highest").astype(jnp.int32)
        for half in (upper, fixed - upper * 2**11)
    )
    return ((high * 2**11 + low + 2**21) >> 22).clip(0, 255).astype(jnp.float32)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Evaluate Keys' kernel. Pillow has a = −0.5, and PyTorch −0.75."""
    d = np.abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return np.where(d < 1, near, np.where(d < 2, far, 0))


def pillow_weights(before: int, after: int, interpolation: Interpolation) -> np.ndarray:
    """Return Pillow's [after, before] weights. Its kernel widens to shrink without aliasing."""
    centres = (np.arange(after) + 0.5) * before / after
    distance = (np.arange(before) + 0.5 - centres[:, None]) / max(1, before / after)
    is_cubic = interpolation == "bicubic"
    weights = _cubic(distance, -0.5) if is_cubic else np.maximum(1 - np.abs(distance), 0)
    return weights / weights.sum(1, keepdims=True)


def torch_bicubic_weights(before: int, after: int) -> np.ndarray:
    """Return PyTorch's default [after, before] weights: the edge repeats, and they may alias."""
    centres = (np.arange(after) + 0.5) * before / after - 0.5
    taps = np.arange(-2, before + 2)
    return _cubic(taps - centres[:, None], -0.75) @ np.eye(before)[taps.clip(0, before - 1)]
