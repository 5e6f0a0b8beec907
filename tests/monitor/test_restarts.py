"""Kills, restarts from a checkpoint, and several processes in one directory."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl.errors import InputError
from jaxcl.monitor import journal
from jaxcl.storage.workdir import Workdir
from tests.monitor.support import PROBE, STEPS, TASKS, TEST, assert_same, logits, loop, record
from tests.support import files, wait_until


def start(code):
    preamble = f"""
import sys, time
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.monitor.support import *
"""
    return subprocess.Popen([sys.executable, "-c", preamble + code])


@pytest.fixture
def expected():
    return record("plain")


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_restart_replaces_what_followed_its_step(expected, monkeypatch, in_parts):
    if in_parts:
        monkeypatch.setattr(journal, "_PART_STEPS", 5)
        monkeypatch.setattr(journal, "_ONE_FILE_ACCURACIES", 0)
    for step in (5, 12, 36) if in_parts else (0, 13):
        with jaxcl.Monitor("work", PROBE, resume_at=0) as monitor:
            loop(monitor, until=step)
            for _ in range(9 if step < STEPS else 0):
                monitor.record(PROBE, 9.0)
        with jaxcl.Monitor("work", PROBE, resume_at=step) as monitor:
            assert monitor.step == step and not jaxcl.load("work").rows
            assert len(Path("work/results.csv").read_text().splitlines()) == 1
            loop(monitor)
        assert_same(jaxcl.load("work").trace(), expected)
        assert len(list(Path("work/traces").rglob("*.npz"))) == (8 if in_parts else 1)


def test_closing_joins_the_parts_of_a_short_run(expected, monkeypatch):
    monkeypatch.setattr(journal, "_PART_STEPS", 5)
    assert_same(record(), expected)
    assert [path.name for path in Path("work/traces/mine").iterdir()] == ["seed-0.npz"]


def test_a_restarted_loop_may_repeat_its_calls_or_leave_them_out(expected):
    record()
    with jaxcl.Monitor("work", PROBE, resume_at=23) as monitor:
        monitor.record(logits(PROBE, 24), 1 / 24)
        monitor.end_task(TEST, TEST)
    with jaxcl.Monitor("work", PROBE, resume_at=24) as monitor:
        with pytest.raises(InputError, match="Task 1 ended with update 24"):
            monitor.record(PROBE)
        for task in TASKS[:2]:
            monitor.start_task(task)
        monitor.end_task(TEST, logits(TEST, 24))
        loop(monitor)
    assert_same(jaxcl.load("work").trace(), expected)


def test_a_run_without_tasks_goes_on_after_it_was_closed():
    for step in range(3):
        with jaxcl.Monitor("work", PROBE, resume_at=step) as monitor:
            monitor.record(PROBE)
    assert jaxcl.load("work").trace().task_end.tolist() == [3]


def test_a_run_is_not_reopened_without_a_step_that_fits():
    record()
    before = files()
    for cause, labels, options in [
        ("36 updates .* are recorded already", PROBE, {}),
        ("has only 36 updates", PROBE, {"resume_at": 40}),
        ("there is no seed 1", PROBE, {"resume_at": 3, "seed": 1}),
        ("other numbers of rows", PROBE[1:], {"resume_at": 3}),
        ("other classes: 6 is only here", [*PROBE, 6], {"seed": 1}),
    ]:
        with pytest.raises(InputError, match=cause):
            jaxcl.Monitor("work", labels, **options)
    assert files() == before


def test_an_exception_leaves_the_run_saved_and_unfinished(expected):
    with pytest.raises(KeyboardInterrupt), jaxcl.Monitor("work", PROBE) as monitor:
        loop(monitor, until=17)
        raise KeyboardInterrupt
    results = jaxcl.load("work")
    assert not results.rows
    np.testing.assert_equal(results.trace().accuracy, expected.accuracy[:17, :2])


def test_a_checkpoint_that_is_ahead_of_the_last_save_leaves_a_hole_and_says_so(expected):
    monitor = jaxcl.Monitor("work", PROBE)
    loop(monitor, until=15)
    monitor.close(finished=False)
    with pytest.warns(UserWarning, match="Updates 16 to 18"):
        trace = record(resume_at=18)
    assert trace.task_end.tolist() == [12, 24, 36]
    np.testing.assert_equal(trace.accuracy, np.delete(expected.accuracy, [15, 16, 17], 0))


def test_a_monitor_left_open_in_this_process_gives_way_only_to_a_restart(expected):
    loop(left := jaxcl.Monitor("work", PROBE), until=20)
    with pytest.raises(InputError, match="Another Monitor is recording"):
        record()
    assert_same(record(resume_at=18), expected)
    with pytest.raises(InputError, match="is closed"):
        left.record(PROBE)


def test_a_failed_save_is_raised_in_the_loop_and_loses_nothing(expected, monkeypatch):
    monkeypatch.setattr(journal, "_SAVE_SECONDS", 0.01)
    with jaxcl.Monitor("work", PROBE) as monitor:
        loop(monitor, until=12)
        monitor.record(logits(PROBE, 13), 1 / 13)
        monitor.flush()
        shutil.rmtree("work/traces")
        Path("work/traces").touch()
        monitor.record(logits(PROBE, 14), 1 / 14)
        wait_until(lambda: monitor._journal._failed, [])
        with pytest.raises(InputError, match="Cannot write"):
            monitor.record(PROBE)
        Path("work/traces").unlink()
        monitor.flush()
        monitor.close(finished=False)
    assert_same(record(resume_at=14), expected)


def test_a_stalled_loop_is_saved_and_goes_on_after_a_kill(expected):
    process = start("""
from jaxcl.monitor import journal
journal._SAVE_SECONDS, journal._PART_STEPS = 0.05, 5
loop(jaxcl.Monitor("work", PROBE), until=22)
time.sleep(600)
""")

    def saved():
        found = Workdir("work").record("mine/seed-0")
        return found is not None and len(found.loss) == 22

    try:
        wait_until(saved, [process])
        with pytest.raises(InputError, match="Another Monitor is recording"):
            record(resume_at=0)
    finally:
        process.kill()
        process.wait()
    assert_same(record(resume_at=19), expected)


@pytest.mark.slow
def test_processes_share_a_directory_and_one_that_never_closes_is_saved():
    processes = [
        start(f"for seed in range(2): record(method={name!r}, seed=seed)") for name in "ab"
    ]
    processes.append(start("loop(jaxcl.Monitor('work', PROBE, 'c'), until=7)"))
    assert [process.wait() for process in processes] == [0, 0, 0]
    results = jaxcl.load("work")
    lines = Path("work/results.csv").read_text().splitlines()[1:]
    assert sorted(line[:3] for line in lines) == ["a,0", "a,1", "b,0", "b,1"]
    assert len(results.rows) == 4 and len(results.trace("c").loss) == 7
    assert not list(Path("work/locks").iterdir())


@pytest.mark.parametrize("step", [5, 17])
def test_a_loop_that_leaves_its_block_within_a_task_goes_on_with_that_task(expected, step):
    with jaxcl.Monitor("work", PROBE) as monitor:
        loop(monitor, until=step)
    assert_same(record(resume_at=step), expected)


def test_a_growing_head_keeps_its_columns_when_it_is_as_wide_as_there_are_labels():
    labels = np.arange(1, 6)
    for step, (task, width) in enumerate([([1, 2], 3), ([3, 4], 5)]):
        with jaxcl.Monitor("work", labels, resume_at=step) as monitor:
            monitor.start_task(task)
            monitor.record(np.eye(6)[labels, :width])
    assert jaxcl.load("work").trace().accuracy[-1].tolist() == [1, 1]
