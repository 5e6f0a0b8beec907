"""Time and memory of recording made-up predictions with `jaxcl.Monitor`.

The time is by the clock, and includes all writing. The peak is this whole process's, which also
closes the run, and then takes it up again from its middle.
"""

import itertools
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxcl
from tools.benchmark.processes import peak_bytes

POOL = 16  # Different predictions. A trace of so few compresses better than a real one.


def made_up(kind: str, rows: int, classes: int) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Make the probe's labels, predictions of which about half are right, and the classes."""
    random = np.random.default_rng(0)
    y = np.arange(rows) % classes
    names = np.array([f"class {i}" if kind == "names" else i for i in range(classes)])
    pool = []
    for _ in range(POOL):
        logits = random.random((rows, classes), np.float32)
        logits[np.arange(rows), y] += random.random(rows) < 0.5
        pool.append(logits if kind == "logits" else names[logits.argmax(1)])
    return names[y], pool, names


def run(steps: int, rows: int, classes: int, tasks: int, predictions: str) -> None:
    labels, pool, names = made_up(predictions, rows, classes)
    coming = itertools.cycle(pool)
    seconds = []
    each = steps // tasks
    with tempfile.TemporaryDirectory() as folder:
        monitor = jaxcl.Monitor(folder, labels)
        for task in np.array_split(names, tasks):
            began = time.perf_counter()
            monitor.start_task(task)
            for _ in range(each):
                monitor.record(next(coming), loss=1.0)
            monitor.end_task(labels, pool[0])
            seconds.append(time.perf_counter() - began)
        began = time.perf_counter()
        monitor.close()
        closing = time.perf_counter() - began
        stored = sum(file.stat().st_size for file in Path(folder).rglob("*.npz"))
        jaxcl.Monitor(folder, labels, resume_at=monitor.step // 2).close(finished=False)
    mean, first, last = (1000 * s / each for s in (np.mean(seconds), seconds[0], seconds[-1]))
    peak = peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    print(
        f"{monitor.step:,} steps of {mean:.3f} ms ({first:.3f} in the first task, {last:.3f} in "
        f"the last); closing {closing:.1f} s; {peak / 1e6:.0f} MB at the peak, "
        f"{stored / 1e6:.0f} MB stored"
    )
