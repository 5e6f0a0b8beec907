"""Continual learning in JAX, evaluated after every step.

    config = jaxcl.load_config("digits:online", {"memory.size": 50})
    trace = jaxcl.run(config).trace(method="er", seed=0)

These names, and those that `jaxcl.config`, `jaxcl.methods` and `jaxcl.models` export, are the
public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcl.errors import InputError as InputError

if TYPE_CHECKING:
    from jaxcl.config.loading import load_config as load_config
    from jaxcl.monitor.avalanche import AvalanchePlugin as AvalanchePlugin
    from jaxcl.monitor.monitor import Monitor as Monitor
    from jaxcl.monitor.trainer import TransformersCallback as TransformersCallback
    from jaxcl.report.report import Report as Report
    from jaxcl.results.results import Results as Results
    from jaxcl.results.results import load as load
    from jaxcl.results.tracking import Chunk as Chunk
    from jaxcl.runner.execution import run as run
    from jaxcl.serving.algorithm import Algorithm as Algorithm
    from jaxcl.serving.exporting import load_model as load_model
    from jaxcl.serving.learner import Learner as Learner
    from jaxcl.serving.predictor import Predictor as Predictor
    from jaxcl.storage.trace import Trace as Trace

_PACKAGES = "config", "methods", "models"
# Imported on first use, so that `jaxcl --help` and `jaxcl.load` need not wait for JAX.
_HOMES = {
    "load_config": "config.loading",
    "Results": "results.results",
    "load": "results.results",
    "run": "runner.execution",
    "Trace": "storage.trace",
    "Report": "report.report",
    "Chunk": "results.tracking",
    "Monitor": "monitor.monitor",
    "AvalanchePlugin": "monitor.avalanche",
    "TransformersCallback": "monitor.trainer",
    "Algorithm": "serving.algorithm",
    "Learner": "serving.learner",
    "Predictor": "serving.predictor",
    "load_model": "serving.exporting",
}
__all__ = sorted(["InputError", *_HOMES])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"jaxcl.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxcl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxcl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
