"""Inputs from outside, checked against what a model takes."""

from typing import Any

import numpy as np

from jaxcl.config.schema import Config
from jaxcl.data import column_names
from jaxcl.data.column_names import Names
from jaxcl.data.inputs import Inputs
from jaxcl.data.readers import arrays
from jaxcl.data.summary import summarise
from jaxcl.errors import InputError
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.serving import images

_INT32 = -(2**31), 2**31 - 1


def sample_rows(config: Config, sample: Any) -> Inputs:
    """Convert `sample` as the readers convert a data set."""
    array = arrays.as_array("sample", sample)
    dtype = np.dtype(np.uint8 if array.dtype in (np.uint8, bool) else np.float32)
    x = arrays.inputs("sample", array, dtype, config.data.channels)
    if config.data.channels == "first" and x.shape == array.shape and array.ndim == 4:
        raise InputError(
            f"In batches of shape {array.shape}, nothing tells the channels. Pass them last."
        )
    return x


def blueprint_for(config: Config, x: Inputs, classes: int) -> Blueprint:
    """For inputs like `x`."""
    found, shape = summarise(x, np.zeros(1), x[:1], np.zeros(1), {}), x.shape[1:]
    return Blueprint(
        config.model, config.compute, shape, x.dtype.name, found.mean, found.std, classes
    )


def rows(
    x: Any, shape: tuple[int, ...], dtype: str, columns: Names, where: str = "x"
) -> np.ndarray:
    """A batch as the network stores its inputs, or an error that says how it differs."""
    if (files := images.files_in(x, where)) is not None:
        if images.can_decode_to(shape, dtype):
            return images.decoded(files, shape)
        if not images.are_loaded(files):  # NumPy reads those, and their shape may fit.
            raise InputError(
                f"{where} has text or paths, and the model takes {dtype} rows of shape {shape}, "
                "not grey or RGB images of bytes. Pass an array, prepared as its first data was."
            )
    array = arrays.as_array(where, x, may_be_empty=True)
    if not len(array):
        return np.zeros((0, *shape), dtype)
    array = column_names.reorder(array, column_names.from_table(x), columns, where)
    first = len(shape) == 3 and array.shape[1:] == (shape[2], *shape[:2]) != shape
    exact = np.dtype(np.float64 if dtype == "int32" else np.float32)
    inputs = arrays.inputs(where, array, exact, "first" if first else "last")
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
    if dtype == "int32" and len(wrong := values[values != values.clip(*_INT32).round()]):
        raise InputError(f"The model takes ids that fit int32, and {where} has {wrong[0]:.12g}.")
    return values.astype(dtype)
