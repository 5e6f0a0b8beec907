import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest

from jaxcl import InputError, engine, methods
from jaxcl.core.augmentation import Augmentation
from jaxcl.core.augmentation.crops import _crop_by_selecting
from jaxcl.core.optimizer import Optimizer
from jaxcl.core.state import Batch
from jaxcl.engine.spec import Run
from jaxcl.models.network import ARCHITECTURES, Network
from tests.data.writers import noise
from tests.support import prepare, tiny

BOTH = Augmentation(crop_padding=1, flip=True)
KEY = jax.random.key(0)
COLOR_STEPS = {"rand_augment": 2, "color_jitter": 0.4, "grayscale": 0.2}
STEPS = {"resized_crop": 0.2, "crop_padding": 1, "flip": True} | COLOR_STEPS


def variants(image, pad=1, flips=(1, -1)):
    padded, (height, width, _) = np.pad(image, [[pad], [pad], [0]]), image.shape
    corners = np.ndindex(2 * pad + 1, 2 * pad + 1)
    crops = [padded[y : y + height, x : x + width] for y, x in corners]
    return {crop[:, ::flip].tobytes() for crop in crops for flip in flips}


@pytest.mark.parametrize(("pad", "flip"), [(0, False), (0, True), (2, False), (1, True)])
def test_every_crop_and_flip_is_equally_likely(pad, flip):
    image, how = noise(1, 5, 7, 3)[0], Augmentation(crop_padding=pad, flip=flip)
    rows = jax.jit(how.apply)(KEY, np.stack([image] * 5000))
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
    assert prepare(tiny({"augmentation": BOTH})).spec.augmentation == BOTH
    with pytest.raises(InputError, match="8 × 8 out of sight"):
        prepare(tiny({"augmentation.crop_padding": 8}))


@pytest.mark.parametrize("pad", [1, 3, 4])
def test_a_tpus_form_of_the_crop_takes_each_corner(pad):
    corners = np.array(list(np.ndindex(2 * pad + 1, 2 * pad + 1)))
    padded = np.random.default_rng(0).integers(
        256, size=(len(corners), 5 + 2 * pad, 6 + 2 * pad, 2)
    )
    expected = [a[i : i + 5, j : j + 6] for a, (i, j) in zip(padded, corners, strict=True)]
    np.testing.assert_array_equal(_crop_by_selecting(padded, corners, pad), expected)


def test_crops_and_flips_keep_the_random_numbers_that_stored_runs_resume_on():
    x, (shift_key, flip_key) = noise(16, 5, 7, 3), jax.random.split(KEY)
    corners = np.asarray(jax.random.randint(shift_key, (16, 2), 0, 3))
    flips = np.asarray(jax.random.bernoulli(flip_key, shape=(16,)))
    padded = np.pad(x, [[0], [1], [1], [0]])
    expected = [
        image[i : i + 5, j : j + 7][:, :: -1 if flip else 1]
        for image, (i, j), flip in zip(padded, corners, flips, strict=True)
    ]
    np.testing.assert_array_equal(jax.jit(BOTH.apply)(KEY, x), expected)


def test_with_no_step_the_batch_is_untouched():
    x = noise(2, 5)
    assert Augmentation().apply(KEY, x) is x and Augmentation(magnitude=3).apply(KEY, x) is x


def test_it_is_a_hashable_section_with_bounds_and_not_code():
    how = Augmentation(**STEPS)
    assert not callable(how) and hash(how) == hash(dataclasses.replace(how))
    validate = pydantic.TypeAdapter(Augmentation).validate_python
    assert validate(STEPS) == how
    wrong = {"resized_crop": 0, "color_jitter": 1.5, "grayscale": float("nan"), "magnitude": 31}
    for field, value in (wrong | {"rand_augment": -1, "transform": "noise"}).items():
        with pytest.raises(pydantic.ValidationError, match=field):
            validate({field: value})


def test_each_step_has_its_own_key_whichever_others_are_set(monkeypatch):
    keys = {}

    def recorder(field):
        def record(key, x, *settings):
            keys[field] = tuple(jax.random.key_data(key).tolist())
            return x

        return record

    functions = "crops.resized_crop", "crops.shift", "crops.flip"
    functions += "rand_augment.apply", "color.jitter", "color.grayscale"
    for field, function in zip(STEPS, functions, strict=True):
        monkeypatch.setattr(f"jaxcl.core.augmentation.{function}", recorder(field))
    steps, x = STEPS | {"transform": recorder("transform")}, noise(1, 5, 7, 3)
    Augmentation(**steps).apply(KEY, x)
    together = dict(keys)
    assert list(together) == list(steps) and len(set(together.values())) == len(steps)
    keys.clear()
    for field, value in steps.items():
        Augmentation(**{field: value}).apply(KEY, x)
    assert keys == together


@pytest.mark.slow
def test_a_row_does_not_depend_on_the_other_rows():
    apply, x = jax.jit(Augmentation(**STEPS).apply), noise(128, 18, 20, 3)
    others = x.copy()
    others[1::2] //= 4
    first, second = np.asarray(apply(KEY, x)), np.asarray(apply(KEY, others))
    assert first.shape == x.shape and first.dtype == np.uint8
    assert np.array_equal(first[::2], second[::2]) and not np.array_equal(first, second)


@pytest.mark.parametrize("shape", [(5, 7, 3), (2, 2, 1)])
def test_all_steps_lower_for_every_platform_and_map_over_seeds(shape):
    apply, x = jax.vmap(Augmentation(**STEPS).apply), noise(2, 4, *shape)
    export = jax.export.export(jax.jit(apply), platforms=["cpu", "cuda", "tpu"])
    (result,) = export(jax.random.split(KEY), x).out_avals
    assert (result.shape, result.dtype) == (x.shape, x.dtype)


def test_a_transform_comes_last_and_its_floats_are_not_rounded_to_bytes():
    x = noise(16, 5, 7, 3)
    result = jax.jit(dataclasses.replace(BOTH, transform=lambda key, x: x - 0.25).apply)(KEY, x)
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, np.asarray(jax.jit(BOTH.apply)(KEY, x)) - 0.25)
    assert Augmentation(transform=lambda key, x: 255 - x).apply(KEY, x).dtype == np.uint8


def test_a_transform_takes_vectors():
    how = Augmentation(transform=lambda key, x: x + jax.random.normal(key, x.shape))
    how.check((50,), "float32")
    result = np.asarray(jax.jit(how.apply)(KEY, jnp.full((100, 50), 3.0)))
    np.testing.assert_allclose([result.mean(), result.std()], [3, 1], atol=0.05)


@pytest.mark.parametrize(
    ("transform", "found"), [(lambda key, x: x[:, :3], r"\(2, 3\)"), (lambda key, x: None, "None")]
)
def test_a_transform_must_keep_the_shape(transform, found):
    with pytest.raises(InputError, match=rf"augmentation.transform .* \(2, 5\), .* {found}"):
        jax.jit(Augmentation(transform=transform).apply)(KEY, noise(2, 5))


@pytest.mark.parametrize("field", STEPS)
def test_the_built_in_steps_need_images(field):
    message = "augmentation needs images, and the data has 4 features a row. Set augmentation"
    with pytest.raises(InputError, match=f"{message}.{field}"):
        Augmentation(**{field: STEPS[field]}).check((4,), "float32")


@pytest.mark.filterwarnings("ignore:.*no test set")
def test_vectors_run_with_the_settings_that_their_refusal_names():
    own = {"data.source": {"x": np.random.default_rng(0).random((90, 4)), "y": np.arange(90) % 6}}
    own |= {f"augmentation.{field}": value for field, value in STEPS.items()}
    with pytest.raises(InputError, match="needs images") as refusal:
        prepare(tiny(own))
    remedy = dict(re.findall(r"(augmentation\.\w+)=([\w.]*\w)", str(refusal.value)))
    assert prepare(tiny(own | remedy)).config.augmentation == Augmentation()


@pytest.mark.parametrize("field", COLOR_STEPS)
def test_the_color_steps_need_bytes_in_one_or_three_channels(field):
    how = Augmentation(**{field: STEPS[field]})
    for channels in 1, 3:
        how.check((5, 7, channels), "uint8")
    for channels, dtype in (3, "float32"), (4, "uint8"):
        with pytest.raises(InputError, match=f"augmentation.{field}, .* {dtype} with {channels}"):
            how.check((5, 7, channels), dtype)


def test_crops_take_any_image_that_stays_in_sight():
    Augmentation(resized_crop=0.2, crop_padding=4, flip=True).check((5, 7, 4), "float32")
    with pytest.raises(InputError, match=r"crop_padding is 5, .* 5 × 7 out of sight. .* below 5"):
        Augmentation(crop_padding=5).check((5, 7, 3), "uint8")
