"""List the files under a source, and warn of those that its reader does not use."""

import collections
import fnmatch
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcl.data.dataset import Origin
from jaxcl.data.files import listing

_MOST_SHOWN = 12


def walk(folder: Path, depth: int = 64, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """The files down to `depth` folders. Links are followed, but not round in a circle."""
    if depth >= 0 and (real := os.path.realpath(folder)) not in above:
        folders, files = listing(folder)
        yield from files
        for inner in folders:
            yield from walk(inner, depth - 1, above | {real})


def matches(name: str, patterns: Sequence[str] | None) -> bool:
    """Whether a pattern names a column, or any stretch of a relative path. Case does not matter."""
    path = f"/{name.lower()}/"
    return any(
        f"/{part}/" in path or fnmatch.fnmatchcase(path, f"*/{part}/*")
        for part in (pattern.lower().strip("/") for pattern in patterns or ())
    )


def drop_excluded(root: Path, files: Sequence[Path], exclude: Sequence[str] | None) -> list[Path]:
    return [f for f in files if not (exclude and matches(relative_name(root, f), exclude))]


def relative_name(root: Path, path: Path) -> str:
    return "/".join(path.parts[len(root.parts) :])


def note_unused(origin: Origin, root: Path, files: Sequence[Path]) -> Origin:
    """Add a note on those of `files` that `origin` neither reads nor has a note on."""
    known = {*origin.files, *(file for noted in origin.notes.values() for file in noted)}
    if not (left := [file for file in files if file not in known]):
        return origin
    in_use = {above for folder in {f.parent for f in known} for above in (folder, *folder.parents)}
    groups: dict[Path | str, list[Path]] = collections.defaultdict(list)
    for file in left:  # By whole folders, else one by one at the top, and by type further down.
        depth = len(file.parts) - len(root.parts) - 1
        whole = [folder for folder in file.parents[:depth] if folder not in in_use]
        groups[whole[-1] if whole else file if file.parent == root else file.suffix].append(file)
    shown = [_in_words(root, key, group) for key, group in groups.items()]
    if hidden := sum(map(len, list(groups.values())[_MOST_SHOWN:])):
        shown[_MOST_SHOWN:] = [f"and {hidden:,} more"]
    note = f"Files in {root} that were left out: {len(left):,}, such as {', '.join(shown)}."
    return origin.with_notes({note: left})


def _in_words(root: Path, key: Path | str, files: Sequence[Path]) -> str:
    if len(files) == 1:
        return relative_name(root, files[0])
    if isinstance(key, Path):
        return f"{relative_name(root, key)}/ ({len(files):,} files)"
    return f"{relative_name(root, files[0])} (and {len(files) - 1:,} more of its type)"
