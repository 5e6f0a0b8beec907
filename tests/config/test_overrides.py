"""A method's own network, optimiser and augmentation, and schedules that know a task's length."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxcl
from jaxcl.main import main
from jaxcl.methods import CrossEntropy, Method, Part, er
from jaxcl.models import full_resnet18, slim_resnet18
from jaxcl.models.network import Network
from jaxcl.prepare.sweep import Sweep
from jaxcl.report import page
from jaxcl.report.report import summary
from jaxcl.results.settings import value
from jaxcl.storage.description import conflict
from tests.support import assert_same, prepare, run, tiny

RATE = "optimizer.learning_rate"


def noisy(key, x):
    return x + jax.random.normal(key, x.shape)


@pytest.mark.slow
def test_a_method_with_overrides_is_the_run_of_a_config_with_them():
    overrides = {"model.width": 5, "optimizer.transform": "adam", RATE: 0.01}
    overrides |= {"augmentation.transform": noisy, "memory.size": 9}
    config = tiny({"recipes.mine": er().replace(overrides=overrides), "methods": "er,mine"})
    together, alone = run(config), run(tiny(overrides), "alone")
    assert_same(together.trace("mine", 1).loss, alone.trace("er", 1).loss)
    assert_same(together.trace("er", 1).loss, run(tiny(), "plain").trace("er", 1).loss)
    assert together.trace("mine", 1, where={RATE: 0.01}) and together.trace(
        "er", 1, where={RATE: 0.05}
    )

    with pytest.raises(jaxcl.InputError, match=r"recipes\.mine was code of your own"):
        jaxcl.Learner.from_run("work", "mine", 0)
    learner, x = jaxcl.Learner.from_run("work", "mine", 0, config=config), np.ones((1, 8, 8))
    learner.save("saved")
    assert_same(jaxcl.Learner.load("saved", config=config).logits(x), learner.logits(x))


@pytest.mark.slow
def test_overrides_are_fields_to_set_sweep_export_and_repeat():
    path = f"recipes.er.{RATE}"
    config = tiny({"recipes.er.model.width": "4", "sweep": {path: [0.05, 0.2]}, "seeds": "0"})
    results = run(config)
    assert [row[path] for row in results.rows] == [0.05, 0.2]
    assert "For er alone: model.width=4" in summary(results)
    expected = run(tiny({"model.width": 4, RATE: 0.2, "seeds": "0"}), "plain").trace().loss
    np.testing.assert_allclose(results.trace(where={path: 0.2}).loss, expected, rtol=1e-5)
    assert "--config.recipes.er.model.width=4" in page.commands(results)[0]
    assert main(["export", "work", f"--where={path}=0.2", "--out=model"]) == 0
    with pytest.raises(jaxcl.InputError, match=r"runs of another er: model.width is 4 there"):
        run(tiny({"recipes.er.model.width": 5}))


def test_an_override_to_none_counts():
    unset, none = (Sweep(tiny(c)).description for c in ({}, {"recipes.er.model.width": None}))
    assert "model.width is 16 there and null here" in conflict(unset, none, ())


def test_an_override_to_the_shared_value_counts_only_where_that_is_swept():
    for sweep, differs in ((), False), ({"model.width": [4, 16]}, True):
        changes = {"sweep": sweep}, {"recipes.er.model.width": 16}
        unset, same = (Sweep(tiny(each)).description for each in changes)
        assert bool(conflict(unset, same, ())) == differs


@pytest.mark.slow
def test_selecting_the_shared_value_of_an_overridden_field_reruns_it():
    config = tiny({"sweep": {f"recipes.er.{RATE}": [0.05, 1e-6]}})
    results = run(config, select="val_acc", runs_per_device=2)
    assert [row["stage"] for row in results.rows].count("selected") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipes.er.model.widht": 4}, r"recipes\.er\.model\.width"),
        ({f"recipes.er.{RATE}": -1}, rf"recipes\.er\.{RATE} cannot be -1"),
        ({"recipes.er.model.name": "mpl"}, "model.name"),
        ({"recipes.er": er().replace(overrides={"stream.tasks": 2})}, "fields of model, optimizer"),
        ({"optimizer.schedule": "cosine", "stream.online": True}, "schedule needs task boundaries"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(jaxcl.InputError, match=message):
        tiny(changes)


def test_setting_a_field_that_a_method_overrides_gets_a_warning():
    settings = {f"recipes.er.{RATE}": 1}
    Path("mine.py").write_text(
        f"import jaxcl\ndef get_config(): return jaxcl.load_config('digits', {settings})"
    )
    for other in {}, {"recipes.er.memory.size": 5}:
        with pytest.warns(UserWarning, match=f"er sets {RATE} for itself, and keeps 1"):
            jaxcl.load_config("mine.py", {RATE: 2} | other)
    for remedy in {f"recipes.er.{RATE}": 2}, {"sweep": {RATE: [2]}}:
        config = jaxcl.load_config("mine.py", remedy | {"methods": "er"})
        assert prepare(config).spec.optimizer.learning_rate == 2


@pytest.mark.parametrize(("path", "own", "swept"), [(RATE, 0.01, 0.05), ("memory.size", 9, 20)])
def test_a_sweep_reaches_a_method_that_sets_the_field_for_itself(path, own, swept):
    """The swept value is the experiment's, which the method would otherwise not have."""
    results = run(tiny({f"recipes.er.{path}": own, "sweep": {path: [swept]}}))
    assert [row[path] for row in results.rows] == [swept] * 2
    assert_same(results.trace(seed=1).loss, run(tiny(), "plain").trace(seed=1).loss)
    assert "For er alone" not in summary(results)


def test_a_stand_in_has_the_shared_rate_and_refuses_a_sweep_that_it_would_ignore():
    frozen = {"methods": "steady", "model.name": "linear", "model.width": None}
    sweep = Sweep(tiny(frozen | {"sweep": {RATE: [0.05, 0.1]}}))
    assert [value(sweep.description, each, RATE) for each in sweep.runs[::2]] == [0.05, 0.1]
    with pytest.raises(jaxcl.InputError, match="Run random_lda"):
        Sweep(tiny(frozen | {"sweep": {"stream.epochs": [1, 2]}}))
    sweep = Sweep(tiny(frozen | {"methods": "ranpac", "sweep": {"stream.epochs": [1, 2]}}))
    assert [sweep.experiment(each).config.stream.epochs for each in sweep.runs[::2]] == [1, 2]


class Measuring(Part):
    def init(self, setup):
        return 0.0

    def after_step(self, update, own):
        moved = optax.tree.sub(update.after, update.forward.params)
        return optax.tree.norm(moved) / optax.tree.norm(update.gradient)

    def log(self, forward, own):
        return {"rate": own}


@pytest.mark.slow
def test_a_schedule_follows_each_tasks_own_length():
    changes = {
        "recipes.mine": Method([CrossEntropy(), Measuring()]),
        "methods": "mine",
        "seeds": "0",
    }
    changes |= {
        "optimizer.schedule": "cosine",
        "optimizer.momentum": 0,
        "stream.first_task_epochs": 1,
    }
    rates = run(tiny(changes)).trace().scalars["measuring.rate"][1:]
    progress = np.concatenate([np.arange(n) / n for n in (3, 6, 6)])
    np.testing.assert_allclose(rates, 0.05 * np.cos(np.pi * progress[:-1] / 2) ** 2, rtol=1e-3)


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("optimizer.schedule", lambda step, steps: step / steps, lambda step, steps: step / 6),
        (
            "recipes.er.optimizer.schedule",
            lambda t, _: 0.1 ** (t // 3),
            lambda t, _: 0.9 ** (t // 3),
        ),
        ("augmentation.transform", lambda key, x: x + 1, lambda key, x: x + 2),
    ],
)
def test_an_edited_function_is_noticed(path, before, after):
    old, same, new = (Sweep(tiny({path: f})).description for f in (before, before, after))
    assert conflict(old, same, ()) is None and "from before the source code of" in conflict(
        old, new, ()
    )


class Wrapped(nnx.Module):
    def __init__(self, shape, classes, rngs):
        self.inner = slim_resnet18(shape, classes, rngs, width=1)

    def __call__(self, x):
        return self.inner(x)


def test_a_wrapped_network_trains_as_the_built_in_one_does():
    def program(architecture, width):
        network, x = Network(architecture, (8, 8, 3), 4, width), np.zeros((4, 8, 8, 3))
        return str(jax.make_jaxpr(network.train)(network.weight_shapes, x, np.ones(4, bool)))

    assert program(Wrapped, None) == program(slim_resnet18, 1)
    # The size that is published for ResNet-18 on CIFAR-10.
    assert Network(full_resnet18, (32, 32, 3), 10).parameters == 11_173_962
