"""Check jaxcl against Avalanche, step by step and from end to end. It exits 1 where they differ.

python3 -m venv ../peers && ../peers/bin/pip install torch torchvision avalanche-lib
python -m tools.agreement --peers ../peers/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import jaxcl
from jaxcl.data import sources
from tools.agreement.record import record

CASES = [("split_mnist", "er"), ("cifar10", "er"), ("split_mnist", "er_lwf")]
CASES += [("split_mnist", "er_ace")]
# Both are relative. Rounding can move a ReLU's input across zero, which changes a gradient by far
# more than it does the loss.
LIMITS = {"loss": 1e-5, "update": 0.02}
CONTROL = 1.05  # With its rate times this, Avalanche must be found to differ.

ONLINE = {
    "methods": "er",
    "seeds": "0-4",
    "stream.epochs": 1,
    "stream.batch_size": 10,
    "optimizer.learning_rate": 0.1,
    "optimizer.momentum": 0,
    "model.mask_unseen": False,
    "evaluation.probe": "test",  # So that all rows are trained on. Nothing is tuned.
    "evaluation.every": 0,
}


def peer(python: str, module: str, *arguments: object) -> dict[str, Any]:
    command = [python, "-m", f"tools.agreement.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{' '.join(command)} failed.")
    return json.loads(done.stdout.splitlines()[-1])


def step_by_step(python: str, config: str, method: str, folder: Path) -> bool:
    record(config, method, folder)
    worst, control = (peer(python, "lockstep", folder, factor) for factor in (1, CONTROL))
    agrees = all(worst[name] <= limit for name, limit in LIMITS.items())
    print(
        f"{config}, {method}, the worst of {worst['steps']} steps: loss {worst['loss']:.1e}, "
        f"update {worst['update']:.1e} (median {worst['usual']:.1e}), "
        f"weight {worst['weights']:.1e}. The control's update: {control['update']:.1e}",
        flush=True,
    )
    return agrees and control["update"] > LIMITS["update"]


def end_to_end(python: str, folder: Path) -> bool:
    config = jaxcl.load_config("split_mnist:online", ONLINE)
    results = jaxcl.run(config, folder / "work", progress=False, report=False)
    data = sources.load(config.data, None, False)
    file = folder / "mnist.npz"
    train = data.train
    test = data.test
    np.savez(file, x_train=train.x[:], y_train=train.y, x_test=test.x[:], y_test=test.y)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        answers = list(pool.map(lambda seed: peer(python, "online", file, seed), config.seeds))
    ours, theirs = (
        100 * np.array([row["acc"] for row in rows]) for rows in (results.rows, answers)
    )
    for name, accuracies in ("jaxcl", ours), ("Avalanche", theirs):
        summary = f"{accuracies.mean():.1f} ± {accuracies.std(ddof=1):.1f}"
        print(f"Online Split-MNIST, {name}: {summary}", accuracies.round(1))
    return abs(ours.mean() - theirs.mean()) <= max(ours.std(ddof=1), theirs.std(ddof=1))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", required=True, metavar="PYTHON", help="with avalanche-lib")
    parser.add_argument("--only", choices=("steps", "online"))
    args = parser.parse_args()
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "online":
            passed += [step_by_step(args.peers, *case, Path(folder)) for case in CASES]
        if args.only != "steps":
            passed.append(end_to_end(args.peers, Path(folder)))
    print("They agree." if all(passed) else "They DIFFER.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
