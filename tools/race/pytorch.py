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

# Width, stages, blocks a stage, and the side of the last pooling.
_RESNETS = {"slim_resnet18": (20, 4, 2, 4), "resnet32": (16, 3, 5, 8)}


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


def _stages(width: int, stages: int, depth: int) -> list[nn.Module]:
    blocks: list[nn.Module] = [Block(width, 1) for _ in range(depth)]
    for stage in range(1, stages):
        blocks.append(Block(width * 2 ** (stage - 1), 2))
        blocks += [Block(width * 2**stage, 1) for _ in range(depth - 1)]
    return blocks


def network(plan: Plan, shape: tuple[int, ...]) -> tuple[nn.Module, nn.Module]:
    """Build the frozen layers and the trained ones. Random weights cost the same."""
    torch.manual_seed(0)
    if plan.network == "mlp":
        width = plan.width or 400
        frozen = 0
        layers = [nn.Flatten(), nn.Linear(math.prod(shape), width), nn.ReLU(True)]
        layers += [nn.Linear(width, width), nn.ReLU(True), nn.Linear(width, plan.classes)]
    elif plan.network == "resnet18":
        frozen = 1 + (plan.latent_layer or 0)
        layers = [nn.Sequential(_conv_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))]
        layers += _stages(64, stages=4, depth=2)
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, plan.classes, bias=False)]
    else:
        usual_width, stages, depth, pool = _RESNETS[plan.network]
        width = plan.width or usual_width
        frozen = 0
        shrunk = 2 ** (stages - 1)
        features = width * shrunk * math.prod(math.ceil(n / shrunk) // pool for n in shape[1:])
        layers = [_conv_norm(3, width, 3, 1), nn.ReLU(True), *_stages(width, stages, depth)]
        layers += [nn.AvgPool2d(pool), nn.Flatten(), nn.Linear(features, plan.classes)]
    lower = nn.Sequential(*layers[:frozen]).eval()
    upper = nn.Sequential(*layers[frozen:])
    assert sum(each.numel() for each in upper.parameters()) == plan.parameters
    return tuple(part.to(DEVICE, memory_format=torch.channels_last) for part in (lower, upper))


def optimiser(plan: Plan, model: nn.Module) -> torch.optim.SGD:
    settings = plan.learning_rate, plan.momentum
    return torch.optim.SGD(
        model.parameters(), *settings, weight_decay=plan.weight_decay, fused=True
    )


def tensors(folder: Path, plan: Plan) -> dict[str, Tensor]:
    """Inputs are normalised beforehand, and images lie channels-last."""
    data = np.load(folder / "data.npz")
    loaded = {}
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
    spare = copy.deepcopy(upper)
    new = set((data["index"] >= 0).sum(1).tolist())
    for rows in new:
        with torch.no_grad():
            x = lower(data["x"][:rows])
        total = plan.replayed + (0 if plan.latent_layer else rows)
        spare(x[torch.arange(total) % rows]).sum().backward()
    with torch.inference_mode():
        for rows in {block, *(n % block for n in plan.probe_rows)} - {0}:
            spare.eval()(lower(data["probe_x"][:rows]))


def has_bfloat16() -> bool:
    """Elsewhere PyTorch emulates it, many times slower than float32."""
    if DEVICE.type == "cuda":
        return bool(torch.cuda.is_bf16_supported())
    return any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))


def wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def device_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else None
