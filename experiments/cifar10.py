"""Split CIFAR-10 as in the elastic distillation paper: five tasks of two classes.

jaxcl run --config cifar10          # meant for an accelerator
jaxcl run --config cifar10:small    # within 10 minutes on two cores

The paper has ACC and WC-ACC of 37% and 18% for `er`, and 51% and 29% for `er_ed`. Seed 0 gives
37% and 18%, and 54% and 24%. From :small, expect about 22% and 17%, and 34% and 20%.
"""

from jaxcl.config import Config, Data, Memory, Model, Optimizer, Stream

VARIANTS = {
    "online": {"methods": ("er", "er_ed", "er_mt_ed")},
    "small": {
        "data.train_per_class": 1000,
        "stream.epochs": 5,
        "stream.batch_size": 64,
        "model.width": 8,
        "memory.size": 200,
        "optimizer.learning_rate": 0.05,
        "seeds": (0,),
    },
}


def get_config() -> Config:
    return Config(
        data=Data(source="cifar10"),
        stream=Stream(tasks=5, epochs=10, batch_size=256),
        model=Model(name="slim_resnet18"),
        memory=Memory(size=1000),
        optimizer=Optimizer(learning_rate=0.1, momentum=0.9),
        seeds=(0, 1, 2, 3, 4, 5),
        methods=("er", "er_ed"),
    )
