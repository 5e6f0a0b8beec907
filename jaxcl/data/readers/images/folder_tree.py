"""Tell each image's split and levels from its folders, and refuse folders with two readings."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl.data.files import drop_excluded, listing
from jaxcl.data.labels import normalise_accents
from jaxcl.data.readers import splits
from jaxcl.data.settings import Data
from jaxcl.errors import InputError, some

_MASKS = {"mask", "seg", "segmentation", "annotation", "label", "map", "trimap"}
_MASKS |= {"thumb", "thumbnail"}
_MASKS |= {f"{word}s" for word in _MASKS} | {"gt", "groundtruth", "depth"}
_ANY_MASK = re.compile("|".join(_MASKS), re.IGNORECASE)
# Downloads have folders of these names beside their classes.
_ASIDES = {"image", "images", "img", "imgs", "jpegimages", "rgb", "extra", "sample", "samples"}
_ASIDES |= {"unlabeled", "unlabelled", "pred", "predictions", "docs", "meta", "metadata", "lists"}
_ASIDES |= _MASKS - {"mask", "map", "label"}
_NOT_READ = ".heic", ".heif", ".avif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".arw"


class ImageFolder(NamedTuple):
    """The images of one folder."""

    images: list[Path]
    levels: tuple[Path, ...]  # The folders above them, without splits and wrappers.
    split: str

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(normalise_accents(level.name).strip() for level in self.levels)


def places(root: Path, images: Iterable[Path], layout: str | None) -> list[ImageFolder]:
    """Group the images by folder, and find each folder's split and levels."""
    by_folder = collections.defaultdict(list)
    for image in images:
        by_folder[image.parent].append(image)
    found = []
    for folder, own in by_folder.items():
        upwards = (folder, *folder.parents)[: len(folder.parts) - len(root.parts)]
        found.append(ImageFolder(own, upwards[::-1], "train"))
    needed = len((layout or "class").split("/"))
    depths = range(max(len(place.levels) for place in found))
    split_depths = [d for d in depths if _are_splits(found, d)]
    split_depths = split_depths or [d for d in depths if _has_splits(found, d)]
    if split_depths and (not layout or len(depths) > needed):
        depth = split_depths[0]
        rest = min(splits.other_words(p.names[depth]) for p in found if len(p.levels) > depth)
        found = [_take_split(place, depth, rest) for place in found if place.levels]
    unwrapped = []
    for split in dict.fromkeys(place.split for place in found):
        unwrapped += _unwrap([place for place in found if place.split == split], needed)
    return unwrapped


def _are_splits(found: Sequence[ImageFolder], depth: int) -> bool:
    """Tell whether all the folders of one level are named for splits, and for nothing else.

    Beside cars_train, cars_test is a split. Beside bus, train is not.
    """
    folders = {place.levels[depth] for place in found if len(place.levels) > depth}
    named = {(folder.parent, splits.named_in(folder.name)) for folder in folders}
    kinds = {split for _, split in named}
    rests = {splits.other_words(folder.name) for folder in folders}
    is_plain = rests == {()} or (len(rests) == 1 and "train" in kinds and len(kinds) > 1)
    return is_plain and None not in kinds and len(named) == len(folders)


def _has_splits(found: Sequence[ImageFolder], depth: int) -> bool:
    """Tell whether a level has, beside others, splits with the same folders in them."""
    named = [p for p in found if len(p.levels) > depth + 1 and splits.is_split(p.names[depth])]
    train = {p.names[depth + 1] for p in named if splits.named_in(p.names[depth]) == "train"}
    others = (p for p in named if splits.named_in(p.names[depth]) != "train")
    return _are_splits(named, depth) and any(place.names[depth + 1] in train for place in others)


def _take_split(place: ImageFolder, depth: int, rest: tuple[str, ...]) -> ImageFolder:
    if len(place.levels) <= depth:  # As cat/1.jpg is beside cat/test/.
        return place
    levels = place.levels[:depth] + place.levels[depth + 1 :]
    name = place.levels[depth].name
    is_stray = splits.other_words(name) != rest
    return ImageFolder(place.images, levels, name if is_stray else splits.named_in(name) or name)


def _unwrap(found: list[ImageFolder], needed: int) -> list[ImageFolder]:
    """Drop each spare level whose name is always the same, as that of images/ or unzipped/ is."""
    for depth in reversed(range(min(len(place.levels) for place in found))):
        is_spare = all(len(place.levels) > needed for place in found)
        if is_spare and len({place.names[depth] for place in found}) == 1:
            found = [p._replace(levels=p.levels[:depth] + p.levels[depth + 1 :]) for p in found]
    return found


def check_classes_by_name(root: Path, train: Sequence[ImageFolder]) -> None:
    """Refuse a top level that may be something else than the classes, for want of a layout."""
    classes = {place.names[0] for place in train}
    owners = collections.defaultdict(set)
    for place in train:
        if len(place.levels) > 1:
            owners[place.names[1].lower()].add(place.names[0])
    with_folders = set().union(*owners.values())
    for name in sorted(classes):
        split = splits.named_in(name) if splits.is_split(name) else None
        may_be_class = split is None or (split in ("train", "valid") and name not in with_folders)
        rest = [word for word in splits.words(name) if word not in _MASKS]
        masks_another = rest != splits.words(name) and rest in map(splits.words, classes)
        if not may_be_class or masks_another or "".join(splits.words(name)) in _ASIDES:
            raise InputError(
                f"The layout of {root} is ambiguous: it has {some(sorted(classes))}, and {name} "
                "may be no class. Name the folders that are neither classes nor splits in "
                "data.exclude. If they all are classes, set data.layout=class."
            )
    for name in classes:
        if name.lower() in owners:
            owners[name.lower()].add(name)
    shared = [name for name, own in owners.items() if len(own) > 1]
    if shared:
        shared.sort(key=lambda name: name not in _MASKS)
        raise InputError(
            f"The layout of {root} is ambiguous: {some(sorted(with_folders))} hold folders such as "
            f"{some(shared)}, and either could be the classes. If the inner ones are, set "
            "data.layout=domain/class. If the outer ones are, set data.layout=class or "
            f"class/domain, or if {shared[0]} holds no examples, data.exclude={shared[0]}."
        )


def signs_of_groups(train: Sequence[ImageFolder]) -> list[str]:
    """Describe each class with several folders, whose images may be the frames of one clip."""
    inner = collections.defaultdict(list)
    for place in train:
        if len(place.images) > 1:
            inner[place.levels[0]].append(place.levels[-1].name)
    return [
        f"{folder} has images in {some(names)}. To keep each such folder on one side of every "
        "split, give every class three or more, and set data.layout=class/group."
        for folder, names in inner.items()
        if len(names) > 1
    ]


def check_none_lost(root: Path, folders: set[Path], files: Sequence[Path], data: Data) -> None:
    """Refuse a class that would be merged with another, or lose images for their type."""
    counts = collections.Counter((f.parent, normalise_accents(f.name).strip()) for f in folders)
    for (parent, name), count in counts.items():
        if count > 1:
            raise InputError(f"{parent} is ambiguous: two of its folders are named {name!r}.")
    for file in files:
        if file.name.lower().endswith(_NOT_READ):
            raise InputError(
                f"{file} is an image of a type that is not read. Convert those to JPEG or PNG, or "
                f"to do without them, set data.exclude=*{file.suffix}."
            )
    known = {folder.name for folder in folders}
    for parent in sorted({folder.parent for folder in folders}):
        for path in drop_excluded(root, listing(parent)[0], data.exclude):
            is_aside = path.name.lower() in _ASIDES or splits.suggests_split(path.name)
            if path.name not in known and not is_aside:
                raise InputError(
                    f"The class {path} is empty: it has no images of a type that is read. If it "
                    f"is no class, set data.exclude={path.name}."
                )


def check_no_masks(root: Path, found: Sequence[ImageFolder], level: int) -> None:
    """Refuse a class of which a large part is named like masks, or pairs with the rest."""
    counts = collections.Counter[tuple[str, str]]()
    sizes = collections.Counter[str]()
    for place in found:
        label = place.names[level]
        stems = collections.Counter(f.stem for f in place.images)
        possible = _MASKS - set(splits.words(label))
        folders = " ".join(place.names[level + 1 :])
        sizes[label] += len(place.images)
        for image in place.images:
            name = f"{folders} {image.stem}"
            if _ANY_MASK.search(name):  # Splitting every name into words would be slow.
                counts.update((f"*{word}*", label) for word in possible & set(splits.words(name)))
            counts[f"*{image.suffix}", label] += stems[image.stem] > 1
    for (pattern, label), count in sorted(counts.items(), key=lambda item: item[0][0] != "*.png"):
        if max(2, sizes[label] / 4) <= count < sizes[label]:
            raise InputError(
                f"In {root}, {count:,} of the {sizes[label]:,} images of {label!r} are named "
                f"{pattern}, and may be masks of the others. If so, set data.exclude={pattern}. If "
                "they are examples, set data.trust=masks."
            )
