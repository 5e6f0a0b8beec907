"""An NNX or a Linen module behind one interface: `init`, `shapes` and `call`.

What builds a module is given those of `shape`, `classes`, `rngs` and `width` that it names. The
module is given `x`, and if it names them, `train` and `valid`: the real rows in training, and None
in inference.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import Array

from jaxcl.core.state import Weights
from jaxcl.errors import InputError
from jaxcl.models.freezing import lies_in
from jaxcl.models.layers import VALID, BatchNorm, assigned
from jaxcl.utils.pytree import Tree

Build = Callable[[Array], Any]


def adapter_for(
    architecture: Callable[..., Any],
    example: jax.ShapeDtypeStruct,
    classes: int,
    width: int | None,
    fixed: tuple[str, ...],
) -> "NnxAdapter | LinenAdapter":
    """Wrap the module that `architecture` builds, and refuse one that cannot be built.

    Batch normalisation within the layers that `fixed` names always runs as in inference.
    """
    if isinstance(architecture, nnx.Module | linen.Module):
        name = type(architecture).__name__
        raise InputError(
            f"model.network is a module that is already built. Give its class, {name}, or a "
            "function that builds it, so that each seed and data set gets its own."
        )
    named = _arguments(architecture)
    names = [parameter.name for parameter in named]
    for p in named:
        needed = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if needed and p.name not in ("shape", "classes", "rngs", "width" if width else None):
            raise InputError(
                f"model.network needs the argument {p.name!r}, and can be given only shape, "
                "classes, rngs and, if model.width is set, width. Rename it, or give it a default."
            )
    if width and "width" not in names:
        raise InputError("model.width is set, and model.network takes no width. Set it to None.")

    def build(key: Array) -> Any:
        offered = {"shape": example.shape, "classes": classes, "width": width}
        offered["rngs"] = nnx.Rngs(key)
        return architecture(**{k: v for k, v in offered.items() if k in names and v is not None})

    built = []

    def build_if_nnx() -> nnx.Module | None:
        built.append(build(jax.random.key(0)))
        return built[-1] if isinstance(built[-1], nnx.Module) else None

    abstract = nnx.eval_shape(build_if_nnx)
    if abstract is not None:
        return NnxAdapter(build, abstract, fixed)
    if isinstance(built[0], linen.Module):
        return LinenAdapter(built[0], example, fixed)
    raise InputError(f"model.network must build a Flax module, and gave {built[0]!r}.")


def _arguments(architecture: Callable[..., Any]) -> list[inspect.Parameter]:
    """List the parameters that are not yet bound. NNX's metaclass hides them from `inspect`."""
    if isinstance(architecture, functools.partial):
        rest = _arguments(architecture.func)[len(architecture.args) :]
        return [parameter for parameter in rest if parameter.name not in architecture.keywords]
    if isinstance(architecture, type) and issubclass(architecture, nnx.Module):
        return list(inspect.signature(architecture.__init__).parameters.values())[1:]
    return list(inspect.signature(architecture).parameters.values())


class NnxAdapter:
    def __init__(self, build: Build, abstract: nnx.Module, fixed: tuple[str, ...]):
        self._build = build
        self.shapes = _weights(abstract)
        for _, layer in nnx.iter_modules(abstract):
            if isinstance(layer, nnx.BatchNorm):
                object.__setattr__(layer, "__class__", _padded(type(layer)))
        self._rngs = nnx.to_pure_dict(nnx.state(abstract, nnx.RngState))
        abstract.train()
        for path, layer in nnx.iter_modules(abstract):
            if isinstance(layer, nnx.BatchNorm | BatchNorm) and lies_in(path, fixed):
                layer.use_running_average = True
                layer.jaxcl_fixed = True  # type: ignore[union-attr]
        self._training = nnx.graphdef(abstract)
        abstract.eval()
        self._inference = nnx.graphdef(abstract)

    def init(self, key: Array) -> Weights:
        return _weights(self._build(key))

    def call(
        self, weights: Weights, x: Array, valid: Array | None, key: Array | None
    ) -> tuple[Any, Tree]:
        graph = self._inference if valid is None else self._training
        module = nnx.merge(graph, weights.params, weights.statistics, self._streams(key))
        assert callable(module)
        with assigned(VALID, valid):
            result = module(x, **_options(module, valid))
        return result, weights.statistics if valid is None else _weights(module).statistics

    def _streams(self, key: Array | None) -> Tree:
        """Start the module's generators afresh from the step's key, so that none is stored."""
        leaves, structure = jax.tree.flatten(self._rngs)

        def fresh(number: int, like: jax.ShapeDtypeStruct) -> Array:
            if not jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
                return jnp.zeros(like.shape, like.dtype)
            folded = jax.random.fold_in(jax.random.key(0) if key is None else key, number)
            return jax.random.split(folded, like.shape)

        return jax.tree.unflatten(structure, [fresh(*each) for each in enumerate(leaves)])


class LinenAdapter:
    def __init__(self, module: linen.Module, example: jax.ShapeDtypeStruct, fixed: tuple[str, ...]):
        self._module = module
        self._example = example
        self._fixed = fixed
        self.shapes = jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def init(self, key: Array) -> Weights:
        x = jnp.zeros((2, *self._example.shape), self._example.dtype)
        options = _options(self._module, jnp.ones(2, bool))
        variables = dict(self._module.init(key, x, **options))
        return Weights(variables.pop("params", {}), variables)

    def call(
        self, weights: Weights, x: Array, valid: Array | None, key: Array | None
    ) -> tuple[Any, Tree]:
        def leave_padding_out(call: Callable[..., Any], args: Any, kwargs: Any, at: Any) -> Any:
            if isinstance(at.module, linen.BatchNorm) and at.method_name == "__call__":
                kwargs = _masking(args, kwargs, valid)
                if lies_in(at.module.path, self._fixed):
                    object.__setattr__(at.module, "use_running_average", True)
                    args = args[:1]
                    kwargs = kwargs | {"use_running_average": None}
            return call(*args, **kwargs)

        if valid is not None and key is None:
            key = jax.random.key(0)
        with linen.intercept_methods(leave_padding_out):
            result, changed = self._module.apply(
                {"params": weights.params, **weights.statistics},
                x,
                **_options(self._module, valid),
                rngs=None if valid is None else key,
                mutable=[] if valid is None else list(weights.statistics),
            )
        return result, weights.statistics | dict(changed)


class _PaddedBatchNorm(nnx.BatchNorm):
    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        if getattr(self, "jaxcl_fixed", False):  # Flax prefers the call's mode to the layer's.
            args = args[:1]
            kwargs = kwargs | {"use_running_average": True}
        return super().__call__(*args, **_masking(args, kwargs, VALID.get()))


@functools.cache
def _padded(kind: type[nnx.BatchNorm]) -> type:
    """Put the masking `__call__` in place of Flax's, below any that a subclass has."""
    if kind is nnx.BatchNorm:
        return _PaddedBatchNorm
    return type(kind.__name__, (kind, _PaddedBatchNorm), {})


def _masking(args: Any, kwargs: dict[str, Any], valid: Array | None) -> dict[str, Any]:
    """Add a mask, or Flax would count padding, which is half a batch until replay starts."""
    if valid is None or kwargs.get("mask") is not None:
        return kwargs
    x = args[0] if args else kwargs["x"]
    if len(x) != len(valid):
        raise InputError(
            "A BatchNorm of the network does not have the rows on its first axis. Take `valid` "
            "in __call__, and give that layer a mask which leaves the other rows out."
        )
    return kwargs | {"mask": jnp.broadcast_to(jnp.expand_dims(valid, range(1, x.ndim)), x.shape)}


def _options(module: Any, valid: Array | None) -> dict[str, Any]:
    train = valid is not None
    offered = {"valid": valid, "deterministic": not train}
    offered |= dict.fromkeys(("train", "training", "is_training"), train)
    named = inspect.signature(module.__call__).parameters
    return {name: value for name, value in offered.items() if name in named}


def _weights(module: nnx.Module) -> Weights:
    params, _, statistics = nnx.state(module, nnx.Param, nnx.RngState, ...)
    return Weights(nnx.to_pure_dict(params), nnx.to_pure_dict(statistics))
