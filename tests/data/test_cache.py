import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxcl.data import dataset, leaks
from jaxcl.data.readers.images import decoding
from jaxcl.errors import InputError
from tests.data.writers import noise, write_images
from tests.support import load

pytestmark = pytest.mark.filterwarnings("ignore:.*has no test set")
X, Y = noise(20, 4, 4, 3), np.arange(20) // 10


def copies():
    return sorted(Path("cache/decoded").glob("*/*/train.x.npy"))


def test_a_second_load_neither_decodes_nor_scans(monkeypatch):
    write_images(Path("photos"), X, Y)
    first = load("photos")
    monkeypatch.setattr(decoding, "_open_image", None)
    monkeypatch.setattr(dataset, "summarise", None)
    again = load("photos")
    assert (again.summary, again.notes, again.class_names) == (
        first.summary,
        first.notes,
        ("0", "1"),
    )
    assert np.array_equal(again.train.x, first.train.x) and again.train.y.dtype == np.int32


def test_all_forms_have_one_fingerprint_and_mapped_files_get_no_copy():
    Path("mapped").mkdir()
    np.save("mapped/x_train.npy", X)
    np.save("mapped/y_train.npy", Y)
    fingerprint = load("mapped").fingerprint
    assert not copies()
    write_images(Path("photos"), X, Y)
    np.savez("mine.npz", x_train=X, y_train=Y)
    assert load("photos").fingerprint == load("mine.npz").fingerprint == fingerprint
    assert len(copies()) == 2


def test_mapped_features_are_searched_for_leaks_only_when_they_change(monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) % 2
    Path("mapped").mkdir()
    np.save("mapped/x_train.npy", x)
    np.save("mapped/y_train.npy", y)
    first = load("mapped")
    with monkeypatch.context() as patched:
        patched.delattr(leaks, "check_columns")
        assert np.array_equal(load("mapped").train.x, first.train.x)
    np.save("mapped/x_train.npy", np.column_stack([x, y]))
    for _ in range(2):
        with pytest.raises(InputError, match="gives the label away"):
            load("mapped")


def test_an_edit_that_keeps_size_and_date_is_seen_and_its_old_copy_goes():
    seen = set()
    for level in range(3):
        np.savez("mine.npz", x_train=X ^ level, y_train=Y)
        os.utime("mine.npz", (1e9, 1e9))
        seen.add(load("mine.npz").fingerprint)
    assert len(seen) == 3 and len(copies()) == 1


def test_an_edit_through_an_open_memory_map_is_seen():
    Path("mapped").mkdir()
    np.save("mapped/y_train.npy", Y)
    x, seen = np.lib.format.open_memmap("mapped/x_train.npy", "w+", X.dtype, X.shape), set()
    for level in range(3):
        x[:] = X ^ level
        seen.add(load("mapped").fingerprint)
    assert len(seen) == 3


def test_a_file_that_moves_to_another_class_is_seen():
    paths = write_images(Path("photos"), X, Y)
    load("photos")
    shutil.move(paths[0], "photos/1")
    moved = load("photos")
    assert np.bincount([*moved.train.y, *moved.test.y]).tolist() == [9, 11]


@pytest.mark.parametrize("pattern", ["*/*/train.x.npy", "*/*/test.y.npy", "*/*/about.json"])
@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_damaged_copy_is_made_again(pattern, kept):
    np.savez("mine.npz", x_train=X, y_train=Y)
    expected = np.array(load("mine.npz").train.x)
    (file,) = Path("cache/decoded").glob(pattern)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert np.array_equal(load("mine.npz").train.x, expected)


def test_a_cache_that_cannot_be_written_only_warns():
    Path("cache").write_text("a file")
    write_images(Path("photos"), X, Y)
    with pytest.warns(UserWarning, match="Cannot cache the data"):
        assert load("photos").fingerprint == load({"x_train": X, "y_train": Y}).fingerprint
