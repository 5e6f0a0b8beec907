"""`jaxcl reproduce` compares like with like, and says when a figure is missed."""

from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl.config import loading
from jaxcl.config.fields import for_method
from jaxcl.main import main
from jaxcl.utils.paths import shipped
from tests.support import run, tiny

FILE = """from tests.support import tiny
VARIANTS = {{"large": {{"memory.size": 77}}}}
PUBLISHED = {published}
def get_config():
    return tiny()
"""


def reproduce(published, *flags):
    Path("mine.py").write_text(FILE.format(published=published))
    return main(["reproduce", "--config=mine.py", "--workdir=work", "--no-report", *flags])


def verdicts(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line.split("  ")[-1].strip() for line in lines if " published " in line]


def test_a_figure_is_within_twice_its_deviation_or_else_three_points(capsys):
    acc = float(100 * np.mean([row["acc"] for row in run(tiny()).rows]))
    for figure, status, verdict in [
        ((acc + 3.9, 2), 0, "within"),
        ((acc - 4.1, 2), 4, "outside"),
        ((acc - 0.9, 0), 0, "within"),
        (acc + 2.9, 0, "within"),
        (acc + 3.1, 4, "outside"),
    ]:
        assert reproduce({"": {"er": {"acc": figure}}, "large": {"er": {"acc": 0}}}) == status
        assert verdicts(capsys) == [verdict]


@pytest.mark.slow
def test_what_cannot_be_compared_gets_no_verdict(capsys):
    published = {"": {"er": {"acc": (50, 25), "wc_acc": (200, 0)}}}
    assert reproduce(published, "--config.evaluation.every=0", "--stop-after=3") == 0
    assert verdicts(capsys) == ["unfinished", "another schedule"]
    assert reproduce(published, "--config.evaluation.every=0") == 0
    assert verdicts(capsys) == ["within", "another schedule"]
    del published[""]["er"]["acc"]
    assert reproduce(published, "--config.evaluation.every=0", "--methods=er,finetune") == 4
    assert capsys.readouterr().out.count("no figure") == 1


@pytest.mark.parametrize(
    ("published", "flags", "message"),
    [
        ({"": {"er": {"acc": 1}}}, "--config.memory.size=5", "some with --config mine.py."),
        ({"": {"er": {"acc": 1}}}, "--config.recipes.er.repeats=2", "No figure is known for er"),
        ({"": {"er": {"acc": 1}}}, "--methods=er_ed", "No figure is known for er_ed"),
        ({"": {"er": {"accc": 1}}}, "", "Did you mean 'acc'"),
        ({"er": {"acc": 1}}, "", "PUBLISHED must look like"),
    ],
)
def test_nothing_is_trained_without_a_figure(published, flags, message, capsys):
    assert reproduce(published, *flags.split()) == 2 and message in capsys.readouterr().err
    assert not Path("work").exists()


def test_a_config_matches_however_it_is_spelt():
    def alike(*overrides):
        (row,) = (e for e in loading.recorded("digits") if e[1:4] == ("digits:tuned", {}, "er"))
        config = for_method(jaxcl.load_config("digits", dict(overrides)), "er")
        return loading.train_alike(config, row.config(), "er")

    assert alike(("optimizer.learning_rate", 0.025), ("evaluation.every", 0))
    assert not alike() and not alike(("optimizer.learning_rate", 0.025), ("stream.online", True))


def test_every_known_figure_is_of_an_experiment_that_loads():
    known = [e for name in shipped() for e in [*loading.published(name), *loading.recorded(name)]]
    assert all(each.config().methods == (each.method,) and each.figures for each in known)
    by_path = list(loading.recorded(f"{shipped()['digits']}:online"))
    assert {"digits", "digits:tuned"} <= {each.experiment for each in by_path}


@pytest.mark.slow
def test_a_row_of_the_manual_comes_out_again(capsys):
    assert main(["reproduce", "--config=digits:tuned", "--methods=er", "--no-report"]) == 0
    assert capsys.readouterr().out.count(" within") == 2
