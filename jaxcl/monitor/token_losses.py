"""A model's loss a token on some data sets, as Hugging Face's `Trainer` would batch them."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from jaxcl.errors import InputError
from jaxcl.monitor.generators import same_random_numbers

_IGNORED = -100  # As a label.
_MOST_ROWS = 100_000
_SAMPLE_ROWS = 32

Batch = Mapping[str, Any]


class Probes:
    """They are collated once, so that a collator's random masks are the same at every step."""

    def __init__(self, datasets: Mapping[str, Iterable[Any]], model: Any, loader: Any, args: Any):
        self._model = model
        self._loader = loader
        self._device = args.device
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        taken = {*inspect.signature(base.forward).parameters, "label", "label_ids"}
        self._columns = taken if args.remove_unused_columns else None
        generates = hasattr(base, "can_generate") and base.can_generate()
        self._shift = int(generates and not base.config.is_encoder_decoder)
        self._batches = {}
        for name, dataset in datasets.items():
            batches = self._read(name, dataset, args.per_device_eval_batch_size)
            self._batches[name] = [batch for batch in batches if self._labels(batch)]
            if not self._batches[name]:
                raise InputError(
                    f"The probe {name!r} has no labels once it is collated. Give its rows "
                    '"labels", as the training rows have them.'
                )

    def losses(self) -> dict[str, float]:
        found = {}
        with same_random_numbers(self._device), torch.no_grad(), _evaluating(self._model):
            for name, batches in self._batches.items():
                total = sum(self._loss(batch) * self._labels(batch) for batch in batches)
                found[name] = total / sum(map(self._labels, batches))
        return found

    def size_in_rows(self) -> float:
        """Count the training rows that have as many tokens as all the probes."""
        batches = [batch for own in self._batches.values() for batch in own]
        dataset = self._loader.dataset
        if isinstance(dataset, torch.utils.data.IterableDataset):  # A look would use rows up.
            return sum(len(batch["labels"]) for batch in batches)
        with same_random_numbers(self._device):
            places = range(0, len(dataset), max(1, len(dataset) // _SAMPLE_ROWS))
            sizes = [_tokens(self._collated([dataset[place]])) for place in places]
        return sum(map(_tokens, batches)) * len(sizes) / sum(sizes)

    def _read(self, name: str, dataset: Iterable[Any], size: int) -> list[Batch]:
        if isinstance(dataset, Mapping | str):
            raise InputError(f"The probe {name!r} must be a data set or a list, with its rows.")
        with same_random_numbers(self._device):
            torch.default_generator.manual_seed(0)
            rows = list(itertools.islice(dataset, _MOST_ROWS + 1))
            if len(rows) > _MOST_ROWS:
                raise InputError(f"The probe {name!r} has over {_MOST_ROWS:,} rows. Take a few.")
            try:
                return [self._collated(rows[i : i + size]) for i in range(0, len(rows), size)]
            except Exception as error:
                raise InputError(
                    f"The trainer's collator fails on the probe {name!r}: {error!r}. Tokenise it "
                    "as the training rows are."
                ) from error

    def _collated(self, rows: list[Any]) -> Batch:
        if self._columns and all(isinstance(row, Mapping) for row in rows):
            rows = [{key: row[key] for key in row if key in self._columns} for row in rows]
        return self._loader.collate_fn(rows)

    def _labels(self, batch: Batch) -> int:
        """Count those that the model's loss is the mean over."""
        if batch.get("labels") is None:
            return 0
        return int((batch["labels"][..., self._shift :] != _IGNORED).sum())

    def _loss(self, batch: Batch) -> float:
        moved = {k: v.to(self._device) if torch.is_tensor(v) else v for k, v in batch.items()}
        output = self._model(**moved)
        return float(output["loss"] if isinstance(output, Mapping) else output[0])


def _tokens(batch: Batch) -> int:
    return batch.get("input_ids", batch.get("labels", torch.zeros(1))).numel()


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
