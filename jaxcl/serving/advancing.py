"""One call of a learner: hold rows out, train on the rest, and publish if the guard allows."""

import functools

import numpy as np

from jaxcl.engine.spec import Run
from jaxcl.methods.traits import parts_with
from jaxcl.serving import publishing
from jaxcl.serving.examples import NO_ROWS, Labelled
from jaxcl.serving.history import Observed, outcome
from jaxcl.serving.holding_out import held_out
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
        is_vetted = policy.max_drop is not None and (room[units] > 0).any()
        agrees = now.served.agrees(rows) if is_vetted else np.ones(len(units), bool)
        held, tally = held_out(units, agrees, latest.tally, room)
        # Rows of a served class join the probe only once their call has passed without them. A new
        # class has no others.
        is_new = units >= len(now.served.stage.class_names)
        now = now._replace(waiting=now.waiting.joined(rows.only(held & is_new)))
        unchecked, rows = rows.only(held & ~is_new), rows.only(~held)
        latest = latest._replace(tally=tally)

    probe, updates = now.whole_probe(), no_updates(len(names))
    if len(rows.y):
        score = functools.partial(probe.score, names) if len(probe) else None
        state, weights, active, updates = learn(
            run, setup.config, latest.state, rows.x, rows.units(names), len(names), score
        )
        latest = Stage(state, setup.trained(weights, active), names, latest.tally)

    now = now._replace(latest=latest)
    settled = not run.online or not parts_with(run.method, "loss")  # Only gradients open a gap.
    now, reason = publishing.judged(now, probe, policy.max_drop, settled)
    if now.is_published:
        now = now._replace(served=now.served.extended(unchecked))
    return now, outcome(now, reason, updates)
