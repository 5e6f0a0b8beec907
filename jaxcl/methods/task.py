"""What the hooks that run on the host are given, to plan a task's steps before any training."""

from typing import Literal, NamedTuple

import numpy as np

from jaxcl.streams import settings
from jaxcl.streams.purposes import Purpose, generator
from jaxcl.streams.stream import Batches, passes


class Task(NamedTuple):
    """A task that is being planned. Examples go by their row in the data.

    Attributes:
        number: From 0.
        seed: The run's.
        epochs: How many this task has.
        batch_size: The rows of a step.
        y: [rows of the data] The labels.
        stored: [slots in use] The labels that the memory will hold as the task starts.
        stream: The config's section.
        task_of_row: [rows of the data] The task that trains on each, or -1. It needs
            `Needs(all_data=True)`, since a `Learner` has no such table.
        drop_last: Whether an epoch leaves out a short last batch. A `Learner`'s never does.
    """

    number: int
    seed: int
    epochs: int
    batch_size: int
    y: np.ndarray
    stored: np.ndarray
    stream: settings.Stream
    task_of_row: np.ndarray = np.zeros(0, int)
    drop_last: bool = False

    def generator(
        self, purpose: Literal["order", "choice"], number: int | None = None
    ) -> np.random.Generator:
        """Random numbers that follow from the seed, `purpose`, and `number` or else the task's."""
        kind = Purpose.ORDER if purpose == "order" else Purpose.KEPT
        return generator(self.seed, kind, self.number if number is None else number)

    def epochs_over(self, rows: np.ndarray, shuffle: bool = True) -> Batches:
        """The usual steps: this task's epochs over `rows`, each in a new order."""
        random = self.generator("order") if shuffle else None
        online = self.stream.online
        return passes(rows, self.batch_size, self.epochs, online, random, self.drop_last)
