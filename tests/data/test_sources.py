import gzip
import os
import pickle
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest

from jaxcl import InputError
from tests.data.writers import idx, write_cifar, write_mnist
from tests.support import load

MNIST, CIFAR = Path("data/mnist"), Path("data/cifar10")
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
        (lambda content: bytes([0, 0, 8, 1, 255, 255, 255, 255, 7]), "(1 values|would take)"),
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


@pytest.mark.parametrize(
    "source", ["mnist", "fashion_mnist", "cifar10", "cifar100", "mini_imagenet"]
)
def test_missing_data_says_where_it_looked_and_how_to_get_it(source):
    with pytest.raises(InputError, match=r"(?s)Looked for .*https?://.*--data-dir") as error:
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
    for source in "cifar100", folder:  # The folder's name is that of its archive too.
        assert np.array_equal(load(source).train.x, train)


class ClaimsTerabytes:
    def __reduce__(self):
        build, arguments, _ = np.zeros(1).__reduce_ex__(2)
        return build, arguments, (1, (10**12,), np.dtype(object), False, [1])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"data": MakesAFolder()}), "asks to run .*mkdir"),
        (pickle.dumps({"data": np.zeros((2, 3072), np.uint8)})[:-50], "damaged"),
        (pickle.dumps({"data": ClaimsTerabytes()}), "does not fit its shape"),
        (b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"), "damaged"),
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


@pytest.mark.parametrize(
    ("source", "folder"),
    [
        *(("mnist", folder) for folder in ("MNIST/raw", "mnist/raw", "mnist/MNIST/raw")),
        *(("fashion_mnist", f) for f in ("fashion_mnist", "FashionMNIST/raw", "fashion-mnist")),
    ],
)
def test_idx_files_in_torchvisions_folders_and_by_path(source, folder):
    (x, y), _ = write_mnist(Path("data", folder))
    dataset = load(source)
    assert np.array_equal(dataset.train.x[..., 0], x) and np.array_equal(dataset.train.y, y)
    assert dataset.class_names[9] == {"mnist": "9", "fashion_mnist": "Ankle boot"}[source]
    assert load(f"data/{folder}").fingerprint == dataset.fingerprint


def test_mnist_is_not_taken_for_fashion_mnist():
    write_mnist(Path("data/MNIST/raw"))
    with pytest.raises(InputError, match="fashion_mnist is missing"):
        load("fashion_mnist")


def test_a_size_in_a_header_is_checked_before_it_is_allocated():
    write_mnist(MNIST)
    header = struct.pack(">4B3I", 0, 0, 8, 3, 2**32 - 1, 2**16, 2**16)
    (MNIST / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(header))
    with pytest.raises(InputError, match=r"t10k-images.* would take .* half of this machine's"):
        load("mnist")


def pack(path, mode="w:gz", name="cifar-10-batches-py"):
    write_cifar(Path("loose/cifar-10-batches-py"), *CIFAR10)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        archive.add("loose/cifar-10-batches-py", name)
    return Path(path)


@pytest.mark.parametrize(
    ("path", "mode"),
    [
        ("cifar10/cifar-10-python.tar.gz", "w:gz"),
        ("cifar10/cifar-10-python.tar.gz", "w"),
        ("cifar10/cifar-10-python.tar", "w"),
        ("cifar-10-python.tar.gz", "w:gz"),
    ],
)
def test_cifar_packed_is_cifar_unpacked(path, mode):
    archive = pack(Path("data", path), mode)
    forms = load("cifar10"), load("cifar10", "loose"), load(archive), load("loose")
    assert len({dataset.fingerprint for dataset in forms}) == 1
    assert forms[0].class_names == ("ant", "bee", "cat")


@pytest.mark.parametrize("name", ["../../escaped", "/escaped"])
def test_an_archive_writes_nothing(name):
    archive = pack(CIFAR / "cifar-10-python.tar.gz", name=name)
    load("cifar10")
    assert [path for path in Path("data").rglob("*") if path.is_file()] == [archive]
    assert not Path("escaped").exists() and not Path("/escaped").exists()


@pytest.mark.parametrize(
    "damage",
    [lambda a: a[: len(a) // 2], lambda a: a[:-6], lambda a: a[:9000] + b"?!" + a[9002:]],
    ids=["half", "no checksum", "changed"],
)
def test_a_damaged_archive_is_named(damage):
    archive = pack(CIFAR / "cifar-10-python.tar.gz")
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(InputError, match=r"cifar-10-python\.tar\.gz is damaged"):
        load("cifar10")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("cifar-10", "Did you mean 'cifar10'"),
        ("mine.npz", "nothing at .*mine.npz"),
        (".", "no data"),
    ],
)
def test_a_source_that_is_not_there(source, message):
    with pytest.raises(InputError, match=message):
        load(source)
