"""The stability gap and its cure on real data, so that no refactoring changes results unseen."""

import subprocess

import numpy as np
import pytest

import jaxcl
from tests.support import MODULE, load, run


def mean(results, method, metric):
    return np.mean([row[metric] for row in results.rows if row["method"] == method])


@pytest.mark.slow
def test_the_readmes_command_with_xlas_defaults(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    flags = "--config=digits", "--methods=er,er_ed,stable", "--workdir=work", "--no-report"
    subprocess.run([*MODULE, *flags], check=True)
    results = jaxcl.load("work")
    er, er_ed, stable = (mean(results, name, "min_acc") for name in ("er", "er_ed", "stable"))
    assert er + 0.2 <= er_ed and stable >= 0.9
    assert results.to_pandas().groupby("method").acc.mean().min() >= 0.87


@pytest.mark.slow
def test_digits_online():
    results = run(jaxcl.load_config("digits:online", {"methods": "er,er_mt_ed,stable"}))
    assert mean(results, "er_mt_ed", "min_acc") >= mean(results, "er", "min_acc") + 0.2
    assert min(mean(results, "er_mt_ed", "acc"), mean(results, "er", "acc")) >= 0.87
    assert mean(results, "stable", "min_acc") >= 0.9 * mean(results, "stable", "val_acc")
    assert min(mean(results, "stable", name) for name in ("acc", "aaa")) >= 0.91


@pytest.mark.slow
def test_split_mnist(real_data):
    changes = {"seeds": [0], "evaluation.probe_per_class": 50}  # The probe is most of the time.
    changes |= {"data.train_per_class": 3000, "evaluation.test_every": 0}
    results = run(jaxcl.load_config("split_mnist:small", changes), data_dir=real_data)
    assert mean(results, "er_ed", "min_acc") >= mean(results, "er", "min_acc") + 0.25
    assert mean(results, "er_ed", "acc") >= 0.9 and mean(results, "er", "acc") >= 0.88


@pytest.mark.slow
def test_a_resnet_learns_real_images(real_data):
    two_classes = {"data.classes": 2, "stream.tasks": 1, "stream.epochs": 3, "evaluation.every": 0}
    config = jaxcl.load_config("cifar10:small", two_classes | {"methods": "finetune"})
    assert run(config, data_dir=real_data).rows[0]["acc"] >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "train", "test", "mean"),
    [
        ("mnist", 60_000, 10_000, [0.1307]),
        ("cifar10", 50_000, 10_000, [0.4914, 0.4822, 0.4465]),
        ("cifar100", 50_000, 10_000, [0.5071, 0.4866, 0.4409]),
    ],
)
def test_sizes_and_channel_means_are_the_published_ones(real_data, source, train, test, mean):
    dataset = load(source, real_data)
    assert (len(dataset.train.y), len(dataset.test.y)) == (train, test)
    np.testing.assert_allclose(np.divide(dataset.normalisation[0], 255), mean, atol=0.002)


def test_mini_imagenet(real_data):
    dataset = load("mini_imagenet", real_data, classes=5)
    assert dataset.class_names[0] == "n01532829" and dataset.shape == (84, 84, 3)
    assert np.array_equal(np.bincount(dataset.train.y), 5 * np.bincount(dataset.test.y))
