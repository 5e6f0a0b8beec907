"""Check that the folders which were taken for classes are not something else."""

import collections
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxcl.data.files import listing
from jaxcl.data.readers import inventory, names
from jaxcl.data.readers.images.folder_levels import Place, two_readings
from jaxcl.data.readers.images.folder_tree import some
from jaxcl.errors import InputError


def check_one_reading(root: Path, places: Sequence[Place]) -> None:
    """Refuse classes whose subfolders share their names, since those could be the classes."""
    inside = collections.defaultdict(set)
    for place in places:
        if len(place.levels) > 1:
            inside[place.levels[0].name].add(tuple(names.words(place.levels[1].name)))
    counts = collections.Counter(name for folders in inside.values() for name in folders)
    shared = [count for count in counts.values() if count > 1]
    within_one = len(counts) > 1 and len(counts) == max(map(len, inside.values()))
    if 4 * sum(shared) < counts.total() or not (len(shared) > 1 or (shared and within_one)):
        return
    outer = list(inside)
    inner = list(dict.fromkeys(p.levels[1].name for p in places if len(p.levels) > 1))
    raise InputError(
        f"The layout of {root} is ambiguous: each of {some(outer)} holds folders such as "
        f"{some(inner)}, and either could be the classes. For {len(inner):,} classes "
        f"({some(inner)}) in {len(outer):,} domains, set data.layout=domain/class. For "
        f"{len(outer):,} classes ({some(outer)}), set data.layout=class, or class/domain."
    )


def check_class_names(
    root: Path, classes: set[str], odd: set[str], advice: Callable[[], str]
) -> None:
    for name in sorted(filter(names.is_container, classes - odd)):
        others = sorted(classes - {name})
        error = two_readings(
            root,
            f"{name} holds all the data: set data.exclude={','.join(others[:9])}",
            f"it is a class like {others[0]}: set data.layout=class",
        )
        raise InputError(f"{error} {advice()}")


def check_class_folders(
    root: Path, places: Sequence[Place], level: int, exclude: Sequence[str] | None
) -> None:
    """No class may be lost for want of images, or merged with another."""
    folders = {place.levels[level].path: place.levels[level].name for place in places}
    counts = collections.Counter((path.parent, name) for path, name in folders.items())
    for (parent, name), count in counts.items():
        if count > 1:
            raise InputError(f"{parent} is ambiguous: two of its folders are named {name!r}.")
    known = {path.name for path in folders}
    for parent in sorted({path.parent for path in folders}):
        for path in inventory.drop_excluded(root, listing(parent)[0], exclude):
            named = names.is_aside(path.name) or names.suggests_masks(path.name)
            if path.name not in known and not named and not names.split_of(path.name):
                raise InputError(
                    f"The class {path} is empty: it has no images of a type that is read. If it "
                    f"is no class, set data.exclude={path.name}."
                )


def doubts(
    places: Sequence[Place], layout: Sequence[str], stated: bool, odd_classes: set[str]
) -> Iterator[str]:
    """Warn of what was read as images of a class, but may be masks or another level."""
    level, owners = layout.index("class"), collections.defaultdict(set)
    for place in places:
        for folder in place.levels[len(layout) :]:
            owners[folder.name].add(place.levels[level].name)
    if odd := [
        name
        for name, labels in owners.items()
        if names.suggests_masks(name) or (len(labels) > 1 and not stated)
    ]:
        yield (
            f"Within the classes, folders named {some(odd)} were read too. If they hold masks or "
            f"the like, set data.exclude={odd[0]}. If they are the classes, set data.layout."
        )
    for name in dict.fromkeys(place.levels[level].name for place in places):
        if not stated and (names.is_aside(name) or name in odd_classes):
            yield f"{name} was read as a class. If it is none, set data.exclude={name}."
    for place in places:
        if 3 * len({file.stem for file in place.images}) < 2 * len(place.images):
            yield (
                f"In {place.images[0].parent}, images come in pairs that differ only in their "
                "type, and both were read. If one is a mask, set data.exclude=*.png or the like."
            )
            break
    if "domain" in layout:
        cells = {(p.levels[layout.index("domain")].name, p.levels[level].name) for p in places}
        domains, classes = (sorted(set(column)) for column in zip(*cells, strict=True))
        if lacking := len(domains) * len(classes) - len(cells):
            domain, label = next((d, c) for d in domains for c in classes if (d, c) not in cells)
            more = f", and {lacking - 1:,} more such pairs are missing" if lacking > 1 else ""
            yield f"The domain {domain!r} has no class {label!r}{more}."
