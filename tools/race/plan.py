"""What the processes of a race tell each other. It needs NumPy alone, as all of them import it."""

import dataclasses
import json
from pathlib import Path
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Plan:
    """One seed's work, as jaxcl lays it out."""

    config: str
    overrides: dict[str, Any]
    seeds: int  # Of jaxcl. A peer runs only as many as it can at once.
    method: str
    network: str
    width: int | None
    latent_layer: int | None
    parameters: int  # Those that are trained.
    classes: int
    mean: list[float]
    std: list[float]
    learning_rate: float
    momentum: float
    weight_decay: float
    epochs: int
    crop_padding: int
    memory: int
    replayed: int  # Rows a step.
    task_end: list[int]
    probe_rows: list[int]  # [steps] Evaluated after each step. The race ends with the last.

    @property
    def timed(self) -> range:
        """List the steps to time, from 0. The first task has no replay, and warms up."""
        return range(self.task_end[0], len(self.probe_rows))

    def write(self, folder: Path, **tables: Any) -> None:
        (folder / "plan.json").write_text(json.dumps(dataclasses.asdict(self)))
        np.savez(folder / "tables.npz", **tables)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / "plan.json").read_text()))


def answer(**values: Any) -> None:
    """Print a child's answer, as its last line of output."""
    print(json.dumps(values))
