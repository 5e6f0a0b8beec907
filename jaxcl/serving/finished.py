"""A finished run of a work directory, taken up again without its data."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxcl import engine
from jaxcl.config.fields import for_method
from jaxcl.config.restoring import fingerprints, own_code, restored, warn_of_edits
from jaxcl.config.schema import Config
from jaxcl.data import checksums
from jaxcl.data.column_names import Names
from jaxcl.errors import InputError
from jaxcl.kernels import tuned
from jaxcl.models import pretrained
from jaxcl.prepare import build
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.given_weights import GivenWeights, complete, given_weights, side_taken
from jaxcl.results.results import load
from jaxcl.serving import bundles
from jaxcl.serving.predictor import Trained
from jaxcl.storage import checkpoints, files
from jaxcl.storage.description import Description, is_monitored
from jaxcl.storage.trace import Record
from jaxcl.storage.workdir import Workdir
from jaxcl.utils import paths
from jaxcl.utils.text import in_words


@dataclasses.dataclass(frozen=True, eq=False)
class Finished:
    record: Record
    config: Config
    blueprint: Blueprint
    class_names: tuple[str, ...]
    given: GivenWeights
    state: Mapping[str, np.ndarray]  # By the checkpoint's names.
    columns: Names

    @classmethod
    def open(
        cls,
        workdir: str | os.PathLike[str],
        method: str | None,
        seed: int | None,
        where: Mapping[str, Any] | None,
        code: Config | None,
        remedy: str,
        trains: bool,
        data_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """`code` has the user's own, and `remedy` says how to give it."""
        results, place = load(workdir), Workdir(workdir)
        if is_monitored(results.config):
            raise InputError(
                f"{place.path} holds runs that jaxcl.Monitor recorded: it has their accuracies, "
                "but no weights. Take the model from the training loop's own checkpoint."
            )
        record, stored = results._find(method, seed, where), results.config
        if record.status != "done":
            raise InputError(f"Seed {record.seed} of {record.method} is {record.status}.")
        if not trains:
            no_code = {"transform": None, "schedule": None}
            stored = stored | {"optimizer": stored["optimizer"] | no_code}
            stored |= {"augmentation": stored["augmentation"] | {"transform": None}}
        config = restored(stored, record.method, record.id.changes, code, remedy)
        warn_of_edits(stored, fingerprints(config, {}))
        state = _last_state(place, record)
        model = for_method(config, record.method).model
        load_weights = functools.partial(pretrained.load, model, data_dir=paths.data(data_dir))
        loaded = load_weights(()) if model.weights and not model.network else None
        data = _data(place, stored, record, side_taken(model, loaded))
        # Before format 5, only the memory tells what type the inputs had.
        held = state.get("memory-rows-x", np.float32(0)).dtype
        dtype = data.get("dtype", "uint8" if held == np.uint8 else "float32")
        shape, scale = tuple(data["shape"]), (tuple(data["mean"]), tuple(data["std"]))
        names = tuple(data["class_names"])
        loaded = load_weights(shape) if model.weights and model.network else loaded
        if loaded and loaded.fingerprint != stored["weight_fingerprints"][model.weights]:
            raise InputError(
                f"{model.weights} no longer has the weights that the run started from."
            )
        dtype = "uint8" if loaded and loaded.normalisation else dtype
        blueprint = complete(
            Blueprint(model, config.compute, shape, dtype, *scale, len(names)), loaded
        )
        columns = tuple(data.get("feature_names", ())) or None
        return cls(
            record, config, blueprint, names, given_weights(blueprint, loaded), state, columns
        )

    def trained(self, model: str | None) -> tuple[Trained, str]:
        """As the run's last test evaluated it, and its name."""
        config, record, network = self.config, self.record, self.blueprint.network
        run = build.run(for_method(config, record.method), record.method, record.seed, network)
        run = run.replace(version=object() if own_code(config) else None, frozen=self.given.frozen)
        if "memory-group" in self.state:
            run = run.replace(memory_size=len(self.state["memory-group"]))
        example = jax.ShapeDtypeStruct(network.shape, self.blueprint.stored_dtype)
        like = jax.eval_shape(engine.init, run, network.weight_shapes, example)
        state = bundles.filled(like.replace(optimizer=None), self.state, "the run's checkpoint")
        # A head is fitted only to the models that are evaluated.
        model = record.model(model) if model is None or run.traits.fits_heads else model
        if getattr(state, model) is None:
            raise InputError(f"{record.method} kept no moving average without evaluation.ema.")
        evaluated = functools.partial(engine.evaluated, task_ended=True, models=[model])
        (weights,) = jax.jit(tuned(evaluated))(run, state)
        weights = run.with_frozen(weights)
        return Trained(
            self.blueprint, self.given.encoder, weights, run.active_classes(state)
        ), model


def _last_state(workdir: Workdir, record: Record) -> dict[str, np.ndarray]:
    path = workdir.checkpoint(record.method, record.checkpoint)
    try:
        stored = checkpoints.read(path)
    except checkpoints.Damaged as error:
        raise InputError(
            f"The checkpoint {path} is damaged ({error}). --redo {record.method} makes a new one."
        ) from error
    return {name: np.asarray(rows[record.checkpoint_row]) for name, rows in stored.items()}


def _data(
    workdir: Workdir, stored: Description, record: Record, side: int | None
) -> dict[str, Any]:
    """What provenance.json says of this run's data, for a network that takes images of `side`."""
    changes = record.id.changes
    swept = {
        f"data.{key}": changes[f"data.{key}"] for key in stored["data"] if f"data.{key}" in changes
    }
    known = {"": stored["data_fingerprint"]} | stored["swept_data_fingerprints"]
    at_side = known.get(in_words(swept | {"side": side}))
    wanted = at_side or known[in_words(swept)]
    file = workdir.path / "provenance.json"
    try:
        content = json.loads(files.read(file) or b"{}")
        listed = content["data"], *content.get("other_data", ())
        data = {data["fingerprint"]: data for data in listed}[wanted]
        if "crc32" in data:  # Older files have none.
            checksums.check_seal(data, file)
        return data
    except (ValueError, KeyError, TypeError, checksums.Damaged) as error:
        raise InputError(
            f"{file} is missing or damaged, and only it has the data's shape and class names."
        ) from error
