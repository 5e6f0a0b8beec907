"""The built-in networks, to give to `model.network` or to wrap in a module of your own."""

from jaxcl.models.mlp import MLP, Linear
from jaxcl.models.resnet import full_resnet18, resnet32, slim_resnet18

__all__ = ["MLP", "Linear", "full_resnet18", "resnet32", "slim_resnet18"]
