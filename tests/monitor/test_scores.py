"""A monitor with a metric, on an example that is worked by hand."""

from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl import InputError, Monitor
from tests.support import example

BASELINE = {"wiki": 3.0, "math": 4.0, "code": 5.0}
# Two steps on math, and four on code.
SCORES = np.array(
    [[3.1, 3, 5], [3.2, 2, 5], [4.0, 2.5, 4], [3.5, 2.8, 3], [3.05, 2.1, 2], [3.1, 2.4, 1]]
)


def monitor(workdir="work", sign=1, **options):
    return Monitor(workdir, metric="loss", lower_is_better=sign > 0, unit="nats", **options)


def record(own, sign=1, steps=range(6)):
    if not own.step:
        own.baseline({name: sign * score for name, score in BASELINE.items()})
    for step in steps:
        if step in (0, 2, steps[0]):
            own.start_task(domains=["math"] if step < 2 else "code")
        own.record(scores=dict(zip(BASELINE, sign * SCORES[step], strict=True)), loss=step)


@pytest.mark.parametrize("sign", [1, -1])
def test_harm_is_positive_whichever_way_the_score_improves(sign):
    with monitor(sign=sign) as own:
        record(own, sign)
    results = jaxcl.load("work")
    np.testing.assert_array_equal(results.trace().score, sign * SCORES)
    assert results.trace().domain_names == tuple(BASELINE)
    (row,) = results.rows
    found = row["dip_depth"], row["dip_lasting"], row["final_score"]
    assert found == pytest.approx(((1 + 0.8) / 2, (0.1 + 0.4) / 2, sign * 6.5 / 3))

    table = jaxcl.Report(results, tolerance=0.15).table("domains").set_index("domain")
    keys = ["reference", "worst", "worst_step", "lasting", "recovery_step", "safe_step"]
    expected = [[sign * 3, sign * 4, 3, 0.1, 5, 6], [sign * 2, sign * 2.8, 4, 0.4, np.nan, 5]]
    np.testing.assert_allclose(table.loc[["wiki", "math"], keys].astype(float), expected)
    assert table.safe_step["all old"] == 5


def test_a_report_has_the_unit_and_no_accuracy():
    for method, seed in ("plain", 0), ("plain", 1), ("other", 0):
        with monitor(method=method, seed=seed) as own:
            record(own)
    report = jaxcl.Report("work", bold=True)
    assert "loss, nats" in str(report) and "0.9 ± 0" in str(report) and "ACC" not in str(report)
    wiki = report.figure().axes[0].lines[0]
    np.testing.assert_allclose(wiki.get_xydata().T, [range(7), [3, *SCORES[:, 0]]], 1e-6)
    assert "<h2>Domains</h2>" in report.write("work").read_text("utf-8")
    assert {file.stem for file in Path("work/figures").iterdir()} == {"score", "current_task"}


def test_a_resumed_run_has_the_same_trace_and_tensorboard_has_each_domain(monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr("jaxcl.monitor.journal._PART_STEPS", 2)
    with monitor("whole", tensorboard="logs") as own:
        record(own)
    own = monitor()
    record(own, steps=range(5))
    own.close(finished=False)
    with monitor(resume_at=3) as own:
        own.baseline(dict.fromkeys(BASELINE, 0))
        record(own, steps=range(3, 6))
    np.testing.assert_equal(*(vars(jaxcl.load(name).trace()) for name in ("work", "whole")))
    events = EventAccumulator("logs/whole/mine/seed-0").Reload().Scalars("student_loss/wiki")
    assert [event.step for event in events] == list(range(7))
    assert [event.value for event in events] == pytest.approx([3, *SCORES[:, 0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda own: own.record(scores=BASELINE | {"math": np.inf}), "domain 'math' is inf"),
        (lambda own: own.record(scores=BASELINE | {"law": 1}), "new domain 'law'"),
        (lambda own: own.record(scores={"wiki": 1, "code": 1}), "lack the domain 'math'"),
        (lambda own: own.record(scores=BASELINE, ema_scores=BASELINE), "with all"),
        (lambda own: own.record([0, 1]), "no labels"),
        (lambda own: own.start_task(domains=["cod"]), "'cod', which has no score"),
        (lambda own: own.baseline(BASELINE), "before the first update"),
    ],
)
def test_a_call_that_is_refused_changes_nothing(call, message):
    with monitor() as own:
        record(own)
        with pytest.raises(InputError, match=message):
            call(own)
    np.testing.assert_array_equal(jaxcl.load("work").trace().score, SCORES)


def test_domains_may_be_announced_and_steps_skipped_before_any_score():
    with monitor(every=2) as own:
        own.start_task(domains=3)  # A mistake, which the next call mends.
        own.start_task(domains=["code"])
        own.record(loss=1.0)
        own.flush()
        assert "mine" in str(jaxcl.Report("work"))
        own.record(scores=BASELINE)
        own.start_task(domains=["wiki"])
        own.record()
        own.end_task(scores=BASELINE | {"code": 7, "math": 9})
    (row,) = jaxcl.load("work").rows
    assert row["dip_lasting"] == 2  # Only code has a reference.
    assert np.isnan(row["dip_depth"])  # The tasks were evaluated only at their ends.


def test_runs_of_other_lengths_stay_in_steps_and_other_old_domains_are_not_paired():
    for method, seed, steps in ("a", 0, 4), ("a", 1, 6), ("b", 0, 6):
        with monitor(method=method, seed=seed) as own:
            own.baseline(BASELINE)
            own.start_task(domains="code" if method == "a" else [])
            for scores in SCORES[:steps]:
                own.record(scores=dict(zip(BASELINE, scores, strict=True)))
    report = jaxcl.Report("work")
    wiki = report.figure().axes[0].lines[0]
    np.testing.assert_allclose(wiki.get_xydata().T, [range(5), [3, *SCORES[:4, 0]]], 1e-6)
    assert report.table().old_domains.tolist() == ["math+wiki", "code+math+wiki"]
    assert report.table("differences").empty


def test_other_scores_cannot_share_a_directory_or_a_report():
    with monitor() as own:
        record(own)
    with monitor("reward", sign=-1) as own:
        record(own)
    for refused, message in [
        (lambda: monitor(sign=-1, seed=1), "scored by"),
        (lambda: Monitor("work", [0, 1], seed=1), "not accuracy"),
        (lambda: jaxcl.Report("work", "reward"), "another direction"),
        (lambda: Monitor("new", metric="loss"), "lower_is_better"),
    ]:
        with pytest.raises(InputError, match=message):
            refused()
    with monitor(seed=1) as own, pytest.raises(InputError, match="another run"):
        own.baseline({"wiki": 1})


def test_the_manuals_regression():
    exec(example("monitor.md", 2), {})
    results = jaxcl.load("runs/regression")
    (row,) = results.rows
    assert row["dip_depth"] > 2 * abs(row["dip_lasting"])
    assert (results.trace().score[-1] < 0.2 * results.trace().baseline).all()
