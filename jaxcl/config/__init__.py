"""The sections of an experiment's config. `docs/reference.md` describes each field."""

from jaxcl.config.schema import (
    Augmentation,
    Axis,
    Checkpoint,
    Compute,
    Config,
    Data,
    Evaluation,
    Memory,
    Model,
    Stream,
)
from jaxcl.core.optimizer import Optimizer

__all__ = [
    "Augmentation",
    "Axis",
    "Checkpoint",
    "Compute",
    "Config",
    "Data",
    "Evaluation",
    "Memory",
    "Model",
    "Optimizer",
    "Stream",
]
