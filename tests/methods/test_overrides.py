"""Every override of a hook runs, and what could not run as a hook is refused."""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import numpy as np
import pytest

import jaxcl
from jaxcl.methods import CrossEntropy, Discriminant, Method, Needs, Part, Terms, static
from jaxcl.methods.base import HOOKS
from jaxcl.methods.method import parts_with
from tests.support import finish, prepare, start, tiny


def config(*parts):
    return tiny({"recipes.mine": Method([CrossEntropy(), *parts]), "methods": "mine", "seeds": "0"})


def part(*bases, **members):
    return type("Mine", bases or (Part,), members)()


def first_rows(self, _, indices, count=16):
    return indices[:count]


def decorated(function):
    return lambda *arguments: function(*arguments)


class Mixin:
    task_rows = first_rows


class Chooser:
    def __call__(self, task, rows):
        return rows[:16]


OVERRIDES = {
    "called by another method": part(
        task_rows=first_rows, preview=lambda self, rows: self.task_rows(None, rows)
    ),
    "from a mixin": part(Mixin, Part),
    "static": part(task_rows=staticmethod(lambda task, rows: rows[:16])),
    "of the class": part(task_rows=classmethod(first_rows)),
    "decorated": part(task_rows=decorated(first_rows)),
    "wrapped": part(task_rows=functools.wraps(first_rows)(decorated(first_rows))),
    "partial": part(task_rows=staticmethod(functools.partial(first_rows, None))),
    "partial method": part(task_rows=functools.partialmethod(first_rows, count=16)),
    "object": part(task_rows=Chooser()),
    "class variable": part(task_rows=first_rows, __annotations__={"task_rows": ClassVar[Callable]}),
    "property": part(task_rows=property(lambda self: Chooser())),
    "of the instance": part(__post_init__=lambda self: vars(self).update(task_rows=Chooser())),
}


@pytest.mark.parametrize("kind", OVERRIDES)
def test_every_override_runs(kind):
    plan = prepare(config(OVERRIDES[kind])).batch_plan(0)
    assert plan.task_end.tolist() == [2, 4, 6]  # 16 rows are one batch, for two epochs.


def test_a_jitted_hook_and_one_beside_fields_with_the_names_of_hooks_run():
    class Constant(Part):
        log: float = 100.0
        needs: float = 10.0
        loss = jax.jit(lambda self, forward, own: Terms(self.log * self.needs))

    assert [hook for hook in HOOKS if parts_with(Method([Constant()]), hook)] == ["loss"]
    loss = finish(start(config(Constant()))).records[0].loss
    np.testing.assert_allclose(loss, 1000, atol=10)


@pytest.mark.parametrize(
    "member",
    [
        lambda self, rows: rows,
        lambda self, task, rows, own: rows,
        lambda self, rows, task: rows,
        lambda self, *, task, rows: rows,
        lambda task, rows: rows,
        staticmethod(first_rows),
        staticmethod(min),
        property(lambda self: 1),
        3,
        None,
    ],
)
def test_a_wrong_signature_is_refused(member):
    with pytest.raises(jaxcl.InputError, match=r"arguments of task_rows\(self, task, rows\)"):
        config(part(task_rows=member))
    config(part(renamed=member))


def test_a_mixin_that_part_would_hide_is_refused():
    with pytest.raises(jaxcl.InputError, match="List Mixin first"):
        config(part(Part, Mixin))


def test_a_field_may_neither_hide_a_hook_nor_be_one():
    class Hiding(Discriminant):
        eval_weights: int = static(default=3)

    class Holding(Part):
        task_rows: Callable = static(default=Chooser())

    class Renamed(Part):
        chooser: Callable = static(default=Chooser())

        def task_rows(self, task, rows):
            return self.chooser(task, rows)

    for kind in Hiding, Holding:
        with pytest.raises(jaxcl.InputError, match="is a field, and stands in the place of a hook"):
            config(kind())
    assert prepare(config(Renamed())).batch_plan(0).task_end.tolist() == [2, 4, 6]


@pytest.mark.parametrize(
    ("name", "function", "hook"),
    [
        ("after_steps", lambda self, a, b: b, "after_step"),
        ("transformBatch", lambda self, ctx, batch, own: batch, "transform_batch"),
        ("param", lambda self, setup: None, "params"),
        ("consolidate", lambda self, context, rows, own: own, "end_task"),
        ("penalty", lambda self, forward, own: Terms(), "loss"),
        ("keep", staticmethod(lambda task, rows: rows), "task_rows"),
    ],
)
def test_a_misspelt_hook_is_refused(name, function, hook):
    mixin = type("Mixin", (), {name: function})
    for wrong in part(**{name: function}), part(mixin, Part):
        with pytest.raises(jaxcl.InputError, match=rf"Did you mean {hook}\(self, .* _{name}"):
            config(wrong)
    config(part(**{hook: function}))
    config(part(**{f"_{name}": function}))


@pytest.mark.parametrize("name", ["penalty", "log_ratio", "gradient", "logp"])
def test_a_helper_that_the_part_calls_may_resemble_a_hook(name):
    def helper(self, forward, own):
        return Terms()

    def loss(self, forward, own):
        terms = (self.penalty, self.log_ratio, self.gradient, self.logp)
        return terms[0](forward, own)

    config(part(loss=jax.jit(loss), **{name: helper}))
    with pytest.raises(jaxcl.InputError, match="looks like a hook"):
        config(part(**{name: helper}))


def test_a_helper_may_be_called_from_a_nested_function():
    class Mixing(Part):
        def mix(self, context, batch, own):
            return batch

        def loss(self, forward, own):
            return jax.vmap(lambda batch: self.mix(None, batch, own))(forward)

    config(Mixing())


def test_a_field_with_the_name_of_a_hook_needs_no_default():
    class Required(Part):
        log: float
        weight: float

    assert not parts_with(config(Required(1.0, 2.0)).recipes["mine"], "log")
    with pytest.raises(TypeError, match="missing 1 required"):
        Required(weight=2.0)


def test_needs_of_another_type_are_refused():
    with pytest.raises(jaxcl.InputError, match=r"must be a Needs\(\.\.\.\)"):
        config(part(needs={"task_ids": True}))
    config(part(needs=Needs(task_ids=True)))
