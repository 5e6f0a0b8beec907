"""All that it takes to build a model again, less its weights. Its fields are a stored format."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

from jaxcl.config.fields import as_dict, names
from jaxcl.config.schema import Compute
from jaxcl.models.backbones import BACKBONES, Backbone
from jaxcl.models.freezing import Freezing
from jaxcl.models.mlp import Linear
from jaxcl.models.network import ARCHITECTURES, Network
from jaxcl.models.resizing import Resize
from jaxcl.models.settings import Model, is_cached
from jaxcl.models.transformer import Dimensions, Prompts, Transformer


@dataclasses.dataclass(frozen=True)
class Blueprint:
    model: Model
    compute: Compute
    shape: tuple[int, ...]  # Of one input, with channels last.
    dtype: str
    mean: tuple[float, ...]  # The first layer is given (x − mean) / std.
    std: tuple[float, ...]
    classes: int  # Units of the head.
    resize: Resize | None = None
    # The rest is as the pretrained weights have it.
    relu_cap: float | None = None
    transformer: Dimensions | None = None
    pretrained_names: tuple[str, ...] = ()
    clip: float | None = None  # As `Network`'s.

    @classmethod
    def from_json(cls, stored: dict[str, Any], network: Callable[..., Any] | None) -> Self:
        """Rebuild what `as_json` gave, with the user's own network if there was one."""
        kinds = {"model": Model, "compute": Compute, "resize": Resize, "transformer": Dimensions}
        stored = _with_tuples(stored | {"model": stored["model"] | {"network": network}})
        for key, kind in kinds.items():
            if stored.get(key):
                stored[key] = kind(**_with_tuples(stored[key]))
        return cls(**stored)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached networks out of a pickle, since they hold traced programs."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def as_json(self) -> dict[str, Any]:
        return as_dict(self)

    @functools.cached_property
    def encoder(self) -> Network | None:
        """Build the frozen layers whose output is cached."""
        if not is_cached(self.model):
            return None
        if self.backbone is None:  # Its head is not used, so any number of classes serves.
            encoder = self._for_inputs(self.model.network, 2)
        elif self.model.tuning == "head" or self.model.latent_layer is None:
            encoder = self._for_inputs(self.backbone.features(), 0)
        else:
            encoder = self._for_inputs(self.backbone.up_to(self.model.latent_layer), 0)
        if self.compute.exact_encoder:
            return encoder
        return dataclasses.replace(
            encoder, dtype=self.compute.dtype, precision=self.compute.matmul_precision
        )

    @functools.cached_property
    def network(self) -> Network:
        """Build the layers that are trained, with any frozen ones that run in each step."""
        model = self.model
        architecture = self.backbone or model.network or ARCHITECTURES[model.name]
        if model.tuning == "head":
            architecture = Linear
        elif self.backbone and model.latent_layer is not None:
            architecture = self.backbone.above(model.latent_layer)
        network = self._for_inputs(architecture, self.classes)
        if self.encoder:
            network = Network(architecture, self.encoder.encoding_shape, self.classes)
        return dataclasses.replace(
            network,
            dtype=self.compute.dtype,
            precision=self.compute.matmul_precision,
            freezing=self._freezing(),
            cosine_scale=model.cosine_scale,
        )

    @property
    def stored_dtype(self) -> str:
        """Name the dtype of the trained layers' inputs."""
        return "float32" if is_cached(self.model) else self.dtype

    @property
    def backbone(self) -> Backbone | Transformer | None:
        model = self.model
        if self.transformer:
            small = model.prompt_init == "small"
            prompts = Prompts(model.prompts, model.prompt_length, model.prompts_used, small)
            used = prompts if model.tuning == "prompts" else None
            return Transformer(self.transformer, self.transformer.depth, prompts=used)
        backbone = BACKBONES.get(model.name)
        return backbone and dataclasses.replace(backbone, cap=self.relu_cap)

    def _for_inputs(self, architecture: Any, classes: int) -> Network:
        width = None if architecture is Linear else self.model.width
        network = Network(
            architecture,
            self.shape,
            classes,
            width,
            self.mean,
            self.std,
            resize=self.resize,
            clip=self.clip,
        )
        if architecture is not self.model.network:
            return network
        # Its programs are traced at any later time, so nobody else may rely on what they hold.
        return dataclasses.replace(network, version=object(), takes_ids=self.dtype == "int32")

    def _freezing(self) -> Freezing:
        model = self.model
        if model.tuning == "head":
            return Freezing()
        rank = model.lora_rank if model.tuning == "lora" else 0
        frozen = self.frozen_names if model.tuning == "all" else self.pretrained_names
        return Freezing(frozen, rank, self.frozen_names)

    @property
    def frozen_names(self) -> tuple[str, ...]:
        if isinstance(self.model.frozen, int):
            return tuple(f"layers.{number:02}" for number in range(self.model.frozen + 1))
        return tuple(names(self.model.frozen or ""))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
