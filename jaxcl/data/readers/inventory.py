"""List the files under a source, and warn of those that its reader does not use."""

import fnmatch
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcl.data.dataset import Origin
from jaxcl.data.files import listing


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
    """Add a note on those of `files` that `origin` does not read."""
    known = set(origin.files)
    if not (left := [file for file in files if file not in known]):
        return origin
    # One of each type, from each folder at the top.
    kinds = {(file.parts[len(root.parts)], file.suffix): file for file in reversed(left)}
    shown = ", ".join(relative_name(root, file) for file in sorted(kinds.values())[:12])
    note = f"Files in {root} that were left out: {len(left):,}, such as {shown}."
    return origin._replace(notes=(*origin.notes, note))
