"""Read Avalanche's experiences as a monitor's tasks, probe and test set."""

from typing import Any

import numpy as np

from jaxcl.monitor import pytorch
from jaxcl.monitor.pytorch import Batch

_OTHER = -1  # In place of a predicted class that the probe does not have.


class Progress:
    """Where the current training experience lies in its task and its stream.

    Attributes:
        classes: The task's.
        number: The task's place in its stream.
        starts_task: Whether the experience is its task's first.
        ends_task: Whether it is the last.
        ends_stream: Whether its task is known to be the stream's last.
    """

    def __init__(self) -> None:
        self.classes: list[int] = []
        self.number, self._pieces = 0, 0
        self.starts_task = self.ends_task = self.ends_stream = False

    def enter(self, experience: Any) -> None:
        experience = experience.logging()  # This mode shows what a strategy must not see.
        origin = getattr(experience, "origin_experience", None)  # Of an online stream's piece.
        self.starts_task = origin is None or experience.is_first_subexp or not self._pieces
        self._pieces = 1 if self.starts_task else self._pieces + 1
        # Avalanche leaves is_last_subexp false if the pieces divide their experience evenly.
        self.ends_task = origin is None or self._pieces == experience.sub_stream_length
        if self.starts_task:
            task = experience if origin is None else origin.logging()
            self.classes = sorted({int(label) for label in task.dataset.targets})
            self.number, self.ends_stream = task.current_experience, _is_last(task)


class HeldOut:
    """The probe and the test set. Only rows of the tasks so far are evaluated.

    A model with a head for each task would fail on the others.
    """

    def __init__(self, probe: Any, test: Any):
        self._probe_sets = pytorch.datasets(probe, "probe")
        self._test_sets = [] if test is None else pytorch.datasets(test, "test")
        self._tasks: list[tuple[list[int], int | None]] = []  # Their classes and domain.
        self._probe: list[Batch] = []  # Empty until it is read.

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint does without what can be read again."""
        kept = {name: vars(self)[name] for name in ("_probe_sets", "_test_sets", "_tasks")}
        return kept | {"_probe": []}

    def read(self, strategy: Any) -> None:
        """Load the probe and the test set's labels, unless that is done."""
        if self._probe:
            return
        size = strategy.eval_mb_size
        with pytorch.same_random_numbers(strategy.device):
            probes = [list(pytorch.load(dataset, size)) for dataset in self._probe_sets]
            self._test_labels = [_labels(pytorch.load(each, size)) for each in self._test_sets]
        labels = [_labels(batches) for batches in probes]
        self._labels, self._domains = np.concatenate(labels), _places(labels)
        self._classes = np.unique(self._labels)
        self.by_domain = sum(len(np.unique(each)) for each in labels) > len(self._classes)
        self._probe = [batch for batches in probes for batch in batches]
        self._choose_probe_rows(size)

    @property
    def description(self) -> dict[str, Any]:
        """The `Monitor`'s arguments that describe the probe."""
        return {
            "probe_labels": self._labels,
            "probe_domains": self._domains if self.by_domain else None,
            "classes": [*self._classes, _OTHER],
        }

    def include(self, classes: list[int], domain: int | None, strategy: Any) -> None:
        """From now on, evaluate this task's rows too."""
        self._tasks.append((classes, domain))
        self._choose_probe_rows(strategy.eval_mb_size)

    def predict_probe(self, strategy: Any) -> np.ndarray:
        predictions = np.full(len(self._labels), _OTHER)
        predictions[self._chosen] = self._predict(strategy, self._chosen_batches)
        return predictions

    def predict_test(self, strategy: Any) -> dict[str, Any]:
        """The arguments of `Monitor.end_task`. The batches are those of Avalanche's own `eval`."""
        if not self._test_sets:
            return {}
        rows = [np.flatnonzero(self._started(y, i)) for i, y in enumerate(self._test_labels)]
        labels = [y[chosen] for y, chosen in zip(self._test_labels, rows, strict=True)]
        batches = (
            batch
            for dataset, chosen in zip(self._test_sets, rows, strict=True)
            for batch in pytorch.load(dataset, strategy.eval_mb_size, chosen.tolist())
        )
        return {
            "test_labels": np.concatenate(labels),
            "test_predictions": self._predict(strategy, batches),
            "test_domains": _places(labels) if self.by_domain else None,
        }

    def _choose_probe_rows(self, batch_size: int) -> None:
        self._chosen = self._started(self._labels, self._domains)
        self._chosen_batches = pytorch.rebatched(self._probe, self._chosen, batch_size)

    def _started(self, labels: np.ndarray, domains: np.ndarray | int) -> np.ndarray:
        started = np.zeros(len(labels), bool)
        for classes, domain in self._tasks:
            started |= np.isin(labels, classes) & (domain is None or domains == domain)
        return started

    def _predict(self, strategy: Any, batches: Any) -> np.ndarray:
        predicted = pytorch.predict(strategy, batches)
        return np.where(np.isin(predicted, self._classes), predicted, _OTHER)


def _labels(batches: Any) -> np.ndarray:
    return np.concatenate([y.cpu().numpy() for _, y, _ in batches]).astype(np.int64)


def _places(labels: list[np.ndarray]) -> np.ndarray:
    """[rows] The number of the dataset that each row is from."""
    return np.repeat(np.arange(len(labels)), list(map(len, labels)))


def _is_last(experience: Any) -> bool:
    try:
        stream = experience.origin_stream
        return bool(experience.current_experience == stream[len(stream) - 1].current_experience)
    except (AssertionError, AttributeError, TypeError):  # It has no stream, or a generator.
        return False
