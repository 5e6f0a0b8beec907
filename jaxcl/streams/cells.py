"""Cells: the units in which examples are held out, dealt to tasks and scored.

A cell is a class or, where tasks are domains, one class in one domain: domain × classes + class.
"""

import functools
from typing import Literal, NamedTuple

import numpy as np

from jaxcl.data import holdout
from jaxcl.data.dataset import Dataset, Split
from jaxcl.errors import InputError
from jaxcl.streams.purposes import StreamPurpose, generator
from jaxcl.utils import bounds

_STRIDE = 20  # CORe50's reduced test set is every 20th frame.

ProbeSource = Literal["held_out", "test", "last_group"]


class ProbeChoice(NamedTuple):
    """Where the probe comes from: the validation set that is evaluated between steps."""

    source: ProbeSource = "held_out"
    per_class: int | None = None


class Cells:
    """Each example's cell, and each cell's sizes and probe. The same for all seeds."""

    def __init__(self, dataset: Dataset, by_domain: bool, probe: ProbeChoice):
        self.dataset = dataset
        self.domains = len(dataset.domain_names) if by_domain else 1
        if by_domain and (dataset.train.domain is None or dataset.test.domain is None):
            raise InputError(
                "stream.scenario=domains needs a domain for each training and test row: "
                "domain_train and domain_test among arrays, a column domain in a table or a list, "
                "or data.layout=domain/class for folders."
            )
        self.count = self.domains * dataset.classes
        if self.count > bounds.CELLS:
            raise InputError(f"Domains × classes is {self.count:,}; the limit is {bounds.CELLS:,}.")

        def cell(split: Split) -> np.ndarray:
            if split.domain is None or not by_domain:
                return split.y
            return split.domain * dataset.classes + split.y

        self.train = cell(dataset.train)
        self.test = cell(dataset.test)
        self.members = holdout.members(self.train, self.count)
        self.size = np.bincount(self.train, minlength=self.count)
        self.test_size = np.bincount(self.test, minlength=self.count)
        # 5% of a cell, or 20 examples if that is more, but never over a fifth.
        wanted = np.maximum(self.size // 20, 20) if probe.per_class is None else probe.per_class
        self.probe_wanted = np.minimum(wanted, self.size // 5)
        self.probe_source, self._per_class = probe
        self.probe_split: Literal["train", "test"] = "test" if probe.source == "test" else "train"
        if probe.source == "last_group" and dataset.train.group is None:
            raise InputError(
                "evaluation.probe=last_group needs data with groups: group_train among arrays, or "
                "a column group in a list of images."
            )

    @functools.cached_property
    def probe_size(self) -> np.ndarray:
        """Count the probe's examples, which are as many with every seed: `[cells]`."""
        shared = self._shared_probe
        return self.probe_wanted if shared is None else np.array(list(map(len, shared)))

    @functools.cached_property
    def trained_size(self) -> np.ndarray:
        """Count the examples that are left to train on: `[cells]`."""
        return self.size - np.bincount(self.train[self.withheld_rows(0)], None, self.count)

    def withheld_rows(self, seed: int) -> np.ndarray:
        """Return the indices of the training examples that are held out for the probe."""
        if self.probe_source == "held_out":
            return np.concatenate(self.probe(seed))
        group = self.dataset.train.group
        if self.probe_source == "test" or group is None:
            return np.zeros(0, int)
        return np.flatnonzero(group == group.max())

    def probe(self, seed: int) -> list[np.ndarray]:
        """Return the indices of the probe's examples of each cell, in `probe_split`."""
        if self._shared_probe is not None:
            return self._shared_probe
        chosen = []
        for cell, rows in enumerate(self.members):
            # Each domain starts afresh, so that copies of an image are held out of all or none.
            if cell % self.dataset.classes == 0:
                random = generator(seed, StreamPurpose.PROBE)
            chosen.append(random.permutation(rows)[: self.probe_wanted[cell]])
        return chosen

    @functools.cached_property
    def _shared_probe(self) -> list[np.ndarray] | None:
        """Choose the probe, if all seeds share it."""
        if self.probe_source == "test":
            return self._thin(np.arange(len(self.test)), self.test)
        if self.probe_source == "last_group":
            return self._thin(self.withheld_rows(0), self.train)
        group = self.dataset.train.group
        if group is None:
            return None
        # Another seed's groups would differ in size, and so need another program.
        held = holdout.whole_groups(self.train, group, self.probe_wanted, keep=1)
        return [rows[held[rows]] for rows in self.members]

    def _thin(self, rows: np.ndarray, cells: np.ndarray) -> list[np.ndarray]:
        """Keep every 20th of `rows`, or as many more or fewer as each cell should have, by cell."""
        by_cell = holdout.members(cells[rows], self.count)
        wanted = self._per_class or 20
        widest = min(len(places) for places in by_cell if len(places)) // wanted
        stride = max(1, widest if self._per_class else min(widest, _STRIDE))
        chosen = [places[places % stride == 0] for places in by_cell]
        # Counting across the cells is CORe50's way, and is uneven unless they lie in long runs.
        if any(len(a) < min(wanted, len(b)) for a, b in zip(chosen, by_cell, strict=True)):
            chosen = [places[::stride] for places in by_cell]
        return [rows[places] for places in chosen]
