"""Small colour images whose class is a hue or a brightness: of a square, on a grey ground."""

import numpy as np
from flax import nnx
from matplotlib.colors import hsv_to_rgb

CLASSES, SIDE = 6, 16


def _colors(kind, levels):
    if kind == "hue":
        return 255 * hsv_to_rgb([(0.05 + level / 20, 0.6, 0.7) for level in levels])
    return (130 + 22 * levels[:, None]) * [1, 0.9, 0.8]


def classes_of(x, kind):
    """The class whose colour most pixels are near to, or -1 if none is."""
    distance = np.abs(x[..., None, :] - _colors(kind, np.arange(CLASSES))).max(-1)
    near = (distance < 11).sum((1, 2))
    return np.where(near.any(1), near.argmax(1), -1)


def images(kind, per_class, seed):
    random = np.random.default_rng(seed)
    y = np.tile(np.arange(CLASSES), per_class)
    color = _colors(kind, y + random.uniform(-0.2, 0.2, len(y)))
    x = np.full((len(y), SIDE, SIDE, 3), 70.0)
    for image, own, (top, left) in zip(x, color, random.integers(2, 7, (len(y), 2)), strict=True):
        image[top : top + 8, left : left + 8] = own
    return np.clip(x + random.normal(0, 3, x.shape), 0, 255).astype(np.uint8), y


def source(kind):
    (x, y), (x_test, y_test) = images(kind, 150, 0), images(kind, 50, 1)
    return {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test}


class Convolutions(nnx.Module):
    def __init__(self, classes, rngs):
        self.a = nnx.Conv(3, 8, (3, 3), 2, rngs=rngs)
        self.a_norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.b = nnx.Conv(8, 32, (3, 3), 2, rngs=rngs)
        self.b_norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(32, classes, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.a_norm(self.a(x)))
        features = nnx.relu(self.b_norm(self.b(x))).mean((1, 2))
        return self.head(features), features
