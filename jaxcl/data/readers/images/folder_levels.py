"""Tell what each folder above an image is: a split, a wrapper, masks or a `data.layout` level."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcl.data.dataset import Notes
from jaxcl.data.readers import names
from jaxcl.data.readers.images import masks
from jaxcl.data.readers.images.folder_tree import Folder, some, tree
from jaxcl.errors import InputError


class Place(NamedTuple):
    """The images of one folder."""

    images: list[Path]
    levels: tuple[Folder, ...]  # From the top, without splits and wrappers.
    split: Folder | None

    @property
    def held_out(self) -> bool:
        return self.split is not None and names.split_of(self.split.name) != "train"


def places(
    root: Path, images: Sequence[Path], layout: str | None
) -> tuple[list[Place], Notes, set[str]]:
    """Group the images by folder.

    Also returns notes, and the classes that are named like masks or like a folder of images. Raises
    `InputError` where a folder could be two things, and `layout` does not say which.
    """
    survey = _Survey(tree(root, images), layout)
    found = list(survey.descend(survey.top, (), None))
    if files := survey.masks:
        note = f"{len(files):,} files such as {files[0]} are not used: their names and places are "
        note += "those of masks or annotations. A list can name any that you want."
        survey.notes[note] = files
    return found, survey.notes, survey.odd_classes


class _Survey:
    def __init__(self, root: Folder, layout: str | None):
        self._stated, self._levels = layout is not None, len((layout or "class").split("/"))
        self.notes: dict[str, Sequence[Path]] = {}
        self.masks: list[Path] = []
        self.odd_classes: set[str] = set()
        self.top = root
        # Unzipping often leaves a folder within a folder.
        while not self.top.images and _wraps(self.top, self._levels):
            self.top = self.top.inner[0]
        self._in_both_splits = _in_both_splits(self.top)

    def descend(
        self, folder: Folder, levels: tuple[Folder, ...], split: Folder | None
    ) -> Iterator[Place]:
        missing = self._levels - len(levels)
        inner = self._without_masks(folder, missing)
        if missing > 0:
            splits = self._splits_above_classes(folder, inner, missing, split is None)
        else:
            splits = [] if split else _splits_within_class(inner, bool(folder.images))
        if splits and missing > 0:
            inner = splits
        elif folder.images and (levels or not _wraps(folder, missing)):
            self.masks += (mask_files := masks.among_files(folder.images))
            left_out = set(mask_files)
            yield Place([f for f in folder.images if f not in left_out], levels, split)
        for each in inner:
            if each in splits:
                outer = split if split and names.split_of(split.name) != "train" else each
                yield from self.descend(each, levels, outer)
            elif len(inner) == 1 and _says_nothing(each, folder, levels, missing):
                yield from self.descend(each, levels, split)
            else:
                yield from self.descend(each, (*levels, each), split)

    def _without_masks(self, folder: Folder, missing: int) -> list[Folder]:
        inner = list(folder.inner)
        beside_splits = any(names.is_split(each.name) and each.inner for each in inner)
        for each in masks.among_folders(folder):
            mirror = each.height >= missing and masks.mirrors(each, folder)
            if missing <= 0 or mirror or beside_splits or names.split_of(each.name):
                self.masks += each.every_image()
                inner.remove(each)
            elif not self._stated and not self._is_odd_class(each, folder):
                raise two_readings(
                    folder.path,
                    f"{each.name} holds masks of the images beside it: set "
                    f"data.exclude={each.name}",
                    "it is a class like the others: set data.layout=class",
                )
        for each in inner:
            if missing > 0 and each.images and names.is_container(each.name):
                self._is_odd_class(each, folder)
        return inner

    def _is_odd_class(self, folder: Folder, parent: Folder) -> bool:
        """Whether it is a class despite its name. Those that are go into `odd_classes`."""
        if found := masks.is_class(folder, parent, folder.name in self._in_both_splits):
            self.odd_classes.add(folder.name)
        return found

    def _splits_above_classes(
        self, folder: Folder, inner: list[Folder], missing: int, outermost: bool
    ) -> list[Folder]:
        """The folders in `inner` that are splits.

        A class may be named train, beside bus. So a split must have classes in it, or no siblings
        that look like classes.
        """
        named = [each for each in inner if names.split_of(each.name)]
        strays = [each for each in inner if each not in named]
        if not _are_splits(named, strays):
            return []
        if self._stated and all(each.height < missing for each in named):
            return []
        if strays and all(map(_holds_splits, inner)):
            return []  # As in bus/test/ and train/test/.
        trains = [each for each in named if names.split_of(each.name) == "train"]
        if not all(names.is_vague(each.name) for each in strays):
            paired = trains and any(_is_plain(f, named) for f in named if f not in trains)
            if not outermost or (self._stated and not paired):
                return []
            if not any(each.inner and not each.images for each in named):
                self._check_class_names(folder, named, strays)
                return []
        if not outermost and not trains:  # As in test/test/.
            return named
        if len(trains) != 1 or len(strays) >= min(2, len(named)):
            extra = ",".join(each.name for each in strays or trains[1:])
            raise InputError(
                f"The layout of {folder.path} is ambiguous: it has {some(f.name for f in inner)}. "
                "If these are classes, set data.layout=class. If they are splits, one must be "
                "named train, and the test set test or val"
                + (f"; data.exclude={extra} passes over the others." if extra and trains else ".")
            )
        for each in strays:
            note = f"{each.path} is not used: it is named neither train nor test."
            self.notes[note] = each.every_image()
        return named

    def _check_class_names(self, folder: Folder, named: list[Folder], others: list[Folder]) -> None:
        tests = [f.name for f in named if names.split_of(f.name) != "train" and _is_plain(f, named)]
        if self._stated or not tests:
            return
        if {each.name for each in named} != {"train", "test"}:
            raise two_readings(
                folder.path,
                f"{tests[0]} holds test images with no classes: set data.exclude={tests[0]}, or "
                "list them with their labels",
                f"it is a class like {others[0].name}: set data.layout=class",
            )
        note = f"In {folder.path}, train and test are read as classes, like {others[0].name}. "
        self.notes[note + "If they are splits, list their images with their labels."] = ()


def two_readings(place: Path, one: str, other: str) -> InputError:
    return InputError(f"The layout of {place} is ambiguous. Either {one}. Or {other}.")


def _wraps(folder: Folder, missing: int) -> bool:
    """Whether it has the data in one folder, and beside that only a preview or the like."""
    if len(folder.inner) != 1 or folder.inner[0].height < missing:
        return False
    return not folder.images or len(folder.images) < len(folder.inner[0].every_image())


def _says_nothing(lone: Folder, parent: Folder, levels: tuple[Folder, ...], missing: int) -> bool:
    """Whether a lone subfolder is no level. Further down, it may be its domain's one class."""
    repeats = not levels or lone.name == parent.name
    return names.is_container(lone.name) or (repeats and lone.height >= missing > 0)


def _in_both_splits(folder: Folder) -> set[str]:
    inside = [(names.split_of(split.name), f.name) for split in folder.inner for f in split.inner]
    tested = {name for split, name in inside if split not in ("train", None)}
    return {name for split, name in inside if split == "train"} & tested


def _splits_within_class(inner: list[Folder], beside_images: bool = False) -> list[Folder]:
    named = [each for each in inner if names.split_of(each.name)]
    if not beside_images and all(names.is_loose(each.name) for each in named):
        return []
    plain = [each for each in named if _is_plain(each, named)]
    tested = any(names.split_of(each.name) != "train" for each in plain)
    return plain if tested or len(plain) == len(inner) else []


def _holds_splits(folder: Folder) -> bool:
    return bool(_splits_within_class(folder.inner)) or any(map(_holds_splits, folder.inner))


def _are_splits(named: list[Folder], others: list[Folder]) -> bool:
    """False of "bullet train" and "freight train", and of a valid/ without the others' classes."""
    if all(names.is_loose(each.name) for each in named):
        return bool({f.name for each in named for f in each.inner} & {f.name for f in others})
    both = len({names.split_of(each.name) == "train" for each in named}) == 2
    return both or any(names.is_split(each.name) for each in named)


def _is_plain(folder: Folder, named: list[Folder]) -> bool:
    """Whether its name says only which split it is, as that of cars_test does beside cars_train."""
    split, rest = names.split_of(folder.name), names.without_split(folder.name)
    return not rest or any(
        names.without_split(other.name) == rest and names.split_of(other.name) != split
        for other in named
    )
