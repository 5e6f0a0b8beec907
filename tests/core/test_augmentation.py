import collections

import jax
import numpy as np
import pytest

from jaxcl import InputError, engine, methods
from jaxcl.core import augmentation
from jaxcl.core.augmentation import Augmentation, augment
from jaxcl.core.optimizer import Optimizer
from jaxcl.core.state import Batch
from jaxcl.engine.spec import Run
from jaxcl.models.network import ARCHITECTURES, Network
from tests.data.writers import noise
from tests.support import prepare, tiny

BOTH = Augmentation(crop_padding=1, flip=True)


def variants(image, pad=1, flips=(1, -1)):
    padded, (height, width, _) = np.pad(image, [[pad], [pad], [0]]), image.shape
    corners = np.ndindex(2 * pad + 1, 2 * pad + 1)
    crops = [padded[y : y + height, x : x + width] for y, x in corners]
    return {crop[:, ::flip].tobytes() for crop in crops for flip in flips}


@pytest.mark.parametrize(("pad", "flip"), [(0, False), (0, True), (2, False), (1, True)])
def test_every_crop_and_flip_is_equally_likely(pad, flip):
    image, how = noise(1, 5, 7, 3)[0], Augmentation(crop_padding=pad, flip=flip)
    rows = jax.jit(augment, static_argnums=0)(how, jax.random.key(0), np.stack([image] * 5000))
    counts = collections.Counter(row.tobytes() for row in np.asarray(rows))
    assert set(counts) == variants(image, pad, (1, -1) if flip else (1,))
    np.testing.assert_allclose(list(counts.values()), 5000 / len(counts), rtol=0.3)


def test_new_and_replayed_rows_are_augmented_afresh_and_stored_raw():
    trained = []

    class Watched(Network):
        def train(self, weights, x, valid, *rest):
            jax.debug.callback(lambda x, valid: trained.append(np.asarray(x)[valid]), x, valid)
            return super().train(weights, x, valid, *rest)

    x, network = noise(1, 5, 7, 3), Watched(ARCHITECTURES["mlp"], (5, 7, 3), 2, width=2)
    run = Run(0, methods.er(), Optimizer(), network, 4, 4, online=True, augmentation=BOTH)
    weights = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), network.weight_shapes)
    state, step = jax.jit(engine.init)(run, weights, x[0]), jax.jit(engine.step)
    for _ in range(3):
        state, _ = step(run, state, Batch(x.repeat(4, 0), np.arange(4) % 2, np.ones(4, bool)), True)
    jax.effects_barrier()
    assert np.array_equal(state.memory.rows["x"], x.repeat(4, 0))
    assert list(map(len, trained)) == [4, 8, 8] and not np.array_equal(trained[1], trained[2])
    for rows in trained[2][:4], trained[2][4:]:
        shown = {row.tobytes() for row in rows}
        assert len(shown) > 1 and shown <= variants(x[0])


def test_the_config_reaches_the_run_and_is_held_to_the_data():
    assert prepare(tiny({"augmentation": BOTH})).run("er", 0).augmentation == BOTH
    with pytest.raises(InputError, match="8 × 8 out of sight"):
        prepare(tiny({"augmentation.crop_padding": 8}))


@pytest.mark.parametrize("pad", [1, 3, 4])
def test_a_tpus_form_of_the_crop_takes_each_corner(pad):
    corners = np.array(list(np.ndindex(2 * pad + 1, 2 * pad + 1)))
    padded = np.random.default_rng(0).integers(
        256, size=(len(corners), 5 + 2 * pad, 6 + 2 * pad, 2)
    )
    expected = [a[i : i + 5, j : j + 6] for a, (i, j) in zip(padded, corners, strict=True)]
    np.testing.assert_array_equal(augmentation._crop_by_selecting(padded, corners, pad), expected)
