import concurrent.futures
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxcl import InputError
from jaxcl.parallel.wave import Wave
from jaxcl.storage import locks
from jaxcl.storage.locks import Busy, Lock
from jaxcl.storage.workdir import Workdir
from tests.support import files, run, tiny


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(locks, "_HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.5)


def leave_a_lock(**changes):
    with Workdir("work").claim(["er/seed-0"]):
        ((path, content),) = files("work/locks").items()
    path.write_text(json.dumps(json.loads(content) | changes))


def test_a_second_process_is_refused_the_same_runs_and_allowed_others():
    with Workdir("work").claim(["er/seed-1", "finetune/seed-7"]):
        for config, redo in (tiny(), []), (tiny({"methods": "finetune"}), ["finetune"]):
            with pytest.raises(InputError, match=f"Process {os.getpid()} on .* same runs"):
                run(config, redo=redo)
        assert os.listdir("work") == ["locks"]
        assert len(run(tiny({"methods": "finetune"})).rows) == 2
    assert not os.listdir("work/locks")


def test_a_dead_process_on_this_machine_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1e9)
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        pass
    leave_a_lock(pid=process.pid)
    leave_a_lock(time=0)  # The number is ours, but we started later.
    leave_a_lock(machine="elsewhere", time=time.time() - 3600)
    assert len(run(tiny()).rows) == 2 and not os.listdir("work/locks")


def test_a_silent_lock_from_another_host_runs_out_whatever_its_clock(quick):
    leave_a_lock(machine="elsewhere", host="node7", time=time.time() + 3600)
    with pytest.warns(UserWarning, match="node7 holds a lock but is silent"):
        assert len(run(tiny()).rows) == 2


def test_a_beating_lock_from_another_host_holds(quick, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 60)
    monkeypatch.setattr(locks, "_machine", lambda: os.urandom(8).hex())
    with Workdir("work").claim(["er/seed-0"]), pytest.raises(Busy, match="same runs"):
        run(tiny())


def test_a_process_taken_for_dead_writes_nothing_more(monkeypatch):
    advance = Wave.advance

    def suspended(wave, steps):
        for path in files("work/locks"):
            path.unlink()
        advance(wave, steps)

    monkeypatch.setattr(Wave, "advance", suspended)
    with pytest.raises(InputError, match="was removed"):
        run(tiny())
    assert not Path("work/traces").exists() and not Path("work/checkpoints").exists()


@pytest.mark.slow
def test_of_those_who_ask_at_once_exactly_one_wins():
    def ask(_):
        try:
            return Lock(Path("locks"), "runs", ["er/seed-0"]).__enter__()
        except Busy:
            return None

    for _ in range(3):
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            (winner,) = filter(None, list(pool.map(ask, range(6))))
        winner.__exit__()


def test_edits_take_turns():
    def add_one(_):
        with Workdir("work").edit_lock():
            count = int(Path("count").read_text())
            time.sleep(0.01)
            Path("count").write_text(str(count + 1))

    Path("count").write_text("0")
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(16)))
    assert Path("count").read_text() == "16"


def test_a_checkpoint_that_no_trace_names_stays_only_while_its_writer_lives():
    with Workdir("work").claim(["er/seed-9"]) as other:
        run(tiny(), stop_after=1)
        for name in f"step-5-{other.id}-0", "step-5-abc-0.orbax-checkpoint-tmp", "my notes":
            Path("work/checkpoints/er", name).mkdir()
        run(tiny())
        assert len(list(Path("work/checkpoints/er").glob("step-5-*"))) == 1
    run(tiny())
    assert [name[:8] for name in sorted(os.listdir("work/checkpoints/er"))] == [
        "my notes",
        "step-18-",
    ]
