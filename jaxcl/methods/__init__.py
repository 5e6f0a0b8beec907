"""The built-in methods, and what a method of your own is made of. See `docs/extending.md`."""

from jaxcl.methods.arguments import Context, Forward, Setup, Terms, Update
from jaxcl.methods.base import Method, Part
from jaxcl.methods.parts.cross_entropy import CrossEntropy
from jaxcl.methods.recipes import (
    agem,
    ar1,
    ar1_class_weight,
    ar1_undersample,
    derpp,
    er,
    er_ace,
    er_class_weight,
    er_clip,
    er_ed,
    er_lwf,
    er_mt_ed,
    er_undersample,
    ewc,
    finetune,
    joint,
    mir,
    rar,
    stable,
)
from jaxcl.methods.teachers import MeanTeacher, Snapshot
from jaxcl.utils.pytree import static

__all__ = [
    "Context",
    "CrossEntropy",
    "Forward",
    "MeanTeacher",
    "Method",
    "Part",
    "Setup",
    "Snapshot",
    "Terms",
    "Update",
    "agem",
    "ar1",
    "ar1_class_weight",
    "ar1_undersample",
    "derpp",
    "er",
    "er_ace",
    "er_class_weight",
    "er_clip",
    "er_ed",
    "er_lwf",
    "er_mt_ed",
    "er_undersample",
    "ewc",
    "finetune",
    "joint",
    "mir",
    "rar",
    "stable",
    "static",
]
