"""What the peers share: jaxcl's networks in PyTorch, and the data as tensors on the device."""

import copy
import math
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tools.race.plan import Plan

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.benchmark = True
torch.backends.cuda.matmul.allow_tf32 = True  # As cuDNN's default, and jaxcl's.

# Width, stages, blocks a stage, and the side of the last pooling.
_RESNETS = {
    "slim_resnet18": (20, 4, 2, 4),
    "full_resnet18": (64, 4, 2, 4),
    "resnet32": (16, 3, 5, 8),
}


def _conv_norm(inputs: int, outputs: int, size: int, stride: int, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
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


def mobilenet() -> list[nn.Module]:
    """Build the 27 layers of MobileNetV1, with the ReLU6 of timm's."""
    layers = [_conv_norm(3, 32, 3, 2)]
    width = 32
    for pair in range(13):
        stride = 2 if pair in (1, 3, 5, 11) else 1
        outputs = width * (2 if pair == 0 else stride)
        layers += [_conv_norm(width, width, 3, stride, width), _conv_norm(width, outputs, 1, 1)]
        width = outputs
    return [layer.append(nn.ReLU6(True)) for layer in layers]


def folded(frozen: nn.Module) -> nn.Module:
    """Fold each normalisation of layers in inference into the convolution before it."""
    for layer in list(frozen.modules()):
        if isinstance(layer, nn.Sequential) and len(layer) > 1 and type(layer[0]) is nn.Conv2d:
            layer[0] = nn.utils.fuse_conv_bn_eval(layer[0], layer.pop(1))
    return frozen.to(DEVICE, memory_format=torch.channels_last)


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
    elif plan.network == "mobilenet_v1":
        frozen = 1 + (plan.latent_layer or 0)
        layers = [*mobilenet(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        layers.append(nn.Linear(1024, plan.classes, bias=False))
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
    return folded(lower), upper.to(DEVICE, memory_format=torch.channels_last)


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


@torch.no_grad()
def with_latents(data: dict[str, Tensor], lower: nn.Sequential) -> dict[str, Tensor]:
    """Put all inputs through any frozen layers once, as jaxcl does."""
    names = ("x", "probe_x") if len(lower) else ()
    rows = 256 if DEVICE.type == "cuda" else 16
    return data | {name: torch.cat([*map(lower, data[name].split(rows))]) for name in names}


def warm_up(plan: Plan, data: dict[str, Tensor], upper: nn.Module, block: int) -> None:
    """cuDNN tunes itself to each new shape, which like compilation is no part of steady time."""
    if DEVICE.type != "cuda":
        return
    spare = copy.deepcopy(upper)
    for rows in set((data["index"] >= 0).sum(1).tolist()):
        total = plan.replayed + (0 if plan.latent_layer else rows)
        spare(data["x"][torch.arange(total) % rows]).sum().backward()
    with torch.inference_mode():
        for rows in {block, *(n % block for n in plan.probe_rows)} - {0}:
            spare.eval()(data["probe_x"][:rows])


def autocast(bfloat16: int) -> AbstractContextManager[Any]:
    return torch.autocast(DEVICE.type, torch.bfloat16, bool(bfloat16))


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
