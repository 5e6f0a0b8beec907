"""The methods. These recipes are public; the parts that they are made of are not."""

from jaxcl.methods.recipes import er, er_clip, er_ed, er_lwf, er_mt_ed, finetune

__all__ = ["er", "er_clip", "er_ed", "er_lwf", "er_mt_ed", "finetune"]
