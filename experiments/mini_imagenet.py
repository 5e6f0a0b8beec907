"""Split Mini-ImageNet as in the elastic distillation paper: twenty tasks of five classes.

jaxcl run --config mini_imagenet --data-dir DIR          # for an accelerator: 12 runs, 3,800 steps
jaxcl run --config mini_imagenet:small --data-dir DIR    # within 15 minutes on two cores

The paper has an ACC of 24% for both methods, and a WC-ACC of 5% for `er` and 11% for `er_ed`.
From :small, expect an ACC of 20 to 25%, and a WC-ACC near half of that.
"""

from jaxcl.config import Config, Data, Memory, Model, Optimizer, Stream

VARIANTS = {
    "online": {"methods": ("er", "er_ed", "er_mt_ed")},
    "small": {
        "data.train_per_class": 100,
        "data.classes": 20,
        "stream.tasks": 4,
        "stream.epochs": 5,
        "stream.batch_size": 32,
        "model.width": 8,
        "memory.size": 200,
        "optimizer.learning_rate": 0.05,
        "seeds": (0,),
    },
}


def get_config() -> Config:
    return Config(
        data=Data(source="mini_imagenet"),
        stream=Stream(tasks=20, epochs=10, batch_size=128),
        model=Model(name="slim_resnet18"),
        memory=Memory(size=10000),
        optimizer=Optimizer(learning_rate=0.1, momentum=0.9),
        seeds=(0, 1, 2, 3, 4, 5),
        methods=("er", "er_ed"),
    )
