import time

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl.utils.stopwatch import Stopwatch
from tests.support import prepare, run, tiny


def mlp_layers(width):
    return [64 * width, width * width, width * 6]


def resnet_layers(width, side=8):
    """List each layer's multiply-adds for one image."""
    layers, channels = [9 * width * side**2], width
    for stage in range(4):
        outputs, side = width << stage, side // 2 if stage else side
        layers += [9 * channels * outputs * side**2] + [9 * outputs**2 * side**2] * 3
        layers += [channels * outputs * side**2] * bool(stage)
        channels = outputs
    return [*layers, channels * 6]


@pytest.mark.parametrize("method", ["er", "er_ed", "er_mt_ed"])
@pytest.mark.parametrize(
    ("name", "layers"), [("mlp", mlp_layers), ("slim_resnet18", resnet_layers)]
)
def test_flops_are_those_of_a_count_by_hand(method, name, layers):
    changes = {"methods": method, "model.name": name, "model.width": 20, "stream.batch_size": 16}
    experiment = prepare(tiny(changes | {"memory.size": 50}))
    forward = 2 * sum(layers(20))
    trained = 3 * forward - 2 * layers(20)[0]  # The inputs need no gradient.
    by_hand = 10 * 16 * trained + 30 * 32 * (trained + forward * (method != "er"))
    by_hand += 10 * 32 * forward * (method == "er_mt_ed")  # It teaches in the first task too.
    assert experiment.train_flops(np.array([10, 25, 40])) == pytest.approx(by_hand, rel=0.01)


@pytest.mark.parametrize(("method", "is_known"), [("lpr", False), ("gem", False), ("steady", True)])
def test_flops_are_not_guessed_where_steps_differ(method, is_known):
    flops = prepare(tiny({"methods": method})).train_flops(np.array([10, 25, 40]))
    assert np.isfinite(flops) == is_known


def test_costs_and_what_parts_log_are_columns_and_figures():
    changes = {"methods": "er", "seeds": "0", "evaluation.gradients": True}
    results = run(tiny(changes))
    (row,) = results.rows
    assert row["seconds"] > 0 and row["train_flops"] > 1e6
    assert row["parameters"] == prepare(tiny(changes)).network.parameters
    trace = results.trace()
    cosine = trace.scalars["gradient_cosine"]
    assert row["gradient_cosine"] == pytest.approx(np.nanmean(cosine), abs=1e-6)
    report = jaxcl.Report(results, columns=["parameters", "gradient_cosine"])
    assert f"{row['parameters']:,}" in str(report) and f"{np.nanmean(cosine):.4g}" in str(report)
    np.testing.assert_allclose(
        report.figure("gradient_cosine").axes[0].lines[0].get_ydata(), cosine
    )
    current = 100 * trace.accuracy[np.arange(len(trace.task)), trace.task]
    np.testing.assert_allclose(
        report.figure("current_task").axes[0].lines[0].get_ydata(), current, 1e-6
    )


def test_the_probes_loss_is_the_models_and_changes_nothing():
    changes = {"methods": "er", "seeds": "0", "evaluation.probe": "test"}
    changes |= {"evaluation.probe_per_class": 1000}
    config = tiny(changes | {"evaluation.loss": True})
    jaxcl.run(config, "work", stop_after=7, report=False)
    results = jaxcl.run(config, "work", report=False)
    trace, plain = results.trace(), jaxcl.run(tiny(changes), "plain", report=False).trace()
    np.testing.assert_array_equal(trace.accuracy, plain.accuracy)
    np.testing.assert_array_equal(np.isnan(trace.probe_loss), np.isnan(trace.accuracy))
    assert plain.probe_loss is None and jaxcl.Report(results).figure("probe_loss").axes[0].lines

    test = prepare(config).stream.dataset.test
    logits = jaxcl.Learner.from_run("work").logits(test.x[:]).astype(float)
    losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(logits)), test.y]
    task = test.y * len(trace.task_end) // (test.y.max() + 1)
    expected = np.bincount(task, losses) / np.bincount(task)
    np.testing.assert_allclose(trace.probe_loss[-1], expected, 1e-4)


def test_a_stopwatch_leaves_out_compiling(monkeypatch):
    monkeypatch.setattr(time, "time", iter([10.0, 20.0]).__next__)
    with Stopwatch() as watch:
        for span in (12.0, 13.0), (11.0, 15.0), (17.0, 18.0):
            jax.monitoring.record_event_time_span("/jax/core/compile/jaxpr_trace_duration", *span)
    monkeypatch.undo()
    assert watch.seconds == 5
