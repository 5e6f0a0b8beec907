"""What neither the weights, the inputs nor the config settle about a model. No run starts on it."""

from collections.abc import Sequence

import numpy as np

from jaxcl.config.schema import Config, Model
from jaxcl.data.inputs import Inputs, blocks
from jaxcl.models.pretrained import Pretrained


def find(config: Config, pretrained: Pretrained | None, x: Inputs, sized: bool) -> str | None:
    """Say what is in doubt, and which setting decides it.

    `x` has some inputs, and `sized` is False if the readers may have chosen their size.
    """
    doubt = _about_whole_numbers(config, x)
    if doubt or pretrained is None:
        return doubt
    model, unstated = config.model, pretrained.unstated
    is_square_picture = x.dtype == np.uint8 and len(x.shape) == 4 and x.shape[1] == x.shape[2]
    if model.network and is_square_picture and not sized:
        unstated += ("image_size",)
    return pretrained.flaw or _about_settings(model, unstated)


def _about_settings(model: Model, unstated: Sequence[str]) -> str | None:
    unset = [f"model.{name}" for name in unstated if getattr(model, name) is None]
    if not unset or model.input_dtype == "int32":  # Ids are not preprocessed.
        return None
    other = "" if model.network else ", or use a folder with its model.safetensors and .json files"
    return (
        f"{model.weights} does not say all that it needs, and a guess could give other features. "
        f"Set {_listed(unset)} to what it was trained with{other}."
    )


def _about_whole_numbers(config: Config, x: Inputs) -> str | None:
    model = config.model
    is_called = model.network and (model.weights or model.tuning != "head")
    if not is_called or model.input_dtype:
        return None
    # The user has then chosen their scale, and nothing else rounds or divides them.
    in_float32 = config.compute.dtype == config.memory.dtype == x.dtype.name == "float32"
    if (model.mean and model.std and in_float32) or not _may_be_ids(next(blocks(x))):
        return None
    return (
        "The inputs are whole numbers, which model.network may look up or compute with. Set "
        "model.input_dtype=int32 for ids, which then arrive unchanged, or model.input_dtype=float "
        "for quantities, which are normalised."
    )


def _may_be_ids(x: np.ndarray) -> bool:
    """Tell whether these are whole numbers, and neither flags of 0 and 1 nor pixels."""
    most_otherwise = 255 if x.ndim == 4 else 1
    return bool(x.max() > most_otherwise and (x == x.round()).all())


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
