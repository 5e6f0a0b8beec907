"""A data set of ids, which the readers store as bytes or as float32, as int32."""

import numpy as np

from jaxcl.data.dataset import Dataset
from jaxcl.data.inputs import Inputs, Lazy, blocks
from jaxcl.errors import InputError

_LIMIT = 2**24  # From here on, two whole numbers share a float32.


def as_int32(dataset: Dataset) -> Dataset:
    """Convert the inputs as they are read. Raises `InputError` unless that is exact."""
    return dataset.with_inputs(_converted).with_summary(dataset.summary)


def _converted(x: Inputs) -> Lazy:
    for block in blocks(x):
        wrong = block[(block != block.round()) | (np.abs(block, dtype=np.float32) >= _LIMIT)]
        if len(wrong):
            raise InputError(
                f"model.input_dtype=int32 takes whole numbers below {_LIMIT:,}, and the data has "
                f"{wrong[0]:.9g}. Number the ids from 0, or set model.input_dtype=float."
            )
    dtype = np.dtype(np.int32)
    return Lazy(lambda rows: x[rows].astype(dtype), np.arange(len(x)), x.shape[1:], dtype)
