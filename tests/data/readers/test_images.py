"""A user's image files, in folders by class or in a list."""

import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxcl import InputError
from jaxcl.data import sources
from jaxcl.data.settings import Data
from tests.data.writers import SAVED_AS, noise, write_images
from tests.support import load

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*has no test set",
    "ignore:.*(were resized|repeat a training|16 bits|columns are not used)",
)
ROOT, X, Y = Path("photos"), noise(36, 6, 9, 3), np.repeat([2, 10, 33], 12)


def test_class_folders_are_the_arrays_that_they_were_written_from():
    write_images(ROOT, X, Y)
    dataset = load("photos")
    assert dataset.class_names == ("2", "10", "33")
    assert dataset.fingerprint == load({"x_train": X, "y_train": Y}).fingerprint


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("Training", "val"),
        ("training_set", "Test_Data"),
        ("zip/seg_train/seg_train", "zip/seg_test/seg_test"),
    ],
)
def test_split_folders(train, test):
    write_images(ROOT / train, X[..., 0], Y)
    write_images(ROOT / test, X[::12, ..., 1], Y[::12])
    arrays = {"x_train": X[..., 0], "y_train": Y, "x_test": X[::12, ..., 1], "y_test": Y[::12]}
    assert load("photos").fingerprint == load(arrays).fingerprint


@pytest.mark.parametrize("heap", ["test", "test/unknown", "test/unknown/a"])
def test_a_test_folder_without_labels_is_set_aside(heap):
    write_images(ROOT / "train", X, Y)
    write_images(ROOT, X[:2], [heap] * 2)
    with pytest.warns(UserWarning, match="left out: 2, such as test/"):
        assert load("photos").fingerprint == load({"x_train": X, "y_train": Y}).fingerprint


def test_two_levels_that_could_each_be_the_classes_are_refused():
    for style in "photo", "sketch":
        write_images(ROOT / style, X, Y)
    with pytest.raises(InputError, match="ambiguous: 'photo', 'sketch' hold"):
        load("photos")


def test_a_class_may_be_called_train():
    write_images(ROOT, X, np.repeat(["bus", "car", "train"], 12))
    assert load("photos").class_names == ("bus", "car", "train")


def picture():
    """Wide, with its left half red and its right half blue."""
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:, :20, 0] = pixels[:, 20:, 2] = 255
    return Image.fromarray(pixels)


def test_a_messy_folder_gives_the_pictures_that_a_viewer_shows():
    write_images(ROOT / "test", noise(2, 16, 16, 3), ["猫", "été"])
    write_images(ROOT / "train", noise(1, 16, 16, 3), ["猫"])
    folder = ROOT / "train" / unicodedata.normalize("NFD", "été")
    (folder / "deeper").mkdir(parents=True)
    turned, clear = Image.Exif(), picture().convert("RGBA")
    turned[0x0112] = 6
    clear.paste((0, 0, 0, 0), (20, 0, 40, 20))
    picture().resize((64, 33)).save(folder / "1.JPG", quality=95)
    picture().convert("P").save(folder / "2.gif")
    picture().convert("CMYK").save(folder / "3.Jpeg", quality=95)
    picture().rotate(90, expand=True).save(folder / "4 фото.jpg", exif=turned, quality=95)
    picture().rotate(90, expand=True).save(folder / "5.tiff", exif=turned)
    picture().save(folder / "6.webp", lossless=True)
    clear.save(folder / "7.png")
    Image.new("L", (17, 50), 90).save(folder / "8.bmp")
    Image.fromarray(np.full((20, 20), 100 * 257, np.uint16)).save(folder / "deeper/9.png")
    (folder / "deeper/loop").symlink_to(folder.absolute())
    for litter in (
        ".DS_Store",
        "._1.JPG",
        "Thumbs.db",
        "__MACOSX/a/1.jpg",
        ".ipynb_checkpoints/1.png",
    ):
        for place in ROOT, ROOT / "train", folder:
            (place / litter).parent.mkdir(parents=True, exist_ok=True)
            (place / litter).write_bytes(b"\0\5\x16\7")
    with pytest.warns(UserWarning, match="differ in size, and were resized to 20 × 20"):
        dataset = load("photos", repeats="keep")
    assert dataset.class_names == ("été", "猫") and len(dataset.notes) == 3
    assert "top 8 of 16 bits" in dataset.notes[0]
    red, blue = [255, 0, 0], [0, 0, 255]
    expected = [[red, blue]] * 6 + [[red, [255] * 3], [[90] * 3] * 2, [[100] * 3] * 2]
    for line in 2, 17:
        np.testing.assert_allclose(dataset.train.x[:9, line][:, [2, 17]], expected, atol=8)
    assert load("photos", image_size=7, repeats="keep").shape == (7, 7, 3)


def test_large_images_shrink_and_those_of_a_type_that_is_not_read_are_not_lost():
    write_images(ROOT, noise(12, 130, 200), np.arange(12) % 2)
    (ROOT / "0/IMG_1.HEIC").write_bytes(b"?")
    with pytest.raises(InputError, match=r"IMG_1\.HEIC .*data\.exclude=\*\.HEIC"):
        load("photos")
    with pytest.warns(UserWarning, match=r"left out: 1, such as .*IMG_1\.HEIC"):
        assert load("photos", exclude="*.HEIC").shape == (64, 64, 1)


@pytest.mark.parametrize(
    ("size", "kept"), [((32, 32), (32, 32)), ((140, 150), (140, 150)), ((170, 200), (160, 160))]
)
def test_images_are_decoded_no_smaller_than_a_pretrained_network_takes_them(size, kept):
    write_images(ROOT, noise(12, *size), np.arange(12) % 2)
    assert sources.load(Data(source="photos"), side=160).shape == (*kept, 1)
    assert sources.load(Data(source="photos", image_size=20), side=160).shape == (20, 20, 1)


def test_12_bits_within_16_are_refused_until_they_are_scaled():
    levels = noise(12, 4, 4).astype(np.uint16)
    write_images(ROOT, levels * 16, np.arange(12) % 2)
    with pytest.raises(InputError, match="less than a quarter of the range of their 16 bits"):
        load("photos")
    write_images(ROOT, levels * 256, np.arange(12) % 2)
    assert {x.tobytes() for x in load("photos").train.x} < {x.tobytes() for x in noise(12, 4, 4)}


def claims(width, height):
    header = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n\0\0\0\r"
        + header
        + struct.pack(">I", zlib.crc32(header))
        + b"\0\0\0\0IDAT"
    )


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("10/13.png", lambda png: png[:100], r"13\.png is damaged: .*truncated"),
        ("10/13.png", lambda png: b"", r"13\.png is damaged: it is none of JPEG"),
        ("10/13.png", lambda png: claims(13_000, 13_000), r"13\.png claims over 150,000,000"),
        ("10/13.png", lambda png: claims(10**6, 10**6), r"13\.png claims over 150,000,000"),
        ("new/notes.txt", lambda png: b"", "class .*new is empty"),
        ("new/1.png", lambda png: png, "class 'new' has 1 images, too few to split"),
        ("loose.png", lambda png: png, r"ambiguous: loose\.png is in no class's folder"),
        ("train/2/1.png", lambda png: png, "ambiguous: it has '10', '2', '33', 'train'"),
        ("x_train.npy", lambda png: b"", r"ambiguous: it has \.npy files and folders of images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_is_named(file, content, message):
    png = write_images(ROOT, X, Y)[13].read_bytes()
    (ROOT / file).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / file).write_bytes(content(png))
    with pytest.raises(InputError, match=message):
        load("photos")


def write_list(header="filename,label", more=lambda row: ""):
    paths = write_images(ROOT / "all", X, np.arange(36) % 2)
    lines = [f"{path.relative_to(ROOT).as_posix()},{Y[i]}{more(i)}" for i, path in enumerate(paths)]
    (ROOT / "list.csv").write_text("\n".join([header, *lines]) + "\n")
    return ROOT / "list.csv"


@pytest.mark.parametrize("way", [*SAVED_AS, "backslashes"])
def test_a_list_as_people_save_it_is_the_arrays(way):
    file, save = write_list(), SAVED_AS.get(way, lambda text: text.replace("/", "\\").encode())
    file.write_bytes(save(file.read_text()))
    assert load(file).fingerprint == load({"x_train": X, "y_train": Y}).fingerprint


def test_a_column_that_is_not_used_is_mentioned():
    with pytest.warns(UserWarning, match="columns are not used: subject"):
        load(write_list("filename,label,Subject", lambda i: ",a"))


def test_a_list_with_splits_groups_domains_and_tasks():
    def more(i):
        return f",TEST,g{i},d{i % 3}," if i % 4 == 0 else f",train,g{i},d{i % 3},{i // 18}"

    dataset, train = (
        load(write_list("filename,label,Split,group,domain,task", more)),
        np.arange(36) % 4 > 0,
    )
    assert np.array_equal(dataset.test.x, X[~train]) and dataset.domain_names == ("d0", "d1", "d2")
    row = np.flatnonzero(train)
    np.testing.assert_array_equal(dataset.train[2:], [row, row % 3, row // 18])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1/3.png", "1/4.png", "line 5: there is no file"),
        ("1/3.png", "1/1.png", "line 5: .* already listed in .*line 3"),
        ("3.png,2,train,a", "3.png,2,train,", "line 5 has no value in the column group"),
        ("3.png,2,train", "3.png,2,old", "column split .* has old, train"),
        ("3.png,2,train,a", '3.png,2,train,"a', "line 5 opens a quote"),
        ("3.png,2,", "3.png,#N/A,", "line 5 has no value in the column label, only #N/A"),
        ("group", "LABEL", "the column label twice"),
        ("label", "kind", "no column named label, only: filename, kind.*data.label_column"),
    ],
)
def test_a_bad_list_is_named(old, new, message):
    file = write_list("filename,label,split,group", lambda i: ",train,a")
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=f"list.csv.*{message}"):
        load(file)
