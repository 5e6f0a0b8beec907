"""Inputs from outside, checked against what a model takes."""

from typing import Any

import numpy as np

from jaxcl.config.schema import Config
from jaxcl.data import column_names
from jaxcl.data.column_names import Names
from jaxcl.data.readers import arrays
from jaxcl.data.summary import summarise
from jaxcl.errors import InputError
from jaxcl.prepare.blueprint import Blueprint


def blueprint_for(config: Config, sample: Any, classes: int) -> Blueprint:
    """For inputs like those of `sample`."""
    array = arrays.as_array("sample", sample)
    dtype = np.dtype(np.uint8 if array.dtype in (np.uint8, bool) else np.float32)
    x = arrays.inputs("sample", array, dtype, config.data.channels)
    if config.data.channels == "first" and x.shape == array.shape and array.ndim == 4:
        raise InputError(
            f"In batches of shape {array.shape}, nothing tells the channels. Pass them last."
        )
    found, shape = summarise(x, np.zeros(1), x[:1], np.zeros(1), {}), x.shape[1:]
    return Blueprint(
        config.model, config.compute, shape, dtype.name, found.mean, found.std, classes
    )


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
