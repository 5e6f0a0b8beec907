"""Data that stays on the host gives the same bits as data on the device."""

import threading
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxcl.cli import dry_run
from jaxcl.parallel import planning
from jaxcl.parallel.feeding import BatchIndices
from jaxcl.runner.job import Job
from jaxcl.utils import runtime
from tests.data.writers import noise
from tests.support import assert_same, finish, load, prepare, run, start, tiny, traces

UNEVEN = {"data.train_per_class": None, "stream.batch_size": 7, "stream.class_order": "shuffled"}


@pytest.mark.parametrize(
    "changes",
    [UNEVEN | {"methods": "er_ed"}, {"stream.online": True}, {"methods": "finetune"}],
    ids=str,
)
def test_streaming_changes_no_bit(changes):
    experiment = prepare(tiny(changes))
    held, streamed = finish(start(experiment)), start(experiment, piece_bytes=9000)
    assert 1 < streamed._lines < 11
    while streamed.live:
        streamed.advance(3)
    for ours, theirs in zip(streamed.records, held.records, strict=True):
        assert_same(vars(ours), vars(theirs))
    assert_same(streamed.states(), held.states())


def test_the_next_window_is_read_while_the_present_one_trains_and_in_32_bits(monkeypatch):
    wave, read, wide = start(tiny({"stream.online": True}), piece_bytes=9000), threading.Event(), []
    batches, train = BatchIndices.batches, type(wave)._train

    def reading(*args):
        wide.append(jax.config.jax_enable_x64)
        read.set()
        return batches(*args)

    monkeypatch.setattr(BatchIndices, "batches", reading)
    monkeypatch.setattr(type(wave), "_train", lambda *args: read.wait(30) and train(*args))
    jax.config.update("jax_enable_x64", True)  # For all threads.
    try:
        with runtime.training():
            wave.advance(100)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert wide and not any(wide)


@pytest.mark.slow
def test_a_command_streams_what_is_too_large_and_resumes_it(monkeypatch, compilations):
    config = tiny({"methods": "er_ed"})
    expected = traces(run(config, "held"))
    assert "streamed" not in dry_run.describe(Job(config, "plan"))
    monkeypatch.setattr(planning, "_CPU_DATA_BYTES", 10_000)
    assert "streamed from the host" in dry_run.describe(Job(config, "plan"))
    compilations.clear()
    run(config, stop_after=8)
    assert_same(traces(run(config)), expected)
    assert not compilations  # The plan compiled the very programs that ran.


@pytest.mark.slow
def test_data_larger_than_the_device_is_streamed_not_refused():
    x, y = noise(6000, 32, 32), np.arange(6000) % 6
    config = tiny({"data.source": {"x": x, "y": y}, "data.train_per_class": None})
    with pytest.warns(UserWarning, match="no test set"):
        job = Job(config, device_memory=0.003)
    feed, needed = planning.fit(job.runs, job.budget)
    assert feed.streamed and needed < 3e6 < x.nbytes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(no test set|repeat a training)")
def test_a_mapped_set_is_never_held_whole():
    Path("big").mkdir()
    np.lib.format.open_memmap("big/x_train.npy", "w+", np.float32, (600, 50_000))  # 120 MB
    np.save("big/y_train.npy", np.arange(600) % 2)
    tracemalloc.start()
    try:
        assert load("big", train_per_class=230, repeats="keep").train.x.shape == (460, 50_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 92e6
