"""A part's own names are its own, and no part's hook is passed over."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcl
from jaxcl import methods
from jaxcl.methods import CrossEntropy, Method, Part, Terms, static
from jaxcl.methods.parts.discriminant import Discriminant
from tests.support import finish, prepare, start, tiny

PUBLIC = {"params", "init", "choose", "loss", "log", "gradients", "after_step", "note", "end_task"}
PRIVATE = {
    name for name, value in vars(Part).items() if callable(value) and name[0] != "_"
} - PUBLIC


def config(*parts, **changes):
    return tiny({"recipes.mine": Method(parts), "methods": "mine", "seeds": "0"} | changes)


def decay(forward, weight):
    return Terms(stability=weight * forward.mean((forward.logits**2).mean(-1)))


class Plain(Part):
    def loss(self, forward, own):
        return decay(forward, 0.5)


class Helpers(Part):
    """Most take as many arguments as the hook does, and some by the same name."""

    def loss(self, forward, own):
        half = self.head(self.keep(1, 1), self.renorm(2), own) * self.weigh(forward, own)
        return decay(forward, half * self.served * self.consolidate(1, 1))

    def head(self, a, b, own):
        return a / b

    def keep(self, rows, share):
        return rows * share

    def renorm(self, x):
        return x

    def weigh(self, forward, own):
        return 1

    def admit(self):
        raise AssertionError

    def doubts(self, first, second):
        raise AssertionError

    served = property(lambda self: 1)
    consolidate = staticmethod(min)
    batches = 3
    start_task = None


@pytest.mark.slow
def test_fields_and_helpers_may_have_the_names_of_hooks():
    names = sorted(PRIVATE | PUBLIC - {"loss"})
    body = {"__annotations__": dict.fromkeys(names, float)}  # With no defaults.
    body["loss"] = lambda self, forward, own: decay(forward, self.keep * self.log / 2)
    fields = types.new_class("Fields", (Part,), {}, lambda space: space.update(body))
    with pytest.raises(TypeError, match="missing 1 required"):
        fields(*[1.0] * (len(names) - 1))
    together = config(CrossEntropy(), fields(*[1.0] * len(names)), Helpers())
    assert not together.recipes["mine"].needs_boundaries
    expected = config(CrossEntropy(), Plain(), type("Again", (Plain,), {"name": "again"})())
    ours, plain = (finish(start(each)).records[0] for each in (together, expected))
    np.testing.assert_allclose(ours.loss, plain.loss, rtol=1e-5)
    np.testing.assert_array_equal(ours.probe_correct, plain.probe_correct)


def test_no_helper_is_taken_for_a_hook():
    assert not config(CrossEntropy(), Helpers()).recipes["mine"].uses(*PRIVATE)


def test_a_private_hook_that_is_written_as_one_is_called():
    class Few(Part):
        def keep(self, _, rows):
            return rows[:16]

    class Gentler(Discriminant):
        def head(self, a, b, c):
            return jax.tree.map(jnp.negative, super().head(a, b, c))

    assert prepare(config(CrossEntropy(), Few())).batch_plan("mine", 0).task_end.tolist() == [
        2,
        4,
        6,
    ]
    assert Method([Gentler()]).uses("head")


class Either(Part):
    def renorm(self, own):
        return own

    def after_step(self, update, own):
        return self.renorm(own)


class Hiding(Discriminant):
    head: int = static(default=3)


@pytest.mark.parametrize(
    ("part", "message"),
    [(Either(), r"Either\.renorm has the name and"), (Hiding(), "hides a hook that Discriminant")],
)
def test_a_name_with_two_readings_is_refused(part, message):
    with pytest.raises(jaxcl.InputError, match=message):
        config(CrossEntropy(), part)


@pytest.mark.parametrize(
    ("recipe", "hook"),
    [
        *(("ar1", hook) for hook in ("admit", "renorm", "batches")),
        ("stable", "head"),
        ("mir", "choose"),
    ],
)
def test_two_parts_cannot_decide_one_thing(recipe, hook):
    method = getattr(methods, recipe)()
    (first,) = method.using(hook)
    second = type("Second", (type(first),), {"name": "second"})()
    with pytest.raises(
        jaxcl.InputError, match=f"{type(first).__name__} and Second each have {hook}"
    ):
        config(*method.parts, second)
