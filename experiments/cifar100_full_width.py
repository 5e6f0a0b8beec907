"""Online Split CIFAR-100 on the full ResNet-18: 10 tasks, one pass, 10 new and 64 replayed rows.

jaxcl run --config cifar100_full_width               # meant for an accelerator: 4,750 steps a run
jaxcl run --config cifar100_full_width:sparse        # for a CPU: far fewer evaluations
jaxcl run --config cifar100_full_width:memory5000    # in place of 2,000
jaxcl run --config cifar100_full_width:small         # a few minutes a run

`er`'s optimiser and augmentation and the reservoir are those of S6MOD's code (Liu et al., 2024).
"""

from jaxcl.config import Augmentation, Config, Data, Memory, Model, Optimizer, Stream

_SPARSE = {"evaluation.dense_steps": 4, "evaluation.test_every": 0}
VARIANTS = {
    "sparse": _SPARSE,
    "memory5000": {"memory.size": 5000},
    "small": {
        "data.classes": 20,
        "data.train_per_class": 250,
        "stream.tasks": 4,
        "model.width": 16,
        "memory.size": 200,
        "seeds": (0,),
        **_SPARSE,
    },
}

PUBLISHED = {"memory5000": {"er": {"acc": 39.41}}}  # S6MOD's, at second hand.


def get_config() -> Config:
    return Config(
        data=Data(source="cifar100"),
        stream=Stream(tasks=10, class_order="shuffled", online=True, epochs=1, batch_size=10),
        augmentation=Augmentation(resized_crop=0.2, flip=True, color_jitter=0.4, grayscale=0.2),
        model=Model(name="full_resnet18"),
        memory=Memory(size=2000, batch_size=64, policy="reservoir"),
        # Their AdamW's decay of 1e-4 is left out: it shrinks a weight by 0.02% in a whole run.
        optimizer=Optimizer(transform="adam", learning_rate=5e-4),
        seeds=(0, 1, 2, 3, 4),
        methods=("er", "steady"),
    )
