"""One call of a learner: hold rows out, train on the rest, and publish if the guard allows."""

import functools

import numpy as np

from jaxcl.engine.spec import Run
from jaxcl.serving import publishing
from jaxcl.serving.examples import NO_ROWS, Labelled
from jaxcl.serving.history import Observed, outcome
from jaxcl.serving.probe import held_out
from jaxcl.serving.publishing import Now, Policy, Stage
from jaxcl.serving.standalone import Standalone
from jaxcl.serving.update import learn, no_updates


def advance(
    setup: Standalone, run: Run, policy: Policy, now: Now, rows: Labelled, names: tuple[str, ...]
) -> tuple[Now, Observed]:
    """`names` are the classes so far, with those of `rows`."""
    latest, unchecked = now.latest, NO_ROWS
    if policy.hold_out:
        units, in_probe = rows.units(names), now.whole_probe().rows.units(names)
        room = policy.hold_out - np.bincount(in_probe[in_probe >= 0], minlength=len(names))
        held, arrived = held_out(units, latest.arrived, room)
        # Wrong labels would vouch for the model that learnt them. So rows of a served class join
        # the probe only once their call has passed without them. A new class has no others.
        is_new = units >= len(now.served.stage.class_names)
        now = now._replace(waiting=now.waiting.joined(rows.only(held & is_new)))
        unchecked, rows = rows.only(held & ~is_new), rows.only(~held)
        latest = latest._replace(arrived=arrived)

    probe, updates = now.whole_probe(), no_updates(len(names))
    if len(rows.y):
        score = functools.partial(probe.score, names) if len(probe) else None
        state, weights, active, updates = learn(
            run, setup.config, latest.state, rows.x, rows.units(names), len(names), score
        )
        latest = Stage(state, setup.trained(weights, active), names, latest.arrived)

    now = now._replace(latest=latest)
    now, reason = publishing.judged(now, probe, policy.max_drop, task_ended=not run.online)
    if now.is_published:
        now = now._replace(served=now.served.extended(unchecked))
    return now, outcome(now, reason, updates)
