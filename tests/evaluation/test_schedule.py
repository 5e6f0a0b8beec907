import numpy as np
import pytest

from jaxcl.evaluation import schedule
from tests.support import prepare, tiny


@pytest.mark.parametrize(
    ("every", "dense_steps", "expected"),
    [
        (1, None, [1, 2, 3, 4, 5, 6, 7, 8]),
        (3, None, [2, 5, 8]),
        (0, None, []),
        (1, 2, [1, 2, 4, 8]),
    ],
)
def test_mini_batches_are_counted_in_place_of_steps(every, dense_steps, expected):
    of_task = np.arange(1, 25)  # Of a task that follows one mini-batch.
    due = schedule.due(every, dense_steps, of_task + 3, of_task, passes=3)
    assert (of_task[due] / 3).tolist() == expected


@pytest.mark.parametrize(("online", "apart"), [(True, 6), (False, 3)])
def test_only_the_last_pass_and_repeat_is_evaluated(online, apart):
    changes = {"stream.online": online, "recipes.er.repeats": 3, "evaluation.last_pass_only": True}
    experiment = prepare(tiny(changes))
    rows = experiment.probe_rows(experiment.batch_plan(0))
    assert (np.flatnonzero(rows) + 1).tolist() == list(range(apart, 55, apart))
