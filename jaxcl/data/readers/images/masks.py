"""Recognise masks and other derived pictures, by their names and the images that they pair with."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxcl.data.readers import names
from jaxcl.data.readers.images.folder_tree import Folder


def among_files(images: Sequence[Path]) -> list[Path]:
    """The masks among these files, such as 7_mask.png beside 7.png."""
    if not (suspects := [file for file in images if names.suggests_masks(file.stem)]):
        return []
    stems = _stems(set(images).difference(suspects))
    # 7_mask_2.png is a second mask.
    return [
        file
        for file in suspects
        if (stem := names.without_masks(file.stem)) in stems or (stem[:-1] and stem[:-1] in stems)
    ]


def among_folders(parent: Folder) -> list[Folder]:
    """The subfolders that are named like masks, and have images to belong to."""
    return [f for f in parent.inner if names.suggests_masks(f.name) and _has_partners(f, parent)]


def is_class(folder: Folder, parent: Folder, in_both_splits: bool) -> bool:
    """Whether a folder is a class despite its name.

    Where several classes have a 7.png, that file name pairs no mask with an image.
    """
    others = [other for other in parent.inner if other is not folder]
    if not any(names.without_masks(other.name) for other in others):  # As images/ and masks/ are.
        return False
    if names.without_masks(folder.name) and _twins(folder, parent):
        return False
    stems = _stems(folder.every_image())
    shared = [both for other in others if (both := stems & _stems(other.every_image()))]
    return bool(stems.intersection(*shared)) and (len(shared) > 1 or in_both_splits)


def mirrors(folder: Folder, parent: Folder) -> bool:
    """Whether it repeats the folders of the images, and so is not one of them."""
    inner = {each.name for each in folder.inner}
    return bool(inner) and any(
        inner <= {each.name for each in other.inner} for other in (parent, *_twins(folder, parent))
    )


def _stems(files: Iterable[Path]) -> set[tuple[str, ...]]:
    return {names.without_masks(file.stem) for file in files}


def _twins(folder: Folder, parent: Folder) -> list[Folder]:
    """The folders that this may hold the masks of: images/ for masks/, and cat/ for cat_masks/."""
    key = names.without_masks(folder.name)
    others = (f for f in parent.inner if not names.suggests_masks(f.name))
    return [other for other in others if names.without_masks(other.name) == key]


def _has_partners(folder: Folder, parent: Folder) -> bool:
    others = _twins(folder, parent)
    if any(names.is_container(other.name) or names.is_split(other.name) for other in others):
        return True
    if names.is_masks(folder.name):
        others = [other for other in parent.inner if other is not folder]
    partners = [*parent.images, *(file for other in others for file in other.every_image())]
    stems, images = _stems(partners), folder.every_image()
    return 2 * sum(names.without_masks(file.stem) in stems for file in images) > len(images)
