"""The methods. These recipes are public; the parts that they are made of are not."""

from jaxcl.methods.recipes import (
    ar1,
    ar1_class_weight,
    ar1_undersample,
    er,
    er_class_weight,
    er_clip,
    er_ed,
    er_lwf,
    er_mt_ed,
    er_undersample,
    finetune,
    joint,
)

__all__ = [
    "ar1",
    "ar1_class_weight",
    "ar1_undersample",
    "er",
    "er_class_weight",
    "er_clip",
    "er_ed",
    "er_lwf",
    "er_mt_ed",
    "er_undersample",
    "finetune",
    "joint",
]
