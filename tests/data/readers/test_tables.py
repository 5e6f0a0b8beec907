"""Tables of features, Parquet files of images, lists without commas, and IDX files."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from jaxcl import InputError
from tests.data.writers import SAVED_AS, idx, noise, write_images
from tests.support import load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, Y = noise(18, 2) / 4, np.array(["007", "7", "None"] * 6)
IMAGES, NUMBERS = noise(18, 4, 4), np.arange(18) % 3


def as_arrays(x, y, train=None):
    if train is None:
        return load({"x": x, "y": y}).fingerprint
    return load(
        {"x": x[:train], "y": y[:train], "x_test": x[train:], "y_test": y[train:]}
    ).fingerprint


def table(header="a,b,label", line="{a},{b},{y}", rows=range(18)):
    lines = [line.format(i=i, a=X[i, 0], b=X[i, 1], y=Y[i]) for i in rows]
    return "\n".join([header, *lines]) + "\n"


WAYS = {way: save for way, save in SAVED_AS.items() if way != "other columns"} | {
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "spaces": lambda text: text.replace(",", " ").encode(),
    "joined": lambda text: text.replace(",None\n", ",None\na,b,label\n", 1).encode(),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_table_as_people_save_it_is_the_arrays(way):
    Path("t.csv").write_bytes(WAYS[way](table()))
    dataset = load("t.csv")
    assert dataset.fingerprint == as_arrays(X, Y) and dataset.class_names == ("007", "7", "None")


def test_row_numbers_and_excluded_columns_are_no_features():
    Path("t.csv").write_text(table(",Id,a,Kind,b,note", "{i},{i},{a},{y},{b},text"))
    dataset = load("t.csv", label_column="kind", exclude="Note")
    assert dataset.fingerprint == as_arrays(X, Y)
    assert "not used: unnamed: 0, id, note" in dataset.notes[0]
    assert load("t.csv", label_column="kind").fingerprint == dataset.fingerprint


def test_a_folder_of_tables_keeps_its_split_and_matches_columns_by_name():
    Path("t").mkdir()
    Path("t/train.csv").write_text(table(rows=range(12)))
    Path("t/val.csv").write_text(table("label,b,a", "{y},{b},{a}", range(12, 18)))
    Path("t/test.csv").write_text(table("a,b", "{a},{b}"))
    dataset = load("t")
    assert dataset.fingerprint == as_arrays(X, Y, 12) and "test.csv" in dataset.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("a,b,kind"), r"no column named label, only: a, b, kind\. Set data\.label_column"),
        (table("a,class,label"), "could be in the column label or class"),
        (table("1,2,3"), "no header"),
        (table() + "\n1,,7\n", r"line 21 has no value in the column b.*\(1 in all"),
        (table() + "1,red,7\n", r"line 20 has 'red' in the column b.*data\.exclude=b"),
        (table() + "1,2,\n", "line 20 has no value in the column label"),
        (table() + "1,2,7,9\n", "line 20 has more cells"),
        (table("a;b;label", "1,234;{i};{y}"), "line 2 has '1,234' in the column a"),
        (table("a;b;label", "0,5;1.234;{y}"), r"line 2 has '0,5' in the column a.*data\.decimal"),
        ("a.png 1 4\n", "line 1 has several values after the path"),
        ("a.png 1\nb.heic 2\n", "line 2 is not an image's path and a label"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_table_gets_its_true_cause(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load("t.csv")


@pytest.mark.parametrize("header", ["", "filename label\n"])
@pytest.mark.parametrize("gap", [" ", "\t", ","])
def test_lines_of_a_path_and_a_label(header, gap):
    paths = write_images(Path("my photos"), IMAGES, ["day 1"] * 18)
    lines = [f"{path}{gap}{y}\n" for path, y in zip(paths, Y, strict=True)]
    Path("list.txt").write_text(header.replace(" ", gap) + "".join(lines))
    Image.new("L", (4, 4)).save("my photos/day 1/late.png")
    dataset = load("list.txt")
    assert dataset.fingerprint == as_arrays(IMAGES, Y) and "late.png" in dataset.notes[0]


def write_parquet(path, columns, **class_names):
    features = {key: {"_type": "ClassLabel", "names": own} for key, own in class_names.items()}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=about), path, row_group_size=4)


def encoded(rows):
    files = [io.BytesIO() for _ in IMAGES[rows]]
    for file, pixels in zip(files, IMAGES[rows], strict=True):
        Image.fromarray(pixels).save(file, "PNG")
    return [{"bytes": file.getvalue(), "path": None} for file in files]


SHARDS = {"train-00000-of-00002": slice(6), "train-00001-of-00002": slice(6, 12)}


@pytest.mark.parametrize("label", ["label", "Kind"])
@pytest.mark.parametrize("withheld", [False, True])
def test_hugging_face_images_keep_their_split_their_size_and_their_class_names(label, withheld):
    tested, other = ("validation", "test") if withheld else ("test", "validation")
    shards = SHARDS | {f"{tested}-00000-of-00001": slice(12, 18), other: slice(3)}
    for name, rows in shards.items():
        y = [-1] * 3 if name == other and withheld else NUMBERS[rows]
        names = {label: ["zebra", "crane", "crane"]}
        write_parquet(f"hub/data/{name}.parquet", {"img": encoded(rows), label: y}, **names)
    dataset = load("hub")
    assert dataset.fingerprint == as_arrays(IMAGES, NUMBERS, 12)
    assert dataset.class_names == ("zebra", "crane (1)", "crane (2)")
    assert f"{other}.parquet" in dataset.notes[0]
    Path("hub/data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="1 of the 2 Parquet files of train"):
        load("hub")


def test_two_columns_of_classes_or_two_data_sets_need_a_choice():
    columns = {"image": encoded(slice(18)), "fine": NUMBERS, "coarse": NUMBERS // 2}
    for config in "en", "fr":
        write_parquet(f"hub/{config}/train.parquet", columns, fine=[*"abc"], coarse=[*"AB"])
    with pytest.raises(InputError, match=r"could be en/train\.parquet or fr/train\.parquet"):
        load("hub")
    with pytest.raises(InputError, match=r"fine or coarse\. Set data\.label_column"):
        load("hub/en")
    assert load("hub", exclude="fr", label_column="coarse").class_names == ("A", "B")


@pytest.mark.parametrize("features", [{"a": X[:, 0], "b": X[:, 1]}, {"embedding": list(X)}])
def test_a_parquet_table_of_features_with_a_column_of_splits(features):
    write_parquet("t.parquet", features | {"label": Y, "split": ["train"] * 12 + ["Test"] * 6})
    assert load("t.parquet").fingerprint == as_arrays(X, Y, 12)


def write_tables(**texts):
    Path("t").mkdir()
    for name, text in texts.items():
        Path(f"t/{name}.csv").write_text(text)
    return "t"


def test_a_folder_of_tables_that_is_not_read_gets_its_true_cause():
    write_tables(train=table("a,b,species"), test=table("a,b,species"))
    with pytest.raises(InputError, match=r"only: a, b, species\. Set data\.label_column"):
        load("t")
    Path("t/trainval.csv").write_text(table("a,b,species"))
    with pytest.raises(InputError, match=r"train split could be train\.csv or trainval\.csv"):
        load("t", label_column="species")


def test_a_whole_number_is_one_class_with_or_without_its_point():
    write_tables(train="a,label\n1,0.0\n2,1.0\n3,2.0\n", test="a,label\n1.5,0\n2.5,1\n3.5,2\n")
    assert load("t").class_names == ("0", "1", "2")
    assert load({"x": X, "y": ["1", "1.0", "2"] * 6}).class_names == ("1", "2")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_column_that_may_hold_the_split_is_no_feature(suffix):
    def source(**columns):
        frame = pandas.DataFrame({"a": X[:, 0], **columns, "b": X[:, 1], "label": Y})
        (frame.to_csv if suffix == ".csv" else frame.to_parquet)(f"t{suffix}", index=False)
        return f"t{suffix}"

    assert load(source(set=["train"] * 12 + ["eval"] * 6)).fingerprint == as_arrays(X, Y, 12)
    assert load(source(test_score=np.arange(18), std_dev=np.arange(18) % 2 / 2)).shape == (4,)
    for name, values, tested in (
        ("is_test", np.arange(18) > 11, "True"),
        ("fold", np.arange(18) // 6, "2"),
        ("use", ["Training"] * 12 + ["PublicTest"] * 6, "PublicTest"),
    ):
        with pytest.raises(InputError, match=rf"{tested}.*data\.split={name}=VALUE.*=random"):
            load(source(**{name: values}))
        assert load(f"t{suffix}", split=f"{name}={tested}").fingerprint == as_arrays(X, Y, 12)
        assert load(f"t{suffix}", split="random").fingerprint == as_arrays(X, Y)
    assert load(source(fold=np.arange(18) // 6), trust="fold").feature_names == ("a", "fold", "b")
    second = source(use=["Training"] * 9 + ["PrivateTest"] * 3 + ["PublicTest"] * 6)
    assert len(load(second, split="use=PublicTest").train.y) == 9


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_features_keep_their_names_as_written_and_through_the_cache(suffix, monkeypatch):
    frame = pandas.DataFrame({"id": range(18), "Width": X[:, 0], "label": Y, "Age": X[:, 1]})
    Path("t").mkdir()
    for name, own in ("train", frame[:12]), ("test", frame.iloc[12:, ::-1]):
        (own.to_csv if suffix == ".csv" else own.to_parquet)(f"t/{name}{suffix}", index=False)
    first = load("t")
    assert first.fingerprint == as_arrays(X, Y, 12)
    monkeypatch.delattr("jaxcl.data.readers.tables.examples._dataset")  # Only the cache can answer.
    assert first.feature_names == load("t").feature_names == ("Width", "Age")


@pytest.mark.parametrize(
    ("name", "merged"),
    [
        *((own, True) for own in ("train-{}", "train/000{}", "part-{0}-{0}f3a9c1e-c000.snappy")),
        *((own, False) for own in ("task{}_train", "train_fold{}", "task{}-0-of-2", "train{}")),
    ],
)
def test_only_shards_are_merged(name, merged):
    for i, rows in enumerate((slice(9), slice(9, 18))):
        write_parquet(f"t/{name.format(i)}.parquet", {"x": list(X[rows]), "label": Y[rows]})
    if merged:
        dataset = load("t")
        assert dataset.fingerprint == as_arrays(X, Y) and not dataset.feature_names
    else:
        with pytest.raises(InputError, match=r"ambiguous: its train split.*data\.exclude"):
            load("t")


def write_idx(pattern):
    Path("idx").mkdir(exist_ok=True)
    for split, rows in ("train", slice(12)), ("test", slice(12, 18)):
        for kind, array in ("images", IMAGES[rows]), ("labels", NUMBERS[rows].astype(np.uint8) + 1):
            path = Path("idx", pattern.format(split, kind, array.ndim))
            path.write_bytes(gzip.compress(idx(array)) if path.suffix == ".gz" else idx(array))
    return path


@pytest.mark.parametrize("pattern", ["emnist-letters-{}-{}-idx{}-ubyte.gz", "k49_{}_{}.idx"])
def test_idx_files_under_other_names(pattern):
    last = write_idx(pattern)
    assert load("idx").fingerprint == as_arrays(IMAGES, NUMBERS, 12)
    write_idx("emnist-digits-{}-{}-idx{}-ubyte")
    with pytest.raises(InputError, match=r"2 sets of IDX files\. Name a file"):
        load("idx")
    assert load(last).class_names == ("1", "2", "3")
    last.with_name(pattern.format("test", "images", 3)).unlink()
    with pytest.raises(InputError, match="no IDX file of test images"):
        load(last)


def test_the_labels_in_another_form_are_no_feature():
    frame = pandas.DataFrame({"a": X[:, 0], "class_idx": NUMBERS, "label": Y})
    frame.assign(travel_class=np.arange(18) % 2).to_csv("t.csv", index=False)
    with pytest.warns(UserWarning, match="class_idx"):
        assert load("t.csv").feature_names == ("a", "travel_class")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["é", "Ü", "año", "€5"])
def test_names_keep_their_letters_in_any_encoding(encoding, name):
    Path("t.csv").write_bytes(table().replace("None", name).encode(encoding))
    assert set(load("t.csv").class_names) == {"007", "7", name}


def test_each_line_that_is_no_row_is_mentioned():
    text = "Export of 3 May\nClass,all\n\n" + table().replace("None\n", "None\na,b,label\n", 2)
    Path("t.csv").write_text(text)
    dataset = load("t.csv")
    assert dataset.fingerprint == as_arrays(X, Y)
    assert "skipped: 2, from 'Export of 3 May'" in dataset.notes[0]
    assert "2 lines such as line 8 repeat the header" in dataset.notes[1]


def test_no_row_is_taken_for_a_comment_or_swallowed_by_a_quote():
    Path("t.csv").write_text(table("label,a,b", "# {y},{a},{b}"))
    assert load("t.csv").fingerprint == as_arrays(X, Y)
    lines = table("a,b,note,label", '{a},{b},5" nail,{y}').splitlines()
    Path("t.csv").write_text("\n".join(lines))
    assert load("t.csv", exclude="note").fingerprint == as_arrays(X, Y)
    lines[4], lines[9] = (line.replace('5" nail', '"') for line in (lines[4], lines[9]))
    Path("t.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="line 5 opens a quote"):
        load("t.csv", exclude="note")


@pytest.mark.parametrize("way", ["windows", "semicolons", "unicode text", "decimal commas"])
@pytest.mark.parametrize(("line", "number"), [("{y},{a},{b}", 0), ("{a},{b},{y}", -1)])
def test_a_table_without_a_header_keeps_its_first_row(way, line, number):
    Path("t.csv").write_bytes(WAYS[way](table("", line)))
    with pytest.raises(InputError, match="if that line is no header, to its number"):
        load("t.csv")
    dataset = load("t.csv", label_column=number)
    assert dataset.fingerprint == as_arrays(X, Y) and dataset.class_names == ("007", "7", "None")


@pytest.mark.parametrize("header", ["0,1,2", "a,b,kind"])
def test_a_header_is_not_taken_for_a_row(header):
    Path("t.csv").write_text(table(header))
    with pytest.raises(InputError, match=r"data\.header=true"):
        load("t.csv", label_column=2)
    assert load("t.csv", label_column=2, header=True).fingerprint == as_arrays(X, Y)


def test_a_row_whose_label_is_y_is_not_taken_for_the_header():
    Path("t.csv").write_text(table("").replace("007", "y"))
    with pytest.raises(InputError, match=r"data\.header=false, and data\.label_column=2"):
        load("t.csv")
    dataset = load("t.csv", header=False, label_column=2)
    assert len(dataset.train.y) + len(dataset.test.y) == 18


@pytest.mark.parametrize(
    ("cells", "decimal", "values"),
    [
        ("1,234;2,500", "comma", [1.234, 2.5]),
        ("1,234;2,500", "point", [1234, 2500]),
        ("1,234.5;0.5", "point", [1234.5, 0.5]),
        ("1.234,5;2.500", "comma", [1234.5, 2500]),
    ],
)
def test_a_comma_that_may_mark_thousands_needs_data_decimal(cells, decimal, values):
    Path("t.csv").write_text(table("i;a;b;label", f"{{i}};{cells};{{y}}"))
    with pytest.raises(InputError, match=rf"line 2 .*data\.decimal={decimal}"):
        load("t.csv")
    np.testing.assert_allclose(load("t.csv", decimal=decimal).train.x[0][1:], values, 1e-6)


def test_a_test_table_is_passed_over_only_if_it_has_no_labels():
    write_tables(train=table(rows=range(12)), test=table("a,b,kind", rows=range(12, 18)))
    with pytest.raises(InputError, match=r"test\.csv has no column named label"):
        load("t")
    Path("t/test.csv").write_text(table(rows=range(12, 18)))
    with pytest.raises(InputError, match=r"test\.csv lies beside it.*Name their folder"):
        load("t/train.csv")
    assert load("t").fingerprint == as_arrays(X, Y, 12)
    Path("t/train.csv").write_text(table())
    for unlabelled in table("a,b", "{a},{b}"), table(line="{a},{b},"):
        Path("t/test.csv").write_text(unlabelled)
        assert load("t").fingerprint == load("t/train.csv").fingerprint == as_arrays(X, Y)


@pytest.mark.parametrize(("decimal", "bad"), [("point", "1,5"), ("comma", "0.25")])
def test_only_a_mark_between_thousands_is_dropped(decimal, bad):
    Path("t.csv").write_text(table("a;b;label", "1,5;0.25;{y}"))
    with pytest.raises(InputError, match=f"line 2 has '{bad}' .* needs a finite number"):
        load("t.csv", decimal=decimal)


@pytest.mark.parametrize(
    ("train", "test"),
    [("data", "data_test.csv"), ("train_clean", "test.tsv"), ("train/rows", "test/rows.csv")],
)
def test_a_test_table_near_the_one_that_is_named_is_not_passed_over(train, test):
    for name in f"{train}.csv", test:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(table())
    with pytest.raises(InputError, match="lies beside it"):
        load(f"{train}.csv")
    assert load(f"{train}.csv", split="random").fingerprint == as_arrays(X, Y)


def test_test_rows_may_be_marked_and_the_others_left_blank():
    rows = table("a,b,label,istest", "{a},{b},{y},", range(12))
    Path("t.csv").write_text(rows + table("", "{a},{b},{y},1", range(12, 18)))
    with pytest.raises(InputError, match=r"data\.split=istest=VALUE"):
        load("t.csv")
    assert load("t.csv", split="istest=1").fingerprint == as_arrays(X, Y, 12)


def test_true_and_false_are_features():
    rows = (f"{X[i, 0]},{i % 2 == 1},{Y[i]}\n" for i in range(18))
    Path("t.csv").write_text("a,flag,label\n\n" + "".join(rows))
    assert load("t.csv").fingerprint == as_arrays(np.c_[X[:, 0], np.arange(18) % 2], Y)
