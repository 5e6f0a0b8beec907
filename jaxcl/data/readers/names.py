"""Tell from the name of a folder or a file whether it holds a split, masks or images."""

import re

from jaxcl.data.readers.assembly import RARE_TEST_NAMES, TEST_NAMES, TRAIN_NAMES

_CONTAINERS = {"image", "images", "img", "imgs", "jpegimages", "rgb"}
_FILLERS = {"set", "data", "dataset", "split", "list", "seg", *_CONTAINERS}
_MANY_MASKS = {"masks", "maps", "segmentations", "annotations", "labels", "trimaps", "thumbnails"}
_MANY_MASKS |= {"segmentation", "segs", "gt", "groundtruth", "truth", "thumbs"}
_MASKS = {"mask", "map", "seg", "annotation", "label", "trimap", "depth", "thumb", *_MANY_MASKS}
_LOOSE = "valid", *RARE_TEST_NAMES
_ASIDES = {"extra", "unlabeled", "unlabelled", "sample", "samples", "submission", "inference"}
_ASIDES |= {"pred", "predict", "prediction", "predictions", *_LOOSE}
_ASIDES |= {"meta", "metadata", "docs", "lists", "splits", "boxes", "bboxes"}
_SPLIT = re.compile(rf"({'|'.join((*TRAIN_NAMES, *TEST_NAMES))})(val|set|data|list|images?|imgs?)?")


def words(name: str) -> list[str]:
    """Split a name into words: TrainImages_2 gives train, images and 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(name: str) -> str | None:
    """Either "train" or one of `TEST_NAMES`, if the name has such a word."""
    found = {match[1] for word in words(name) if (match := _SPLIT.fullmatch(word))}
    if found & set(TRAIN_NAMES):
        return None if "test" in found else "train"
    return next((split for split in TEST_NAMES if split in found), None)


def without_split(name: str) -> list[str]:
    """The words that say something else: "cars" of cars_train, and none of test_set1."""
    return [word for word in _significant_words(name) if not _SPLIT.fullmatch(word)]


def is_split(name: str) -> bool:
    """Whether the name says only which split it is: test_images does, and "test tube" does not."""
    return bool(split_of(name)) and not without_split(name)


def is_loose(name: str) -> bool:
    """Whether its word for a split has other meanings, as valid has beside invalid."""
    return split_of(name) in _LOOSE


def is_container(name: str) -> bool:
    return name.lower() in _CONTAINERS


def is_aside(name: str) -> bool:
    """Whether it is a name that downloads use beside their data, and hardly for a class."""
    has_word = bool(re.search("[a-zA-Z]{2}", name))
    return has_word and set(_significant_words(name)) <= _ASIDES | _MANY_MASKS


def is_vague(name: str) -> bool:
    """Whether it says too little to show that train and test beside it are classes."""
    return is_aside(name) or name.lower() in {"other", "others", "misc", "unknown", "raw"}


def suggests_masks(name: str) -> bool:
    """Whether it has a word for masks, or for other pictures that are made from the images."""
    return bool(_MASKS.intersection(words(name)))


def is_masks(name: str) -> bool:
    """True of masks, but not of mask or with_mask, which may well be classes."""
    return bool(_MANY_MASKS.intersection(words(name))) and not without_masks(name)


def without_masks(name: str) -> tuple[str, ...]:
    """What an image and its mask have in common, and so do their folders."""
    return tuple(w for w in words(name) if w not in _MASKS | _CONTAINERS and w != "ground")


def _significant_words(name: str) -> list[str]:
    return [w for w in words(name) if len(w) > 1 and not w.isdecimal() and w not in _FILLERS]
