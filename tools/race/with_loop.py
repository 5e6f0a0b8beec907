"""The hand-written entry: replay in plain PyTorch, with no data loader and no wait within a task.

For `ar1` it has the same cached latents, layers and rows, but no renormalisation or CWR*.
"""

import functools
import itertools
import sys
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from tools.race import pytorch
from tools.race.plan import Plan, answer


def main(folder: Path, threads: int, block: int, bfloat16: int = 0, compiled: int = 0) -> None:
    torch.set_num_threads(threads)
    plan = Plan.read(folder)
    data = pytorch.tensors(folder, plan)
    lower, upper = pytorch.network(plan, data["x"].shape[1:])
    data = pytorch.with_latents(data, lower)
    with pytorch.autocast(bfloat16):
        pytorch.warm_up(plan, data, upper, block)
    if compiled:
        upper.compile(mode="reduce-overhead")  # CUDA graphs, on a GPU.
        _train(plan, data, upper, block, bfloat16)  # Every shape compiles here.
    answer(**_train(plan, data, upper, block, bfloat16))


def _train(
    plan: Plan, data: dict[str, Tensor], upper: Module, block: int, bfloat16: int
) -> dict[str, float | None]:
    x = data["x"]
    y = data["y"]
    steps = len(plan.probe_rows)
    batches, slots = ([row[row >= 0] for row in data[name]] for name in ("index", "slot"))
    correct = torch.zeros(steps, plan.classes, dtype=torch.long, device=x.device)
    stored = y[:0]
    began = 0.0

    autocast = functools.partial(pytorch.autocast, bfloat16)

    @torch.inference_mode()
    def evaluate(step: int) -> None:
        inputs, labels = (data[name][: plan.probe_rows[step]] for name in ("probe_x", "probe_y"))
        upper.eval()
        with autocast():
            predicted = torch.cat([upper(part).argmax(1) for part in inputs.split(block)])
        correct[step].index_add_(0, labels, (predicted == labels).long())
        upper.train()

    for start, end in itertools.pairwise([0, *plan.task_end]):
        optimiser = pytorch.optimiser(plan, upper)
        for step in range(start, min(end, steps)):
            rows = batches[step]
            if len(stored):
                drawn = torch.randperm(len(stored), device=x.device)[: plan.replayed]
                drawn = drawn[: len(slots[step])] if plan.latent_layer else drawn
                rows = torch.cat([rows, stored[drawn]])
            optimiser.zero_grad()
            with autocast():
                loss = torch.nn.functional.cross_entropy(upper(x[rows]), y[rows])
            loss.backward()
            optimiser.step()
            if plan.probe_rows[step]:
                evaluate(step)
        if end >= steps:
            break
        stored = _balanced(torch.cat([stored, *batches[start:end]]).unique(), y, plan.memory)
        if not start:
            pytorch.wait()
            began = time.perf_counter()
    last = max(step for step, rows in enumerate(plan.probe_rows) if rows)
    accuracy = correct[last].sum().item() / plan.probe_rows[last]
    return {
        "seconds": time.perf_counter() - began,
        "accuracy": None if plan.latent_layer else accuracy,  # Its frozen layers are random.
        "device_bytes": pytorch.device_bytes(),
    }


def _balanced(rows: Tensor, y: Tensor, capacity: int) -> Tensor:
    rows = rows[torch.randperm(len(rows), device=rows.device)]
    classes = y[rows].unique()
    return torch.cat([rows[y[rows] == c][: capacity // len(classes)] for c in classes])


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
