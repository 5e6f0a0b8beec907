"""However a run is stopped, it goes on to the same bits."""

import contextlib
import errno
import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl import InputError
from jaxcl.parallel.wave import Wave
from jaxcl.report.report import summary
from jaxcl.runner import loop
from jaxcl.storage import checkpoints
from jaxcl.storage.workdir import Workdir
from tests.support import TINY_FLAGS, assert_same, files, outcome, posix, run, tiny, traces

VECTORISED = {"methods": "er_mt_ed", "seeds": "0-8"}
EIGHT = "0-7"  # The fewest seeds that are vectorised. Other tests compile the same program.


@functools.cache
def undisturbed(seeds="0,1"):
    return outcome(run(tiny({"seeds": seeds}), "undisturbed"))


def kept(method="er"):
    return sorted(
        int(path.name.split("-")[1]) for path in Path("work/checkpoints", method).iterdir()
    )


@pytest.fixture
def step_by_step(monkeypatch):
    monkeypatch.setattr(loop, "_chunk_steps", lambda _: 1)


def die_at(monkeypatch, owner, name, call, error=SystemExit):
    calls, real = [], getattr(owner, name)

    def dying(*args, **named):
        calls.append(args)
        if len(calls) == call:
            raise error
        return real(*args, **named)

    monkeypatch.setattr(owner, name, dying)


@pytest.mark.parametrize(
    "changes",
    [
        *({"methods": name, "stream.online": True} for name in ("er_ed", "er_mt_ed")),
        pytest.param(VECTORISED, marks=pytest.mark.slow),
        pytest.param({"methods": "er_mt_ed", "compute.dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_stopping_and_going_on_changes_nothing(changes):
    config = tiny(changes)
    for stop in 6, 9, 9:  # At a boundary, between two passes, and with nothing to do.
        results = run(config, stop_after=stop)
        assert len(results.trace(seed=1).loss) == stop and not results.rows
    assert f"Unfinished at step 9 of 18: {changes['methods']}, seeds 0, 1" in summary(results)
    assert kept(changes["methods"]) == [6, 9]
    assert_same(outcome(run(config)), outcome(run(config, "undisturbed")))
    assert kept(changes["methods"]) == [18]


@pytest.mark.slow
def test_a_method_with_steps_of_its_own_goes_on_from_a_boundary_and_from_within_a_task():
    """Its head is consolidated at one task's end, and reset for the next."""
    config = tiny({"methods": "ar1_undersample", "recipes.ar1_undersample.si.weight": 10})
    expected = run(config, "undisturbed")
    for stop in expected.trace(seed=0).task_end[0] + np.array([0, 1]):
        run(config, stop_after=stop)
    assert_same(outcome(run(config)), outcome(expected))


def test_seeds_may_go_on_apart_and_under_any_path():
    path = "p[lr=0.1]/é 100% #*"
    run(tiny(), path, stop_after=8)
    run(tiny({"seeds": "1"}), path)
    results, expected = run(tiny(), path), run(tiny(), "undisturbed")
    for seed in 0, 1:
        np.testing.assert_allclose(
            results.trace(seed=seed).loss, expected.trace(seed=seed).loss, 1e-4
        )


@pytest.mark.parametrize(
    ("owner", "name", "call", "seconds"),
    [
        (checkpoints, "save", 3, 1e-9),
        (Workdir, "write_record", 22, 1e-9),  # Some of the wave point to the new checkpoint.
        (Workdir, "write_record", 5, 600),  # Some are done, and the rest have no trace.
    ],
)
def test_dying_while_saving_changes_nothing(monkeypatch, owner, name, call, seconds):
    die_at(monkeypatch, owner, name, call)
    with pytest.raises(SystemExit):
        run(tiny({"seeds": EIGHT, "checkpoint.every_seconds": seconds}))
    assert jaxcl.load("work")._records and len(jaxcl.load("work").rows) < 8
    assert_same(outcome(run(tiny({"seeds": EIGHT}))), undisturbed(EIGHT))
    assert set(kept()) == {18}


def test_a_trace_ahead_of_its_checkpoint_is_rewound(monkeypatch, step_by_step):
    run(tiny(), stop_after=4)
    monkeypatch.setattr(loop, "_TRACE_SECONDS", 0)
    monkeypatch.setattr(loop, "_TRACE_SHARE", np.inf)
    die_at(monkeypatch, Wave, "advance", 6)
    with pytest.raises(SystemExit):
        run(tiny())
    live = jaxcl.load("work").trace(seed=0)
    assert (len(live.loss), len(live.test_accuracy), kept()) == (9, 1, [4])
    assert_same(outcome(run(tiny())), undisturbed())


def test_where_a_run_diverges_does_not_depend_on_where_it_stopped():
    config = tiny({"optimizer.learning_rate": 3e38, "optimizer.weight_decay": 100})
    run(config, stop_after=1)  # The loss is finite, and the weights are not.
    assert_same(traces(run(config)), traces(run(config, "undisturbed")))


def test_ctrl_c_saves_first(monkeypatch):
    advance = Wave.advance

    def interrupted(wave, steps):
        signal.raise_signal(signal.SIGINT)
        advance(wave, steps)

    monkeypatch.setattr(Wave, "advance", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run(tiny({"methods": "er,finetune"}))
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert jaxcl.load("work").trace(seed=0).step.tolist() == [1] and kept() == [1]


def cut_largest(folder):
    largest = max(files(folder), key=os.path.getsize)
    os.truncate(largest, largest.stat().st_size // 2)


def empty_all(folder):
    for path in files(folder):
        path.write_bytes(b"")


def flip_a_bit(folder):
    largest = max(files(folder), key=os.path.getsize)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


@pytest.mark.parametrize("damage", [cut_largest, empty_all, flip_a_bit, jaxcl.storage.files.remove])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(monkeypatch, damage):
    for stop in 4, 9:
        run(tiny(), stop_after=stop)
    damage(*Path("work/checkpoints/er").glob("step-9-*"))
    starts, advance = [], Wave.advance
    monkeypatch.setattr(Wave, "advance", lambda w, n: (starts.append(w.step), advance(w, n)))
    with pytest.warns(UserWarning, match="step-9-.* is damaged.*the one before, at step 4"):
        results = run(tiny())
    assert starts[0] == 4 and kept() == [18]
    assert_same(outcome(results), undisturbed())


def test_with_no_sound_checkpoint_a_run_starts_again():
    for stop in 4, 9:
        run(tiny(), stop_after=stop)
    empty_all("work/checkpoints")
    with pytest.warns(UserWarning) as warned:
        results = run(tiny())
    assert "back to the start" in str(warned[-1].message)
    assert_same(outcome(results), undisturbed())


def test_a_checkpoint_that_cannot_be_reached_is_not_given_up(monkeypatch):
    import orbax.checkpoint as ocp

    run(tiny(), stop_after=4)
    die_at(monkeypatch, ocp.Checkpointer, "restore", 1, PermissionError("denied"))
    with pytest.raises(InputError, match=r"Cannot resume.*denied"):
        run(tiny())
    assert kept() == [4]


@pytest.mark.parametrize("call", range(1, 24, 3))
def test_a_full_disk_is_named_and_leaves_the_directory_resumable(monkeypatch, call):
    run(tiny(), stop_after=4)
    die_at(monkeypatch, os, "fsync", call, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    with pytest.raises(InputError, match=r"disk or your quota is full.*same command"):
        run(tiny())
    assert not list(Path("work").rglob(".*")) and not os.listdir("work/locks")
    assert_same(outcome(run(tiny())), undisturbed())


@contextlib.contextmanager
def largest_file(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@posix
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_checkpoint_that_fails_within_orbax_leaves_no_file_and_no_traceback(caplog):
    run(tiny(), stop_after=4)
    with largest_file(8000), pytest.raises(InputError, match=r"Cannot write to .*step-18"):
        run(tiny())
    assert kept() == [4] and not caplog.records
    assert_same(outcome(run(tiny())), undisturbed())


@posix
@pytest.mark.slow
def test_the_kill_script():
    flags = *TINY_FLAGS, "--config.stream.epochs=20", "--methods=er_ed"
    command = sys.executable, "-m", "tools.benchmark", "kills", "--kills=2", "--", *flags
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Identical after 2 kills" in result.stdout
