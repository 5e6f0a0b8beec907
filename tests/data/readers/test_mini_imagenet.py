import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from jaxcl import InputError
from tests.data.writers import SAVED_AS, write_mini_imagenet
from tests.support import load

pytestmark = pytest.mark.filterwarnings("ignore:.*(Mini-ImageNet has 100 classes|were left out)")
MINI, OTHER = Path("data/mini_imagenet"), Path("other/mini_imagenet")
SPLITS = {"train": "n03", "val": "n01", "test": "n02"}


def test_mini_imagenet_sorts_classes_and_tests_on_the_last_sixth():
    write_mini_imagenet(MINI)
    dataset = load("mini_imagenet")
    assert dataset.class_names == ("n01", "n02", "n03") and dataset.shape == (84, 84, 3)
    assert dataset.test.x[:, 9, 9, 2].tolist() == [30, 31, 50, 51, 70, 71]
    assert dataset.train.x[:, 9, 9, 0].tolist() == [
        20 * c + i for c in (1, 2, 3) for i in range(10)
    ]
    assert dataset.train.y.tolist() == [0] * 10 + [1] * 10 + [2] * 10


WAYS = SAVED_AS | {
    "reversed": lambda text: "\n".join(["filename,label", *text.splitlines()[:0:-1]]).encode()
}


@pytest.mark.parametrize("way", WAYS)
def test_mini_imagenet_as_people_save_it(way):
    write_mini_imagenet(MINI)
    clean, file = load("mini_imagenet").fingerprint, MINI / "val.csv"
    file.write_bytes(WAYS[way](file.read_text()))
    assert load("mini_imagenet").fingerprint == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.png,n01\n", "1.png,n01,n02\n", "line 3 has more cells than the header"),
        ("filename,", "file,", "val.csv needs rows under"),
        ("1.png,n01\n", "1.png\n", "val.csv, line 3 has no value"),
        ("3.png,n01\n", "3.png,nO1\n", "only 1 of class 'nO1'"),
        ("n0100000003", "n0300000003", "val.csv, line 5: .* already listed in .*train.csv, line 5"),
        ("n0100000003", "../n0100000003", "line 5: .* bare name"),
        ("n0100000003", "was gone", "Cannot read .*gone.png"),
    ],
)
def test_a_wrong_mini_imagenet_list_is_named(old, new, message):
    write_mini_imagenet(MINI)
    (MINI / "val.csv").write_text((MINI / "val.csv").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load("mini_imagenet")


def test_a_list_that_is_cut_short_is_refused_and_a_reduced_one_is_flagged():
    write_mini_imagenet(MINI)
    with pytest.warns(UserWarning, match="has 3 classes"):
        load("mini_imagenet")
    (MINI / "val.csv").write_text("\n".join((MINI / "val.csv").read_text().splitlines()[:9]))
    with pytest.raises(InputError, match=r"only 8 of class 'n01'.*cut short"):
        load("mini_imagenet")


def test_a_damaged_image_is_named_unless_its_class_is_not_needed():
    write_mini_imagenet(MINI)
    shutil.copy(MINI / "val.csv", MINI / "images/n0300000004.png")
    with pytest.raises(InputError, match=r"n0300000004\.png is damaged"):
        load("mini_imagenet")
    assert load("mini_imagenet", classes=2).classes == 2


def images_of(name):
    return sorted((MINI / "images").glob(f"{name}*"))


def as_folders(place):
    for split, name in SPLITS.items():
        (folder := OTHER / place.format(split) / name).mkdir(parents=True)
        for file in images_of(name):
            shutil.copy(file, folder)


def as_imagenet():
    """A listed name ends in a rank, from 1, among files whose numbers do not sort as text."""
    for split, name in SPLITS.items():
        (folder := OTHER / "train" / name).mkdir(parents=True)
        Image.new("L", (9, 9)).save(folder / f"{name}_1.JPEG")
        for i, file in enumerate(images_of(name)):
            shutil.copy(file, folder / f"{name}_{2 + 3 * i}.JPEG")
        lines = ["filename,label", *(f"{name}{i + 2:08}.jpg,{name}" for i in range(12))]
        (OTHER / f"{split}.csv").write_text("\n".join(lines))


def as_pickles(val="validation"):
    OTHER.mkdir(parents=True)
    for split, name in SPLITS.items():
        x = np.array([Image.open(f).convert("RGB").resize((84, 84)) for f in images_of(name)])
        content = {"image_data": x[::-1].copy(), "class_dict": {name: list(range(11, -1, -1))}}
        file = OTHER / f"mini-imagenet-cache-{val if split == 'val' else split}.pkl"
        file.write_bytes(pickle.dumps(content, 2))


def as_parquet():
    """Shuffled, and with the names in the metadata that Hugging Face's writer leaves."""
    (OTHER / "data").mkdir(parents=True)
    names = list(SPLITS.values())
    about = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    for shard, own in {
        "train-00000-of-00002": [7, 1, 9, 3, 5],
        "train-00001-of-00002": [2, 0, 8, 6, 4],
        "validation-00000-of-00001": [11, 10],
        "test-00000-of-00001": [0],
    }.items():
        rows = [
            {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": label}
            for i in own
            for label, name in enumerate(names)
            for file in images_of(name)[i : i + 1]
        ]
        table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
        pyarrow.parquet.write_table(table, OTHER / "data" / f"{shard}.parquet")


FORMS = {
    "class folders": lambda: as_folders(""),
    "split folders": lambda: as_folders("{}"),
    "mini-imagenet-tools": lambda: as_folders("processed_images/{}"),
    "lists and folders": lambda: [
        as_folders("{}"),
        *(shutil.copy(f, OTHER) for f in MINI.glob("*.csv")),
    ],
    "lists and ImageNet": as_imagenet,
    "pickles": as_pickles,
    "pickles with val": lambda: as_pickles("val"),
    "parquet": as_parquet,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_arrays_and_class_order(form):
    write_mini_imagenet(MINI)
    FORMS[form]()
    lists, other = load("mini_imagenet"), load("mini_imagenet", "other")
    assert other.class_names == lists.class_names
    for ours, theirs in (other.train, lists.train), (other.test, lists.test):
        assert np.array_equal(ours.x, theirs.x) and np.array_equal(ours.y, theirs.y)
    assert load("mini_imagenet", "other", image_size=20).shape == (20, 20, 3)


def test_a_missing_or_cut_parquet_file_is_named():
    write_mini_imagenet(MINI)
    as_parquet()
    shard = OTHER / "data/train-00001-of-00002.parquet"
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{shard.name} is damaged"):
        load("mini_imagenet", "other")
    shard.unlink()
    with pytest.raises(InputError, match="1 of the 2 Parquet files of train"):
        load("mini_imagenet", "other")


@pytest.mark.parametrize("source", ["mini_imagenet", MINI, "mine"])
def test_lists_that_are_split_by_image_keep_their_split(source):
    folder = Path("mine") if source == "mine" else MINI
    (folder / "images").mkdir(parents=True)
    for split, levels in {"train": range(6), "val": range(6, 8), "test": range(8, 14)}.items():
        for level in levels:
            Image.new("L", (5, 5), level).save(folder / f"images/{level}.png")
        lines = [f"{level}.png,n0000000{level % 2}\n" for level in levels]
        (folder / f"{split}.csv").write_text("filename,label\n" + "".join(lines))
    with pytest.warns(UserWarning, match=r"'val' is not used|left out: .*val\.csv"):
        dataset = load(source)
    assert dataset.train.x[:, 0, 0, 0].tolist() == [*range(6)]
    assert dataset.test.x[:, 0, 0, 0].tolist() == [*range(8, 14)]
    assert dataset.shape[0] == (5 if source == "mine" else 84)


def test_a_path_is_the_benchmark_only_by_its_name():
    write_mini_imagenet(MINI)
    assert load(MINI).fingerprint == load("mini_imagenet").fingerprint
    first = load("mini_imagenet", train_per_class=6)
    assert load(MINI, train_per_class=6).fingerprint == first.fingerprint
    shutil.copytree(MINI, "mine")
    with pytest.raises(InputError, match="class 'n02' has no training images"):
        load("mine")


def test_a_file_that_is_excluded_is_not_read_all_the_same():
    write_mini_imagenet(MINI)
    with pytest.raises(InputError, match=r"data\.exclude names files of the benchmark"):
        load(MINI, exclude="n01*")
