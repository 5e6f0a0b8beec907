"""What a run should give: the figures of its experiment's `PUBLISHED`, and those of the manual.

A figure holds for a run if their configs train and score alike, however each was spelt.
"""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from jaxcl.config.fields import as_dict, for_method
from jaxcl.config.loading import definitions, load_config, split_variants
from jaxcl.config.schema import Config, method_named
from jaxcl.errors import InputError, unknown
from jaxcl.results import ledger, metrics
from jaxcl.results.ledger import Figure
from jaxcl.utils.paths import EXPERIMENTS

_WHOLE_COPIES = "original", "PNG", "JPEG"
_OF_THE_MANUAL = "acc", "wc_acc", "class_acc", "class_min_acc"
_TRAINING = "data", "stream", "model", "memory", "optimizer", "augmentation"
_SCORING = "probe", "probe_per_class", "task_incremental"
_SCHEDULE = "every", "dense_steps", "last_pass_only"
_BY_VARIANTS = TypeAdapter(dict[str, dict[str, dict[str, float | tuple[float, float]]]])


class Expected(NamedTuple):
    source: str
    experiment: str
    overrides: Mapping[str, str]
    method: str
    model: str | None  # None for the one that the method serves.
    figures: Mapping[str, Figure]

    def config(self) -> Config:
        config = load_config(self.experiment, {**self.overrides, "methods": self.method})
        return for_method(config, self.method)


def published(experiment: str) -> list[Expected]:
    """All that the file has, for any variant."""
    name, _ = split_variants(experiment)
    try:
        by_variants = _BY_VARIANTS.validate_python(definitions(name).get("PUBLISHED", {}))
    except ValidationError:
        example = '{"online": {"er": {"acc": (37.8, 1.4)}}}'
        raise InputError(f"In {name}, PUBLISHED must look like {example}.") from None
    return [
        Expected(
            "published", f"{name}:{variants}".removesuffix(":"), {}, method, None, _figures(row)
        )
        for variants, by_method in by_variants.items()
        for method, row in by_method.items()
    ]


def recorded(experiment: str) -> Iterator[Expected]:
    """The manual's, for any variant, unless they are from a reduced copy of the data."""
    file, rows = Path(split_variants(experiment)[0]), collections.defaultdict(list)
    name = file.stem if file.resolve().parent == EXPERIMENTS.resolve() else str(file)
    for line in ledger.read():
        if line.experiment.split(":")[0] == name and line.data in _WHOLE_COPIES:
            setting = tuple(line.setting.items())
            rows[line.data, line.experiment, setting, line.method, line.model].append(line)
    for (data, variant, setting, method, model), lines in rows.items():
        figures = {m: figure for m in _OF_THE_MANUAL if (figure := ledger.pooled(lines, m))}
        source = f"manual, {data} data"
        yield Expected(source, variant, dict(setting), method, model, figures)


def train_alike(one: Config, other: Config, method: str) -> bool:
    """For two results of `for_method`. Any data is taken for a copy of the experiment's."""

    def essence(config: Config) -> Any:
        fields, recipe = as_dict(config), as_dict(method_named(config.recipes, method))
        fields["data"] |= {"source": None, "sample": None}
        recipe["overrides"] = None  # They are in the fields.
        scoring = [fields["evaluation"][key] for key in _SCORING]
        return [fields[section] for section in _TRAINING], scoring, recipe

    return bool(essence(one) == essence(other))


def evaluate_alike(one: Config, other: Config) -> bool:
    return all(getattr(one.evaluation, key) == getattr(other.evaluation, key) for key in _SCHEDULE)


def _figures(row: Mapping[str, float | tuple[float, float]]) -> dict[str, Figure]:
    for name in row:
        if name not in metrics.NAMES:
            raise unknown("metric in PUBLISHED", name, metrics.NAMES)
    return {name: Figure(*v) if isinstance(v, tuple) else Figure(v) for name, v in row.items()}
