"""Split CIFAR-100 as in the elastic distillation paper: ten tasks of ten classes.

jaxcl run --config cifar100          # meant for an accelerator: 12 runs of 3,800 steps
jaxcl run --config cifar100:small    # for two cores: 2 runs of 1,050 steps

The paper has ACC and WC-ACC of 28% and 10% for `er`, and 34% and 23% for `er_ed`. jaxcl's are
not measured.
"""

from jaxcl.config import Config, Data, Memory, Model, Optimizer, Stream

VARIANTS = {
    "online": {"methods": ("er", "er_ed", "er_mt_ed")},
    "small": {
        "data.train_per_class": 150,
        "model.name": "slim_resnet18",
        "stream.epochs": 5,
        "stream.batch_size": 64,
        "model.width": 8,
        "memory.size": 500,
        "optimizer.learning_rate": 0.05,
        "seeds": (0,),
    },
}


def get_config() -> Config:
    return Config(
        data=Data(source="cifar100"),
        stream=Stream(tasks=10, epochs=10, batch_size=128),
        model=Model(name="resnet32"),
        memory=Memory(size=2000),
        optimizer=Optimizer(learning_rate=0.1, momentum=0.9),
        seeds=(0, 1, 2, 3, 4, 5),
        methods=("er", "er_ed"),
    )
