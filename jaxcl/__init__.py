"""Continual learning in JAX, evaluated after every step.

    config = jaxcl.load_config("digits:online", {"memory.size": 50})
    trace = jaxcl.run(config).trace(method="er", seed=0)

These names, and those that `jaxcl.config`, `jaxcl.methods` and `jaxcl.models` export, are the
public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcl.errors import InputError

if TYPE_CHECKING:
    from jaxcl.config.loading import load_config
    from jaxcl.monitor.avalanche import AvalanchePlugin
    from jaxcl.monitor.monitor import Monitor
    from jaxcl.report.report import Report
    from jaxcl.results.results import Results, load
    from jaxcl.results.tracking import Chunk
    from jaxcl.runner.execution import run
    from jaxcl.serving.algorithm import Algorithm
    from jaxcl.serving.exporting import load_model
    from jaxcl.serving.learner import Learner
    from jaxcl.serving.predictor import Predictor
    from jaxcl.storage.trace import Trace

__all__ = [
    "Algorithm",
    "AvalanchePlugin",
    "Chunk",
    "InputError",
    "Learner",
    "Monitor",
    "Predictor",
    "Report",
    "Results",
    "Trace",
    "load",
    "load_config",
    "load_model",
    "run",
]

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
    "Algorithm": "serving.algorithm",
    "Learner": "serving.learner",
    "Predictor": "serving.predictor",
    "load_model": "serving.exporting",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"jaxcl.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxcl.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxcl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
