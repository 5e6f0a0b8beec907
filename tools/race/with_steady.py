"""The hand-written entry for `steady`: its shifts, Muon, weight average and fitted head in PyTorch.

Kernels of one shape are orthogonalised as one batch, and each update is one call for all tensors.
"""

import collections
import copy
import functools
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from tools.race import pytorch
from tools.race.plan import Plan, answer


def augmented(padded: Tensor, rows: Tensor, padding: int) -> Tensor:
    """Shift and mirror `padded[rows]`, which has channels last, in one gather."""
    side = padded.shape[1] - 2 * padding
    draw = functools.partial(torch.randint, size=(len(rows), 1), device=rows.device)
    pixels = torch.arange(side, device=rows.device)
    down = draw(2 * padding + 1) + pixels
    across = draw(2 * padding + 1) + torch.where(draw(2) > 0, pixels, pixels.flip(0))
    return padded[rows[:, None, None], down[:, :, None], across[:, None]].permute(0, 3, 1, 2)


def orthogonalised(x: Tensor) -> Tensor:
    """Iterate as `jaxcl.core.optimizer` does, on `x[kernels, outputs, inputs]`."""
    if x.shape[1] > x.shape[2]:
        return orthogonalised(x.mT).mT
    gram = x @ x.mT
    identity = torch.eye(x.shape[1], device=x.device)
    scale = 1 / (gram.diagonal(0, 1, 2).sum(1).sqrt()[:, None, None] + 1e-8)
    gram *= scale**2
    product = identity * scale
    for turn in range(4):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315).add_(3.4445 * identity)
        product = factor @ product
        if turn < 3:
            gram = factor @ gram @ factor
    return product @ x


class Muon:
    """Muon for the hidden convolutions, and Adam for the rest."""

    def __init__(self, model: nn.Module, rate: float):
        self._rate = rate
        self._kernels: dict[torch.Size, list[Tensor]] = collections.defaultdict(list)
        others: list[Tensor] = []
        for each in model.parameters():
            hidden = each.ndim == 4 and each.shape[1] > 4
            (self._kernels[each.shape] if hidden else others).append(each)
        self._momenta = dict.fromkeys(self._kernels, 0.0)
        self._adam = torch.optim.Adam(others, rate / 10, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        self._adam.step()
        for shape, kernels in self._kernels.items():
            gradients = torch.stack([_as_matrix(each.grad) for each in kernels])
            self._momenta[shape] = torch.add(gradients, self._momenta[shape], alpha=0.9)
            updates = orthogonalised(gradients.add_(self._momenta[shape], alpha=0.9))
            torch._foreach_mul_(kernels, 1 - 0.02 * self._rate)
            torch._foreach_sub_(list(map(_as_matrix, kernels)), list(updates), alpha=self._rate)


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)


def _least_rate(step: int) -> float:
    """Keep a moving average within 11% of the steps so far."""
    return 1 / (1 + 0.11 * (step + 1))


class Discriminant:
    """The head of `jaxcl.methods.Discriminant`."""

    def __init__(self, classes: int, features: int):
        self._means = torch.zeros(classes, features, device=pytorch.DEVICE)
        self._counts = torch.zeros(classes, device=pytorch.DEVICE)
        self._covariance = torch.zeros(features, features, device=pytorch.DEVICE)

    def add(self, f: Tensor, y: Tensor, new_rows: int, step: int) -> None:
        used = functional.one_hot(y, len(self._counts)).float()
        used[:new_rows] *= ~used[new_rows:].any(0)
        earlier = self._counts.clamp(max=45)
        self._counts = earlier + used.sum(0)
        sums = torch.addmm(earlier[:, None] * self._means, used.T, f)
        self._means = sums / self._counts.clamp(min=1)[:, None]
        residuals = f - self._means[y]
        rate = max(0.005, _least_rate(step))
        self._covariance.addmm_(residuals.T, residuals, beta=1 - rate, alpha=rate / len(f))

    def predict(self, f: Tensor) -> Tensor:
        present = self._counts > 0
        centre = self._means.sum(0) / present.sum()
        d = (self._means - centre).T
        sigma = 0.8 * self._covariance
        sigma.diagonal().add_(0.2 * self._covariance.trace() / len(sigma) + 1e-12)
        w = torch.cholesky_solve(d, torch.linalg.cholesky_ex(sigma).L)
        scores = (f - centre) @ w * ((d * w).sum(0) + 1e-12).rsqrt()
        return scores.masked_fill_(~present, -torch.inf).argmax(1)


def main(folder: Path, threads: int, block: int, bfloat16: int = 0, compiled: int = 0) -> None:
    torch.set_num_threads(threads)
    plan = Plan.read(folder)
    data = pytorch.tensors(folder, plan)
    _, student = pytorch.network(plan, data["x"].shape[1:])
    with pytorch.autocast(bfloat16):
        pytorch.warm_up(plan, data, student, block)
    average = copy.deepcopy(student).eval()
    encoder = average[:-1]
    train = functools.partial(_train, plan, data, student, average, encoder, block, bfloat16)
    if compiled:
        for module in student, encoder:
            module.compile(mode="reduce-overhead")  # CUDA graphs, on a GPU.
        train()  # Every shape compiles here.
    answer(**train())


def _train(
    plan: Plan,
    data: dict[str, Tensor],
    student: nn.Sequential,
    average: nn.Module,
    encoder: nn.Module,
    block: int,
    bfloat16: int,
) -> dict[str, float | None]:
    moving, moved = (
        [each for each in model.state_dict().values() if each.is_floating_point()]
        for model in (student, average)
    )
    muon = Muon(student, plan.learning_rate)
    head = Discriminant(plan.classes, student[-1].in_features)
    autocast = functools.partial(pytorch.autocast, bfloat16)

    def features(x: Tensor) -> Tensor:
        with autocast():
            return functional.normalize(torch.cat([*map(encoder, x.split(block))]).float())

    y = data["y"]
    padded = functional.pad(data["x"].permute(0, 2, 3, 1), [0, 0, *[plan.crop_padding] * 4])
    batches = [row[row >= 0] for row in data["index"]]
    stored = y[:0]
    seen = torch.zeros(plan.classes, dtype=torch.bool, device=y.device)
    hits = seen[:0]
    for step, probed in enumerate(plan.probe_rows):
        if step == plan.timed.start:
            pytorch.wait()
            began = time.perf_counter()
        new = batches[step]
        drawn = torch.randperm(len(stored), device=y.device)[: plan.replayed]
        rows = torch.cat([new, stored[drawn]])
        x = augmented(padded, rows, plan.crop_padding)
        labels = y[rows]
        seen[labels] = True
        student.zero_grad()
        with autocast():
            log_p = student(x).float().masked_fill(~seen, -1e30).log_softmax(1)
        even = -(log_p * seen).sum() / (seen.sum() * len(x))
        torch.lerp(functional.nll_loss(log_p, labels), even, 0.3).backward()
        muon.step()
        with torch.inference_mode():
            head.add(features(x), labels, len(new), step)
            torch._foreach_lerp_(moved, moving, max(0.002, _least_rate(step)))
            if probed:
                hits = head.predict(features(data["probe_x"][:probed])) == data["probe_y"][:probed]
        if (step + 1) % plan.epochs == 0:  # The race ends before the memory is full.
            stored = torch.cat([stored, new])
    accuracy = hits.float().mean().item()
    assert len(stored) <= plan.memory
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "accuracy": accuracy, "device_bytes": pytorch.device_bytes()}


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
