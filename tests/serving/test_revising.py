"""Forgetting, merging and weighting where a network is trained."""

import jax
import numpy as np
import pytest

from jaxcl import InputError, Learner
from tests.serving.blobs import PROBE, TEST, blobs, learner, taught


def stored(own):
    memory = jax.device_get(own._now.state.memory)
    labels = np.array(own._now.latest.class_names, int)
    return memory.rows["x"][: memory.size], labels[memory.rows["y"][: memory.size]]


def test_forgotten_rows_leave_the_memory_and_the_file():
    own = taught()
    x, y = stored(own)
    with pytest.warns(UserWarning, match="5 rows were dropped .* still remember"):
        own.forget(x[:5], y[:5])
    np.testing.assert_array_equal(stored(own)[0], x[5:])
    own.save("saved")
    with open("saved", "rb") as file:
        content = file.read()
    assert [row.tobytes() in content for row in x[:6]] == [False] * 5 + [True]


def test_a_forgotten_class_leaves_the_others_as_they_were():
    own = taught(max_drop=0.05)
    before, (x, y) = own.logits(TEST[0]), stored(own)
    with pytest.warns(UserWarning, match="still remember"):
        own.forget_class(1)
    np.testing.assert_allclose(own.logits(TEST[0]), before[:, [0, 2, 3]], atol=1e-5)
    np.testing.assert_array_equal(stored(own)[0], x[y != 1])
    np.testing.assert_array_equal(stored(own)[1], y[y != 1])
    assert own.observe(*blobs([0, 2, 3], 64)).published


def test_a_merged_class_is_predicted_under_its_new_label():
    own = taught()
    own.rename(0, 2)
    own.observe(*blobs([1, 2, 3], 96))
    assert (own.predict(TEST[0]) == np.array([2, 1, 2, 3])[TEST[1]]).mean() > 0.9


def test_the_heavier_of_two_labels_wins():
    x = blobs([0], 400)[0]
    for heavy in 0, 1:
        own, y = Learner(PROBE[0], 2, "finetune"), np.arange(400) % 2
        own.observe(x, y, np.where(y == heavy, 5, 1))
        assert (own.predict(x) == heavy).all()


@pytest.mark.parametrize("weights", [[1, -1], [1, np.nan], [1], ["a", "b"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="sample_weight must"):
        learner().observe(*blobs([0, 1], 2), weights)


def test_other_heads_and_networks_say_what_they_cannot_do():
    own = Learner(PROBE[0], 6, "slda")
    own.observe(*PROBE)
    for call in (
        lambda: own.forget(*PROBE),
        lambda: own.rename(0, 1),
        lambda: own.observe(*PROBE, PROBE[1]),
        lambda: learner(half_life=10),
    ):
        with pytest.raises(InputError, match="random_lda"):
            call()
