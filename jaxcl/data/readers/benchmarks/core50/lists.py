"""Which frames each task of each run has: from file lists, zipped or not, or from LUP.pkl."""

import collections
import functools
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcl.data.files import check_memory, first, listing, open_to_load, reading
from jaxcl.data.readers import pickles
from jaxcl.data.readers.benchmarks.core50.frames import (
    Source,
    number_of,
    object_of,
    paths_beside,
    read_paths,
)
from jaxcl.errors import InputError

_FOLDER = "NIC_v2_391"
_ARCHIVE = "batches_filelists_NICv2"
_LIST = re.compile(rf"(.*{_FOLDER}/run([0-9]{{1,3}}))/(?:train_batch_([0-9]+)|test)_filelist\.txt")
_TEST = -1


class Listed(NamedTuple):
    where: str
    frames: np.ndarray


class Run(NamedTuple):
    where: str
    tasks: list[Listed]
    test: Listed


def locate(folder: Path) -> Source[dict[int, Run]] | None:
    for place in folder / _FOLDER, folder / _ARCHIVE / _FOLDER, folder / _FOLDER / _FOLDER:
        files = [file for run in listing(place)[0] for file in listing(run)[1]]
        if readers := {f.as_posix(): f.read_bytes for f in files if _LIST.fullmatch(f.as_posix())}:
            return Source(list(map(Path, readers)), functools.partial(_from_texts, readers))
    if archive := first(folder, f"{_ARCHIVE}.zip"):
        return Source([archive], lambda: _from_zip(archive))
    if table := first(folder, "LUP.pkl"):
        paths, labels = paths_beside(table), first(folder, "labels.pkl")
        files = [table, paths, *filter(None, [labels])]
        return Source(files, lambda: _from_pickles(table, paths, labels))
    return None


def _from_zip(path: Path) -> dict[int, Run]:
    with reading(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.filelist if _LIST.fullmatch(member.filename)]
        if not members:
            raise ValueError(f"it has no lists under {_FOLDER}/")
        check_memory(path, sum(member.file_size for member in members))
        readers = {f"{path}/{m.filename}": functools.partial(archive.read, m) for m in members}
        return _from_texts(readers)


def _from_texts(readers: Mapping[str, Callable[[], bytes]]) -> dict[int, Run]:
    by_run: dict[tuple[int, str], dict[int, Listed]] = collections.defaultdict(dict)
    parse = functools.cache(_frame)  # Each line is in all ten runs.
    for where, read in readers.items():
        if match := _LIST.fullmatch(where):
            by_task = by_run[int(match[2]), match[1]]
            by_task[int(match[3] or _TEST)] = _parse_list(where, read, parse)
    runs = {}
    for (number, where), by_task in sorted(by_run.items()):
        tasks = range(max(0, *by_task) + 1)
        missing = next((task for task in (_TEST, *tasks) if task not in by_task), None)
        if missing is not None:
            name = "test" if missing == _TEST else f"train_batch_{missing:02}"
            raise InputError(f"{where} lacks {name}_filelist.txt. Use a fresh copy of the lists.")
        runs[number] = Run(where, [by_task[task] for task in tasks], by_task[_TEST])
    return runs


def _parse_list(where: str, read: Callable[[], bytes], parse: Callable[[str], int]) -> Listed:
    with reading(where):
        frames = []
        for number, line in enumerate(read().decode("utf-8-sig").splitlines(), 1):
            try:
                frames.append(parse(line))
            except ValueError as error:
                raise ValueError(f"line {number} {error}") from None
        if not (frames := list(filter(None, frames))):
            raise ValueError("it lists no frames")
    return Listed(where, np.array(frames))


def _frame(line: str) -> int:
    """The frame that a line names, or 0 for a blank line or a comment."""
    if not (words := line.strip("\x1a").split()) or words[0].startswith("#"):
        return 0
    if len(words) != 2 or not (frame := number_of(words[0])):
        raise ValueError(f"is {line[:80]!r}, not a frame and a label: s1/o9/C_01_09_153.png 8")
    if words[1] != str(label := object_of(frame) - 1):
        raise ValueError(f"labels {words[0]} {words[1]}, and that object is class {label}")
    return frame


def _from_pickles(table: Path, paths: Path, labels: Path | None) -> dict[int, Run]:
    """LUP.pkl and labels.pkl are [scenario][run][batch], and the last batch is the test set."""
    numbers, runs = read_paths(paths), {}
    with reading(table):
        for number, batches in _scenario(table).items():
            lists = []
            for batch, rows in enumerate(map(np.array, batches)):
                if not len(rows) or rows.min() < 0 or rows.max() >= len(numbers):
                    raise ValueError(f"batch {batch} of run {number} does not fit {paths}")
                lists.append(Listed(f"batch {batch} of run {number} in {table}", numbers[rows]))
            if len(lists) < 2:
                raise ValueError(f"run {number} has no tasks")
            runs[number] = Run(f"run {number} in {table}", lists[:-1], lists[-1])
    if labels:
        _check_labels(labels, paths, runs)
    return runs


def _check_labels(labels: Path, paths: Path, runs: Mapping[int, Run]) -> None:
    with reading(labels):
        given = _scenario(labels)
        for number, run in runs.items():
            for listed, y in zip([*run.tasks, run.test], given[number], strict=True):
                if not np.array_equal(y, object_of(listed.frames) - 1):
                    raise InputError(
                        f"For {listed.where}, {labels} has other classes than the names in "
                        f"{paths}. Use fresh copies of all three."
                    )


def _scenario(path: Path) -> dict[int, Any]:
    """The runs of NICv2-391, which copies from before July 2019 lack."""
    with open_to_load(path) as file:
        (runs,) = pickles.entries(file, "nicv2_391")
    runs = dict(runs if isinstance(runs, dict) else enumerate(runs))
    if not runs or not all(0 <= number < 1000 for number in runs):
        raise ValueError("its runs are not numbered from 0")
    return runs
