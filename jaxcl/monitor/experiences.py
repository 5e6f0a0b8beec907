"""Read Avalanche's experiences as a monitor's tasks, probe and test set.

Users' checkpoints pickle `Progress` and `HeldOut`, so their names and module are a stored format.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, CLStream, DatasetExperience, EagerCLStream
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.models.utils import is_multi_task_module
from avalanche.training import JointTraining
from torch.utils.data import DataLoader

from jaxcl.errors import InputError
from jaxcl.monitor import predicting
from jaxcl.monitor.generators import same_random_numbers

_TaskCells = tuple[list[int], list[int] | None]  # A task's classes, and its domains if any.

_OTHER = -1  # In place of a predicted class that the probe does not have.
# What a strategy may read of an experience that it evaluates, besides its dataset.
_FACTS = (
    "classes_in_this_experience",
    "previous_classes",
    "classes_seen_so_far",
    "future_classes",
    "task_labels",
)


class Progress:
    """Where the current training experience lies in its task and its stream."""

    def __init__(self) -> None:
        self.classes: list[int] = []  # The task's.
        self.numbers: list[int] = []  # The places in their stream of the task's experiences.
        self.starts_task = self.ends_task = False
        self.ends_stream = False  # Whether the task is known to be the stream's last.
        self._pieces = 0

    def enter(self, strategy: Any) -> None:
        experience = strategy.experience.logging()  # This mode shows what a strategy must not see.
        origin = getattr(experience, "origin_experience", None)  # Of an online stream's piece.
        self.starts_task = origin is None or experience.is_first_subexp or not self._pieces
        self._pieces = 1 if self.starts_task else self._pieces + 1
        # Avalanche leaves is_last_subexp false if the pieces divide their experience evenly.
        self.ends_task = origin is None or self._pieces == experience.sub_stream_length
        if self.starts_task:
            task = [experience if origin is None else origin.logging()]
            if isinstance(strategy, JointTraining):  # It shows its plugins only the first.
                task = [each.logging() for each in strategy._experiences]
            self.classes = sorted({int(label) for each in task for label in each.dataset.targets})
            self.numbers = [each.current_experience for each in task]
            self.ends_stream = any(map(_is_last, task))


class _EvaluationSet:
    """The experiences or the dataset of a probe or a test set, with their rows in one order.

    Attributes:
        labels: [rows] The classes.
        places: [rows] The number of the experience that each row is from.
        started: [rows] Whether each belongs to a task so far.
    """

    def __init__(self, given: list[Any], strategy: Any):
        self._given = given
        self._with_tasks = hasattr(strategy.experience, "task_labels")
        with same_random_numbers(strategy.device):
            found = [_read_labels(each, strategy.eval_mb_size) for each in given]
        self.labels, self._task_labels = np.hstack(found)
        self.places = np.repeat(np.arange(len(given)), [each.shape[1] for each in found])
        is_mixed = not isinstance(given[0], CLExperience) and _shares_classes(*found[0])
        if is_mixed and is_multi_task_module(strategy.model):
            raise InputError(
                "One dataset has a class under several task labels, which are several classes to "
                "this model. Give the probe and the test set as streams."
            )

    def choose(self, tasks: list[_TaskCells]) -> None:
        """Evaluate only the rows of these tasks from now on."""
        self.started = np.zeros(len(self.labels), bool)
        for classes, domains in tasks:
            in_domains = domains is None or np.isin(self.places, domains)
            self.started |= np.isin(self.labels, classes) & in_domains
        self._chosen = [pair for n in range(len(self._given)) for pair in self._experiences(n)]
        self._batches: list[list[Any]] = []

    def predict(self, strategy: Any, classes: np.ndarray, keep: bool) -> np.ndarray:
        """Return [rows] labels among `classes` or `_OTHER`. `keep` holds the batches in memory."""
        experiences = [experience for _, experience in self._chosen]
        heard = predicting.predict(strategy, experiences, self._batches if keep else None)
        expected = [sorted(self.labels[rows].tolist()) for rows, _ in self._chosen]
        if [sorted(true.tolist()) for true, _ in heard] != expected:
            raise InputError(
                f"{type(strategy).__name__} cannot be monitored: its eval does not show its "
                "evaluator each row once, with that row's label."
            )
        predictions = np.full(len(self.labels), _OTHER)
        for (rows, _), (true, predicted) in zip(self._chosen, heard, strict=True):
            # The strategy may have shuffled them. Only the counts by class matter.
            predictions[rows[np.argsort(self.labels[rows])]] = predicted[np.argsort(true)]
        return np.where(np.isin(predictions, classes), predictions, _OTHER)

    def _experiences(self, number: int) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield experiences with the started rows of one that was given, after those rows' numbers.

        A dataset gives one for each task label.
        """
        given = self._given[number]
        rows = np.flatnonzero(self.places == number)
        started = np.flatnonzero(self.started[rows])
        if not len(started):
            return
        if isinstance(given, CLExperience):
            experience = copy.copy(given)
            if len(started) < len(rows):
                experience._dataset = _dataset(given).subset(started.tolist())
            yield rows[started], experience
            return
        labels = self.labels[rows]
        tasks = self._task_labels[rows].clip(0)
        dataset = _dataset(given).update_data_attribute("targets", labels.tolist())
        if self._with_tasks and self._task_labels[rows[0]] < 0:
            column = DataAttribute(tasks.tolist(), "targets_task_labels", use_in_getitem=True)
            dataset = dataset.update_data_attribute(column.name, column)
        for task in np.unique(tasks[started]).tolist():
            own = started[tasks[started] == task]
            facts = {
                "current_experience": number,
                "classes_in_this_experience": np.unique(labels[own]).tolist(),
                "task_labels": [task] if self._with_tasks else None,
            }
            yield rows[own], _experience(dataset.subset(own.tolist()), "probe", facts)


class HeldOut:
    """The probe and the test set. Only rows of the tasks so far are evaluated.

    Evaluating the others would give a model that grows their outputs, untrained.
    """

    def __init__(self, probe: Any, test: Any):
        self._probe_sets = _listed(probe, "probe")
        self._test_sets = [] if test is None else _listed(test, "test")
        self._tasks: list[_TaskCells] = []
        self._probe: Any = None  # An `_EvaluationSet`, once it is read.

    def __getstate__(self) -> dict[str, Any]:
        """Leave out of a checkpoint what can be read again."""
        return {
            "_probe_sets": list(map(_detached, self._probe_sets)),
            "_test_sets": list(map(_detached, self._test_sets)),
            "_tasks": self._tasks,
            "_probe": None,
        }

    def read(self, strategy: Any) -> dict[str, Any]:
        """Read the labels unless that is done, and return the `Monitor`'s arguments for them."""
        if not self._probe:
            probe = _EvaluationSet(self._probe_sets, strategy)
            self._test = _EvaluationSet(self._test_sets, strategy) if self._test_sets else None
            self._classes = np.unique(probe.labels)
            self._by_domain = _shares_classes(probe.labels, probe.places)
            probe.choose(self._tasks)
            self._probe = probe
        return {
            "probe_labels": self._probe.labels,
            "probe_domains": self._probe.places if self._by_domain else None,
            "classes": [*self._classes, _OTHER],
        }

    def include(self, progress: Progress, strategy: Any) -> _TaskCells:
        """Evaluate the new task's rows too from now on, and return its classes and domains."""
        self.read(strategy)
        # A strategy may train on more than its experience. A class that is new is then the task's.
        trained = set(map(int, getattr(strategy.adapted_dataset, "targets", ())))
        earlier = {label for classes, _ in self._tasks for label in classes}
        new = trained.intersection(self._classes.tolist()) - earlier
        domains = progress.numbers if self._by_domain else None
        self._tasks.append((sorted(new.union(progress.classes)), domains))
        self._probe.choose(self._tasks)
        return self._tasks[-1]

    def predict_probe(self, strategy: Any) -> np.ndarray:
        return self._probe.predict(strategy, self._classes, keep=True)

    def predict_test(self, strategy: Any) -> dict[str, Any]:
        """Return the arguments of `Monitor.end_task`."""
        test = self._test
        if not test:
            return {}
        test.choose(self._tasks)
        return {
            "test_labels": test.labels[test.started],
            "test_predictions": test.predict(strategy, self._classes, keep=False)[test.started],
            "test_domains": test.places[test.started] if self._by_domain else None,
        }


def _is_last(experience: Any) -> bool:
    try:
        stream = experience.origin_stream
        return bool(experience.current_experience == stream[len(stream) - 1].current_experience)
    except (AssertionError, AttributeError, TypeError):  # It has no stream, or a generator.
        return False


def _listed(given: Any, what: str) -> list[Any]:
    """Return a stream's experiences, or else the one experience or dataset that is given."""
    if not isinstance(given, CLStream | list | tuple):
        return [given]
    experiences = list(given)
    if not experiences or not all(isinstance(each, CLExperience) for each in experiences):
        raise InputError(
            f"{what} must be a stream of experiences or a dataset, such as TensorDataset(x, y)."
        )
    return experiences


def _read_labels(given: Any, batch_size: int) -> np.ndarray:
    """Return the [2, rows] classes and task labels, or else -1, of an experience or a dataset."""
    dataset = _dataset(given).eval()
    labels = []
    task_labels: list[int] = []
    for _, y, *others in DataLoader(dataset, batch_size, collate_fn=dataset.collate_fn):
        if not (isinstance(y, torch.Tensor) and y.ndim == 1):
            raise InputError("Only classification can be monitored, with one label for each row.")
        labels += y.tolist()
        task_labels += others[-1].tolist() if others else [-1] * len(y)
    return np.array([labels, task_labels], np.int64)


def _shares_classes(labels: np.ndarray, groups: np.ndarray) -> bool:
    """Tell whether any class of these [rows] is in several groups."""
    return np.unique([labels, groups], axis=1).shape[1] > len(np.unique(labels))


def _detached(given: Any) -> Any:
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
