"""What ten times the memory, and ten times the steps, cost `er`. The settings take turns.

python -m tools.growth split_mnist:small --memory 1000 --epochs 1
"""

import argparse
import statistics
from typing import Any

import jaxcl
from jaxcl import planning
from jaxcl.sweep import Sweep
from tools import stopwatch


def planned_bytes(config: str, overrides: dict[str, Any]) -> int:
    """With the programs' scratch space, by the compiler's analysis."""
    sweep = Sweep(jaxcl.load_config(config, overrides))
    (group,) = planning.groups(sweep, sweep.runs)
    return planning.fit(group, 1, planning.device_bytes(None))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--memory", type=int, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    base = {"methods": "er", "seeds": "0", "memory.size": args.memory, "stream.epochs": args.epochs}
    base["evaluation.test_every"] = 0
    settings = {
        "as given": base,
        "10 × the memory": base | {"memory.size": 10 * args.memory},
        "10 × the steps": base | {"stream.epochs": 10 * args.epochs},
    }
    seconds: dict[str, list[float]] = {name: [] for name in settings}
    sizes = {}
    for _ in range(args.repeats):
        for name, overrides in settings.items():
            timed = stopwatch.run(args.config, overrides)
            steps = len(timed.results.trace().loss)
            seconds[name].append(timed.seconds / steps)
            sizes[name] = steps, timed.held_bytes
    for name, own in seconds.items():
        median, (steps, held) = statistics.median(own), sizes[name]
        planned = planned_bytes(args.config, settings[name])
        print(
            f"{name}: {steps} steps of {1000 * median:.3g} ms ({1000 * min(own):.3g} to "
            f"{1000 * max(own):.3g}), {median / statistics.median(seconds['as given']):.2f} times; "
            f"{held / 1e6:.2f} MB held, {planned / 1e6:.2f} planned"
        )


if __name__ == "__main__":
    main()
