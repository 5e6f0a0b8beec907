import math
import random

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import stats

from jaxcl.core.augmentation import crops
from tests.data.writers import noise

draw_boxes = jax.jit(crops.draw_boxes, static_argnums=(1, 2, 3, 4))


@pytest.mark.parametrize(("dtype", "rounding"), [(np.uint8, 0.501), (np.float32, 0.001)])
def test_a_box_is_resized_as_pillow_resizes_it(dtype, rounding):
    boxes = np.array([[0, 0, 12, 17], [3, 2, 7, 9], [11, 16, 1, 1], [5, 0, 7, 17], [0, 13, 4, 4]])
    x = noise(len(boxes), 12, 17, 2).astype(dtype)
    result = np.asarray(jax.jit(crops.resize_boxes)(x, boxes[:, :2], boxes[:, 2:]))
    assert result.dtype == dtype
    for row, channel in np.ndindex(len(boxes), 2):
        top, left, height, width = boxes[row]
        crop = x[row, top : top + height, left : left + width, channel].astype(np.float32)
        expected = Image.fromarray(crop).resize((17, 12), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(result[row, ..., channel], expected, atol=rounding)


def box_by_rejection(rng, height, width, least_area):
    while True:
        area, aspect = height * width * rng.uniform(least_area, 1), (4 / 3) ** rng.uniform(-1, 1)
        down, across = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if down <= height and across <= width:
            return rng.randint(0, height - down), rng.randint(0, width - across), down, across


def test_boxes_are_distributed_as_by_drawing_until_one_fits():
    boxes, rng = np.hstack(draw_boxes(jax.random.key(0), 10_000, 24, 32, 0.2)), random.Random(0)
    expected = np.array([box_by_rejection(rng, 24, 32, 0.2) for _ in boxes])

    def measures(boxes):
        top, left, height, width = boxes.T
        return top, left, height, width, top + height, left + width, height * width, width / height

    for found, wanted in zip(measures(boxes), measures(expected), strict=True):
        assert stats.ks_2samp(found, wanted, method="asymp").statistic < 0.03
    assert boxes.min() == 0 and (boxes[:, :2] + boxes[:, 2:]).max(0).tolist() == [24, 32]


@pytest.mark.parametrize(("shape", "box"), [((6, 60), [0, 26, 6, 8]), ((60, 6), [26, 0, 8, 6])])
def test_if_no_try_fits_the_box_is_the_largest_in_the_middle(shape, box):
    assert (np.hstack(draw_boxes(jax.random.key(0), 4, *shape, 0.9)) == box).all()
