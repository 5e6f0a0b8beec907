"""One run that has no stream or work directory, as `Learner` and `Algorithm` need it."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import engine
from jaxcl.config.checks import require_config, validate
from jaxcl.config.fields import for_method, override
from jaxcl.config.hashing import fingerprints, own_code
from jaxcl.config.schema import Config, Data, Stream, method_named
from jaxcl.core.optimizer import Optimizer
from jaxcl.core.state import State, Weights
from jaxcl.data.dataset import summarise
from jaxcl.data.inputs import Inputs
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.methods.method import Traits
from jaxcl.methods.parts.streaming_heads import RandomLDA
from jaxcl.models import pretrained
from jaxcl.monitor.inputs import as_count
from jaxcl.prepare import experiment, preflight
from jaxcl.prepare.blueprint import Blueprint
from jaxcl.prepare.model import GivenWeights, complete, given_weights, side_taken
from jaxcl.prepare.model_checks import check_model, find_doubt
from jaxcl.serving import inputs
from jaxcl.serving.predictor import Trained, head_features
from jaxcl.serving.readers import Reader
from jaxcl.serving.tables import Table
from jaxcl.utils import bounds, paths
from jaxcl.utils.pytree import Tree, size_in_bytes

NO_WEIGHTS = Weights({}, {})
_CLIP = 3.0  # Deviations.
USUAL = Config(stream=Stream(batch_size=32, epochs=5), optimizer=Optimizer(learning_rate=0.03))


class Standalone:
    """Holds the engine's `run`, the config as `given`, and `config` with the method's overrides."""

    def __init__(
        self, config: Config, blueprint: Blueprint, weights: GivenWeights, reader: Reader = None
    ):
        """Build the run of a config from `single_run`, and check that it suits the inputs."""
        self.name = config.methods[0]
        self.given = config
        self.config = for_method(config, self.name)
        self.blueprint = blueprint
        self.reader = reader
        self.encoder = jax.device_put(weights.encoder)
        self.initial = weights.initial
        network = blueprint.network
        experiment.check_inputs(self.config, network.shape, blueprint.stored_dtype)
        # The user's code may change before it is traced, so no other run may share its programs.
        version = object() if own_code(config) else None
        run = experiment.build_run(self.config, self.name, config.seeds[0], network)
        run = run.replace(version=version)
        self.example = np.zeros(network.shape, blueprint.stored_dtype)
        rows = self.config.stream.batch_size
        hashes = preflight.trace_user_code(self.config, run, self.example, rows, version)
        self.code = fingerprints(config, {path: {"{}": trace} for path, trace in hashes.items()})
        self.state_bytes = _checked_size(run, self.example, rows)
        self.run = run.replace(frozen=jax.device_put(weights.frozen))
        part, *others = run.method.parts
        is_alone = not others and self.config.model.tuning == "head"
        # A learner fits it by `exact_head`.
        self.head = part if is_alone and type(part) is RandomLDA else None

    @classmethod
    def for_sample(
        cls,
        sample: Any,
        classes: int,
        method: str,
        config: Config | None,
        seed: int,
        reader: Reader = None,
        clips: bool = False,
    ) -> Self:
        """Build a run for inputs like those of `sample` [rows, ...], or for any `reader`'s.

        With `clips`, features that are standardised by the sample are bounded too.
        """
        given = USUAL if config is None else config
        config = single_run(given, method, seed)
        classes = as_count(classes, "classes", 2, bounds.CELLS)
        own = for_method(config, method)
        model = own.model
        loaded = None
        if model.weights and not model.network:  # First, as they say how large images must be.
            loaded = pretrained.load(model, (), paths.data(None))
        files = None if reader else inputs.image_files(sample, "sample")
        x: Inputs
        if reader:
            x = reader.features(sample if isinstance(reader, Table) else [""], "sample")
        elif files is None:
            x = inputs.sample_rows(sample, own.data.channels)
        else:
            x = inputs.sample_images(files, given.data.image_size, side_taken(model, loaded))
        if model.weights and model.network:
            loaded = pretrained.load(model, x.shape[1:], paths.data(None))
        found = summarise(x, np.zeros(1), x[:1], np.zeros(1), {})
        inputs_like = x.shape[1:], x.dtype.name, *(reader.scale() if reader else found[1:3])
        blueprint = complete(Blueprint(model, own.compute, *inputs_like, classes), loaded)
        is_picture = blueprint.dtype == "uint8" and len(blueprint.shape) == 3
        if clips and not (is_picture or model.mean or model.std or model.weights):
            blueprint = dataclasses.replace(blueprint, clip=_CLIP)
        doubt = find_doubt(own, loaded, x, bool(given.data.image_size) or files is None)
        if doubt:
            raise InputError(doubt)
        return cls(config, blueprint, given_weights(blueprint, loaded), reader)

    @functools.cached_property
    def unused_layers(self) -> Tree:
        """Return zeros for the linear layer that `head` stands in for."""
        return jax.tree.map(
            lambda a: np.zeros(a.shape, a.dtype), self.run.network.weight_shapes.params
        )

    def head_features(self, x: np.ndarray) -> np.ndarray:
        return head_features(self.blueprint, x)

    def trained(self, weights: Weights, active: Any) -> Trained:
        return Trained(self.blueprint, self.encoder, self.run.with_frozen(weights), active)


def first_state(run: Run, example: Array, given: Weights) -> State:
    """Make a new learner's state. `given` has the weights that are not drawn at random."""
    state = engine.init(run, engine.first_weights(run.network, run.seed, given), example)
    return state.replace(task=jnp.zeros((), jnp.int32))  # Any call may be the one with a boundary.


def single_run(config: Config, method: str, seed: int) -> Config:
    """Narrow `config` to one run, with its method spelt out and no data, and check it."""
    if not isinstance(method, str):
        raise InputError('method is a name. Define your own in Config(recipes={"mine": ...}).')
    require_config(config)
    recipes = {method: method_named(config.recipes, method)}
    data = Data(channels=config.data.channels)
    config = dataclasses.replace(
        config, data=data, methods=(method,), seeds=(seed,), recipes=recipes, sweep=()
    )
    config = validate(override(config, "stream.online", False))
    check_model(for_method(config, method))
    if Traits(config.recipes[method]).needs_all_data:
        raise InputError(f"{method} trains on all the data so far, which a Learner does not keep.")
    return config


def _checked_size(run: Run, example: np.ndarray, batch_size: int) -> int:
    """Return a state's bytes, and refuse a learner that is known not to fit without compiling."""
    state = jax.eval_shape(engine.init, run, run.network.weight_shapes, example)
    row = 4 * example.size + size_in_bytes(run.network.output_shapes)
    bounds.check_memory(
        "The learner, its copy and a mini-batch",
        2 * size_in_bytes(state) + 2 * (batch_size + run.replay_rows) * row,
        "Lower memory.size, stream.batch_size, model.width or classes.",
        (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"),
    )
    return size_in_bytes(state)
