"""What a Learner's `max_drop` catches, and what it costs a clean stream.

The stream brings two classes at a time, in calls of 64 rows. Its three forms are:

    clean     as it is
    bursts    then all classes mixed, with three bursts of 256 rows whose labels are shifted by one
    slide     then all classes mixed, with ever more of the first class labelled as the second

Accuracy is that of `predict` on the test set, which the guard never sees. A fall is from the best
accuracy since the last class came. `rollback` rolls back each call that is held in the mixed part.
"""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxcl
from jaxcl.config import Config, Data, Evaluation, Model, Optimizer, Stream
from jaxcl.data import sources

CALL = 64
MIXED_CALLS = 40
TEST_ROWS = 3000
# The Learner's default, but narrow, and evaluated only where the guard looks: at a call's end.
CONFIG = Config(
    model=Model(width=64),
    stream=Stream(batch_size=32, epochs=5),
    optimizer=Optimizer(learning_rate=0.03),
    evaluation=Evaluation(every=0),
)
Rows = tuple[np.ndarray, np.ndarray]


class Streams(NamedTuple):
    probe: Rows
    clean: list[Rows]
    faulty: dict[str, list[Rows]]


def run(
    source: str,
    methods: Sequence[str],
    seeds: Sequence[int],
    max_drop: float,
    rows: int,
    probe_rows: int,
) -> None:
    data = sources.load(Data(source=source), None)
    train = (data.train.x[:], data.train.y)
    test = (data.test.x[:TEST_ROWS], data.test.y[:TEST_ROWS])
    for method in methods:
        for seed in seeds:
            streams = _streams(train, rows, probe_rows, seed)
            for drop in None, max_drop:
                learner = jaxcl.Learner(
                    streams.probe[0],
                    data.classes,
                    method,
                    CONFIG,
                    seed=seed,
                    probe=streams.probe,
                    max_drop=drop,
                )
                print(f"{method}, seed {seed}, max_drop={drop}")
                _measure(learner, streams, test, guarded=drop is not None)


def _measure(learner: jaxcl.Learner, streams: Streams, test: Rows, guarded: bool) -> None:
    seconds = []
    held = 0
    for call in streams.clean:
        start = time.process_time()
        held += not learner.observe(*call).published
        seconds.append(time.process_time() - start)
    print(
        f"  clean: ends at {_class_accuracy(learner, test).mean():.1%}, {held} of "
        f"{len(seconds)} calls held, {1000 * np.median(seconds):.0f} ms of CPU time a call",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        learner.save(saved := Path(folder, "learner.safetensors"))
        for name, calls in streams.faulty.items():
            for rolls_back in (False, True) if guarded and name == "bursts" else (False,):
                served, held = _follow(jaxcl.Learner.load(saved), calls, test, rolls_back)
                print(
                    f"  {name}{', rollback' if rolls_back else ''}: falls by "
                    f"{_largest_fall(served.mean(1)):.1f} points, a class by "
                    f"{_largest_fall(served):.1f}, ends at {served[-1].mean():.1%}, "
                    f"{held} of {len(calls)} calls held",
                    flush=True,
                )


def _follow(
    learner: jaxcl.Learner, calls: Sequence[Rows], test: Rows, rolls_back: bool
) -> tuple[np.ndarray, int]:
    """Return each served model's accuracies, [models, classes], and the calls held back."""
    served = [_class_accuracy(learner, test)]
    held = 0
    for call in calls:
        if learner.observe(*call).published:
            served.append(_class_accuracy(learner, test))
            continue
        held += 1
        if rolls_back:
            learner.rollback()
    return np.array(served), held


def _streams(train: Rows, rows: int, probe_rows: int, seed: int) -> Streams:
    (x, y) = train
    random = np.random.default_rng(seed)
    by_class = [random.permutation(np.flatnonzero(y == label)) for label in np.unique(y)]
    pieces = [np.split(each, [probe_rows, probe_rows + rows]) for each in by_class]
    probe, first, rest = zip(*pieces, strict=True)
    tasks = [random.permutation(np.concatenate(first[i : i + 2])) for i in range(0, len(first), 2)]
    clean = [task[i : i + CALL] for task in tasks for i in range(0, len(task), CALL)]
    mixed = random.choice(np.concatenate(rest), (MIXED_CALLS, CALL), replace=False)

    bursts = y[mixed]
    slide = y[mixed]
    for start in 6, 17, 28:
        bursts[start : start + 4] = (bursts[start : start + 4] + 1) % len(by_class)
    wrong = random.random(mixed.shape) < np.linspace(0, 1.5, MIXED_CALLS)[:, None]
    slide[wrong & (slide == 0)] = 1
    faulty = {"bursts": bursts, "slide": slide}
    return Streams(
        (x[np.concatenate(probe)], y[np.concatenate(probe)]),
        [(x[call], y[call]) for call in clean],
        {name: list(zip(x[mixed], labels, strict=True)) for name, labels in faulty.items()},
    )


def _class_accuracy(learner: jaxcl.Learner, test: Rows) -> np.ndarray:
    x, y = test
    return np.bincount(y, learner.predict(x) == y) / np.bincount(y)


def _largest_fall(accuracy: np.ndarray) -> float:
    """Find the largest fall, in points, below the best so far along the first axis."""
    return float(100 * (np.maximum.accumulate(accuracy) - accuracy).max())
