"""Avalanche's side: its networks, losses and training loop, in float64, on the recorded rows.

Each step starts from jaxcl's weights, since training amplifies rounding. The momentum and the
teacher are Avalanche's own throughout.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.models import SimpleMLP, SlimResNet18
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, LwFPlugin
from avalanche.training.regularization import ACECriterion
from torch import Tensor

from tools.race.plan import answer
from tools.race.with_avalanche import dataset


def _load(file: Path) -> dict[str, Tensor]:
    tensors = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    return {name: a.double() if a.is_floating_point() else a for name, a in tensors.items()}


class Lockstep(Naive):
    def __init__(self, folder: Path, rate_factor: float):
        settings = json.loads((folder / "settings.json").read_text())
        self.folder = folder
        self.method = settings["method"]
        self.steps = [_load(folder / f"step-{i + 1}.npz") for i in range(settings["steps"])]
        self.errors: dict[str, list[float]] = {"loss": [], "weights": [], "update": []}
        mlp = settings["network"] == "mlp"
        model = (SimpleMLP(10, 784, 400, 2, 0) if mlp else SlimResNet18(10)).double()
        sgd = settings["sgd"] | {"lr": settings["sgd"]["lr"] * rate_factor}
        super().__init__(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), **sgd),
            criterion=torch.nn.CrossEntropyLoss(),
            plugins=[LwFPlugin(alpha=1, temperature=2)] if self.method == "er_lwf" else [],
            evaluator=EvaluationPlugin(loggers=[]),
        )

    def of_task(self, task: int) -> list[dict[str, Tensor]]:
        return [step for step in self.steps if step["task"] == task]

    def make_train_dataloader(self, **_: Any) -> None:
        self.dataloader = [
            (step["x"].contiguous(), step["y"].long(), torch.zeros_like(step["y"]))
            for step in self.of_task(self.experience.current_experience)
        ]

    def criterion(self) -> Tensor:
        if self.method != "er_ace":
            return super().criterion()
        z = self.mb_output
        y = self.mb_y
        old = self.steps[self.clock.train_iterations]["replayed"]
        if not old.any():  # ACECriterion needs a memory. Of two classes, the first step has both.
            return torch.nn.functional.cross_entropy(z[:, y.unique()], y)
        return ACECriterion()(z[~old], y[~old], z[old], y[old])

    def _before_training_iteration(self, **kwargs: Any) -> None:
        self.before = _load(self.folder / f"weights-{self.clock.train_iterations}.npz")
        counters = {k: v for k, v in self.model.state_dict().items() if "num_batches" in k}
        self.model.load_state_dict(self.before | counters)
        super()._before_training_iteration(**kwargs)

    def _after_update(self, **kwargs: Any) -> None:
        step = self.clock.train_iterations
        weights = self.model.state_dict()
        theirs = _load(self.folder / f"weights-{step + 1}.npz")
        loss = self.loss.item() + self._teacher_entropy()
        self.errors["loss"].append(abs(self.steps[step]["loss"].item() / loss - 1))
        self.errors["weights"].append(
            max((weights[k] - theirs[k]).abs().max().item() for k in theirs)
        )
        # By tensor, or the largest would hide the rest.
        shares = (
            (weights[k] - theirs[k]).norm() / (weights[k] - self.before[k]).norm() for k in theirs
        )
        self.errors["update"].append(max(shares).item())
        super()._after_update(**kwargs)

    def _teacher_entropy(self) -> float:
        """Avalanche reports LwF as a KL divergence, and jaxcl as a cross-entropy."""
        lwf = next((each.lwf for each in self.plugins if isinstance(each, LwFPlugin)), None)
        if lwf is None or lwf.prev_model is None:
            return 0.0
        logits = lwf.prev_model(self.mb_x)[:, list(lwf.prev_classes_by_task[0])] / lwf.temperature
        return torch.special.entr(logits.softmax(1)).sum(1).mean().item()


def main(folder: Path, rate_factor: float) -> None:
    strategy = Lockstep(folder, rate_factor)
    tasks = []
    for task in range(1 + int(strategy.steps[-1]["task"])):
        new = (torch.cat([s[a][~s["replayed"]] for s in strategy.of_task(task)]) for a in "xy")
        tasks.append(dataset(*new))
    for experience in benchmark_from_datasets(train=tasks).train_stream:
        strategy.train(experience, reset_optimizer_state=True)
    worst = {name: float(np.max(errors)) for name, errors in strategy.errors.items()}
    updates = strategy.errors["update"]
    answer(steps=len(updates), usual=float(np.median(updates)), **worst)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
