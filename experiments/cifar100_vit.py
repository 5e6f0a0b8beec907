"""CIFAR-100 in 10 tasks, on the frozen features of a ViT-B/16 from ImageNet-21k.

jaxcl run --config cifar100_vit                 # the features take hours on a CPU, once
jaxcl run --config cifar100_vit:small           # ViT-Tiny and fewer images
jaxcl run --config cifar100_vit:small,tuned     # fewer and smaller still, with LoRA and L2P
"""

from jaxcl import methods
from jaxcl.config import Config, Data, Memory, Model, Optimizer, Stream

VARIANTS = {
    "online": {"stream.epochs": 3, "recipes.l2p": methods.l2p(task_free=True)},
    "small": {
        "model.weights": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "data.train_per_class": 50,
        "methods": ("ncm", "slda", "ranpac"),
    },
    # As SimpleCIL's code: scaled to 256 pixels and cropped, and with pixels from 0 to 1.
    "simplecil": {"model.crop": 0.875, "model.mean": 0, "model.std": 1},
    # For a folder of your own: decoded at the network's size, whole, and with few classes too.
    "photos": {"data.image_size": 224, "data.train_per_class": None, "stream.tasks": 5},
    "tuned": {
        "data.classes": 20,
        "data.train_per_class": 60,
        "stream.tasks": 5,
        "stream.epochs": 3,
        "stream.batch_size": 16,
        "model.image_size": 96,
        "memory.size": 100,
        "methods": ("ncm", "slda", "ranpac", "fecam", "er", "lora", "lora_er_ed", "l2p"),
    },
    "si_blurry": {
        "stream.scenario": "si_blurry",
        "stream.class_order": "natural",
        "stream.tasks": 5,
        "stream.blur": 0.1,
        "stream.online": True,
        "stream.batch_size": 64,
        "stream.epochs": 3,
        "recipes.l2p": methods.l2p(task_free=True),
    },
}

PUBLISHED = {"simplecil": {"ncm": {"acc": 81.26}}}  # SimpleCIL's, quoted at second hand.


def get_config() -> Config:
    return Config(
        data=Data(source="cifar100"),
        stream=Stream(tasks=10, class_order="shuffled", epochs=5, batch_size=128),
        model=Model(
            name="vit",
            weights="timm/vit_base_patch16_224.augreg_in21k",
            tuning="head",
            crop=1.0,  # CIFAR's objects fill their images.
        ),
        memory=Memory(size=2000),
        optimizer=Optimizer(learning_rate=0.003),
        recipes={
            "ncm": methods.ncm(distance="cosine"),
            "lora_er_ed": methods.lora(methods.er_ed()),
        },
        methods=("ncm", "slda", "ranpac", "fecam"),
    )
