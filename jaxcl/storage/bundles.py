"""A bundle is a safetensors file of named arrays, with JSON in its header. Nothing is pickled."""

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

from jaxcl.errors import InputError
from jaxcl.storage import files, migrations
from jaxcl.storage.description import FORMAT_VERSION
from jaxcl.utils.pytree import Tree, named

_OPENED_BY = {"model": "jaxcl.load_model", "learner": "jaxcl.Learner.load"}
_TYPES = {"BOOL": np.bool_, "BF16": ml_dtypes.bfloat16}  # safetensors.numpy cannot load bfloat16.


def packed(kind: str, about: Mapping[str, Any], tree: Tree) -> bytes:
    """Serialise the leaves of `tree`, with the plain data `about` in the header."""
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in named(tree).items()}
    about = {"kind": kind, "format_version": FORMAT_VERSION, "layout": _layout(arrays), **about}
    text = json.dumps(about)
    return safetensors.numpy.save(arrays, {"jaxcl": text, "crc32": _checksum(text, arrays)})


def read(path: str | os.PathLike[str], kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Read a bundle, check it, and return its `about` in the present format and its arrays."""
    place = files.locate(path)
    content = files.read(place)
    if content is None:
        raise InputError(f"There is no file {place}.")
    return unpacked(content, kind, place)


def unpacked(content: bytes, kind: str, place: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with files.decoding(place):
        tensors = safetensors.deserialize(content)
        metadata = _metadata(content)
        if "jaxcl" not in metadata:
            raise InputError(f"{place} is a safetensors file that jaxcl did not write.")
        about = json.loads(metadata["jaxcl"])
        migrations.refuse_newer(about, place)
        if about["kind"] != kind:
            raise InputError(f"{place} holds a {about['kind']}: use {_OPENED_BY[about['kind']]}.")
        about = migrations.upgraded_header(about)
        arrays = {name: _array(**tensor) for name, tensor in tensors}
        is_intact = _checksum(metadata["jaxcl"], arrays) == metadata["crc32"]
        if not is_intact or about["layout"] not in (None, _layout(arrays)):
            raise ValueError("its content does not match its checksum")
    return about, arrays


def kind_of(content: bytes) -> str | None:
    """Return a bundle's `kind` without checking the rest, or None if this is no bundle."""
    try:
        return json.loads(_metadata(content)["jaxcl"])["kind"]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def filled(like: Tree, arrays: Mapping[str, np.ndarray], source: object, remedy: str = "") -> Tree:
    """Replace each leaf of `like` by the array of its name, which must have its shape and type."""
    leaves = []
    for name, leaf in named(like).items():
        found = migrations.stored_leaf(arrays, name)
        if found is None or (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
            raise InputError(f"In {source}, {name} does not fit this network and method.{remedy}")
        leaves.append(found)
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _metadata(content: bytes) -> dict[str, str]:
    """Parse the header's metadata, which safetensors gives only for a local file."""
    size = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + size]).get("__metadata__") or {}


def _array(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    kind = _TYPES.get(dtype) or f"<{dtype[0].lower()}{int(dtype[1:]) // 8}"  # F32 is <f4.
    return np.frombuffer(data, kind).reshape(shape)


def _layout(arrays: Mapping[str, np.ndarray]) -> int:
    """Compute a checksum of the names, types and shapes, which `_checksum` leaves out."""
    kinds = sorted((name, array.dtype.name, array.shape) for name, array in arrays.items())
    return zlib.crc32(json.dumps(kinds).encode())


def _checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, crc)
    return str(crc)
