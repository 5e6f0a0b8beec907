"""Whatever happens to the files of the cache, what is read from it is what was decoded."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from jaxcl.data import cache
from jaxcl.data.inputs import select
from tests.data.writers import noise
from tests.support import assert_same, flip, load

pytestmark = pytest.mark.filterwarnings("ignore:.*made again")
X, ROW = noise(60, 4, 4, 3), np.arange(60)
GIVEN = {
    "x_train": X[:40],
    "x_test": X[40:],
    "y_train": np.array(["cat", "dog"] * 20),
    "y_test": np.array(["dog", "cat"] * 10),
    "domain_train": ROW[:40] // 20,
    "domain_test": ROW[:20] // 10,
}


def content(dataset):
    splits = [split._replace(x=np.array(split.x)) for split in (dataset.train, dataset.test)]
    return splits, dataset.summary, dataset.class_names, dataset.domain_names, dataset.notes


def cached_files():
    return sorted(path for path in Path("cache").rglob("*.*") if path.is_file())


def test_a_flipped_bit_in_any_file_changes_nothing():
    np.savez("mine.npz", **GIVEN)
    load("mine.npz")
    expected, random = content(load(GIVEN)), np.random.default_rng(0)
    assert len(cached_files()) == 13
    for file in cached_files():
        healthy = file.read_bytes()
        for place in random.integers(len(healthy), size=12 if file.suffix == ".json" else 3):
            flip(file, place)
            assert_same(content(load("mine.npz")), expected)
            assert file.read_bytes() == healthy


def test_healthy_files_in_the_wrong_place_are_not_used():
    np.savez("other.npz", **GIVEN | {"x_train": X[20:] ^ 1})
    np.savez("mine.npz", **GIVEN)
    load("other.npz")
    (other,) = Path("cache/decoded").glob("*/*")
    load("mine.npz")
    (mine,) = set(Path("cache/decoded").glob("*/*")) - {other}
    for file in other.glob("*.npy*"):
        shutil.copy(file, mine)
    with pytest.warns(UserWarning, match=r"train\.x\.npy does not match its checksums"):
        assert np.array_equal(load("mine.npz").train.x, X[:40])


def test_a_cache_from_before_checksums_is_replaced_without_a_warning():
    np.savez("mine.npz", **GIVEN)
    load("mine.npz")
    for file in cached_files():
        if file.suffix == ".crc":
            file.unlink()
        elif file.name == "train.x.npy":
            flip(file, -1)
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(load("mine.npz").train.x, X[:40])
    assert len(cached_files()) == 13


def test_a_zeroed_stretch_of_latents_is_computed_again():
    expected = np.random.default_rng(0).normal(size=(9, 100)).astype(np.float32)

    def cached():
        lazy = select(expected, np.arange(9))
        return cache.store("latents", Path("cache"), {"train": lazy})["train"]

    cached()
    (file,) = Path("cache").rglob("*.npy")
    healthy = file.read_bytes()
    file.write_bytes(healthy[:1900] + bytes(8) + healthy[1908:])
    with pytest.warns(UserWarning, match="made again"):
        assert np.array_equal(cached()[4], expected[4])
    assert file.read_bytes() == healthy
