"""The default Learner's accuracy, beside its rivals'.

They are `ranpac`, and a logistic regression that is retrained on everything.
Each source is anything that data.source takes, and is learnt a class at a time, in three forms:

    all     every training row
    tail    the classes shrink evenly on a log scale, to a fiftieth of their rows or to 3
    five    half of the classes have five rows

The figure is the mean accuracy over the test set's classes. The encoder runs once, for all three
learners. The regression is balanced, on standardised features, with C from 3-fold validation.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxcl
from jaxcl.config import Config, Data, Evaluation, Model, Stream
from jaxcl.config.checks import validate
from jaxcl.data.dataset import rank_in_class
from jaxcl.data.sources import load
from jaxcl.prepare.sweep import Sweep
from jaxcl.serving.defaults import FOR_PHOTOGRAPHS
from jaxcl.serving.standalone import USUAL

Rows = tuple[np.ndarray, np.ndarray]
FORMS = "all", "tail", "five"
_CLASSES, _TRAINED, _TESTED = 20, 60, 25  # Of photographs, whose features take long on a CPU.


def run(sources: Sequence[str], photographs: Sequence[str], seeds: Sequence[int]) -> None:
    warnings.simplefilter("ignore")
    print("data, form: default, ranpac, logistic regression")
    table = []
    for source in *sources, *photographs:
        train, test, config = features(source, source in photographs)
        for form in FORMS:
            by_seed = [_compare(shaped(train, form, seed), test, config, seed) for seed in seeds]
            table.append(100 * np.mean(by_seed, 0))
            print(f"{source}, {form}:", *(f"{each:.1f}" for each in table[-1]), flush=True)
    print("mean:", *(f"{each:.1f}" for each in np.mean(table, 0)))


def features(source: str, are_photographs: bool) -> tuple[Rows, Rows, Config]:
    """Return what the head gets, and the config with which it is scaled as by default."""
    data = Data(source=source, trust="*")
    model = Model(name="linear")
    if are_photographs:
        whole = load(Data(source=source, classes=_CLASSES, train_per_class=_TRAINED))
        few = whole.test.take(rank_in_class(whole.test.y) < _TESTED)
        arrays = {"x_train": whole.train.x[:], "y_train": whole.train.y}
        data = Data(source=arrays | {"x_test": few.x[:], "y_test": few.y})
        model = Model(name="vit", weights=FOR_PHOTOGRAPHS, tuning="head")
    probe = Evaluation(probe="test", probe_per_class=1)
    config = Config(data=data, model=model, stream=Stream(tasks=1), evaluation=probe)
    sweep = Sweep(validate(config))
    dataset = sweep.experiments[0].model.stream.dataset
    mean, std = dataset.normalisation if are_photographs or dataset.text_columns else (None, None)
    train, test = ((np.asarray(own.x), own.y) for own in (dataset.train, dataset.test))
    return train, test, dataclasses.replace(USUAL, model=Model(name="linear", mean=mean, std=std))


def shaped(train: Rows, form: str, seed: int) -> Rows:
    random = np.random.default_rng(seed)
    order = random.permutation(len(train[1]))
    x, y = (each[order] for each in train)
    sizes = np.bincount(y)
    place = random.permutation(len(sizes)) / (len(sizes) - 1)
    limits = {"tail": np.maximum(sizes * 0.02**place, 3), "five": np.where(place > 0.5, 5, sizes)}
    kept = rank_in_class(y) < limits.get(form, sizes)[y]
    return x[kept], y[kept]


def _compare(train: Rows, test: Rows, config: Config, seed: int) -> list[float]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = train
    classes = int(y.max()) + 1
    models: list[Any] = [jaxcl.Learner(x[:500], classes, config=config, seed=seed)]
    for label in range(classes):
        models[0].observe(x[y == label], y[y == label])
    at_once = dataclasses.replace(config, stream=Stream(batch_size=500))  # Its result is the same.
    models.append(jaxcl.Learner(x[:500], classes, "ranpac", at_once, seed=seed))
    models[1].observe(x, y)
    regression = LogisticRegression(class_weight="balanced", max_iter=500)
    search = GridSearchCV(regression, {"C": [0.01, 0.1, 1, 10]}, scoring="balanced_accuracy", cv=3)
    models.append(make_pipeline(StandardScaler(), search).fit(x, y))
    return [balanced_accuracy_score(test[1], model.predict(test[0])) for model in models]
