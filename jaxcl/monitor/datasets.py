"""Turn a probe or a test set into experiences that an Avalanche strategy can evaluate."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, CLStream, DatasetExperience, EagerCLStream
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from torch.utils.data import DataLoader

from jaxcl.errors import InputError

# What a strategy may read of an experience that it evaluates, besides its dataset.
_FACTS = (
    "classes_in_this_experience",
    "previous_classes",
    "classes_seen_so_far",
    "future_classes",
    "task_labels",
)


class Source(NamedTuple):
    """An experience or a dataset, with its rows' labels."""

    given: Any
    labels: np.ndarray
    task_labels: np.ndarray | None

    @property
    def is_experience(self) -> bool:
        return isinstance(self.given, CLExperience)


def listed(given: Any, what: str) -> list[Any]:
    """Return a stream's experiences, or else the one experience or dataset that is given."""
    if not isinstance(given, CLStream | list | tuple):
        return [given]
    experiences = list(given)
    if not experiences or not all(isinstance(each, CLExperience) for each in experiences):
        raise InputError(
            f"{what} must be a stream of experiences or a dataset, such as TensorDataset(x, y)."
        )
    return experiences


def read(given: Any, batch_size: int) -> Source:
    dataset = _dataset(given).eval()
    labels = []
    task_labels: list[int] = []
    for _, y, *others in DataLoader(dataset, batch_size, collate_fn=dataset.collate_fn):
        if not (isinstance(y, torch.Tensor) and y.ndim == 1):
            raise InputError("Only classification can be monitored, with one label for each row.")
        labels += y.long().tolist()
        task_labels += others[-1].tolist() if others else []
    return Source(given, np.array(labels), np.array(task_labels) if task_labels else None)


def experiences(
    source: Source, rows: np.ndarray, number: int, with_tasks: bool
) -> list[tuple[np.ndarray, Any]]:
    """Return experiences that hold these rows of the source, each after its own rows' numbers.

    A dataset gives one for each task label. `with_tasks` gives rows that have no such label a 0.
    """
    dataset = _dataset(source.given)
    if source.is_experience:
        experience = copy.copy(source.given)
        if len(rows) < len(dataset):
            experience._dataset = dataset.subset(rows.tolist())
        return [(rows, experience)] if len(rows) else []
    tasks = np.zeros_like(source.labels) if source.task_labels is None else source.task_labels
    dataset = dataset.update_data_attribute("targets", source.labels.tolist())
    if with_tasks and source.task_labels is None:
        column = DataAttribute(tasks.tolist(), "targets_task_labels", use_in_getitem=True)
        dataset = dataset.update_data_attribute(column.name, column)
    made = []
    for task in np.unique(tasks[rows]).tolist():
        own = rows[tasks[rows] == task]
        facts = {
            "current_experience": number,
            "classes_in_this_experience": np.unique(source.labels[own]).tolist(),
            "task_labels": [task] if with_tasks else None,
        }
        made.append((own, _experience(dataset.subset(own.tolist()), "probe", facts)))
    return made


def detached(given: Any) -> Any:
    """Return an experience without its benchmark, which `pickle` may refuse. A dataset stays."""
    if not isinstance(given, CLExperience):
        return given
    facts = {name: getattr(given.logging(), name, None) for name in _FACTS}
    facts["current_experience"] = given.logging()._current_experience  # The property may assert.
    return _experience(given.dataset, getattr(given._origin_stream, "name", "probe"), facts)


def _experience(dataset: Any, stream: str, facts: dict[str, Any]) -> Any:
    experience = DatasetExperience(dataset=dataset)
    experience.origin_stream = EagerCLStream(stream, [experience], set_stream_info=False)
    for name, value in facts.items():
        if value is not None:
            setattr(experience, name, value)
    if len(facts["task_labels"] or ()) == 1:
        (experience.task_label,) = experience.task_labels
    return experience


def _dataset(given: Any) -> Any:
    dataset = given.dataset if isinstance(given, CLExperience) else given
    return dataset if isinstance(dataset, AvalancheDataset) else AvalancheDataset([dataset])
