import gzip
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxcl import InputError
from jaxcl.data.sources import load
from tests.data.writers import idx, write_cifar, write_mini_imagenet, write_mnist

pytestmark = pytest.mark.filterwarnings("ignore:The CSV files")
MNIST, CIFAR, MINI = Path("data/mnist"), Path("data/cifar10"), Path("data/mini_imagenet")
CIFAR10 = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"], "batches.meta", "label"


def test_digits():
    digits = load("digits")
    assert (digits.train.x.shape, digits.test.x.shape) == ((1442, 8, 8, 1), (355, 8, 8, 1))
    per_class = np.bincount([*digits.train.y, *digits.test.y])
    assert per_class.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert np.array_equal(np.bincount(digits.test.y), per_class // 5)
    assert not {x.tobytes() for x in digits.train.x} & {x.tobytes() for x in digits.test.x}


def test_a_subset_keeps_the_first_classes_and_rows():
    whole, part = load("digits"), load("digits", classes=3, train_per_class=7)
    assert part.class_names == ("0", "1", "2") and set(part.test.y) == {0, 1, 2}
    for label in range(3):
        first = whole.train.x[whole.train.y == label][:7]
        np.testing.assert_array_equal(part.train.x[part.train.y == label], first)
    assert part.fingerprint != whole.fingerprint


@pytest.mark.parametrize("name", ["{}-{}-ubyte.gz", "{}-{}-ubyte", "{}.{}-ubyte"])
def test_mnist_packed_or_not(name):
    train, test = write_mnist(MNIST)
    packed = load("mnist")
    for split, (x, y) in (packed.train, train), (packed.test, test):
        assert np.array_equal(split.x[..., 0], x) and np.array_equal(split.y, y)
    for file in list(MNIST.iterdir()):
        content = gzip.decompress(file.read_bytes())
        file.unlink()
        (MNIST / name.format(*file.name.rsplit("-", 2)[:2])).write_bytes(content)
    assert load("mnist").fingerprint == packed.fingerprint


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-12], "damaged"),
        (lambda content: b"", "not an IDX file"),
        (lambda content: b"<html>404</html>", "not an IDX file"),
        (lambda content: gzip.decompress(content)[:-1], "99 values, not 100"),
        (lambda content: idx(np.zeros(99, np.uint8)), "has 99 labels"),
        (lambda content: idx(np.full(100, 10, np.uint8)), "the label 10"),
    ],
)
def test_damaged_mnist_is_named(damage, message):
    write_mnist(MNIST)
    file = MNIST / "train-labels-idx1-ubyte.gz"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=f"{file.name}.*{message}"):
        load("mnist")


def test_a_class_without_test_images_is_refused():
    write_mnist(MNIST)
    (MNIST / "t10k-labels-idx1-ubyte.gz").write_bytes(idx(np.arange(20, dtype=np.uint8) % 9))
    with pytest.raises(InputError, match="class '9' has no test images"):
        load("mnist")


def test_test_images_that_are_training_images():
    (x, _), (x_test, _) = write_mnist(MNIST)
    file = MNIST / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(idx(np.concatenate([x[:2], x_test[2:]])))
    with pytest.warns(UserWarning, match="2 of 20 test images"):
        load("mnist")
    file.write_bytes(idx(x[:20]))
    with pytest.raises(InputError, match="20 of 20 test images"):
        load("mnist")


@pytest.mark.parametrize("source", ["mnist", "cifar10", "cifar100", "mini_imagenet"])
def test_missing_data_says_where_it_looked_and_how_to_get_it(source):
    with pytest.raises(InputError, match=r"(?s)Looked for .*https://.*--data-dir") as error:
        load(source, "elsewhere")
    assert str(Path("elsewhere", source).absolute()) in str(error.value)


@pytest.mark.parametrize(("inner", "protocol"), [("cifar-10-batches-py", 2), ("", 4), ("", 5)])
def test_cifar10(inner, protocol):
    *train, test = write_cifar(CIFAR / inner, *CIFAR10, protocol)
    dataset = load("cifar10")
    assert np.array_equal(dataset.train.x, np.concatenate(train))
    assert np.array_equal(dataset.test.x, test)
    assert dataset.test.y.tolist() == [2, 1, 0, 0, 1, 2]
    assert dataset.class_names == ("ant", "bee", "cat")
    pixels = dataset.train.x.reshape(-1, 3)
    np.testing.assert_allclose(dataset.normalisation, [pixels.mean(0), pixels.std(0)])


def test_a_copied_batch_would_leak_into_the_probe():
    write_cifar(CIFAR, *CIFAR10)
    shutil.copy(CIFAR / "data_batch_1", CIFAR / "data_batch_2")
    with pytest.raises(InputError, match="6 of 30 training images repeat"):
        load("cifar10")


def test_cifar100():
    folder = Path("data/cifar100/cifar-100-python")
    train, _ = write_cifar(folder, ["train", "test"], "meta", "fine_label")
    assert np.array_equal(load("cifar100").train.x, train)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"data": MakesAFolder()}), "asks to run .*mkdir"),
        (pickle.dumps({"data": np.zeros((2, 3072), np.uint8)})[:-50], "damaged"),
        (pickle.dumps([1, 2]), "not a dict"),
        (pickle.dumps({"data": 0}), "no entry 'labels'"),
        (pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [0]}), "1 labels"),
        (pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "labels": [3]}), "outside 0 to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_cifar_is_named_and_runs_nothing(content, message):
    write_cifar(CIFAR, *CIFAR10)
    (CIFAR / "data_batch_3").write_bytes(content)
    with pytest.raises(InputError, match=f"data_batch_3.*{message}"):
        load("cifar10")
    assert not Path("made").exists()


def test_mini_imagenet_sorts_classes_and_tests_on_the_last_sixth():
    write_mini_imagenet(MINI)
    dataset = load("mini_imagenet")
    assert dataset.class_names == ("n01", "n02", "n03") and dataset.shape == (84, 84, 3)
    assert dataset.test.x[:, 9, 9, 2].tolist() == [30, 31, 50, 51, 70, 71]
    assert dataset.train.x[:, 9, 9, 0].tolist() == [
        20 * c + i for c in (1, 2, 3) for i in range(10)
    ]
    assert dataset.train.y.tolist() == [0] * 10 + [1] * 10 + [2] * 10


def each_line(change):
    return lambda text: "\n".join(change(line) for line in text.splitlines()).encode()


SAVED_AS = {
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "classic mac": lambda text: text.replace("\n", "\r").encode(),
    "unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "semicolons": lambda text: ("sep=;\n" + text.replace(",", ";") + ";\n\n").encode(),
    "title": lambda text: ("Données, 2016\n\n" + text).encode("cp1252"),
    "capitals": lambda text: text.replace("filename,label", "Filename , LABEL").encode(),
    "quoted": each_line(lambda line: '"' + line.replace(",", '", "') + '"'),
    "other columns": each_line(lambda line: "7,{1},{0},".format(*line.split(","))),
    "reversed": lambda text: "\n".join(["filename,label", *text.splitlines()[:0:-1]]).encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_mini_imagenet_as_people_save_it(way):
    write_mini_imagenet(MINI)
    clean, file = load("mini_imagenet").fingerprint, MINI / "val.csv"
    file.write_bytes(SAVED_AS[way](file.read_text()))
    assert load("mini_imagenet").fingerprint == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("filename,", "file,", "val.csv has no header"),
        ("1.png,n01\n", "1.png\n", "val.csv, line 3 has no label"),
        ("3.png,n01\n", "3.png,nO1\n", "only 1 of class 'nO1'"),
        ("n0100000003", "n0300000003", "val.csv, line 5: .* already listed in .*train.csv, line 5"),
        ("n0100000003", "../n0100000003", "line 5: .* bare name"),
        ("n0100000003", "gone", "Looked for .*gone.png"),
    ],
)
def test_a_wrong_mini_imagenet_list_is_named(old, new, message):
    write_mini_imagenet(MINI)
    (MINI / "val.csv").write_text((MINI / "val.csv").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        load("mini_imagenet")


def test_a_list_that_is_cut_short_is_refused_and_a_reduced_one_is_flagged():
    write_mini_imagenet(MINI)
    with pytest.warns(UserWarning, match="list 3 classes"):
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
