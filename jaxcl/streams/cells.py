"""The units in which rows are held out, dealt to tasks and scored.

A cell is a class or, where tasks are domains, one class in one domain: domain × classes + class.
"""

import functools

import numpy as np

from jaxcl.data import holdout
from jaxcl.data.dataset import Dataset, Split
from jaxcl.errors import InputError
from jaxcl.streams.purposes import Purpose, generator

_MOST_CELLS = 1_000_000


class Cells:
    """All that no seed changes."""

    def __init__(self, dataset: Dataset, by_domain: bool, probe_per_class: int | None):
        self.dataset, self.domains = dataset, len(dataset.domain_names) if by_domain else 1
        if by_domain and (dataset.train.domain is None or dataset.test.domain is None):
            raise InputError(
                "stream.scenario=domains needs a domain for each training and test row: "
                "domain_train and domain_test among arrays, or a column domain in a list of images."
            )
        self.count = self.domains * dataset.classes
        if self.count > _MOST_CELLS:
            raise InputError(f"Domains × classes is {self.count:,}; the limit is {_MOST_CELLS:,}.")

        def cell(split: Split) -> np.ndarray:
            return (
                split.y
                if split.domain is None or not by_domain
                else split.domain * dataset.classes + split.y
            )

        self.train, self.test = cell(dataset.train), cell(dataset.test)
        self.members = holdout.members(self.train, self.count)
        self.size, self.test_size = (
            np.bincount(c, None, self.count) for c in (self.train, self.test)
        )
        # 5% of a cell, or 20 rows if that is more, but never over a fifth.
        wanted = np.maximum(self.size // 20, 20) if probe_per_class is None else probe_per_class
        self.probe_wanted = np.minimum(wanted, self.size // 5)

    @functools.cached_property
    def probe_size(self) -> np.ndarray:
        """[cells] The same with every seed."""
        return (
            self.probe_wanted
            if self._by_groups is None
            else np.array(list(map(len, self._by_groups)))
        )

    def probe(self, seed: int) -> list[np.ndarray]:
        """The training rows of each cell that are held out."""
        if self._by_groups is not None:
            return self._by_groups
        chosen = []
        for cell, rows in enumerate(self.members):
            # Each domain starts afresh, so that copies of an image are held out of all or none.
            if cell % self.dataset.classes == 0:
                random = generator(seed, Purpose.PROBE)
            chosen.append(random.permutation(rows)[: self.probe_wanted[cell]])
        return chosen

    @functools.cached_property
    def _by_groups(self) -> list[np.ndarray] | None:
        """All seeds share it: other groups would differ in size, and need other programs."""
        if (group := self.dataset.train.group) is None:
            return None
        held = holdout.whole_groups(self.train, group, self.probe_wanted, keep=1)
        return [rows[held[rows]] for rows in self.members]
