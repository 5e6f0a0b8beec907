"""The data sets in tfds/ were prepared by TFDS itself: see tools/prepare_tfds_sample.py."""

import importlib.util
import shutil
from pathlib import Path

import pytest

from jaxcl import InputError
from tests.support import load

PREPARED = Path(__file__).parent / "tfds"
pytestmark = pytest.mark.skipif(
    bool(importlib.util.find_spec("tensorflow")), reason="they show that TensorFlow is not needed"
)


def examples(split, rows=None):
    return sorted((y, x.tobytes()) for x, y in zip(split.x[:rows], split.y[:rows], strict=True))


@pytest.mark.parametrize(
    ("form", "root"),
    [("array_record", "data"), ("array_record", "data/tensorflow_datasets"), ("tfrecord", "tfds")],
)
def test_a_prepared_set_has_the_examples_that_went_into_it(form, root):
    shutil.copytree(PREPARED / form, root)
    dataset, digits = load("tfds:few_digits"), load("digits", classes=3, train_per_class=10)
    assert dataset.class_names == ("zero", "one", "two") and dataset.shape == (8, 8, 1)
    assert examples(dataset.train) == examples(digits.train)
    assert examples(dataset.test) == examples(digits.test, 30)  # The split "test" has no labels.
    assert load("tfds:few_digits", PREPARED / "array_record").fingerprint == dataset.fingerprint


def test_the_newest_version_and_the_default_config_are_chosen():
    for version in "1.9.0", "1.10.0":
        shutil.copytree(PREPARED / "array_record/few_digits/1.0.0", f"data/few_digits/a/{version}")
    Path("data/few_digits/a/1.9.0/features.json").write_text("{")
    Path("data/few_digits/.config").mkdir()
    Path("data/few_digits/.config/metadata.json").write_text('{"default_config_name": "a"}')
    with pytest.warns(UserWarning, match="splits are not used: 'test'"):
        assert load("tfds:few_digits").classes == load("tfds:few_digits/a:1.10.*").classes == 3
    with pytest.raises(InputError, match=r"1\.9\.0 is damaged"):
        load("tfds:few_digits/a:1.9.0")


@pytest.mark.parametrize("form", ["array_record", "tfrecord"])
def test_a_cut_shard_is_named(form):
    shutil.copytree(PREPARED / form, "data")
    (shard,) = Path("data").rglob("*-train.*-00001-*")
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(InputError, match=f"{shard.name} is damaged"):
        load("tfds:few_digits")


def test_preparing_one_names_the_extra():
    with pytest.raises(InputError, match=r"tfds:mnist is not prepared in .*jaxcl\[tfds\]"):
        load("tfds:mnist")
    with pytest.raises(InputError, match="not a TFDS name"):
        load("tfds:../mnist")
