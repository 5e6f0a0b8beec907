"""The parts that a method's switches stand for."""

from jaxcl.core.optimizer import Optimizer
from jaxcl.errors import InputError
from jaxcl.methods import MeanTeacher, NearestMean, Part, RandAugment, SecondView, StepLimit
from jaxcl.methods.method import Method, Traits


def check(name: str, method: Method, memory_size: int) -> None:
    """Refuse `nearest_mean` where there is no memory, or a head already."""
    if method.nearest_mean and not (method.replay and memory_size):
        raise InputError(f"recipes.{name}.nearest_mean needs a memory, and {name} has none here.")
    taken = any(part.name == NearestMean.name for part in method.parts)
    if method.nearest_mean and (Traits(method).fits_heads or taken):
        raise InputError(f"{name} has a head of its own, so it cannot take nearest_mean.")


def with_their_parts(
    method: Method, optimizer: Optimizer, can_shift: bool, warps_help: bool
) -> Method:
    """Add the parts of the switches, and turn off augmentation that does not suit.

    `can_shift` is whether the inputs are pictures, which stay what they are when moved.
    `warps_help` is whether a RandAugment that keeps colours is to stay on.
    """

    def suited(part: Part) -> Part:
        if isinstance(part, SecondView) and not can_shift:
            return part.replace(resized_crop=0.0, flip=False)
        if isinstance(part, RandAugment) and not (can_shift and (warps_help or part.recolor)):
            return part.replace(operations=0)
        return part

    parts = [suited(part) for part in method.parts]
    if method.nearest_mean:
        parts.append(NearestMean())
    if method.serve_ema and isinstance(method.teacher, MeanTeacher) and not optimizer.transform:
        parts.append(StepLimit(momentum=optimizer.momentum))  # Stateless, so its name may repeat.
    return method.replace(parts=tuple(parts))
