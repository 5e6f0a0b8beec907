"""CORe50 (Lomonaco and Maltoni, 2017), with the tasks of NICv2-391.

Frames are sorted, so that every format of the images and of the lists gives the same arrays.
"""

import collections
import functools
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.files import check_memory, first_file, listing, open_to_load, reading
from jaxcl.data.readers import pickles
from jaxcl.data.readers.benchmarks.core50_frames import (
    FoundFiles,
    Frames,
    locate_frames,
    name_of,
    number_of,
    object_of,
    paths_beside,
    read_paths,
    session_of,
)
from jaxcl.errors import InputError

_SITE = "https://vlomonaco.github.io/core50"
_FRAMES = "core50_128x128.zip (6 GB, unpacked or not) or core50_imgs.npz with paths.pkl"
_LISTS = "batches_filelists_NICv2.zip (or its NIC_v2_391/run0/ and so on) or LUP.pkl with paths.pkl"
ADVICE = f"From {_SITE}, put {_FRAMES}, and {_LISTS}, in {{folder}}"

_OFFICIAL = 391, 119_894, 44_972
_CATEGORIES = (
    *("plug_adapter", "mobile_phone", "scissors", "light_bulb", "can"),
    *("glasses", "ball", "marker", "cup", "remote_control"),
)
_FOLDER = "NIC_v2_391"
_ARCHIVE = "batches_filelists_NICv2"
_LIST = re.compile(rf"(.*{_FOLDER}/run([0-9]{{1,3}}))/(?:train_batch_([0-9]+)|test)_filelist\.txt")
_TEST = -1


class FrameList(NamedTuple):
    where: str
    frames: np.ndarray


class TaskOrder(NamedTuple):
    """One of the published orders of the tasks, which CORe50 calls runs."""

    where: str
    tasks: list[FrameList]
    test: FrameList


def locate(folder: Path, side: int | None) -> Origin | None:
    images = locate_frames(folder, side)
    runs = locate_lists(folder)
    if not images and not runs:
        return None
    if not images or not runs:
        has, lacks = ("frames", _LISTS) if images else ("file lists", _FRAMES)
        raise InputError(f"{folder} has only CORe50's {has}. From {_SITE}, add {lacks}.")
    files = [*runs.files, *images.files]
    return Origin(folder, files, lambda: _dataset(folder, runs.read(), images.read()))


def _dataset(folder: Path, runs: dict[int, TaskOrder], found: Frames) -> Dataset:
    tasks = task_table(runs)
    first = runs[min(runs)]
    _check_frames(first, found)
    train = np.sort(_all_frames(first.tasks))
    test = in_official_order(first.test.frames)
    objects = np.unique(object_of(np.append(train, test)))
    y = np.searchsorted(objects, object_of(train)).astype(np.int32)
    y_test = np.searchsorted(objects, object_of(test)).astype(np.int32)
    sessions = np.unique(session_of(train), return_inverse=True)[1].astype(np.int32)
    dataset = Dataset(
        Split(found.inputs(train), y, group=sessions, task=tasks),
        Split(found.inputs(test), y_test),
        tuple(f"{_CATEGORIES[(o - 1) // 5]}{(o - 1) % 5 + 1}" for o in objects),
    )
    sizes = len(first.tasks), len(train), len(test)
    if sizes == _OFFICIAL:
        return dataset
    words = "{:,} tasks, {:,} training and {:,} test frames".format
    return dataset.with_notes(f"{folder} has {words(*sizes)}. NICv2-391 has {words(*_OFFICIAL)}.")


def in_official_order(test: np.ndarray) -> np.ndarray:
    """Sort the test set, with objects as o1, o10, o11. Its every 20th frame is the reduced set."""
    return test[np.lexsort((test, object_of(test).astype(str), session_of(test)))]


def task_table(runs: dict[int, TaskOrder]) -> np.ndarray:
    """Return [training frames, runs]: the task of each frame, in the order of their numbers.

    Raises `InputError` unless all runs have the same frames, once each, in the same two splits.
    """
    first = runs[min(runs)]
    table = np.full((len(_all_frames(first.tasks)), max(runs) + 1), -1, np.int32)
    for number, run in runs.items():
        everything = [*run.tasks, run.test]
        listed, counts = np.unique(_all_frames(everything), return_counts=True)
        if (counts > 1).any():
            frame = listed[counts > 1][0]
            raise InputError(
                f"{name_of(frame)} is listed more than once, in "
                f"{' and '.join(_lists_with(everything, frame))}. Use fresh copies of the lists."
            )
        for ours, theirs in (run.tasks, first.tasks), ([run.test], [first.test]):
            unshared = np.setxor1d(_all_frames(ours), _all_frames(theirs))
            if len(unshared):
                frame = unshared[0]
                (where,) = _lists_with([*ours, *theirs], frame)
                lacking = first if frame in _all_frames(ours) else run
                raise InputError(
                    f"{where} has {name_of(frame)}, which {lacking.where} lacks. Is a list cut "
                    "short or missing? Use fresh copies of the lists."
                )
        task = np.repeat(np.arange(len(run.tasks)), [len(each.frames) for each in run.tasks])
        table[:, number] = task[np.argsort(_all_frames(run.tasks))]
    return table


def _check_frames(run: TaskOrder, found: Frames) -> None:
    everything = [*run.tasks, run.test]
    listed = _all_frames(everything)
    missing = np.setdiff1d(listed, found.numbers)
    if len(missing):
        raise InputError(
            f"{found.place} lacks {len(missing):,} of the {len(listed):,} listed frames, such as "
            f"{name_of(missing[0])} of {_lists_with(everything, missing[0])[0]}. Unpack it again, "
            f"use a folder with only the zip file, or get a complete copy from {_SITE}."
        )
    unlisted = np.setdiff1d(found.numbers, listed)
    if len(unlisted):
        raise InputError(
            f"{run.where} leaves out {len(unlisted):,} frames of {found.place}, such as "
            f"{name_of(unlisted[0])}. Is a list cut short or missing? Use fresh copies of the "
            "lists; data.train_per_class makes a smaller stream."
        )


def _all_frames(listed: list[FrameList]) -> np.ndarray:
    return np.concatenate([each.frames for each in listed])


def _lists_with(listed: list[FrameList], frame: int) -> list[str]:
    return [each.where for each in listed if frame in each.frames]


def locate_lists(folder: Path) -> FoundFiles[dict[int, TaskOrder]] | None:
    for place in folder / _FOLDER, folder / _ARCHIVE / _FOLDER, folder / _FOLDER / _FOLDER:
        files = [file for run in listing(place)[0] for file in listing(run)[1]]
        readers = {f.as_posix(): f.read_bytes for f in files if _LIST.fullmatch(f.as_posix())}
        if readers:
            return FoundFiles(list(map(Path, readers)), functools.partial(_from_texts, readers))
    archive = first_file(folder, f"{_ARCHIVE}.zip")
    if archive:
        return FoundFiles([archive], lambda: _from_zip(archive))
    table = first_file(folder, "LUP.pkl")
    if table:
        paths = paths_beside(table)
        labels = first_file(folder, "labels.pkl")
        files = [table, paths, *filter(None, [labels])]
        return FoundFiles(files, lambda: _from_pickles(table, paths, labels))
    return None


def _from_zip(path: Path) -> dict[int, TaskOrder]:
    with reading(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.filelist if _LIST.fullmatch(member.filename)]
        if not members:
            raise ValueError(f"it has no lists under {_FOLDER}/")
        check_memory(path, sum(member.file_size for member in members))
        readers = {f"{path}/{m.filename}": functools.partial(archive.read, m) for m in members}
        return _from_texts(readers)


def _from_texts(readers: Mapping[str, Callable[[], bytes]]) -> dict[int, TaskOrder]:
    by_run: dict[tuple[int, str], dict[int, FrameList]] = collections.defaultdict(dict)
    parse = functools.cache(_frame)  # Each line is in all ten runs.
    for where, read in readers.items():
        match = _LIST.fullmatch(where)
        assert match
        by_run[int(match[2]), match[1]][int(match[3] or _TEST)] = _parse_list(where, read, parse)
    runs = {}
    for (number, where), by_task in sorted(by_run.items()):
        tasks = range(max(0, *by_task) + 1)
        missing = [task for task in (_TEST, *tasks) if task not in by_task]
        if missing:
            name = "test" if missing[0] == _TEST else f"train_batch_{missing[0]:02}"
            raise InputError(f"{where} lacks {name}_filelist.txt. Use a fresh copy of the lists.")
        runs[number] = TaskOrder(where, [by_task[task] for task in tasks], by_task[_TEST])
    return runs


def _parse_list(where: str, read: Callable[[], bytes], parse: Callable[[str], int]) -> FrameList:
    with reading(where):
        frames = []
        for number, line in enumerate(read().decode("utf-8-sig").splitlines(), 1):
            try:
                frames.append(parse(line))
            except ValueError as error:
                raise ValueError(f"line {number} {error}") from None
        if not any(frames):
            raise ValueError("it lists no frames")
    return FrameList(where, np.array(list(filter(None, frames))))


def _frame(line: str) -> int:
    """Return the frame that a line names, or 0 for a blank line or a comment."""
    words = line.strip("\x1a").split()
    if not words or words[0].startswith("#"):
        return 0
    frame = number_of(words[0])
    if len(words) != 2 or not frame:
        raise ValueError(f"is {line[:80]!r}, not a frame and a label: s1/o9/C_01_09_153.png 8")
    label = object_of(frame) - 1
    if words[1] != str(label):
        raise ValueError(f"labels {words[0]} {words[1]}, and that object is class {label}")
    return frame


def _from_pickles(table: Path, paths: Path, labels: Path | None) -> dict[int, TaskOrder]:
    """Read LUP.pkl and labels.pkl: [scenario][run][batch], with the test set as last batch."""
    numbers = read_paths(paths)
    runs = {}
    with reading(table):
        for number, batches in _scenario(table).items():
            lists = []
            for batch, rows in enumerate(map(np.array, batches)):
                if not len(rows) or rows.min() < 0 or rows.max() >= len(numbers):
                    raise ValueError(f"batch {batch} of run {number} does not fit {paths}")
                lists.append(FrameList(f"batch {batch} of run {number} in {table}", numbers[rows]))
            if len(lists) < 2:
                raise ValueError(f"run {number} has no tasks")
            runs[number] = TaskOrder(f"run {number} in {table}", lists[:-1], lists[-1])
    if labels:
        _check_labels(labels, paths, runs)
    return runs


def _check_labels(labels: Path, paths: Path, runs: Mapping[int, TaskOrder]) -> None:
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
    """Read the runs of NICv2-391, which copies from before July 2019 lack."""
    with open_to_load(path) as file:
        (runs,) = pickles.entries(file, "nicv2_391")
    runs = dict(runs if isinstance(runs, dict) else enumerate(runs))
    if not runs or not all(0 <= number < 1000 for number in runs):
        raise ValueError("its runs are not numbered from 0")
    return runs
