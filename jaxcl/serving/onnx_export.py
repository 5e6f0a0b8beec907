"""A model as one ONNX file, which jax2onnx converts. docs/serving.md has its inputs and outputs.

jax2onnx patches JAX's functions for all threads, and some for good. So it runs in another process.
"""

import importlib.util
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl.errors import InputError
from jaxcl.kernels.normalisation import portable
from jaxcl.serving import exporting, tables
from jaxcl.serving.labelling import label_array
from jaxcl.serving.predictor import Manner, Trained
from jaxcl.serving.readers import Sentences
from jaxcl.storage import files
from jaxcl.storage.files import AnyPath

MODEL = "model.onnx"

Inputs = dict[str, tuple[tuple[Any, ...], Any]]  # Each one's shape and type, by its name.


def export(
    trained: Trained,
    class_names: Sequence[str],
    folder: str | os.PathLike[str],
    manner: Manner,
    replace: bool = False,
) -> AnyPath:
    place = files.locate(folder)
    exporting.check_room(place, MODEL, replace)
    if not all(map(importlib.util.find_spec, ("cloudpickle", "jax2onnx"))):
        raise InputError('format="onnx" needs jaxcl\'s extra of that name: pip install ".[onnx]".')
    import cloudpickle  # It can hand over a network that a script or a notebook defines.

    model = cloudpickle.dumps((jax.device_get(trained), tuple(class_names), manner))
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, MODEL)
        command = sys.executable, "-m", __name__, str(file)
        done = subprocess.run(command, input=model, env=settings, capture_output=True)
        if done.returncode:
            cause = done.stderr[-600:].decode(errors="replace")
            raise InputError(f"jax2onnx could not convert this model: {cause}")
        files.write(place / MODEL, file.read_bytes())
    return place


def _converted(trained: Trained, class_names: Sequence[str], manner: Manner) -> bytes:
    import jax2onnx
    import onnx

    # jax2onnx cannot hash the list that this gives for a convolution's padding.
    flax: Any = importlib.import_module("flax.nnx.nn.linear")
    listed = flax.canonicalize_padding
    flax.canonicalize_padding = lambda *given: _hashable(listed(*given))
    trained = jax.device_put(trained)
    inputs, features, about = _front(trained, manner)

    def logits(*given: Array) -> Array:
        return trained.logits(features(*given))[:, : len(class_names)]

    specs = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in inputs.values()]
    with jax.enable_x64(False), portable():
        model = jax2onnx.to_onnx(logits, specs, input_names=[*inputs], output_names=["logits"])

    labels = onnx.numpy_helper.from_array(_labels(class_names, manner), "labels")
    model.graph.initializer.append(labels)
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["logits"], ["u"], axis=1, keepdims=0))
    model.graph.node.append(onnx.helper.make_node("Gather", ["labels", "u"], ["label"]))
    label = onnx.helper.make_tensor_value_info("label", labels.data_type, ["rows"])
    model.graph.output.insert(0, label)
    about |= {"class_names": list(class_names)}
    about |= {"temperature": manner.temperature, "threshold": manner.threshold}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in about.items()})
    return model.SerializeToString()


def _hashable(padding: Any) -> Any:
    return tuple(padding) if isinstance(padding, list) else padding


def _labels(class_names: Sequence[str], manner: Manner) -> np.ndarray:
    labels = label_array(tuple(class_names), manner.label_type)
    return np.array(class_names, object) if labels.dtype.kind in "OU" else labels  # One type.


def _front(trained: Trained, manner: Manner) -> tuple[Inputs, Callable[..., Array], dict[str, Any]]:
    """Return the graph's inputs, what makes the network's of them, and what a caller must know."""
    reader = manner.reader
    if isinstance(reader, Sentences):
        tokens = ("rows", "tokens"), np.int32
        about = {"tokenizer": json.loads(reader.encoder.padding_tokenizer())}
        return {"ids": tokens, "mask": tokens}, reader.encoder.padded_features, about
    if isinstance(reader, tables.Table):
        return _table_front(reader)
    shape = "rows", *trained.blueprint.shape
    return {"x": (shape, trained.blueprint.dtype)}, lambda x: x, {"x": manner.columns}


def _table_front(table: tables.Table) -> tuple[Inputs, Callable[..., Array], dict[str, Any]]:
    """Do as `Table.features` does. ONNX has no hash of text, so a category comes as its digest."""
    names = table.names or range(len(table.columns))
    described = list(zip(names, table.columns, strict=True))
    numeric = [name for name, column in described if column.categories is None]
    others = [name for name, column in described if column.categories is not None]
    inputs: Inputs = {}
    if numeric:
        inputs["x"] = ("rows", len(numeric)), np.float32
    if others:
        inputs["categories"] = ("rows", len(others), tables.CODE), np.int8

    def features(*given: Array) -> Array:
        pieces = []
        for name, column in described:
            if column.categories is None:
                x = given[0][:, numeric.index(name), None]
                gaps = jnp.isnan(x)
                pieces.append(jnp.where(gaps, column.mean, x))
                pieces += [gaps.astype(np.float32)] * column.marks_gaps
                continue
            code = given[-1].astype(np.float32)[:, others.index(name)] + 0.5
            known = np.array([tables.digest(each) for each in column.categories], np.float32) + 0.5
            one_hot = (jnp.abs(code[:, None] - known).sum(2) == 0).astype(np.float32)
            direction = code / jnp.sqrt((code * code).sum(1, keepdims=True))
            pieces += [one_hot, direction * (1 - one_hot.sum(1, keepdims=True))]
        return jnp.concatenate(pieces, 1)

    return inputs, features, {"x": numeric, "categories": others}


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(_converted(*pickle.load(sys.stdin.buffer)))
