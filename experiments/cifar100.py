"""Split CIFAR-100 as in the elastic distillation paper: ten tasks of ten classes.

jaxcl run --config cifar100          # meant for an accelerator: 12 runs of 3,800 steps
jaxcl run --config cifar100:small    # for two cores: 2 runs of 1,050 steps

`jaxcl reproduce` takes the same flags, and compares the runs with the paper's.
"""

from jaxcl.config import Augmentation, Config, Data, Memory, Model, Optimizer, Stream

VARIANTS = {
    "online": {"methods": ("er", "er_ed", "er_mt_ed")},
    "augmented": {},  # The same as no variant.
    # If the paper's batch of 128 counts the replayed half.
    "half_batch": {"stream.batch_size": 64},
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

# In %. ACC is from the paper's table 1, over six seeds, and WC-ACC from its text.
# The deviation of `er_ed` with boundaries could not be read with certainty.
PUBLISHED = {
    "": {"er": {"acc": (28.4, 0.7), "wc_acc": 10}, "er_ed": {"acc": 33.7, "wc_acc": 23}},
    "online": {
        "er": {"acc": (27.2, 1.3)},
        "er_ed": {"acc": (26.2, 2.1)},
        "er_mt_ed": {"acc": (32.5, 0.83)},
    },
}


def get_config() -> Config:
    return Config(
        data=Data(source="cifar100"),
        stream=Stream(tasks=10, epochs=10, batch_size=128),
        # The paper names no augmentation, but Avalanche, which it ran on, has this one by default.
        augmentation=Augmentation(crop_padding=4, flip=True),
        model=Model(name="resnet32"),
        memory=Memory(size=2000),
        optimizer=Optimizer(learning_rate=0.1, momentum=0.9),
        seeds=(0, 1, 2, 3, 4, 5),
        methods=("er", "er_ed"),
    )
