import collections
import functools
import itertools

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from jaxcl.core.augmentation import Augmentation, rand_augment
from jaxcl.core.augmentation.rand_augment import Operation
from tests.data.writers import noise

KEY = jax.random.key(0)
HEIGHT, WIDTH = 28, 36
CASES = list(itertools.product(Operation, (1, -1)))
operate = jax.jit(rand_augment.operate, static_argnums=3)
draw_operations = jax.jit(rand_augment.draw_operations, static_argnums=(1, 2))


def by_pillow(image, operation, sign, magnitude):
    share = magnitude / 30
    signed = sign * share

    def affine(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    return {
        "IDENTITY": lambda: image,
        "SHEAR_X": lambda: affine(1, 0.3 * signed, 0, 0, 1, 0),
        "SHEAR_Y": lambda: affine(1, 0, 0, 0.3 * signed, 1, 0),
        "TRANSLATE_X": lambda: affine(1, 0, -int(150 / 331 * WIDTH * signed), 0, 1, 0),
        "TRANSLATE_Y": lambda: affine(1, 0, 0, 0, 1, -int(150 / 331 * HEIGHT * signed)),
        "ROTATE": lambda: image.rotate(30 * signed),
        "BRIGHTNESS": lambda: ImageEnhance.Brightness(image).enhance(1 + 0.9 * signed),
        "COLOR": lambda: ImageEnhance.Color(image).enhance(1 + 0.9 * signed),
        "CONTRAST": lambda: ImageEnhance.Contrast(image).enhance(1 + 0.9 * signed),
        "SHARPNESS": lambda: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * signed),
        "POSTERIZE": lambda: ImageOps.posterize(image, 8 - round(4 * share)),
        "SOLARIZE": lambda: ImageOps.solarize(image, 255 * (1 - share)),
        "AUTOCONTRAST": lambda: ImageOps.autocontrast(image),
        "EQUALIZE": lambda: ImageOps.equalize(image),
    }[operation.name]()


def images(channels):
    """Noise, dull noise with a range for each channel, a flat image, and one with a single spot."""
    x = noise(4, HEIGHT, WIDTH, channels)
    x[1] = (40 + (x[1] / 255) ** 2 * [150, 90, 20][:channels]).astype(np.uint8)
    x[2:] = 77
    x[3, 5, 5] = 12
    return x


@functools.cache
def results(channels, magnitude):
    """Every operation in one batch, as `[case, image, ...]`."""
    x = images(channels)
    operations, signs = np.repeat(CASES, len(x), axis=0).T
    result = operate(np.concatenate([x] * len(CASES)), operations, signs, magnitude)
    return np.asarray(result).reshape(len(CASES), *x.shape)


@pytest.mark.parametrize("operation", Operation, ids=lambda operation: operation.name)
@pytest.mark.parametrize(("channels", "magnitude"), [(3, 9), (3, 30), (1, 14), (1, 0)])
def test_each_operation_is_pillows(channels, magnitude, operation):
    # Pillow rounds these down.
    rounded = {"BRIGHTNESS", "COLOR", "CONTRAST", "SHARPNESS", "AUTOCONTRAST"}
    for sign in 1, -1:
        found = results(channels, magnitude)[CASES.index((operation, sign))]
        for image, result in zip(images(channels), found, strict=True):
            expected = by_pillow(Image.fromarray(image.squeeze()), operation, sign, magnitude)
            difference = np.abs(result.squeeze().astype(int) - expected)
            if operation == Operation.ROTATE:
                # Pillow's coordinates are fixed-point, so a near tie can go to the other pixel.
                assert (difference > 0).mean() < 0.003
            else:
                assert difference.max() <= (1 if operation.name in rounded else 0)


def test_each_row_and_round_draws_its_own_operation_and_sign():
    operations, signs = map(np.asarray, draw_operations(KEY, 2, 14_000))
    counts = collections.Counter(zip(operations.flat, signs.flat, strict=True))
    assert set(counts) == set(CASES)
    np.testing.assert_allclose(list(counts.values()), 1000, rtol=0.12)
    assert (operations[0] == operations[1]).mean() == pytest.approx(1 / 14, abs=0.01)


def test_the_operations_follow_one_another(monkeypatch):
    def append(x, operations, signs, magnitude):
        return 1000 * x + operations * signs + magnitude

    monkeypatch.setattr(rand_augment, "operate", append)
    monkeypatch.setattr(rand_augment, "draw_operations", lambda _, *s: draw_operations(KEY, *s))
    result = Augmentation(rand_augment=2, magnitude=20).apply(KEY, np.zeros(14_000, np.int32))
    first, second = np.prod(np.array(draw_operations(KEY, 2, 14_000)), axis=0) + 20
    np.testing.assert_array_equal(result, 1000 * first + second)


def test_an_accelerators_form_of_the_histogram_counts_each_level():
    x = noise(2, 9, 11, 3)
    expected = [[np.bincount(plane.ravel(), minlength=256) for plane in image.T] for image in x]
    np.testing.assert_array_equal(jax.jit(rand_augment._count_by_comparing)(x), expected)
