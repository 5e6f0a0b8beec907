"""The peers' best threads and evaluation block, the machine's rate, and the work's arithmetic."""

import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from tools.race import pytorch
from tools.race.plan import Plan, answer


def best_seconds(call: Callable[[], object], budget: float = 0.3) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        began = time.perf_counter()
        call()
        pytorch.wait()
        times.append(time.perf_counter() - began)
    return min(times)


@torch.inference_mode()
def main(folder: Path) -> None:
    plan = Plan.read(folder)
    data = pytorch.tensors(folder, plan)
    square = torch.rand(2048, 2048, device=pytorch.DEVICE)
    lower, upper = (part.eval() for part in pytorch.network(plan, data["x"].shape[1:]))
    x = pytorch.with_latents(data | {"x": data["x"][:1]}, lower)["probe_x"]
    rate = 2 * len(square) ** 3 / best_seconds(lambda: square @ square, 2)

    cores = torch.get_num_threads()

    def row_seconds(choice: tuple[int, int]) -> float:
        threads, block = choice
        torch.set_num_threads(threads)
        return best_seconds(lambda: upper(x[:block])) / len(x[:block])

    blocks = [n for n in (25, 50, 125, 250, 500, 1000, 3000) if n < 2 * len(x)] or [len(x)]
    threads, block = min(
        itertools.product({1} if plan.seeds > 1 else {1, cores}, blocks), key=row_seconds
    )
    at_once = cores // threads if plan.seeds > 1 and pytorch.DEVICE.type == "cpu" else 1
    with FlopCounterMode(display=False) as counter:
        upper(x[:1])
    # A backward pass is two forward ones.
    # Products with padding count, though jaxcl skips them on a backbone's small maps.
    rows = ((data["index"] >= 0) | (data["slot"] >= 0)).sum(1)[plan.timed].sum().item()
    rows += 0 if plan.latent_layer else len(plan.timed) * plan.replayed
    passes = 3 * rows + sum(plan.probe_rows[plan.timed.start :])
    answer(
        at_once=at_once,
        threads=threads,
        block=block,
        floor=passes * counter.get_total_flops() / rate,
        rate=rate,
        bfloat16=pytorch.has_bfloat16(),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
