"""Several devices and several hosts, in processes of their own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl.main import main
from jaxcl.parallel import planning
from jaxcl.prepare.sweep import Sweep
from jaxcl.runner import hosts
from jaxcl.storage.trace import RunId
from tests.support import MODULE, TINY_FLAGS, posix, run, tiny, untimed, wait_until

pytestmark = posix
RATE = "optimizer.learning_rate"
LAST = RunId.from_changes("er", {RATE: 0.002}, 1)


def assert_close(results, expected):
    assert [record.id for record in results._records] == [r.id for r in expected._records]
    for ours, theirs in zip(results._records, expected._records, strict=True):
        assert ours.status == "done"
        np.testing.assert_allclose(ours.loss[:18], theirs.loss[:18], rtol=2e-4)


ON_FOUR_DEVICES = """
import json, sys, jax, jaxcl
from jaxcl.parallel import planning
from jaxcl.parallel.wave import Wave
from tests.support import run, tiny

def advance(wave, steps, real=Wave.advance):
    real(wave, steps)
    shards = wave._states.step.addressable_shards
    assert len({shard.device for shard in shards}) == 4
    assert all(shard.data[0] == wave.step for shard in shards)

Wave.advance = advance
run(tiny(json.loads(sys.argv[1])), "whole")
planning._piece_bytes = lambda *_: 2**20  # Each device is sent only its own runs' rows.
run(tiny(json.loads(sys.argv[1])), "stopped", stop_after=9)
"""


@pytest.mark.slow
def test_four_devices_match_one_and_their_checkpoint_resumes_on_one():
    changes = {"methods": "er_ed", "seeds": "0-10", "sweep": {RATE: [0.01, 0.05, 0.1]}}  # 33 runs.
    root = str(Path(__file__).parents[2])
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "PYTHONPATH": root,
    }
    subprocess.run(
        [sys.executable, "-c", ON_FOUR_DEVICES, json.dumps(changes)], env=environment, check=True
    )
    config, four = tiny(changes), jaxcl.load("whole")
    assert len(jaxcl.load("stopped")._records[0].loss) == 9
    assert_close(run(config, "stopped"), four)
    assert_close(run(config, "on one"), four)
    alone = run(tiny({"methods": "er_ed", "seeds": "10", RATE: 0.1}), "alone").trace()
    np.testing.assert_allclose(four.trace(seed=10, where={RATE: 0.1}).loss, alone.loss, rtol=2e-4)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="counts the usable cores")
@pytest.mark.slow
def test_the_command_gives_each_core_runs_while_they_fit_in_one_memory():
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}

    def plan(*flags):
        command = [*MODULE, *TINY_FLAGS, "--seeds=0-1", "--dry-run", *flags]
        return subprocess.check_output(command, env=environment | {"JAX_PLATFORMS": "cpu"}).decode()

    assert f"on {min(2, len(os.sched_getaffinity(0)))} device" in plan()
    sweep = Sweep(tiny())
    _, one = planning.fit(sweep.resolve(sweep.runs[:1]), 1e12)
    assert "2 waves of up to 1 on 1 device" in plan(f"--device-memory={1.02 * one / 1e9}")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:ar1_class_weight replays")
def test_two_devices_match_one_with_every_kind_of_hook():
    changes = {"methods": "stable,ar1_class_weight", "evaluation.logits": True}
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([*MODULE, *TINY_FLAGS, *flags, "--workdir=two"], env=environment, check=True)
    two, one = jaxcl.load("two"), run(tiny(changes))
    assert_close(two, one)
    for ours, theirs in zip(two._records, one._records, strict=True):
        np.testing.assert_allclose(ours.test_correct, theirs.test_correct, atol=1)
        np.testing.assert_array_equal(ours.logit_counts.sum(-1), theirs.logit_counts.sum(-1))


@pytest.mark.parametrize(
    ("others", "gpus", "own"),
    [
        ([[0, "a", None], [1, "b", None], [3, "b", None]], 3, "1"),
        ([[1, "b", None]], 6, "1,3,5"),
        ([[1, "b", None]], 1, "0"),
        ([[0, "a", None], [1, "a", None]], 4, None),
        ([[0, "b", "0"], [1, "b", "1"]], 4, None),
    ],
)
def test_processes_that_see_the_same_gpus_divide_them(others, gpus, own, monkeypatch):
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(socket, "gethostname", lambda: "b")
    monkeypatch.setattr(hosts.glob, "glob", lambda _: ["gpu"] * gpus)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    third = hosts.Hosts(index=2)
    third.meet = lambda own: [own, *map(json.dumps, others)]
    hosts._share_out_gpus(third)
    assert settings.get("jax_cuda_visible_devices") == own


@contextlib.contextmanager
def two_hosts(flags, own=((), ()), devices=2):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    processes = [
        subprocess.Popen(
            [
                *MODULE,
                *flags,
                "--distributed",
                "--coordinator",
                address,
                f"--process={i}/2",
                *own[i],
            ],
            env=environment | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for i in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            if not process.stdout.closed:
                print(process.communicate()[0])  # Shown if the test fails.


def ended(processes):
    outputs = [process.communicate(timeout=180)[0] for process in processes]
    return [process.returncode for process in processes], outputs


def saved_step(last=LAST):
    """Of the last run, which is process 1's."""
    records = jaxcl.load("work")._records if Path("work/config.json").exists() else []
    return max((len(r.at_checkpoint().loss) for r in records if r.id == last), default=0)


@pytest.mark.slow
def test_two_hosts_finish_a_sweep_through_a_kill_and_a_signal():
    changes = {"stream.epochs": 1000, "evaluation.every": 50, "seeds": "0,1"}
    flags = [*TINY_FLAGS, *(f"--config.{k}={v}" for k, v in changes.items()), "--workdir=work"]
    flags += ["--sweep", f"{RATE}=0.001,0.002", "--select=val_acc"]
    often = "--config.checkpoint.every_seconds=0.001"

    with two_hosts([*flags, often]) as processes:
        wait_until(saved_step, processes)
        processes[1].kill()
        processes[1].wait()
    killed_at = saved_step()
    assert 0 < killed_at < 9000 and os.listdir("work/locks")

    with two_hosts([*flags, often]) as processes:
        wait_until(lambda: saved_step() > killed_at, processes)
        processes[1].send_signal(signal.SIGTERM)
        codes, outputs = ended(processes)
    assert codes == [143, 143] and all("Interrupted, and saved" in out for out in outputs), outputs
    assert not any("warning" in out.lower() for out in outputs), outputs

    with two_hosts(flags) as processes:
        codes, outputs = ended(processes)
    warned = [line for line in "".join(outputs).splitlines() if "warning" in line.lower()]
    assert codes == [0, 0] and warned, outputs  # Either of two rates is at an edge.
    assert all("edge of its grid" in line for line in warned), warned
    assert ["Selected on the probe" in output for output in outputs] == [True, False]
    expected = run(tiny(changes | {"sweep": {RATE: [0.001, 0.002]}}), "alone", select="val_acc")
    assert_close(jaxcl.load("work"), expected)
    assert untimed().equals(untimed("alone"))
    commands = json.loads(Path("work/provenance.json").read_text())["commands"]
    assert {(c["process"][0], *c["runs"]["er"]) for c in commands} == {
        (0, 0, 1), (1, 0, 1), (0, 1000), (1, 1001)
    }  # fmt: skip


@pytest.mark.slow
def test_methods_side_by_side_on_two_hosts_give_one_devices_rows_after_a_kill():
    changes = {"stream.epochs": 600, "evaluation.every": 50, "optimizer.learning_rate": 0.002}
    changes |= {"methods": "er,er_ed,finetune,er_ace", "seeds": "0,1"}
    flags = [*TINY_FLAGS, *(f"--config.{k}={v}" for k, v in changes.items()), "--workdir=work"]
    second_hosts = RunId.from_changes("er_ed", {}, 1), RunId.from_changes("er_ace", {}, 1)
    with two_hosts([*flags, "--config.checkpoint.every_seconds=0.001"], devices=4) as processes:
        wait_until(lambda: all(map(saved_step, second_hosts)), processes)
        processes[1].kill()
        processes[1].wait()
    assert all(
        0 < saved_step(each) < 5400 for each in second_hosts
    )  # Neither waited for the other.
    with two_hosts(flags, devices=4) as processes:
        codes, outputs = ended(processes)
    assert codes == [0, 0] and not any("warning" in out.lower() for out in outputs), outputs
    assert_close(jaxcl.load("work"), run(tiny(changes), "alone"))
    assert untimed().equals(untimed("alone"))


ONE_FAILS = """
import jaxcl
from tests.support import run, tiny

seen = set()

def callback(chunk):
    seen.add(chunk.method)
    if len(seen) == 2 and chunk.method == "er":
        raise ZeroDivisionError

try:
    run(tiny({"methods": "er,finetune", "seeds": "0", "stream.epochs": 20000}), callback=callback)
except ZeroDivisionError:
    print("raised")
"""


@pytest.mark.slow
def test_a_failure_on_one_device_saves_and_stops_the_others():
    own = {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(Path(__file__).parents[2])}
    environment = os.environ | own | {"JAX_PLATFORMS": "cpu"}
    assert b"raised" in subprocess.check_output([sys.executable, "-c", ONE_FAILS], env=environment)
    records = jaxcl.load("work")._records
    assert [record.status for record in records] == ["unfinished"] * 2
    assert all(0 < len(record.at_checkpoint().loss) == len(record.loss) for record in records)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--workdir=other", "All hosts need one --workdir"), ("--seeds=5", "hosts differ")],
)
@pytest.mark.slow
def test_hosts_that_disagree_both_say_so(flag, message):
    with two_hosts([*TINY_FLAGS, "--workdir=work"], own=((), (flag,))) as processes:
        codes, outputs = ended(processes)
    assert codes == [2, 2] and all(message in output for output in outputs), outputs
    assert not Path("work/traces").exists()


def test_no_cluster_is_looked_for_without_the_flag(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append(a))
    for name in "SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID":
        monkeypatch.setenv(name, "2")
    assert main(["run", *TINY_FLAGS, "--workdir=work"]) == 0
    assert not calls and len(jaxcl.load("work").rows) == 2
