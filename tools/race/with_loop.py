"""The hand-written entry: replay in plain PyTorch, with no data loader and no wait within a task.

For `ar1` it has the same layers and rows, less the cost of renormalisation and of CWR*. As the
reference code does, it runs the frozen layers on each new row and each row of the probe.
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
    pytorch.warm_up(plan, data, lower, upper, block)
    if compiled:
        upper.compile(mode="reduce-overhead")  # CUDA graphs, on a GPU.
        _train(plan, data, lower, upper, block, bfloat16)  # Every shape compiles here.
    answer(**_train(plan, data, lower, upper, block, bfloat16))


def _train(
    plan: Plan, data: dict[str, Tensor], lower: Module, upper: Module, block: int, bfloat16: int
) -> dict[str, float | None]:
    x = data["x"]
    y = data["y"]
    steps = len(plan.probe_rows)
    batches, slots = ([row[row >= 0] for row in data[name]] for name in ("index", "slot"))
    correct = torch.zeros(steps, plan.classes, dtype=torch.long, device=x.device)
    stored = y[:0]
    stored_x = x[:0]
    began = 0.0

    autocast = functools.partial(torch.autocast, x.device.type, torch.bfloat16, bool(bfloat16))

    @torch.inference_mode()
    @autocast()
    def evaluate(step: int) -> None:
        inputs, labels = (data[name][: plan.probe_rows[step]] for name in ("probe_x", "probe_y"))
        upper.eval()
        predicted = torch.cat([upper(lower(part)).argmax(1) for part in inputs.split(block)])
        correct[step].index_add_(0, labels, (predicted == labels).long())
        upper.train()

    for start, end in itertools.pairwise([0, *plan.task_end]):
        optimiser = pytorch.optimiser(plan, upper)
        stored_y = y[stored]
        for step in range(start, min(end, steps)):
            with torch.no_grad(), autocast():
                inputs = lower(x[batches[step]])
                labels = y[batches[step]]
            if len(stored):
                drawn = torch.randperm(len(stored), device=x.device)[: plan.replayed]
                drawn = drawn[: len(slots[step])] if plan.latent_layer else drawn
                inputs = torch.cat([inputs, stored_x[drawn]])
                labels = torch.cat([labels, stored_y[drawn]])
            optimiser.zero_grad()
            with autocast():
                loss = torch.nn.functional.cross_entropy(upper(inputs), labels)
            loss.backward()
            optimiser.step()
            if plan.probe_rows[step]:
                evaluate(step)
        if end >= steps:
            break
        stored = _balanced(torch.cat([stored, *batches[start:end]]).unique(), y, plan.memory)
        with torch.no_grad(), autocast():
            stored_x = torch.cat([lower(part) for part in x[stored].split(block)])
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
