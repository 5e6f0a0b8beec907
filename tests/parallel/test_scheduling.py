"""Who trains what, and when."""

import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcl
from jaxcl.main import main
from jaxcl.parallel import planning, scheduling
from jaxcl.parallel.wave import Wave
from jaxcl.prepare.sweep import Sweep
from jaxcl.runner import loop
from jaxcl.runner.loop import Routine
from tests.models import peers
from tests.support import TINY_FLAGS, run, small_resnet, tiny


def convolutional(**changes):
    x = np.random.default_rng(0).integers(256, size=(6 * 30, 8, 8, 3), dtype=np.uint8)
    y = np.arange(len(x)) % 6
    data = {"x_train": x[36:], "y_train": y[36:], "x_test": x[:36], "y_test": y[:36]}
    own = {"data.source": data, "model.network": small_resnet, "model.width": None}
    return tiny(own | {"seeds": "0-2", "optimizer.learning_rate": 0.01} | changes)


def waves_of(shares, devices):
    """A device takes one block a wave, and a share's devices work in step."""
    ends = np.zeros(devices, int)
    for share in shares:
        each = share.vectorised or planning.most_runs(share.runs[0].experiment)
        own = -(-len(share.runs) // (each * len(share.devices)))
        ends[share.devices] = ends[share.devices].max() + own
    return ends.max()


@pytest.mark.filterwarnings("ignore")
def test_core50s_sweep_leaves_few_chips_idle(monkeypatch):
    peers.write_random("timm_mobilenet", "w.safetensors")
    x = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
    data = {
        "x_train": x,
        "y_train": np.arange(60) % 2,
        "x_test": x[:9] // 2,
        "y_test": np.arange(9) % 2,
    }
    changes = {"data.source": data, "model.weights": "w.safetensors"}
    sweep = Sweep(
        jaxcl.load_config("core50", changes | {"stream.scenario": "classes", "stream.tasks": 2})
    )
    runs = sweep.resolve(sweep.runs)
    assert [len(group) for group in planning.groups(runs)] == [5] * 9
    for hosts, chips, expected in (1, 8, 6), (2, 4, 6), (4, 4, 3), (8, 4, 2):
        monkeypatch.setattr(jax, "local_device_count", lambda chips=chips: chips)
        monkeypatch.setattr(jax, "device_count", lambda chips=chips: chips)
        trained, waves = [], []
        for host in range(hosts):
            own = scheduling.runs_of_host(runs, host, hosts)
            shares = scheduling.shares(own, dict.fromkeys(sweep.runs), lambda _: None)
            trained += [each.id for share in shares for each in share.runs]
            waves.append(waves_of(shares, chips))
        assert max(waves) == expected and sorted(trained) == sorted(sweep.runs)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 9), st.booleans())
def test_packing_places_each_block_once_and_cutting_wastes_no_wave(blocks, devices, cut):
    pieces, waves = scheduling._pack(blocks, devices, cut)
    placed = [(group, block) for group, span, _ in pieces for block in span]
    assert placed == [(group, i) for group, count in enumerate(blocks) for i in range(count)]
    ends = np.zeros(devices, int)
    for _, span, place in pieces:
        ends[place] = ends[place].max() + -(-len(span) // len(place))
    assert ends.max() <= waves and (not cut or waves == -(-sum(blocks) // devices))


def test_hosts_take_equal_parts_of_a_large_group_and_whole_small_ones(monkeypatch):
    sweep = Sweep(tiny({"methods": "er,mir", "seeds": "0-7"}))

    def methods(host, devices):
        monkeypatch.setattr(jax, "device_count", lambda: devices)
        own = scheduling.runs_of_host(sweep.resolve(sweep.runs), host, 2)
        return [each.id.method for each in own]

    assert methods(0, 4) == methods(1, 4) == ["er"] * 4 + ["mir"] * 4
    assert (methods(0, 8), methods(1, 8)) == (["er"] * 8, ["mir"] * 8)


def test_tasks_on_other_devices_overlap_and_only_their_calls_leave_the_thread(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 3)
    both, events, errors = threading.Barrier(2, timeout=60), [], []

    def calls(name, call):
        events.append(f"{name} starts")
        result = yield call
        assert threading.current_thread() is threading.main_thread()
        events.append(f"{name} ends")
        return result

    tasks = [Routine(range(2), calls("a", both.wait)), Routine(range(2, 3), calls("b", both.wait))]
    tasks += [Routine(range(1, 3), calls("c", lambda: next(iter(()))))]
    tasks += [Routine(range(2, 3), calls("d", lambda: time.sleep(0)))]
    loop.interleave(tasks, errors.append)
    assert events[:2] == ["a starts", "b starts"] and events[4:] == [
        "c starts",
        "d starts",
        "d ends",
    ]
    assert [type(error) for error in errors] == [StopIteration]


@pytest.mark.slow
def test_vectorised_convolutional_runs_match_single_ones(monkeypatch):
    config, blocks = convolutional(methods="er_ed"), []
    real = Wave.advance
    monkeypatch.setattr(Wave, "advance", lambda w, n: (blocks.append(w._layout.block), real(w, n)))
    alone, together = run(config, "alone"), run(config, "together", runs_per_device=3)
    assert set(blocks) == {1, 3}
    for seed in config.seeds:
        ours, theirs = together.trace(seed=seed), alone.trace(seed=seed)
        np.testing.assert_allclose(ours.loss, theirs.loss, rtol=2e-4)
        np.testing.assert_allclose(ours.accuracy, theirs.accuracy, atol=0.11)  # One row of a task.


@pytest.mark.slow
@pytest.mark.parametrize(("cost_of_three", "chosen"), [(1.5, 3), (2.9, 1)])
def test_a_timing_chooses_how_many_runs_share_an_accelerator(monkeypatch, cost_of_three, chosen):
    clock, calls, real = [0.0], [], Wave.advance

    def advance(wave, steps):
        start, block = wave.step, wave._layout.block
        calls.append((block, start, int(wave.states().memory.size[0])))
        real(wave, steps)
        clock[0] += (wave.step - start) * (cost_of_three if block == 3 else 1)

    monkeypatch.setattr(Wave, "advance", advance)
    monkeypatch.setattr(scheduling, "vectorising_may_pay", lambda group: len(group) > 1)
    monkeypatch.setattr(scheduling, "perf_counter", lambda: clock[0])
    results = run(convolutional(methods="er_ed"))
    starts = [(block, stored) for block, step, stored in calls if step == 0]
    assert starts == [(1, 20), (3, 20), *[(chosen, 0)] * (3 // chosen)]
    assert [row["status"] for row in results.rows] == ["done"] * 3


def test_a_number_of_runs_below_one_is_refused(capsys):
    assert main(["run", *TINY_FLAGS, "--runs-per-device=0", "--workdir=work"]) == 2
    assert "--runs-per-device must be 1 or more" in capsys.readouterr().err
    assert not Path("work").exists()


def test_runs_with_other_encoders_share_no_inputs():
    sweep = Sweep(tiny({"sweep": {"compute.exact_encoder": (False, True)}}))
    assert len(planning.groups(sweep.resolve(sweep.runs))) == 2
