"""Split CIFAR-10 as in the elastic distillation paper: five tasks of two classes.

jaxcl run --config cifar10          # meant for an accelerator
jaxcl run --config cifar10:small    # within 10 minutes on two cores

`jaxcl reproduce` takes the same flags, and compares the runs with the paper's and the manual's.
"""

from jaxcl.config import Config, Data, Memory, Model, Optimizer, Stream

VARIANTS = {
    "online": {"methods": ("er", "er_ed", "er_mt_ed")},
    # If the paper's batch of 256 counts the replayed half.
    "half_batch": {"stream.batch_size": 128},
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

# In %. ACC is from the paper's table 1, over six seeds, and WC-ACC from its text.
PUBLISHED = {
    "": {"er": {"acc": (36.7, 1.2), "wc_acc": 18}, "er_ed": {"acc": (51.4, 1.5), "wc_acc": 29}},
    "online": {
        "er": {"acc": (37.8, 1.4)},
        "er_ed": {"acc": (40.4, 2.6)},
        "er_mt_ed": {"acc": (47.7, 2.1)},
    },
}
PUBLISHED["half_batch"] = PUBLISHED[""]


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
