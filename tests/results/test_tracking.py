import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxcl
from jaxcl.results.tracking import TensorBoard
from tests.support import REPLAY_ALL, assert_same, outcome, run, tiny

RATE = "optimizer.learning_rate"


def scalars(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(folder).Reload().Scalars(tag)]


@pytest.mark.slow
def test_tensorboard_reads_back_the_trace_of_a_resumed_run():
    config = tiny(REPLAY_ALL | {"sweep": {RATE: [0.1]}})
    folder = f"logs/work/er/{RATE}=0.1/seed-1"
    run(config, stop_after=8, tensorboard="logs")
    # A process that was killed got further than its checkpoint.
    lost = {step: {"loss": 99.0} for step in (9, 10)}
    chunk = jaxcl.Chunk(method="er", seed=1, setting={RATE: 0.1}, status="", scalars=lost)
    TensorBoard("logs", "work")(chunk)
    results = run(config, tensorboard="logs")
    student, ema = (results.trace(seed=1, model=model) for model in ("student", "ema"))
    for tag, steps, values in [
        ("loss", student.step, student.loss),
        ("student_probe/task_1", student.step[6:], student.accuracy[6:, 1]),
        ("ema_probe/average", ema.step, np.nanmean(ema.accuracy, 1)),
        ("student_test/task_0", student.task_end, student.test_accuracy[:, 0]),
    ]:
        np.testing.assert_allclose(scalars(folder, tag), np.transpose([steps, values]), rtol=1e-6)


def test_a_callback_gets_each_step_once_and_its_fault_loses_nothing():
    chunks = []

    def fails_once(chunk):
        chunks.append(chunk)
        if len(chunks) == 1:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        run(tiny(), callback=fails_once)
    results = run(tiny(), callback=fails_once)
    own = [chunk for chunk in chunks if chunk.seed == 1]
    losses = [values["loss"] for chunk in own for values in chunk.scalars.values()]
    assert losses == results.trace(seed=1).loss.tolist()
    assert [chunk.status for chunk in own[-2:]] == ["unfinished", "done"]
    assert_same(outcome(results), outcome(run(tiny(), "plain")))
