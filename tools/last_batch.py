"""How far the size of its last mini-batch moves a task-free run's test accuracy.

    python -m tools.last_batch WORKDIR PNG --sizes 128,14 --rounds 4

WORKDIR holds one finished run, and PNG is its data: train/CLASS/* and test/CLASS/*. The run goes
on with random training images of its last task, a mini-batch of each size in turn, and is scored on
the whole test set after each.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxcl


def labelled_files(folder: Path, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    paths = [path for name in names for path in sorted((folder / name).iterdir())]
    return np.array(paths), np.array([path.parent.name for path in paths])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sizes", required=True, help="of the mini-batches, with commas between")
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()

    learner, results = jaxcl.Learner.from_run(args.workdir), jaxcl.load(args.workdir)
    stream, names = results.config["stream"], learner.class_names
    if stream["class_order"] != "natural":
        parser.error("The last task's classes are known only with stream.class_order=natural.")
    x, y = labelled_files(args.data / "train", names[-(len(names) // stream["tasks"]) :])
    test_x, test_y = labelled_files(args.data / "test", names)

    def accuracy() -> float:
        return 100 * float(np.mean(learner.predict(list(test_x)) == test_y))

    print(f"As the run ended: {accuracy():.1f}", flush=True)
    generator = np.random.default_rng(0)
    for size in [int(size) for size in args.sizes.split(",")] * args.rounds:
        rows = generator.choice(len(y), size, replace=False)
        learner.observe(list(x[rows]), y[rows])
        print(f"After {size} new examples, at step {learner.step}: {accuracy():.1f}", flush=True)


if __name__ == "__main__":
    main()
