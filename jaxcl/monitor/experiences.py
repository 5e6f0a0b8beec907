"""Read Avalanche's experiences as a monitor's tasks, probe and test set."""

from typing import Any

import numpy as np
from avalanche.models.utils import is_multi_task_module
from avalanche.training import JointTraining

from jaxcl.errors import InputError
from jaxcl.monitor import datasets, predicting, undo
from jaxcl.monitor.datasets import Source

_OTHER = -1  # In place of a predicted class that the probe does not have.


class Progress:
    """Where the current training experience lies in its task and its stream.

    Attributes:
        classes: The task's.
        numbers: The places in their stream of the task's experiences.
        starts_task: Whether the experience is its task's first.
        ends_task: Whether it is the last.
        ends_stream: Whether its task is known to be the stream's last.
    """

    def __init__(self) -> None:
        self.classes: list[int] = []
        self.numbers: list[int] = []
        self._pieces = 0
        self.starts_task = self.ends_task = self.ends_stream = False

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


class HeldOut:
    """The probe and the test set. Only rows of the tasks so far are evaluated.

    Evaluating the others would give a model that grows their outputs, untrained.
    """

    def __init__(self, probe: Any, test: Any):
        self._probe_sets = datasets.listed(probe, "probe")
        self._test_sets = [] if test is None else datasets.listed(test, "test")
        self._tasks: list[tuple[list[int], list[int] | None]] = []  # Their classes and domains.
        self._probe: list[Source] = []  # Empty until it is read.

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint does without what can be read again."""
        return {
            "_probe_sets": list(map(datasets.detached, self._probe_sets)),
            "_test_sets": list(map(datasets.detached, self._test_sets)),
            "_tasks": self._tasks,
            "_probe": [],
        }

    def read(self, strategy: Any) -> None:
        """Read the labels of the probe and the test set, unless that is done."""
        if self._probe:
            return
        with undo.same_random_numbers(strategy.device):
            probe = [datasets.read(each, strategy.eval_mb_size) for each in self._probe_sets]
            self._test = [datasets.read(each, strategy.eval_mb_size) for each in self._test_sets]
        if is_multi_task_module(strategy.model) and any(map(_mixes_tasks, probe + self._test)):
            raise InputError(
                "One dataset has a class under several task labels, which are several classes to "
                "this model. Give the probe and the test set as streams."
            )
        self._classes = np.unique(_labels(probe))
        self._by_domain = sum(len(np.unique(each.labels)) for each in probe) > len(self._classes)
        self._with_tasks = hasattr(strategy.experience, "task_labels")
        self._probe = probe
        self._choose_probe_rows()

    @property
    def description(self) -> dict[str, Any]:
        """The `Monitor`'s arguments that describe the probe."""
        return {
            "probe_labels": _labels(self._probe),
            "probe_domains": _places(self._probe) if self._by_domain else None,
            "classes": [*self._classes, _OTHER],
        }

    def include(self, progress: Progress, strategy: Any) -> tuple[list[int], list[int] | None]:
        """Evaluate the new task's rows too from now on, and return its classes and domains."""
        # A strategy may train on more than its experience. A class that is new is then the task's.
        trained = set(map(int, getattr(strategy.adapted_dataset, "targets", ())))
        earlier = {label for classes, _ in self._tasks for label in classes}
        new = trained.intersection(self._classes.tolist()) - earlier
        task = sorted(new.union(progress.classes)), progress.numbers if self._by_domain else None
        self._tasks.append(task)
        self._choose_probe_rows()
        return task

    def predict_probe(self, strategy: Any) -> np.ndarray:
        return self._predict(strategy, self._probe, self._chosen, self._batches)

    def predict_test(self, strategy: Any) -> dict[str, Any]:
        """Return the arguments of `Monitor.end_task`."""
        if not self._test:
            return {}
        chosen = self._choose(self._test)
        started = self._started(_labels(self._test), _places(self._test))
        return {
            "test_labels": _labels(self._test)[started],
            "test_predictions": self._predict(strategy, self._test, chosen)[started],
            "test_domains": _places(self._test)[started] if self._by_domain else None,
        }

    def _choose_probe_rows(self) -> None:
        self._chosen = self._choose(self._probe)
        self._batches: list[list[Any]] = []

    def _choose(self, sources: list[Source]) -> list[tuple[np.ndarray, Any]]:
        """Return the experiences to evaluate, each after its rows' numbers among all sources."""
        chosen = []
        before = 0
        for number, source in enumerate(sources):
            rows = np.flatnonzero(self._started(source.labels, number))
            for own, experience in datasets.experiences(source, rows, number, self._with_tasks):
                chosen.append((before + own, experience))
            before += len(source.labels)
        return chosen

    def _started(self, labels: np.ndarray, places: np.ndarray | int) -> np.ndarray:
        started = np.zeros(len(labels), bool)
        for classes, domains in self._tasks:
            started |= np.isin(labels, classes) & (domains is None or np.isin(places, domains))
        return started

    def _predict(
        self,
        strategy: Any,
        sources: list[Source],
        chosen: list[tuple[np.ndarray, Any]],
        batches: list[list[Any]] | None = None,
    ) -> np.ndarray:
        labels = _labels(sources)
        predictions = np.full(len(labels), _OTHER)
        heard = predicting.predict(strategy, [experience for _, experience in chosen], batches)
        if [sorted(true.tolist()) for true, _ in heard] != [
            sorted(labels[rows].tolist()) for rows, _ in chosen
        ]:
            raise InputError(
                f"{type(strategy).__name__} cannot be monitored: its eval does not show its "
                "evaluator each row once, with that row's label."
            )
        for (rows, _), (true, predicted) in zip(chosen, heard, strict=True):
            # The strategy may have shuffled them. Only the counts by class matter.
            known = np.where(np.isin(predicted, self._classes), predicted, _OTHER)
            predictions[rows[np.argsort(labels[rows])]] = known[np.argsort(true)]
        return predictions


def _labels(sources: list[Source]) -> np.ndarray:
    return np.concatenate([source.labels for source in sources])


def _places(sources: list[Source]) -> np.ndarray:
    """[rows] The number of the source that each row is from."""
    return np.repeat(np.arange(len(sources)), [len(source.labels) for source in sources])


def _mixes_tasks(source: Source) -> bool:
    if source.task_labels is None or source.is_experience:
        return False
    pairs = set(zip(source.labels.tolist(), source.task_labels.tolist(), strict=True))
    return len(pairs) > len(np.unique(source.labels))


def _is_last(experience: Any) -> bool:
    try:
        stream = experience.origin_stream
        return bool(experience.current_experience == stream[len(stream) - 1].current_experience)
    except (AssertionError, AttributeError, TypeError):  # It has no stream, or a generator.
        return False
