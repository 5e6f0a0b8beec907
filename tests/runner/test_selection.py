import collections

import numpy as np
import pytest

import jaxcl
from jaxcl.config import Axis
from jaxcl.main import main
from jaxcl.report.report import summary
from jaxcl.runner import selection
from tests.support import TINY_FLAGS, assert_same, files, run, tiny

RATE = "optimizer.learning_rate"
GRID = {"methods": "er,finetune", "sweep": [Axis({RATE: (0.02, 0.1, 1e20)}, methods=["er"])]}


def reruns(results, stage="selected"):
    return [(r["method"], r[RATE], r["seed"]) for r in results.rows if r.get("stage") == stage]


def test_the_best_setting_on_the_probe_is_rerun_on_fresh_seeds():
    winners = set()
    for metric, choose in ("val_acc", max), ("wf10", min):
        results = run(tiny(GRID), metric, select=metric)
        scores = collections.defaultdict(list)
        for row in results.rows:
            if (row["method"], row["stage"], row["status"]) == ("er", "sweep", "done"):
                scores[row[RATE]].append(row[metric])
        winners.add(rate := choose(scores, key=lambda rate, s=scores: np.mean(s[rate])))
        assert reruns(results) == [
            (method, own, seed)
            for method, own in [("er", rate), ("finetune", 0.05)]
            for seed in (1000, 1001)
        ]
        assert results.config["selected"]["er"] == {
            "metric": metric,
            "score": np.mean(scores[rate]),
            "setting": {RATE: rate},
            "seeds": [1000, 1001],
        }
    assert winners == {0.02, 0.1}
    alone = run(tiny({RATE: rate, "seeds": "1000,1001"}), "alone")
    assert_same(vars(results.trace("er", 1001)), vars(alone.trace(seed=1001)))
    tuning, choices, final = summary(results).split("\n\n")[:3]
    assert [line.split()[2] for line in f"{tuning}\n{final}".splitlines()] == (
        ["seeds", "2", "2", "0", "2", "seeds", "2", "2"]
    )
    assert f"er: {RATE}={rate} (wf10" in choices
    before = files("wf10")
    run(tiny(GRID), "wf10", select="wf10")
    assert files("wf10") == before


@pytest.mark.slow
def test_selection_waits_for_the_last_shard():
    assert not reruns(run(tiny(GRID), select="val_acc", stop_after=9))
    assert not reruns(run(tiny(GRID), select="val_acc", shard=(1, 2)))
    assert len(reruns(run(tiny(GRID), select="val_acc", shard=(0, 2)))) == 4
    assert "er" not in run(tiny(GRID), redo=["er"]).config["selected"]


@pytest.mark.slow
def test_a_later_selection_supersedes_an_earlier_one():
    earlier, results = (
        run(tiny({"sweep": {RATE: rates}}), select="val_acc")
        for rates in ([0.001, 0.002], [0.001, 0.002, 0.1])
    )
    assert reruns(results) == [("er", 0.1, 1000), ("er", 0.1, 1001)]
    assert reruns(results, "superseded") == reruns(earlier) != []
    assert len(summary(results).split("\n\n")[2].splitlines()) == 2
    assert "Not shown: 2 of an earlier" in summary(results)


def test_a_setting_that_learns_nothing_does_not_win_by_having_no_dips():
    results = run(tiny({"sweep": {RATE: (1e-9, 0.1)}}), select="dip_depth")
    depth = results.to_pandas().query("stage == 'sweep'").groupby(RATE).dip_depth.mean()
    assert depth[1e-9] < depth[0.1] and {rate for _, rate, _ in reruns(results)} == {0.1}
    assert "has a better" not in summary(results)
    assert not run(tiny({"sweep": {RATE: (1e20, 1e21)}}), select="dip_depth").config["selected"]
    with pytest.raises(jaxcl.InputError, match="two tasks"):
        run(tiny({"sweep": {RATE: (0.01, 0.1)}, "stream.tasks": 1}), "one", select="dip_depth")


def test_a_method_that_always_diverges_is_not_selected(capsys):
    flags = "--sweep", f"{RATE}=1e20,1e21", "--select", "aaa", "--workdir", "w"
    assert main(["run", *TINY_FLAGS, *flags]) == 3
    assert "Every setting of er diverged" in capsys.readouterr().err
    assert not reruns(jaxcl.load("w"))


@pytest.mark.parametrize("used", [[0, 1], [999, 1000, 1002], range(2000)])
def test_fresh_seeds_were_never_tuned_on(used):
    assert len(set(selection.fresh_seeds(used, 3)) - set(used)) == 3
