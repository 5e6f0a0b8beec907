"""Permuted MNIST: all ten digits in every task, each time with the pixels in another order.

jaxcl run --config permuted_mnist          # meant for an accelerator
jaxcl run --config permuted_mnist:small    # a minute on two cores

`jaxcl reproduce` takes the same flags, and compares the runs with the manual's.
"""

from jaxcl.config import Config, Data, Memory, Model, Optimizer, Stream

VARIANTS = {
    "online": {"methods": ("er", "er_ed", "er_mt_ed")},
    "small": {
        "data.train_per_class": 1000,
        "stream.tasks": 3,
        "stream.epochs": 3,
        "stream.batch_size": 128,
    },
    "plasticity": {
        "methods": ("finetune", "cbp"),
        "seeds": (1, 2, 3),  # The settings were chosen on seed 0.
        "recipes.cbp.unit_replacement.rate": 0.001,
        "recipes.cbp.unit_replacement.maturity": 1000,
        "data.train_per_class": 350,
        "stream.tasks": 200,
        "stream.epochs": 1,
        "stream.batch_size": 16,
        "model.width": 100,
        "optimizer.learning_rate": 0.01,
        "evaluation.probe_per_class": 30,
        "evaluation.every": 0,
        "evaluation.test_every": 0,
    },
}


def get_config() -> Config:
    return Config(
        data=Data(source="mnist"),
        stream=Stream(scenario="permuted", tasks=5, epochs=5, batch_size=256),
        model=Model(name="mlp"),
        memory=Memory(size=1000),
        optimizer=Optimizer(learning_rate=0.03, momentum=0.9),
        seeds=(0, 1, 2),
        methods=("er", "er_ed"),
    )
