"""Tell which split a name stands for, and find the signs of a split that was not read."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from jaxcl.data.files import reading

TRAIN_NAMES = "train", "training"
RARE_TEST_NAMES = "eval", "evaluation", "dev", "holdout"
TEST_NAMES = "test", "testing", "validation", "valid", "val", *RARE_TEST_NAMES  # By preference.
LOOSE_NAMES = "valid", *RARE_TEST_NAMES  # They have other meanings, as valid has beside invalid.
MOST_FOLDS = 20  # A column with more values holds no split.

_SPLIT = re.compile(rf"({'|'.join((*TRAIN_NAMES, *TEST_NAMES))})(val|set|data|list|images?|imgs?)?")
_FILLERS = {"set", "data", "dataset", "split", "list", "seg", "image", "images", "img", "imgs"}
_DIVISIONS = {"split", "splits", "fold", "folds", "kfold", "partition", "subset", "setid"}
# A word for a test set as a cell, a key or a part of a path, and not as a word in a sentence.
_EDGE = rb"""[\r\n"',;\t/<>:_]"""
_TEST_VALUE = re.compile(rb"(?i)(^|%b) *(test(ing)?|e?val|validation|holdout)%b" % (_EDGE, _EDGE))
_DATA_FILES = re.compile(
    r"(?i)\.([ct]sv|txt|li?st|data?|jsonl?|ya?ml|xml|mat|pkl|np[yz]|parquet|xlsx)"
)
NAMES_SIGN = "Its images' paths name splits. To follow those, set data.split=names."


def words(name: str) -> list[str]:
    """Split a name into words: TrainImages_2 gives train, images and 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@functools.lru_cache(1024)  # Each image's folders are looked at.
def named_in(name: str) -> str | None:
    """Return "train" or one of `TEST_NAMES`, if the name has such a word."""
    if not _SPLIT.search(name.lower()):  # A fast path for most images' own names.
        return None
    found = {match[1] for match in map(_SPLIT.fullmatch, words(name)) if match}
    if found & set(TRAIN_NAMES):
        return None if "test" in found else "train"
    return next((split for split in TEST_NAMES if split in found), None)


def other_words(name: str) -> tuple[str, ...]:
    """Return the words that say something else: "cars" of cars_train, and none of test_set1."""
    rest = (word for word in words(name) if len(word) > 1 and not word.isdecimal())
    return tuple(word for word in rest if word not in _FILLERS and not _SPLIT.fullmatch(word))


def is_split(name: str) -> bool:
    """Tell whether the name says only which split it is, as test_images does and test tube not."""
    return bool(named_in(name)) and not other_words(name)


def choose(found: Collection[str]) -> dict[str, str]:
    """Map "train", and "test" if any of the `found` splits can be one, to the split to read."""
    tests = [name for name in TEST_NAMES if name in found]
    return {"train": "train", "test": tests[0]} if tests else {"train": "train"}


def suggests_split(name: str) -> bool:
    """Tell whether a column, an array or a file is named like a split, as is_test and fold are."""
    own = words(name)
    is_joined = any(re.match("(is|x|y)?(train|test)", word) for word in own)
    return own == ["set"] or is_joined or bool(named_in(name) or _DIVISIONS.intersection(own))


def in_path(parts: Sequence[str]) -> str:
    """Return the split that is named last in a path, or else nothing."""
    return next(filter(None, map(named_in, reversed(parts))), "")


def divide(names: Iterable[str]) -> bool:
    """Tell whether some of these names, but not all, have a word for a test set."""
    found = set(map(named_in, names))
    tests = found - {None, "train"}
    return len(found) > 1 and bool(tests if "train" in found else tests - set(LOOSE_NAMES))


def data_files(files: Iterable[Path]) -> list[Path]:
    return [path for path in files if _DATA_FILES.fullmatch(path.suffix)]


def signs_in_files(unread: Iterable[Path]) -> Iterator[str]:
    """Describe each file that may hold a split, by its name or by the words in it."""
    for path in data_files(unread):
        with reading(path), path.open("rb") as file:
            content = file.read(2**24)
        if suggests_split(path.stem) or _TEST_VALUE.search(content):
            yield (
                f"{path} may hold one. List its test images, a path a line, in a file test.txt "
                "beside their folders, or add a column split to the table."
            )
