"""The table of the class-balancing paper: CORe50's NICv2-391, with MobileNetV1 cut at layer 19.

Three pairs of memory and total batch, three methods, and five seeds on run 0 of the file lists.

jaxcl run --config core50 --data-dir DIR    # meant for an accelerator
jaxcl run --config core50 --data-dir DIR --methods joint --config.stream.epochs=4   # upper bound

That is 45 runs over 119,894 frames, which take 8 GB once decoded. With a memory of 500, the paper
has class ACC and class min-ACC of 65% and 3% for `ar1`, and 75% and 9% for `ar1_class_weight`.
jaxcl's are not measured.
"""

from jaxcl import methods
from jaxcl.config import Axis, Config, Data, Evaluation, Memory, Model, Optimizer, Stream

AR1 = "ar1", "ar1_undersample", "ar1_class_weight"

VARIANTS = {
    "online": {"methods": ("er", "er_ed", "er_mt_ed"), "stream.first_task_epochs": None},
    # The probe is from the last training session, which is then not trained on.
    "tuning": {"evaluation.probe": "last_group"},
    # The settings of Pellegrini et al., which the paper also tries for its baselines.
    "pellegrini": {"stream.epochs": 4, "optimizer.later_learning_rate": 5e-5},
    "resnet18": {
        "model.name": "resnet18",
        "model.weights": "timm/resnet18.a1_in1k",
        "model.latent_layer": 6,
    },
    "small": {
        "data.train_per_class": 160,
        "data.image_size": 64,
        "memory.size": 400,  # With fewer slots than tasks, the last tasks would get none.
        "stream.batch_size": 64,
        "evaluation.probe_per_class": 10,
        "evaluation.every": 0,
        "seeds": (0,),
    },
}


def get_config() -> Config:
    return Config(
        data=Data(source="core50"),
        stream=Stream(scenario="task_ids", run=0, first_task_epochs=4, epochs=1, batch_size=32),
        model=Model(
            name="mobilenet_v1",
            weights="timm/mobilenetv1_100.ra4_e3600_r224_in1k",
            latent_layer=19,
            mask_unseen=False,
        ),
        memory=Memory(size=500),
        optimizer=Optimizer(learning_rate=0.001, momentum=0.9, weight_decay=0.0005, reset="once"),
        evaluation=Evaluation(probe="test", test_every=0),
        seeds=(0, 1, 2, 3, 4),
        methods=AR1,
        recipes={"joint": methods.joint(at_once=True)},
        sweep=[
            Axis(
                {"memory.size": (500, 1000, 1500), "stream.batch_size": (32, 64, 128)}, methods=AR1
            )
        ],
    )
