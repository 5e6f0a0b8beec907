"""The default Learner's speed, beside its peers'.

They are river, scikit-learn and sentence-transformers.
It needs river, Banking77, and a table. For sentence-transformers, --peers names a Python with it.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxcl
from jaxcl.config import Data
from jaxcl.data import sources, texts
from jaxcl.models.pretrained import sentences
from jaxcl.models.sentences import DEFAULT
from jaxcl.utils import paths

_KNOWN = 2000  # Rows of the table that are learnt before the timing.
_TIMED = 640
_HALF_LIFE = 500
_LOADING = """
import sys, time, numpy, jaxcl
jaxcl.Learner
x, y = (numpy.load(f"{sys.argv[1]}/{name}.npy") for name in "xy")
began = time.perf_counter()
jaxcl.Learner.load(f"{sys.argv[1]}/learner").observe(x, y)
print(time.perf_counter() - began)
"""
_EMBEDDING = """
import json, sys, time, numpy, sentence_transformers
model = sentence_transformers.SentenceTransformer(sys.argv[1], device="cpu")
sentences, times = json.load(open(f"{sys.argv[2]}/sentences.json")), []
for size in 32, 32, 128:
    began = time.perf_counter()
    numpy.save(f"{sys.argv[2]}/theirs.npy", model.encode(sentences, batch_size=size))
    times.append(time.perf_counter() - began)
print(min(times))
"""


def run(table: str, peers: str | None, encoder: str | None) -> None:
    warnings.simplefilter("ignore")
    rows = sources.load(Data(source=table, trust="*")).train
    order = np.random.default_rng(0).permutation(len(rows.y))
    x, y = rows.x[:][order], rows.y[order]
    with tempfile.TemporaryDirectory() as folder:
        _on_a_table(x, y, Path(folder))
        _after_a_swap(x, y)
        _on_sentences(encoder or DEFAULT, peers, Path(folder))


def _seconds(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _printed(*command: object) -> float:
    return float(subprocess.check_output(list(map(str, command))).split()[-1])


def _on_a_table(x: np.ndarray, y: np.ndarray, folder: Path) -> None:
    from river.forest import ARFClassifier

    learner = jaxcl.Learner(x[:500], int(y.max()) + 1)
    learner.observe(x[:_KNOWN], y[:_KNOWN])
    forest = ARFClassifier(seed=0)
    records: Any = [dict(enumerate(row)) for row in x[: _KNOWN + _TIMED].tolist()]

    def with_river(rows: range) -> None:
        for row in rows:
            forest.predict_one(records[row])
            forest.learn_one(records[row], y[row])

    def with_jaxcl(size: int) -> None:
        for start in range(_KNOWN, _KNOWN + _TIMED, size):
            learner.predict(x[start : start + size])
            learner.observe(x[start : start + size], y[start : start + size])

    with_river(range(_KNOWN))
    theirs = 1000 * _seconds(with_river, range(_KNOWN, _KNOWN + _TIMED)) / _TIMED
    for size in 1, 32:
        ours = 1000 * _seconds(with_jaxcl, size) / _TIMED
        print(f"Predict and observe {size} rows: {size * ours:.2f} ms; river {size * theirs:.2f}")
    learner.save(folder / "learner")
    np.save(folder / "x.npy", x[:32])
    np.save(folder / "y.npy", y[:32])
    print(f"Load and first update: {_printed(sys.executable, '-c', _LOADING, folder):.2f} s")


def _after_a_swap(x: np.ndarray, y: np.ndarray) -> None:
    first, second = np.argsort(-np.bincount(y))[:2]
    swapped = np.where(y == first, second, np.where(y == second, first, y))
    test = np.flatnonzero(swapped != y)
    test = test[test >= 0.8 * len(y)]
    draws = np.random.default_rng(0).integers(int(0.8 * len(y)), size=(9, _HALF_LIFE))
    learner = jaxcl.Learner(x[:500], int(y.max()) + 1, half_life=_HALF_LIFE)
    learner.observe(x[draws[:6].ravel()], y[draws[:6].ravel()])
    found = [(learner.predict(x[test]) == y[test]).mean()]
    for rows in draws[6:]:
        learner.observe(x[rows], swapped[rows])
        found.append((learner.predict(x[test]) == swapped[test]).mean())
    print("Two labels, before a swap and after each half-life:", *(f"{a:.1%}" for a in found))


def _on_sentences(name: str, peers: str | None, folder: Path) -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import scale

    data = sources.load(Data(source="banking77"))
    train, test = (np.array(texts.from_rows(own.x[:])) for own in (data.train, data.test))
    y = data.train.y
    encoder = sentences.load(name, paths.data(None))
    ours = min(_seconds(encoder.embed, test) for _ in range(3))
    print(f"Embed {len(test):,} sentences: {ours:.2f} s")
    if peers:
        (folder / "sentences.json").write_text(json.dumps(test.tolist()))
        theirs = _printed(peers, "-c", _EMBEDDING, name, folder)
        error = np.abs(np.load(folder / "theirs.npy") - encoder.embed(list(test))).max()
        print(f"  sentence-transformers: {theirs:.2f} s, and differs by up to {error:.1e}")

    learner = jaxcl.Learner(train[:1], data.classes, encoder=name)
    times = [_seconds(learner.observe, train[y == c], y[y == c]) for c in range(data.classes)]
    print(f"Banking77, a class at a time: {(learner.predict(test) == data.test.y).mean():.2%}")
    features = encoder.features(list(train))
    regression = LogisticRegression(class_weight="balanced", max_iter=500)
    retraining = _seconds(regression.fit, scale(features), y)
    embedding = np.mean([_seconds(encoder.embed, train[y == c]) for c in range(10)])
    print(
        f"Add a class: {np.mean(times[-20:]):.2f} s. To embed it takes {embedding:.2f} s, and to "
        f"retrain a logistic regression on the stored embeddings {retraining:.2f} s more"
    )
