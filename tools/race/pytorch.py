"""What the peers share: jaxcl's networks in PyTorch, and the data as tensors on the device."""

import copy
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tools.race.plan import Plan

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False  # jaxcl's default is float32 on every device.


def _conv_norm(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, stride: int):
        super().__init__()
        self.first = _conv_norm(inputs, inputs * stride, 3, stride)
        self.second = _conv_norm(inputs * stride, inputs * stride, 3, 1)
        self.shortcut = _conv_norm(inputs, 2 * inputs, 1, 2) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def network(plan: Plan, shape: tuple[int, ...]) -> tuple[nn.Module, nn.Module]:
    """The frozen layers and the trained ones. Their weights are random, which costs the same."""
    torch.manual_seed(0)
    if plan.network == "mlp":
        width, frozen = plan.width or 400, 0
        layers = [nn.Flatten(), nn.Linear(math.prod(shape), width), nn.ReLU(True)]
        layers += [nn.Linear(width, width), nn.ReLU(True), nn.Linear(width, plan.classes)]
    else:
        slim = plan.network == "slim_resnet18"
        width, frozen = (plan.width or 20, 0) if slim else (64, 1 + (plan.latent_layer or 0))
        stem = _conv_norm(3, width, 3, 1) if slim else _conv_norm(3, width, 7, 2)
        layers = [nn.Sequential(stem, nn.ReLU(True), *[nn.MaxPool2d(3, 2, 1)] * (not slim))]
        for stride in 1, 1, 2, 1, 2, 1, 2, 1:
            layers.append(Block(width, stride))
            width *= stride
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, plan.classes, bias=slim)]
    lower, upper = nn.Sequential(*layers[:frozen]).eval(), nn.Sequential(*layers[frozen:])
    assert sum(each.numel() for each in upper.parameters()) == plan.parameters
    return tuple(part.to(DEVICE, memory_format=torch.channels_last) for part in (lower, upper))


def optimiser(plan: Plan, model: nn.Module) -> torch.optim.SGD:
    settings = plan.learning_rate, plan.momentum
    return torch.optim.SGD(
        model.parameters(), *settings, weight_decay=plan.weight_decay, fused=True
    )


def tensors(folder: Path, plan: Plan) -> dict[str, Tensor]:
    """Inputs are normalised beforehand, and images lie channels-last."""
    data, loaded = np.load(folder / "data.npz"), {}
    arrays = {"x": data["x_train"], "y": data["y_train"], **np.load(folder / "tables.npz")}
    for name, array in arrays.items():
        if name in ("x", "probe_x"):
            x = torch.from_numpy((array - np.array(plan.mean, "f4")) / np.array(plan.std, "f4"))
            loaded[name] = (x.permute(0, 3, 1, 2) if x.ndim == 4 else x).float().to(DEVICE)
        else:
            loaded[name] = torch.from_numpy(array).long().to(DEVICE)
    return loaded


def warm_up(
    plan: Plan, data: dict[str, Tensor], lower: nn.Module, upper: nn.Module, block: int
) -> None:
    """cuDNN tunes itself to each new shape, which like compilation is no part of steady time."""
    if DEVICE.type != "cuda":
        return
    spare, new = copy.deepcopy(upper), set((data["index"] >= 0).sum(1).tolist())
    for rows in new:
        with torch.no_grad():
            x = lower(data["x"][:rows])
        total = plan.replayed + rows * (not plan.latent_layer)
        spare(x[torch.arange(total) % rows]).sum().backward()
    with torch.inference_mode():
        for rows in {block, *(n % block for n in plan.probe_rows)} - {0}:
            spare.eval()(lower(data["probe_x"][:rows]))


def wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def device_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else None
