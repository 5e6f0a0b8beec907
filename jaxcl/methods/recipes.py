"""The named methods. A config changes their settings as `recipes.<method>.<part>.<field>`."""

from collections.abc import Callable

from jaxcl.methods.base import Method
from jaxcl.methods.clipping import PlasticityClipping
from jaxcl.methods.cross_entropy import CrossEntropy
from jaxcl.methods.distillation import Distillation, ElasticDistillation
from jaxcl.teachers import Ema, MeanTeacher, Snapshot


def finetune() -> Method:
    """Train on the new rows alone: the lower bound."""
    return Method((CrossEntropy(),), replay=False)


def er() -> Method:
    """Experience replay: each batch is joined by rows from the memory."""
    return Method((CrossEntropy(),))


def er_lwf(*, weight: float = 1.0, temperature: float = 2.0) -> Method:
    """Replay, and distillation over the old classes only."""
    return Method((CrossEntropy(), Distillation(weight, temperature)), teacher=Snapshot())


def er_clip(*, max_norm: float = 0.3) -> Method:
    """Replay, with the gradient of the new rows clipped."""
    return Method((CrossEntropy(), PlasticityClipping(max_norm)))


def er_ed(*, weight: float = 1.0, temperature: float = 1.0) -> Method:
    """Replay, and elastic distillation from the student as it was before this task."""
    return Method((CrossEntropy(), ElasticDistillation(weight, temperature)), teacher=Snapshot())


def er_mt_ed(*, weight: float = 1.0, temperature: float = 1.0, momentum: float = 0.99) -> Method:
    """Replay, and elastic distillation from the moving average of the student."""
    parts = CrossEntropy(), ElasticDistillation(weight, temperature)
    return Method(parts, teacher=MeanTeacher(), ema=Ema(momentum))


BUILT_IN: dict[str, Callable[[], Method]] = {
    "finetune": finetune,
    "er": er,
    "er_lwf": er_lwf,
    "er_clip": er_clip,
    "er_ed": er_ed,
    "er_mt_ed": er_mt_ed,
}
