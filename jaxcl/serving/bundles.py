"""A safetensors file of named arrays, with a description in its header. Nothing is pickled."""

import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from jaxcl.data.files import reading
from jaxcl.errors import InputError
from jaxcl.storage import files
from jaxcl.storage.description import FORMAT_VERSION
from jaxcl.utils.pytree import Tree, named, stored_leaf

_OPENED_BY = {"model": "jaxcl.load_model", "learner": "jaxcl.Learner.load"}
_TYPES = {"BOOL": np.bool_, "BF16": ml_dtypes.bfloat16}


def packed(kind: str, about: Mapping[str, Any], tree: Tree) -> bytes:
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in named(tree).items()}
    about = {"kind": kind, "format_version": FORMAT_VERSION, "layout": _layout(arrays), **about}
    text = json.dumps(about)
    return safetensors.numpy.save(arrays, {"jaxcl": text, "crc32": _checksum(text, arrays)})


def read(path: str | os.PathLike[str], kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """What `packed` was given as `about`, and the arrays."""
    if (content := files.read(place := files.locate(path))) is None:
        raise InputError(f"There is no file {place}.")
    with reading(str(place)):
        tensors = safetensors.deserialize(content)
        if "jaxcl" not in (metadata := _header(content).get("__metadata__") or {}):
            raise InputError(f"{place} is a safetensors file that jaxcl did not write.")
        about = json.loads(metadata["jaxcl"])
        if about["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{place} has format version {about['format_version']}, and this jaxcl reads up "
                f"to {FORMAT_VERSION}. Upgrade jaxcl."
            )
        if about["kind"] != kind:
            raise InputError(f"{place} holds a {about['kind']}: use {_OPENED_BY[about['kind']]}.")
        arrays = {name: _array(**tensor) for name, tensor in tensors}
        laid_out = about.get("layout") in (None, _layout(arrays))  # Older files do not say.
        if _checksum(metadata["jaxcl"], arrays) != metadata["crc32"] or not laid_out:
            raise ValueError("its content does not match its checksum")
    return about, arrays


def kind_of(content: bytes) -> str | None:
    """What `packed` was given as `kind`, or None if this is not its work. Nothing is checked."""
    try:
        return json.loads(_header(content)["__metadata__"]["jaxcl"])["kind"]
    except (ValueError, KeyError, TypeError):
        return None


def filled(like: Tree, arrays: Mapping[str, np.ndarray], source: object) -> Tree:
    """`like` with each leaf taken from `arrays` by its name."""
    for name, leaf in (wanted := named(like)).items():
        found = stored_leaf(arrays, name)
        if found is None or (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
            raise InputError(f"In {source}, {name} does not fit this network and method.")
    return jax.tree.unflatten(jax.tree.structure(like), [stored_leaf(arrays, n) for n in wanted])


def _header(content: bytes) -> dict[str, Any]:
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])


def _array(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    kind = _TYPES.get(dtype) or f"<{dtype[0].lower()}{int(dtype[1:]) // 8}"
    return np.frombuffer(data, kind).reshape(shape)


def _layout(arrays: Mapping[str, np.ndarray]) -> int:
    """A checksum of what `_checksum` leaves out."""
    kinds = sorted((name, array.dtype.name, array.shape) for name, array in arrays.items())
    return zlib.crc32(json.dumps(kinds).encode())


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, crc)
    return str(crc)
