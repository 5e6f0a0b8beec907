"""What `evaluation.dense_steps` saves and misses, beside evaluating every step and only task ends.

python -m tools.schedule_cost split_mnist 60
"""

import argparse

import numpy as np

from jaxcl.utils import machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("dense_steps", type=int)
    parser.add_argument("--methods", default="er,er_ed")
    parser.add_argument("--seeds", default="0-2")
    args = parser.parse_args()
    machine.as_devices()
    from tools import stopwatch

    for method in args.methods.split(","):
        base = {"methods": method, "seeds": args.seeds, "evaluation.test_every": 0}
        base["evaluation.every"] = 1
        sparser = {"evaluation.dense_steps": args.dense_steps}
        changes = base, sparser, {"evaluation.every": 0}
        runs = exact, sparse, ends = [stopwatch.run(args.config, base | own) for own in changes]
        counts = [len(run.results.trace(seed=run.results.rows[0]["seed"]).step) for run in runs]
        saved = (exact.seconds - sparse.seconds) / (exact.seconds - ends.seconds)
        print(f"{method}: evaluations {counts}, seconds {[round(run.seconds) for run in runs]}")
        print(f"  of the evaluations' time {saved:.0%} is saved, of their number", end=" ")
        print(f"{(counts[0] - counts[1]) / (counts[0] - counts[2]):.0%}")
        for metric in "min_acc", "wc_acc":
            a, b = (100 * np.array([row[metric] for row in run.results.rows]) for run in runs[:2])
            print(f"  {metric}: {a.mean():.1f} and {b.mean():.1f}, by seed {np.round(b - a, 1)}")
        print(flush=True)


if __name__ == "__main__":
    main()
