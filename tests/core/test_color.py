import colorsys

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import stats

from jaxcl.core.augmentation import Augmentation, color
from tests.data.writers import noise

KEY = jax.random.key(0)
ENHANCERS = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
adjust = jax.jit(color.adjust)


@pytest.mark.parametrize("channels", [1, 3])
def test_brightness_contrast_and_saturation_are_pillows_in_this_order(channels):
    alone = np.vstack([1 - 0.4 * np.eye(3), 1 + 0.4 * np.eye(3)])
    factors = np.vstack([alone, [[1.4, 0.6, 1.2], [1.3, 1.4, 0.6]]])
    x = noise(len(factors), 6, 9, channels)
    results = np.asarray(adjust(x, factors, np.zeros(len(x))))
    for image, result, row in zip(x, results, factors, strict=True):
        expected = Image.fromarray(image.squeeze())
        for enhancer, factor in zip(ENHANCERS, row, strict=True):
            expected = enhancer(expected).enhance(factor)
        # Pillow rounds down after each step, by up to a level.
        np.testing.assert_allclose(result.squeeze().astype(int), expected, atol=(row != 1).sum())


def test_the_hue_turns_as_in_colorsys():
    turns, x = np.array([-0.25, -0.1, -0.01, 0, 0.03, 0.1, 0.2, 0.25]), noise(8, 6, 9, 3)
    x[:, 0, :5] = [0, 0, 0], [90, 90, 90], [255, 255, 0], [0, 70, 70], [200, 9, 200]  # Ties.
    result = np.asarray(adjust(x, np.ones((8, 3)), turns))
    expected = np.zeros(x.shape)
    for pixel in np.ndindex(x.shape[:3]):
        hue, saturation, value = colorsys.rgb_to_hsv(*x[pixel].tolist())
        expected[pixel] = colorsys.hsv_to_rgb((hue + turns[pixel[0]]) % 1, saturation, value)
    np.testing.assert_allclose(result, expected, atol=0.501)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_row_that_is_left_alone_keeps_every_level(channels):
    x = noise(8, 6, 9, channels)
    np.testing.assert_array_equal(adjust(x, np.ones((8, 3)), np.zeros(8)), x)


def test_four_rows_in_five_get_independent_uniform_factors():
    drawn = np.column_stack(jax.jit(color.draw_jitter, static_argnums=(1, 2))(KEY, 10_000, 0.4))
    jittered = drawn[(drawn != [1, 1, 1, 0]).any(1)]
    assert len(jittered) / len(drawn) == pytest.approx(0.8, abs=0.015)
    for values, (low, high) in zip(jittered.T, [(0.6, 1.4)] * 3 + [(-0.1, 0.1)], strict=True):
        assert stats.kstest(values, "uniform", (low, high - low), method="asymp").statistic < 0.02
        np.testing.assert_allclose([values.min(), values.max()], [low, high], atol=0.001)
    np.testing.assert_allclose(np.corrcoef(jittered.T), np.eye(4), atol=0.04)


def test_grey_is_pillows_and_has_its_chance():
    x = noise(5000, 2, 2, 3)
    result = np.asarray(jax.jit(Augmentation(grayscale=0.2).apply)(KEY, x))
    changed = (result != x).any((1, 2, 3))
    assert changed.mean() == pytest.approx(0.2, abs=0.02)
    expected = Image.fromarray(x[changed].reshape(-1, 2, 3)).convert("L").convert("RGB")
    difference = np.abs(result[changed].reshape(-1, 2, 3).astype(int) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.01  # Halves may round either way.


def test_one_channel_has_no_hue_and_is_grey_already():
    x = noise(8, 6, 9, 1)
    np.testing.assert_array_equal(adjust(x, np.ones((8, 3)), np.full(8, 0.2)), x)
    np.testing.assert_array_equal(Augmentation(grayscale=1).apply(KEY, x), x)
