"""The rows and columns of each table."""

import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

PAPER = "paper:"  # Before a metric, for a column of published figures.


class Row(NamedTuple):
    experiment: str
    method: str
    setting: Mapping[str, str] = {}  # The flags of its runs, to the letter.
    label: str | None = None
    model: str | None = None  # Where the runs evaluated two.
    also: Mapping[str, str] | None = None  # Other flags, with which a run trains the same model.
    published_as: str | None = None  # The experiment whose published figures stand beside it.

    @property
    def command(self) -> str:
        flags = [f"--config.{path}={value}" for path, value in self.setting.items()]
        return shlex.join(
            ["jaxcl", "run", "--config", self.experiment, "--methods", self.method, *flags]
        )


class Table(NamedTuple):
    columns: Sequence[str]  # Experiment, Method, Seeds, Data, or a metric.
    rows: Sequence[Row]
    as_printed: bool = False  # As a command prints it. Then the columns are metrics alone.


def _rows(experiment: str, methods: str, setting: Mapping[str, str] = {}) -> list[Row]:
    return [Row(experiment, method, setting) for method in methods.split()]


def _own(method: str, **fields: object) -> dict[str, str]:
    """Spell out a method's settings, with `__` for a dot."""
    return {f"recipes.{method}.{k.replace('__', '.')}": str(v) for k, v in fields.items()}


def _sparse(steps: int) -> dict[str, str]:
    return {"evaluation.dense_steps": str(steps), "evaluation.test_every": "0"}


def _recolored(method: str) -> dict[str, str]:
    head = {"discriminant__share": None, "discriminant__shrinkage": 0.5}
    return _own(method, rand_augment__recolor="true", **head)


def _control(experiment: str, rate: float, momentum: float) -> Row:
    setting = _own("er", serve_ema="true", augment="true", ema__momentum=momentum)
    return Row(experiment, "er", setting | {"optimizer.learning_rate": str(rate)}, "control")


def _varied(experiment: str, method: str, base: Mapping[str, str], flag: str) -> Row:
    path, value = flag.split("=")
    label = f"`{method}`, `{flag.removeprefix(f'recipes.{method}.')}`"
    return Row(experiment, method, {**base, path: value}, label)


_USUAL = "acc", "min_acc", "wc_acc", "aaa", "plasticity"
_NAMED = "Experiment", "Method", "Seeds"

_FIRST_16 = {"evaluation.dense_steps": "16"}
_DISTILLATION = [
    row
    for data, schedule in [
        ("cifar10", _FIRST_16),
        ("cifar100", _FIRST_16),
        ("mini_imagenet", _sparse(4)),
    ]
    for name, methods in [(data, "er er_ed"), (f"{data}:online", "er er_ed er_mt_ed")]
    for row in _rows(name, methods, schedule)
]
_TASK_FREE = [
    Row("cifar10:online", method, _FIRST_16, also={"evaluation.every": "0"})
    for method in ("er", "er_ed", "er_mt_ed")
]
_RECOLORED = "`steady`, recolouring"
_STABLE = [
    *_rows("digits:online", "er er_mt_ed"),
    _control("digits:online", 0.025, 0.985),
    *_rows("digits:online", "stable steady"),
    _control("split_mnist:online", 0.06, 0.97),
    *_rows("split_mnist:online", "stable steady"),
    _control("cifar10:small,online", 0.025, 0.993),
    Row("cifar10:small,online", "stable"),
    *(
        row
        for name in ("cifar10:small,online", "mini_imagenet:small,online")
        for row in (
            Row(name, "stable", _sparse(8)),
            Row(name, "steady", _sparse(8) | _recolored("steady"), _RECOLORED),
        )
    ),
]
_MNISTS = "split_mnist", "rotated_mnist:small", "permuted_mnist:small"
_REDUCED = [
    *(row for name in _MNISTS for row in _rows(name, "er er_ed")),
    *_rows("cifar10:small", "er er_ed", {"evaluation.dense_steps": "20"}),
    *_rows("mini_imagenet:small", "er er_ed"),
    *_rows("mini_imagenet:small,online", "er er_ed er_mt_ed", _sparse(8)),
]
_AR1 = "ar1 ar1_undersample ar1_class_weight"
_JOINT = {"recipes.joint.all_data.at_once": "true", "stream.epochs": "2"}
_LATENT = [
    *_rows("cifar100_nic:small", _AR1),
    Row("cifar100_nic:small", "joint", _JOINT, "`joint`, at once, for 2 epochs"),
]
_MEMORIES = [
    Row(f"cifar100_nic:small,{memory}", method, published_as=f"core50:{memory}")
    for memory in ("memory500", "memory1000", "memory1500")
    for method in _AR1.split()
]
_PAIRED = [f"{p}{m}" for m in ("class_acc", "class_min_acc_inclusive") for p in ("", PAPER)]
_SPARSE = "cifar100_survey:sparse"
_KEPT = {"stream.drop_last": "false"}
_AVERAGE = _KEPT | _own("er", ema__momentum=0.997)
_BOTH_MODELS = _AVERAGE | {"evaluation.ema": "true"}
_NEAREST_MEAN = _AVERAGE | _own("er", serve_ema="true", nearest_mean="true")
_ESTIMATED = "recipes.ocar.curvature.samples=1"
_FOURTH = {"evaluation.every": "4", "evaluation.test_every": "0"}
_TWO_PASSES = _own(
    "scr",
    contrast__one_pass="false",
    augmentation__crop_padding=4,
    augmentation__flip="true",
    optimizer__learning_rate=0.0818,
)
_SURVEY = [
    Row(_SPARSE, "er", label="`er`, as shipped", published_as="cifar100_survey"),
    Row(_SPARSE, "steady", label="`steady`, as shipped"),
    Row(_SPARSE, "er", _KEPT, model="student", also=_BOTH_MODELS),
    *_rows(_SPARSE, "er_ace", _KEPT),
    Row(_SPARSE, "scr", _KEPT | _TWO_PASSES, "`scr`, with other views and rate"),
    _varied(_SPARSE, "lpr", _KEPT, "recipes.lpr.proximal.rows=200"),
    _varied(_SPARSE, "ocar", _KEPT, _ESTIMATED),
    Row(_SPARSE, "er", _BOTH_MODELS, "`er` with averaged weights", model="ema"),
    Row(_SPARSE, "er", _NEAREST_MEAN, "The same, with a nearest-mean head", model="ema"),
    *_rows(_SPARSE, "stable", _KEPT),
    Row(_SPARSE, "steady", _KEPT | _recolored("steady"), _RECOLORED),
    Row(
        "cifar100_survey",
        "steady",
        _KEPT | _recolored("steady") | _FOURTH,
        "The same, evaluated every fourth mini-batch",
    ),
]
_SURVEY_SMALL = [
    *_rows("cifar100_survey:small", "er er_ace scr lpr mkd stable"),
    Row("cifar100_survey:small", "ocar", _own("ocar", curvature__samples=None)),
    _varied("cifar100_survey:small", "ocar", {}, _ESTIMATED),
]
_ABLATION = [
    Row("cifar100_survey:small,ablation", method, label=label)
    for method, label in {
        "steady": _RECOLORED,
        "no_muon": "With the survey's SGD for Muon",
        "no_smoothing": "Without label smoothing",
        "no_rand_augment": "Without RandAugment",
        "no_average": "Without the moving average",
        "no_fitted_head": "Without the fitted head",
    }.items()
]
_FULL_WIDTH = [
    Row(
        "cifar100_full_width:sparse,memory5000", name, published_as="cifar100_full_width:memory5000"
    )
    for name in ("er", "steady")
]
_SMALLER_MEMORY = Row("cifar100_full_width:sparse", "steady")
_SURVEY_COLUMNS = "aaa", "wc_acc", "plasticity"
_BESIDE_PAPER = "acc", f"{PAPER}acc", "wc_acc", f"{PAPER}wc_acc"
_BRIEF = "acc", "wc_acc", "plasticity"
_HEADLINES = [
    Row(_SPARSE, "er", published_as="cifar100_survey"),
    Row(_SPARSE, "steady"),
    *_FULL_WIDTH,
    *_DISTILLATION[:2],
]
_BASELINES = [
    *_rows("digits:tuned", "er er_ed finetune er_lwf er_ace derpp agem mir rar ewc"),
    *_rows("digits:tuned_online", "er er_ed er_mt_ed finetune er_lwf er_ace derpp agem mir rar"),
]

TABLES = {
    "first": Table(_USUAL, _rows("digits", "er er_ed steady"), as_printed=True),
    "headlines": Table((*_NAMED, *_BESIDE_PAPER[:3]), _HEADLINES),
    "survey": Table(("Method", "Seeds", "acc", f"{PAPER}acc", *_SURVEY_COLUMNS), _SURVEY),
    "ablation": Table(("Method", *_BRIEF), _ABLATION),
    "survey_small": Table(("Method", *_BRIEF), _SURVEY_SMALL),
    "full_width": Table(
        (*_NAMED, "acc", f"{PAPER}acc", *_SURVEY_COLUMNS), [_SMALLER_MEMORY, *_FULL_WIDTH]
    ),
    "distillation": Table((*_NAMED, *_BESIDE_PAPER), _DISTILLATION),
    "task_free": Table(("Method", "Seeds", "acc", f"{PAPER}acc"), _TASK_FREE),
    "baselines": Table(("Experiment", "Method", *_BRIEF), _BASELINES),
    "reduced": Table((*_NAMED, *_BRIEF), _REDUCED),
    "stable": Table((*_NAMED, "acc", *_SURVEY_COLUMNS), _STABLE),
    "vit": Table(
        ("Method", "acc", f"{PAPER}acc", "min_acc", "plasticity"),
        _rows("cifar100_vit:simplecil", "ncm slda ranpac"),
    ),
    "vit_tiny": Table(
        ("Method", "acc", "min_acc", "plasticity"),
        _rows("cifar100_vit:small,tuned", "ncm slda ranpac fecam er lora lora_er_ed l2p"),
    ),
    "latent": Table(("Method", "class_acc", "class_min_acc", "plasticity"), _LATENT),
    "memories": Table(("Experiment", "Method", *_PAIRED), _MEMORIES),
}
