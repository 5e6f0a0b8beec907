"""The parts that a method's switches stand for."""

from jaxcl.core.optimizer import Optimizer
from jaxcl.errors import InputError
from jaxcl.methods import MeanTeacher, Method, NearestMean, RandAugment, SecondView, StepLimit
from jaxcl.methods.traits import traits_of


class _ServedTeachersLimit(StepLimit):
    name = "_step_limit"  # No part of the user's has this name.


def check(name: str, method: Method, memory_size: int) -> None:
    if method.nearest_mean and not (method.replay and memory_size):
        raise InputError(f"recipes.{name}.nearest_mean needs a memory, and {name} has none here.")
    taken = any(part.name == NearestMean.name for part in method.parts)
    if method.nearest_mean and (traits_of(method).fits_heads or taken):
        raise InputError(f"{name} has a head of its own, so it cannot take nearest_mean.")


def with_their_parts(
    method: Method, optimizer: Optimizer, can_shift: bool, warps_help: bool
) -> Method:
    """Add the parts of the switches, and turn off augmentation that does not suit.

    `can_shift` is whether the inputs are pictures, which stay what they are when moved.
    `warps_help` is whether a RandAugment that keeps colours is to stay on.
    """
    parts = [*method.parts, NearestMean()] if method.nearest_mean else list(method.parts)
    if not can_shift:
        still = {"resized_crop": 0.0, "flip": False}
        parts = [p.replace(**still) if isinstance(p, SecondView) else p for p in parts]
        parts = [p.replace(operations=0) if isinstance(p, RandAugment) else p for p in parts]
    if not warps_help:
        parts = [
            p.replace(operations=0) if isinstance(p, RandAugment) and not p.recolor else p
            for p in parts
        ]
    if method.serve_ema and isinstance(method.teacher, MeanTeacher) and not optimizer.transform:
        parts.append(_ServedTeachersLimit(momentum=optimizer.momentum))
    return method.replace(parts=tuple(parts))
