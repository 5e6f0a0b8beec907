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
from jaxcl.config.hashing import fingerprints, own_code
from jaxcl.config.restoring import restored, warn_of_edits
from jaxcl.config.schema import Config
from jaxcl.data import checksums
from jaxcl.data.readers.arrays import ColumnNames
from jaxcl.errors import InputError
from jaxcl.kernels import tuned
from jaxcl.models import pretrained
from jaxcl.models.pretrained import sentences
from jaxcl.prepare import experiment
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.model import GivenWeights, complete, given_weights, side_taken
from jaxcl.results.results import load
from jaxcl.serving.predictor import Trained
from jaxcl.serving.readers import Reader, Sentences
from jaxcl.storage import bundles, checkpoints, files, migrations
from jaxcl.storage.description import Description, is_monitored
from jaxcl.storage.trace import Record
from jaxcl.storage.workdir import Workdir
from jaxcl.utils import paths
from jaxcl.utils.text import in_words


@dataclasses.dataclass(frozen=True, eq=False)
class FinishedRun:
    """What exporting a run, or going on with it as a `Learner`, needs."""

    record: Record
    config: Config
    blueprint: Blueprint
    class_names: tuple[str, ...]
    given: GivenWeights
    state: Mapping[str, np.ndarray]  # By the checkpoint's names.
    columns: ColumnNames
    reader: Reader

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
        """Open one run. `code` has the user's own code, and `remedy` says how to give it.

        Unless it `trains` on, the user's optimiser and augmentation are not needed.
        """
        results = load(workdir)
        place = Workdir(workdir)
        stored = dict(results.config)
        if is_monitored(stored):
            raise InputError(
                f"{place.path} holds runs that jaxcl.Monitor recorded: it has their accuracies, "
                "but no weights. Take the model from the training loop's own checkpoint."
            )
        record = results._find(method, seed, where)
        if record.status != "done":
            raise InputError(f"Seed {record.seed} of {record.method} is {record.status}.")
        if not trains:
            stored["optimizer"] = stored["optimizer"] | {"transform": None, "schedule": None}
            stored["augmentation"] = stored["augmentation"] | {"transform": None}
        config = restored(stored, record.method, record.id.changes, code, remedy)
        warn_of_edits(stored, fingerprints(config, {}))
        state = _last_state(place, record)
        model = for_method(config, record.method).model
        load_weights = functools.partial(pretrained.load, model, data_dir=paths.data(data_dir))
        loaded = load_weights(()) if model.weights and not model.network else None
        data = _data(place, _fingerprint(stored, record, side_taken(model, loaded)), state)
        shape, mean, std, names = (tuple(data[k]) for k in ("shape", "mean", "std", "class_names"))
        if model.weights and model.network:  # The user's network needs the shape first.
            loaded = load_weights(shape)
        if loaded and loaded.fingerprint != stored["weight_fingerprints"][model.weights]:
            raise InputError(
                f"{model.weights} no longer has the weights that the run started from."
            )
        dtype = "uint8" if loaded and loaded.normalisation else data["dtype"]
        blueprint = Blueprint(model, config.compute, shape, dtype, mean, std, len(names))
        blueprint = complete(blueprint, loaded)
        given = given_weights(blueprint, loaded)
        columns = tuple(data.get("feature_names", ())) or None
        reader = None
        if data["text_columns"]:
            reader = Sentences(sentences.load(config.data.encoder, paths.data(data_dir)))
            if not data["fingerprint"].endswith(reader.encoder.fingerprint):
                raise InputError("data.encoder no longer has the weights that the run used.")
        return cls(record, config, blueprint, names, given, state, columns, reader)

    def trained(self, model: str | None) -> tuple[Trained, str]:
        """Return a model as the run's last test evaluated it, and its name."""
        record = self.record
        network = self.blueprint.network
        run = experiment.build_run(
            for_method(self.config, record.method), record.method, record.seed, network
        )
        version = object() if own_code(self.config) else None
        run = run.replace(version=version, frozen=self.given.frozen)
        if "memory-group" in self.state:
            run = run.replace(memory_size=len(self.state["memory-group"]))
        example = jax.ShapeDtypeStruct(network.shape, self.blueprint.stored_dtype)
        like = jax.eval_shape(engine.init, run, network.weight_shapes, example)
        state = bundles.filled(like.replace(optimizer=None), self.state, "the run's checkpoint")
        if model is None or run.traits.fits_heads:  # Only the evaluated models have such a head.
            model = record.model(model)
        if getattr(state, model) is None:
            raise InputError(f"{record.method} kept no moving average without evaluation.ema.")
        evaluated = functools.partial(engine.evaluated, task_ended=True, models=[model])
        (weights,) = jax.jit(tuned(evaluated))(run, state)
        active = run.active_classes(state)
        return Trained(self.blueprint, self.given.encoder, run.with_frozen(weights), active), model


def _last_state(workdir: Workdir, record: Record) -> dict[str, np.ndarray]:
    path = workdir.checkpoint(record.method, record.checkpoint)
    try:
        stored = checkpoints.read(path)
    except checkpoints.DamagedCheckpoint as error:
        raise InputError(
            f"The checkpoint {path} is damaged ({error}). --redo {record.method} makes a new one."
        ) from error
    return {name: np.asarray(rows[record.checkpoint_row]) for name, rows in stored.items()}


def _fingerprint(stored: Description, record: Record, side: int | None) -> str:
    """Find the hash of a run's data, as it was read for a network that takes images of `side`."""
    changes = record.id.changes
    fields = [f"data.{key}" for key in stored["data"]]
    swept = {field: changes[field] for field in fields if field in changes}
    known = {"": stored["data_fingerprint"]} | stored["swept_data_fingerprints"]
    return known.get(in_words(swept | {"side": side})) or known[in_words(swept)]


def _data(workdir: Workdir, fingerprint: str, state: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Read what provenance.json says of the data with this hash."""
    file = workdir.path / "provenance.json"
    try:
        content = json.loads(files.read(file) or b"{}")
        listed = content["data"], *content.get("other_data", ())
        stored = {entry["fingerprint"]: entry for entry in listed}[fingerprint]
        data = migrations.upgraded_data(stored, state)
        if data["crc32"] is not None:
            checksums.check_seal(stored, file)
        return data
    except (ValueError, KeyError, TypeError, checksums.BadChecksum) as error:
        raise InputError(
            f"{file} is missing or damaged, and only it has the data's shape and class names."
        ) from error
