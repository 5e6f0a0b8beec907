"""Folders as people have them: no test image trains, and no file is dropped unmentioned."""

import itertools
import re
import shutil
import tempfile
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas
import pytest
from PIL import Image

import jaxcl
from jaxcl import InputError
from jaxcl.main import main
from tests.data.writers import noise
from tests.support import load, prepare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Download:
    """Each image is one pixel that spells its number, so a data set shows which files it has."""

    def __init__(self, root="photos"):
        self.root, self.images = Path(root), []

    def write(self, name, text="?"):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix != ".png":
            return path.write_text(text)
        Image.new("RGB", (1, 1), (*divmod(len(self.images), 256), 0)).save(path)
        self.images.append(name)

    def fill(self, *folders, count=6):
        for folder in folders:
            for i in range(count):
                self.write(f"{folder}/{i}.png")
        return self

    def read(self, **fields):
        """The data set, and the class of each training file and of each test file."""
        dataset = load(self.root, trust=f"scales,labels,{fields.pop('trust', '')}", **fields)
        return dataset, *(
            {
                self.images[256 * int(x[0, 0, 0]) + int(x[0, 0, 1])]: dataset.class_names[y]
                for x, y in zip(split.x[:], split.y, strict=True)
            }
            for split in (dataset.train, dataset.test)
        )


# Each with the setting that says what it is, and whether it can be read without that.
SHAPES = {
    "{c}/{n}": ("class", True),
    "{s}/{c}/{n}": ("class", True),
    "{s}/{s}/{c}/images/{n}": ("class", True),
    "{c}/{s}/{n}": ("class", True),
    "{d}/{c}/{n}": ("domain/class", False),
    "{d}/images/{c}/{n}": ("domain/class", False),
    "{d}/{s}/{c}/{n}": ("domain/class", False),
    "{s}/{d}/{c}/{n}": ("domain/class", False),
    "{c}/{d}/{s}/{n}": ("class/domain", False),
    "{s}/{c}_{d}_{n}": (None, True),
    "images/{c}_{d}_{n}": (None, True),
}
SPLIT_NAMES = [
    ("train", "test", "val"),
    ("Training", "test1", "validation"),
    ("train_images", "test_images", "val_images"),
    ("cars_train", "cars_test", "cars_val"),
    ("TrainSet", "testset", "valid"),
]
CLASSES = [("cat", "dog"), ("n01", "n02", "n03"), ("bus", "train", "test tube"), ("007", "NA", "7")]
STRAYS = "README.md", "docs/licence.pdf", "{folder}/boxes.txt", "{folder}/old/clip.mp4"


@st.composite
def layouts(draw):
    """The files with their roles and classes, the lists, and how to read them."""
    shape, classes = draw(st.sampled_from(list(SHAPES))), draw(st.sampled_from(CLASSES))
    layout, plain = SHAPES[shape]
    spelt = dict(zip(("train", "test", "val"), draw(st.sampled_from(SPLIT_NAMES)), strict=True))
    splits = draw(st.sampled_from([["train", "test"], ["train", "val"], list(spelt)]))
    cells = [(d, c) for d in ("art", "real")[: 2 - plain] for c in classes]
    cells = cells[: len(cells) - (not plain and draw(st.booleans()))]  # A domain lacks a class.
    top, files = draw(st.sampled_from(["", "unzipped/"])) if layout else "", {}
    for (d, c), split in ((cell, split) for cell in cells for split in splits):
        for _ in range(2):
            name = shape.format(s=spelt[split], c=c, d=d, n=f"{len(files)} a.png")
            files[top + name] = split, c
    lists = {}
    if "{s}" not in shape or not layout:
        suffix, head, line = draw(
            st.sampled_from(
                [(".csv", "filename,label\n", "{},{}\n"), (".txt", "", "{} {}\n")]
                + [(".txt", "", "{}\n")] * bool(layout)
            )
        )
        for split in splits:
            lines = [line.format(name, c) for name, (role, c) in files.items() if role == split]
            lists[split + suffix] = head + "".join(lines)
        plain |= line != "{}\n"
    photos = list(files)
    if mask := draw(st.sampled_from(["", "{}/masks/{}.png", "{}/{}_mask.png"])):
        files |= {mask.format(Path(f).parent, Path(f).stem): ("mask", None) for f in photos}
    for stray in draw(st.sets(st.sampled_from(STRAYS))):
        files[stray.format(folder=Path(photos[0]).parent)] = stray, None
    return files, lists, shape, layout, plain


@hypothesis.settings(
    max_examples=100, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture]
)
@hypothesis.given(layouts())
def test_no_test_image_trains_and_no_file_is_dropped_unmentioned(drawn):
    files, lists, shape, layout, plain = drawn
    download = Download(tempfile.mkdtemp(dir="."))
    for name in files:
        download.write(name)
    for name, text in lists.items():
        download.write(name, text)
    masks = "*mask*" if any(role == "mask" for role, _ in files.values()) else None
    if not plain:
        with pytest.raises(InputError, match=r"ambiguous.*data\.layout="):
            download.read(exclude=masks)
    if masks and layout and "{s}" in shape:
        with pytest.raises(InputError, match=r"masks of the others.*data\.exclude=\*mask"):
            download.read(layout=layout)
    dataset, train, test = download.read(layout=None if plain else layout, exclude=masks)
    tested = "test" if any(role == "test" for role, _ in files.values()) else "val"
    for found, split in (train, "train"), (test, tested):
        assert found == {name: c for name, (role, c) in files.items() if role == split}
    left = len(files) - len(train) - len(test)
    counted = re.findall(r"left out: (\d+)", " ".join(dataset.notes))
    assert left <= sum(map(int, counted)) <= left + len(lists) or "val" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    "heaps",
    [
        ("train_images", "test_images"),
        ("train", "test1"),
        ("cars_train", "cars_test"),
        ("train", "test", "unlabeled"),
        ("train", "train_masks", "test"),
        ("train", "test", "other"),
    ],
    ids=" ".join,
)
def test_heaps_are_no_classes_and_the_list_that_is_pointed_to_reads(heaps):
    download = Download().fill(*heaps, count=12)
    download.write("sample_submission.csv", "id,label\n0,0\n")
    download.write("train.csv", "id,label\n" + "".join(f"{i},{i % 2}\n" for i in range(12)))
    with pytest.raises(InputError, match="If a list has the labels, make that the source"):
        download.read()
    download.root = Path("photos/train.csv")
    if "train_masks" in heaps:
        with pytest.raises(InputError, match=r"could be .*train_masks.*data\.exclude"):
            download.read()
    _, train, test = download.read(exclude="train_masks" if "train_masks" in heaps else None)
    assert train | test == {f"{heaps[0]}/{i}.png": str(i % 2) for i in range(12)}


def test_a_missing_training_image_is_not_replaced_by_its_namesake_among_the_test_images():
    download = Download().fill("train", "test", count=12)
    download.write("train.csv", "id,label\n" + "".join(f"{i},{i % 2}\n" for i in range(12)))
    (download.root / "train/3.png").unlink()
    with pytest.raises(InputError, match="line 5: there is no file"):
        load("photos/train.csv")


@pytest.mark.parametrize(
    ("folders", "settled"),
    [
        (["cat", "dog", "test"], {"exclude=test": "cat dog", "layout=class": "cat dog test"}),
        (["cat", "masks"], {"layout=class": "cat masks"}),
        (["road", "road_map", "x"], {"exclude=road_map": "road x"}),
        (["images/a", "images/b", "plots"], {"exclude=plots": "a b"}),
        (["bus/a", "car/b", "train/c"], {"layout=class": "bus car train"}),
        (["cat", "dog", "masks"], {"exclude=masks": "cat dog"}),
        (["images/a", "images/b", "masks/a", "masks/b"], {"exclude=masks": "a b"}),
        (["a", "b", "a/edges", "b/edges"], {"exclude=edges": "a b", "layout=class": "a b"}),
        (["a", "b", "valid/a", "valid/b"], {"exclude=valid": "a b"}),
        (["maps", "charts"], {"layout=class": "charts maps"}),
        (["art/a", "art/b", "real/a"], {"layout=domain/class": "a b", "layout=class": "art real"}),
    ],
    ids=str,
)
def test_each_setting_that_a_refusal_names_settles_it(folders, settled):
    download = Download().fill(*folders)
    with pytest.raises(InputError, match="ambiguous") as error:
        download.read()
    for setting, classes in settled.items():
        assert f"data.{setting}" in str(error.value) or "in data.exclude" in str(error.value)
        assert " ".join(download.read(**dict([setting.split("=")]))[0].class_names) == classes


@pytest.mark.parametrize(
    "classes",
    [("mask", "no_mask"), ("bullet train", "freight train"), ("invalid", "valid")],
    ids=str,
)
def test_classes_may_have_such_words_in_their_names(classes):
    dataset, train, test = Download().fill(*classes).read()
    assert dataset.class_names == classes and len(train | test) == 12


@pytest.mark.parametrize(("name", "pattern"), [("{}_mask.png", "*mask*"), ("{}.bmp", "*.bmp")])
def test_masks_among_the_images_are_refused_until_a_setting_says_what_they_are(name, pattern):
    download = Download().fill("a", "b")
    for file in download.images:
        Image.fromarray(noise(1, 1)).save(download.root / name.format(file[:-4]))
    with pytest.raises(InputError, match=r"6 of the 12 .*data\.exclude=\*.*data\.trust=masks"):
        download.read()
    assert len(load("photos", exclude=pattern).train.y) == 10
    assert len(load("photos", trust="masks,scales", repeats="keep").train.y) == 20


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("split.json", "{}"),
        ("meta/about.json", '{"train": ["a/0.png"], "test": ["a/1.png"]}'),
        ("metadata.jsonl", '{"file_name": "a/0.png", "part": "val"}'),
        ("train_test_split.txt", "101 0\n102 1\n"),
        ("setid.mat", "?"),
    ],
)
def test_a_split_in_a_file_that_is_not_read_is_refused_until_one_is_chosen(name, content):
    download = Download().fill("a", "b")
    download.write("README.txt", "You can train and test on these.")
    assert len(download.read()[2]) == 2
    download.write(name, content)
    with pytest.raises(InputError, match=rf"{name} may hold one.*test\.txt.*data\.split=random"):
        download.read()
    assert len(download.read(split="random")[2]) == 2
    download.write("test.txt", "a/1.png\na/2.png\nb/5\n".replace("b/5", "b/5.png"))
    assert set(download.read()[2]) == {"a/1.png", "a/2.png", "b/5.png"}


@pytest.mark.parametrize("shape", ["{c}/{s}_{i}.png", "{c}/{c}_{s}/{i}.png"])
def test_a_split_in_the_images_names_is_refused_until_one_is_chosen(shape):
    download = Download()
    for c, s, i in itertools.product(["bus", "car"], ["train", "test"], range(5)):
        download.write(shape.format(c=c, s=s, i=i))
    with pytest.raises(InputError, match=r"data\.split=names.*data\.split=random"):
        download.read()
    assert set(download.read(split="names")[2]) == {f for f in download.images if "test" in f}
    assert len(download.read(split="random")[2]) == 4


@pytest.mark.parametrize("stray", ["seg_pred", "test-multiple_fruits", "extra/a"])
def test_a_folder_beside_two_splits_is_left_out_and_counted(stray):
    download = Download().fill("train/a", "train/b", "test/a", "test/b", stray)
    dataset, train, test = download.read()
    assert (len(train), len(test)) == (12, 12) and f"left out: 6, such as {stray}" in dataset.notes[
        0
    ]


def test_a_split_in_the_paths_of_a_list_is_refused_until_one_is_chosen():
    download = Download().fill("train/a", "train/b", "test/a", "test/b")
    download.write("all.csv", "path,label\n" + "".join(f"{f},{f[-7]}\n" for f in download.images))
    download.root /= "all.csv"
    with pytest.raises(InputError, match=r"data\.split=names"):
        download.read()
    assert set(download.read(split="names")[2]) == {f for f in download.images if "test" in f}


@pytest.mark.parametrize("name", ["meta/test.txt", "train_test_split.txt", "real_test.txt"])
def test_a_split_beside_the_folder_that_is_named_is_refused(name):
    Download().fill("real/a", "real/b").write(name, "real/a/0.png\nreal/b/0.png\n")
    with pytest.raises(InputError, match=f"{name} lies beside it"):
        load("photos/real")


def test_a_folder_of_training_images_is_not_read_without_the_test_folder_beside_it():
    Download().fill("train/a", "train/b", "test/a", "test/b")
    with pytest.raises(InputError, match=r"test lies beside it.*Name their folder"):
        load("photos/train")
    assert len(load("photos/train", split="random", trust="scales").test.y) == 2


def test_lists_of_paths_without_extensions_in_a_folder_of_their_own_give_the_split():
    download = Download().fill("images/pie", "images/soup")
    for split, numbers in ("train", range(4)), ("test", range(4, 6)):
        names = (f"{c}/{i}\n" for c in ("pie", "soup") for i in numbers)
        download.write(f"meta/{split}.txt", "".join(names))
    assert set(download.read()[2]) == {f for f in download.images if f[-5] in "45"}


def test_domains_of_folders_make_a_stream(capsys):
    Download().fill("art/cat", "art/dog", "real/cat", "real/dog", "toy/cat", count=10)
    changes = {"data.source": "photos", "data.layout": "domain/class", "stream.scenario": "domains"}
    stream = prepare(jaxcl.load_config("digits", changes)).stream
    assert stream.task_size.tolist() == [14, 14, 7]
    assert main(["data", "inspect", "photos"]) == 2 and "--layout" in capsys.readouterr().err
    assert main(["data", "inspect", "photos", "--layout=domain/class", "--exclude=toy"]) == 0
    assert ["real", "1", "16", "4"] in map(str.split, capsys.readouterr().out.splitlines())


def test_tiny_imagenet_is_tested_on_its_val():
    download = Download().fill("train/n01/images", "train/n02/images", "test/images", "val/images")
    lines = [f"{i}.png\tn0{1 + i // 4}\t0\t32\t44\t62\n" for i in range(6)]
    for name in "wnids.txt", "words.txt", "train/n01/n01_boxes.txt", "train/n02/n02_boxes.txt":
        download.write(name, "0.png\t0\t10\t63\t58\n" if "boxes" in name else "n01\n")
    for edit in lines, lines[::-1], [line.replace("n02", "n01") for line in lines[:5]] + lines[5:]:
        download.write("val/val_annotations.txt", "".join(edit))
        dataset, train, test = download.read()
        assert test == {f"val/images/{line[:5]}": line[6:9] for line in edit} and len(train) == 12
    assert re.search("left out: 10, such as test/.*n01_boxes", " ".join(dataset.notes))


def test_a_list_beside_folders_gives_their_split_or_contradicts_them():
    download = Download().fill("part1", "part2")

    def write(label):
        rows = (f"{f},{label(f)},{'test' if f[6] in '01' else 'train'}\n" for f in download.images)
        download.write("meta.csv", "path,label,split\n" + "".join(rows))

    write(lambda name: name[4])
    assert set(download.read()[2]) == {f"part{p}/{i}.png" for p in (1, 2) for i in (0, 1)}
    write(lambda name: int(name[6]) % 2)
    with pytest.raises(InputError, match=r"data\.source=.*meta\.csv.*data\.layout=class"):
        download.read()


def write_listed(name, columns):
    """Two classes, and a list of them whose `columns` each have a value for train and for test."""
    download = Download().fill("cat", "dog", count=10)
    tested = {file for file in download.images if file[4] in "789"}
    rows = [
        {"file_name": file}
        | {key: own[file in tested] if own else file[:3] for key, own in columns.items()}
        for file in download.images
    ]
    frame, path = pandas.DataFrame(rows), download.root / name
    (frame.to_parquet if path.suffix == ".parquet" else frame.to_csv)(path, index=False)
    return download, tested


@pytest.mark.parametrize("name", ["meta.csv", "metadata.parquet"])
@pytest.mark.parametrize(
    "columns",
    [
        {"split": ("train", "test")},
        {"species": None, "split": ("train", "dev")},
        {"label": None, "Usage": ("Training", "Test")},
        {"label": None, "split": ("train", "test"), "fold": (0, 1)},
    ],
    ids=" ".join,
)
def test_a_column_of_splits_needs_neither_that_name_nor_labels(name, columns):
    download, tested = write_listed(name, columns)
    assert set(download.read()[2]) == tested
    if name == "meta.csv" and "label" in columns:
        download.root /= name
        assert set(download.read()[2]) == tested


@pytest.mark.parametrize(
    ("column", "values"), [("is_training_image", (1, 0)), ("use", ("train", "PublicTest"))]
)
def test_a_column_that_may_hold_the_split_is_refused(column, values):
    write_listed("meta.csv", {"label": None, column: values})
    for source in "photos", "photos/meta.csv":
        with pytest.raises(InputError, match=rf"data\.split={column}=VALUE"):
            load(source)
        assert len(load(source, split=f"{column}={values[1]}").train.y) == 14
        assert len(load(source, split="random").train.y) == 16


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("cat/3", "cat/99", "there is no file"), ("3.png,cat", "3.png,cat,cat", "more cells")],
)
def test_a_bad_row_does_not_void_a_list_but_other_images_do(old, new, message):
    download, _ = write_listed("meta.csv", {"label": None, "split": ("train", "test")})
    text = (download.root / "meta.csv").read_text().replace(old, new, 1)
    download.write("meta.csv", text)
    with pytest.raises(InputError, match=rf"line 5.*{message}.*data\.exclude=meta\.csv"):
        download.read()
    download.write("meta.csv", text.replace(new, old).replace(".png", "x.png"))
    assert "meta.csv" in download.read(split="random")[0].notes[0]


@pytest.mark.parametrize("name", ["metadata.parquet", "eval_results.csv"])
def test_a_table_about_the_images_is_neither_the_data_nor_its_split(name):
    dataset = write_listed(name, {"label": None})[0].read()[0]
    assert dataset.class_names == ("cat", "dog") and len(dataset.test.y) == 4


@pytest.mark.parametrize(("suffix", "head"), [(".csv", "filename,label\n"), (".txt", "")])
def test_lists_may_contradict_folders_that_have_their_own_split(suffix, head):
    download = Download().fill(*(f"{s}/part{p}" for s in ("train", "test") for p in (1, 2)))
    for split in "train", "test":
        own = (file for file in download.images if file.startswith(split))
        download.write(split + suffix, head + "".join(f"{f},c{int(f[-5]) % 2}\n" for f in own))
    with pytest.raises(InputError, match=r"data\.label_column=label.*data\.layout=class"):
        download.read()
    assert download.read(layout="class")[0].class_names == ("part1", "part2")
    assert download.read(label_column="label")[2] == {
        file: f"c{int(file[-5]) % 2}" for file in download.images if file.startswith("test")
    }


@pytest.mark.parametrize("name", ["eval", "dev", "holdout", "valid"])
@pytest.mark.parametrize("shape", ["{s}/{c}", "{c}/{s}"])
def test_other_names_for_a_test_set_beside_train(shape, name):
    download = Download().fill(*(shape.format(s=s, c=c) for s in ("train", name) for c in "ab"))
    assert set(download.read()[2]) == {file for file in download.images if name in file}


def test_a_list_of_test_images_that_lie_among_the_training_images_is_refused():
    download = Download().fill("train/a", "train/b", "val/a", "val/b")
    download.write("test.txt", "train/a/0.png\n")
    with pytest.raises(InputError, match=r"0\.png is for test in test\.txt.*exclude=test\.txt"):
        download.read()
    assert len(download.read(exclude="test.txt")[1]) == 12


def test_a_test_set_under_other_class_names_is_not_replaced():
    download = Download().fill("train/cat", "train/dog", "test/cats", "test/dogs")
    with pytest.raises(
        InputError, match=r"'cats', 'dogs', and train has 'cat', 'dog'.*data\.exclude"
    ):
        download.read()
    assert len(download.read(exclude="test")[2]) == 2


def test_a_file_that_arrives_after_the_data_was_cached_is_mentioned():
    download = Download().fill("train/a", "train/b", "test/a", "test/b")
    assert not download.read()[0].notes
    download.write("preview.png")
    assert "preview.png" in download.read()[0].notes[0]
    shutil.rmtree(download.root)
    download.root.mkdir()
    for name, array in ("x", np.arange(12)), ("y", np.arange(12) % 2):
        np.save(download.root / name, array)
    download.write("more/old.npy")
    assert "more/old.npy" in load("photos").notes[0]


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        ("photos", {"exclude": "mask"}, "has mask, which is no file or column"),
        ("photos", {"label_column": "kind"}, "has no such column"),
        ("photos", {"layout": "domain/class"}, "needs 2 levels"),
        ("photos", {"layout": "domain"}, "It needs class"),
        ("photos", {"split": "names"}, "sets no test examples apart"),
        ("photos", {"split": "fold"}, "random, names, or a column and its value"),
        ("digits", {"split": "random"}, "has a test set of its own"),
        ("digits", {"layout": "class"}, "is for a path"),
        ("digits", {"header": False}, "is for a path"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(source, fields, message):
    Download().fill("a", "b")
    with pytest.raises(InputError, match=message):
        load(source, **fields)
