"""The commands that made `formats/6/former_defaults.tar.xz`, whose defaults have since changed."""

import numpy as np

import jaxcl

Y = np.arange(60) % 4
X = ((np.arange(60 * 192) ** 2 % 97).reshape(60, 8, 8, 3) + 40 * Y.reshape(-1, 1, 1, 1)).astype(
    "u1"
)
SMALL = {
    "data.source": {"x_train": X[:52], "y_train": Y[:52], "x_test": X[52:], "y_test": Y[52:]},
    "model.name": "mlp",
    "model.width": 4,
    "model.mean": 0.5,
    "model.std": 0.25,
    "stream.tasks": 2,
    "stream.epochs": 2,
    "memory.size": 8,
    "seeds": "0",
}
COMMANDS = {
    "digits": {"methods": "steady,scr", "stream.batch_size": 8},
    "cifar100": {"methods": "er", "stream.batch_size": 8},
    "cifar100_survey": {"methods": "steady,scr"},
}


def config(name, changes=None):
    return jaxcl.load_config(name, SMALL | COMMANDS[name] | (changes or {}))
