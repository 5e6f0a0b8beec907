"""jaxcl's side: twenty steps on real images, with each one's rows, loss and weights."""

import json
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcl
from jaxcl.core.state import Batch, Weights
from jaxcl.engine import replay
from jaxcl.prepare.sweep import Sweep
from jaxcl.serving import update

# Five tasks of four steps, the last of them short. Avalanche's networks mask no class.
_SHORT = {
    "data.train_per_class": 30,
    "evaluation.probe": "test",
    "stream.epochs": 1,
    "stream.batch_size": 16,
    "memory.size": 40,
    "model.mask_unseen": False,
    "optimizer.learning_rate": 0.03,
    "optimizer.weight_decay": 0.01,
}

_NAMES = {  # Each is applied in turn to jaxcl's name, to give Avalanche's.
    r"^first\.": "features.0.",
    r"^second\.": "features.3.0.",
    r"^blocks\.(\d)": lambda m: f"layer{int(m[1]) // 2 + 1}.{int(m[1]) % 2}",
    r"(stem|first)\.conv": "conv1",
    r"(stem|first)\.norm": "bn1",
    r"second\.conv": "conv2",
    r"second\.norm": "bn2",
    r"shortcut\.conv": "shortcut.0",
    r"shortcut\.norm": "shortcut.1",
    r"kernel$|scale$": "weight",
    r"(mean|var)(iance)?$": r"running_\1",
}


def in_pytorch(weights: Weights) -> dict[str, np.ndarray]:
    arrays = {}
    head = "linear" if "stem" in weights.params else "classifier"
    for path, array in jax.tree.leaves_with_path([weights.params, weights.statistics]):
        name = jax.tree_util.keystr(path[1:], simple=True, separator=".").replace("head", head)
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        arrays[name] = np.array(array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T)
    return arrays


def record(config: str, method: str, folder: Path) -> None:
    sweep = Sweep(jaxcl.load_config(config, _SHORT | {"methods": method, "seeds": "0"}))
    experiment = sweep.experiment(sweep.runs[0])
    run = experiment.spec
    plan = experiment.batch_plan(0)
    network = run.network
    train = plan.stream.dataset.train
    state = update.init(run, experiment.example, Weights({}, {}))

    def gather(index: np.ndarray, valid: np.ndarray) -> Any:
        return Batch(train.x[index], train.y[index].astype(np.int32), valid)  # type: ignore[arg-type]

    step = 0
    np.savez(folder / "weights-0.npz", **in_pytorch(state.student))  # type: ignore[arg-type]
    for task in range(plan.stream.tasks):
        batches = plan.batches(task)
        for batch in map(gather, batches.index, batches.valid):
            rows, _ = jax.device_get(jax.jit(replay.with_replay)(run, state, batch))
            state, info = update.step(run, state, batch, True)
            step += 1
            x = (rows.x[rows.valid] - np.array(network.mean)) / np.array(network.std)
            labels = {"y": rows.y[rows.valid], "replayed": rows.replayed[rows.valid], "task": task}
            np.savez(folder / f"step-{step}.npz", x=np.moveaxis(x, -1, 1), loss=info.loss, **labels)
            np.savez(folder / f"weights-{step}.npz", **in_pytorch(state.student))  # type: ignore[arg-type]
        state = update.end_task(run, state, gather(*plan.offered(task)))
    sgd = {name: float(getattr(run.optimizer, name)) for name in ("momentum", "weight_decay")}
    settings = {"network": sweep.config.model.name, "method": method, "steps": step}
    settings["sgd"] = sgd | {"lr": float(run.optimizer.learning_rate)}
    (folder / "settings.json").write_text(json.dumps(settings))
