"""CORe50 (Lomonaco and Maltoni, 2017), with the tasks of NICv2-391.

Frames are sorted, so that every format of the images and of the lists gives the same arrays.
"""

from pathlib import Path

import numpy as np

from jaxcl.data.dataset import Dataset, Origin, Split
from jaxcl.data.readers.benchmarks.core50 import frames, lists
from jaxcl.data.readers.benchmarks.core50.frames import Frames, name_of, object_of, session_of
from jaxcl.data.readers.benchmarks.core50.lists import Listed, Run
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


def locate(folder: Path, side: int | None) -> Origin | None:
    images, runs = frames.locate(folder, side), lists.locate(folder)
    if not images and not runs:
        return None
    if not images or not runs:
        has, lacks = ("frames", _LISTS) if images else ("file lists", _FRAMES)
        raise InputError(f"{folder} has only CORe50's {has}. From {_SITE}, add {lacks}.")
    files = [*runs.files, *images.files]
    return Origin(
        folder, files, lambda: _dataset(folder, runs.read(), images.read()), is_benchmark=True
    )


def _dataset(folder: Path, runs: dict[int, Run], found: Frames) -> Dataset:
    tasks = task_table(runs)
    first = runs[min(runs)]
    _check_frames(first, found)
    train, test = np.sort(_all_frames(first.tasks)), in_official_order(first.test.frames)
    objects = np.unique(object_of(np.append(train, test)))
    y = np.searchsorted(objects, object_of(train)).astype(np.int32)
    y_test = np.searchsorted(objects, object_of(test)).astype(np.int32)
    sessions = np.unique(session_of(train), return_inverse=True)[1].astype(np.int32)
    dataset = Dataset(
        Split(found.inputs(train), y, group=sessions, task=tasks),
        Split(found.inputs(test), y_test),
        tuple(f"{_CATEGORIES[(o - 1) // 5]}{(o - 1) % 5 + 1}" for o in objects),
    )
    if (sizes := (len(first.tasks), len(train), len(test))) == _OFFICIAL:
        return dataset
    words = "{:,} tasks, {:,} training and {:,} test frames".format
    return dataset.with_notes(f"{folder} has {words(*sizes)}. NICv2-391 has {words(*_OFFICIAL)}.")


def in_official_order(test: np.ndarray) -> np.ndarray:
    """Sort the test set, with objects as o1, o10, o11. Its every 20th frame is the reduced set."""
    return test[np.lexsort((test, object_of(test).astype(str), session_of(test)))]


def task_table(runs: dict[int, Run]) -> np.ndarray:
    """[training frames, runs] The task of each frame, in the order of the frames' numbers.

    Raises `InputError` unless all runs have the same frames, once each, in the same two splits.
    """
    first = runs[min(runs)]
    table = np.full((len(_all_frames(first.tasks)), max(runs) + 1), -1, np.int32)
    for number, run in runs.items():
        everything = [*run.tasks, run.test]
        listed, counts = np.unique(_all_frames(everything), return_counts=True)
        for frame in listed[counts > 1][:1]:
            raise InputError(
                f"{name_of(frame)} is listed more than once, in "
                f"{' and '.join(_lists_with(everything, frame))}. Use fresh copies of the lists."
            )
        for ours, theirs in (run.tasks, first.tasks), ([run.test], [first.test]):
            for frame in np.setxor1d(_all_frames(ours), _all_frames(theirs))[:1]:
                (where,) = _lists_with([*ours, *theirs], frame)
                lacking = first if frame in _all_frames(ours) else run
                raise InputError(
                    f"{where} has {name_of(frame)}, which {lacking.where} lacks. Is a list cut "
                    "short or missing? Use fresh copies of the lists."
                )
        task = np.repeat(np.arange(len(run.tasks)), [len(each.frames) for each in run.tasks])
        table[:, number] = task[np.argsort(_all_frames(run.tasks))]
    return table


def _check_frames(run: Run, found: Frames) -> None:
    listed = _all_frames(everything := [*run.tasks, run.test])
    if len(missing := np.setdiff1d(listed, found.numbers)):
        raise InputError(
            f"{found.place} lacks {len(missing):,} of the {len(listed):,} listed frames, such as "
            f"{name_of(missing[0])} of {_lists_with(everything, missing[0])[0]}. Unpack it again, "
            f"use a folder with only the zip file, or get a complete copy from {_SITE}."
        )
    if len(unlisted := np.setdiff1d(found.numbers, listed)):
        raise InputError(
            f"{run.where} leaves out {len(unlisted):,} frames of {found.place}, such as "
            f"{name_of(unlisted[0])}. Is a list cut short or missing? Use fresh copies of the "
            "lists; data.train_per_class makes a smaller stream."
        )


def _all_frames(listed: list[Listed]) -> np.ndarray:
    return np.concatenate([each.frames for each in listed])


def _lists_with(listed: list[Listed], frame: int) -> list[str]:
    return [each.where for each in listed if frame in each.frames]
