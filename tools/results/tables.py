"""What each table holds, with the values that the papers publish."""

from typing import NamedTuple


class Row(NamedTuple):
    config: str
    method: str
    published: tuple[float, ...] = ()  # In %, of the table's first metrics.
    memory: int | None = None  # Where the experiment sweeps it.


class Table(NamedTuple):
    metrics: tuple[str, ...]
    rows: list[Row]
    flags: tuple[str, ...] = ()  # For `jaxcl run`.
    tuning_seeds: str | None = None  # On which each method's rate is chosen, if it is.


def _both_streams(config: str, aware: tuple[str, ...], online: tuple[str, ...]) -> list[Row]:
    streams = {config: aware, config + (",online" if ":" in config else ":online"): online}
    return [Row(name, method) for name, methods in streams.items() for method in methods]


_METRICS = "acc", "min_acc", "wc_acc", "aaa", "plasticity"
_AWARE, _ONLINE = ("er", "er_ed"), ("er", "er_ed", "er_mt_ed")
_BASELINES = "finetune", "er_lwf", "er_ace", "derpp", "agem", "mir", "rar"
_WITH_BASELINES = (*_AWARE, *_BASELINES, "ewc"), (*_ONLINE, *_BASELINES)  # EWC needs boundaries.

# ACC is from the paper's table 1, and WC-ACC from its text.
_DISTILLATION = [
    Row("cifar10", "er", (36.7, 18)),
    Row("cifar10", "er_ed", (51.4, 29)),
    Row("cifar100", "er", (28.4, 10)),
    Row("cifar100", "er_ed", (33.7, 23)),
    Row("mini_imagenet", "er", (24.4, 5)),
    Row("mini_imagenet", "er_ed", (24.4, 11)),
    *(
        Row(f"{data}:online", method, (acc,))
        for data, values in [
            ("cifar10", (37.8, 40.4, 47.7)),
            ("cifar100", (27.2, 26.2, 32.5)),
            ("mini_imagenet", (25.5, 26.4, 26.3)),
        ]
        for method, acc in zip(_ONLINE, values, strict=True)
    ),
]
# Tables 2 and 1.
_BALANCING = [
    Row("core50", method, pair, memory)
    for method, pairs in [
        ("ar1", [(64.73, 3.23), (74.48, 4.98), (77.98, 6.17)]),
        ("ar1_undersample", [(73.85, 7.52), (77.11, 9.15), (78.13, 10.04)]),
        ("ar1_class_weight", [(74.50, 9.30), (77.05, 10.42), (77.90, 12.23)]),
    ]
    for memory, pair in zip((500, 1000, 1500), pairs, strict=True)
]
_SMALL = [
    row
    for data in ("cifar10", "cifar100", "mini_imagenet")
    for row in _both_streams(f"{data}:small", _AWARE, _ONLINE)
]

TABLES = {
    "distillation": Table(("acc", "wc_acc"), _DISTILLATION),
    "balancing": Table(("class_acc", "class_min_acc"), _BALANCING),
    "digits": Table(
        _METRICS, _both_streams("digits", *_WITH_BASELINES), ("--seeds=0-5",), "100-105"
    ),
    "split_mnist": Table(
        _METRICS,
        _both_streams("split_mnist", *_WITH_BASELINES),
        ("--seeds=0-5", "--config.evaluation.dense_steps=60"),
        "100",
    ),
    "small": Table(_METRICS, _SMALL, ("--seeds=0-2", "--config.evaluation.dense_steps=20")),
}
