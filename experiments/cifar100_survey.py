"""Online Split CIFAR-100 as in the survey of Soutif-Cormerais et al. (2023): 20 tasks of 5 classes.

jaxcl run --config cifar100_survey           # meant for an accelerator: 14,220 steps a run
jaxcl run --config cifar100_survey:sparse    # for a CPU: far fewer evaluations
jaxcl run --config cifar100_survey:small     # a few minutes a run

The rates and weights are the survey's tuned ones, and those of `lpr` and `ocar` their authors'.
`jaxcl reproduce` takes the same flags, and compares the runs with the survey's and the manual's.
"""

from jaxcl import methods
from jaxcl.config import Augmentation, Config, Data, Evaluation, Memory, Model, Optimizer, Stream

_SPARSE = {"evaluation.dense_steps": 4, "evaluation.test_every": 0}
# By default `steady` adds nothing to the crops and flips, so there would be no RandAugment to omit.
_LOSS, _, _HEAD = methods.steady().parts
_STRONG = methods.RandAugment(recolor=True)
_WHOLE = methods.steady().replace(parts=(_LOSS, _STRONG, _HEAD))
_ABLATION = {
    "steady": _WHOLE,
    "no_muon": _WHOLE.replace(overrides={}),  # The experiment's SGD.
    "no_smoothing": _WHOLE.replace(parts=(methods.CrossEntropy(), _STRONG, _HEAD)),
    "no_rand_augment": _WHOLE.replace(parts=(_LOSS, _HEAD)),
    "no_average": _WHOLE.replace(serve_ema=False),
    "no_fitted_head": _WHOLE.replace(parts=(_LOSS, _STRONG)),
}
VARIANTS = {
    "sparse": _SPARSE,
    "ablation": {"recipes": _ABLATION, "methods": tuple(_ABLATION)},
    "small": {
        "data.classes": 20,
        "data.train_per_class": 200,
        "stream.tasks": 4,
        "model.width": 8,
        "memory.size": 400,
        "seeds": (0,),
        **_SPARSE,
    },
}

PUBLISHED = {"": {"er": {"acc": (28.2, 1.2)}}}  # The five runs in the logs of the survey's code.


def _tuned(method: methods.Method, rate: float, **memory: int) -> methods.Method:
    overrides = {f"memory.{field}": value for field, value in memory.items()}
    return method.replace(overrides={"optimizer.learning_rate": rate, **overrides})


def _scr() -> methods.Method:
    overrides = {
        # The survey's 0.0818 is for Avalanche's loss, which has a factor of τ / 0.07 = 2.5.
        "optimizer.learning_rate": 0.2045,
        "memory.batch_size": 118,
        # Its first view is the image as it is.
        "augmentation.crop_padding": 0,
        "augmentation.flip": False,
    }
    return methods.scr(temperature=0.175).replace(overrides=overrides)


def get_config() -> Config:
    asymmetric = methods.AsymmetricCrossEntropy(new_weight=0.451, replay_weight=0.549)
    return Config(
        data=Data(source="cifar100"),
        stream=Stream(
            tasks=20, class_order="shuffled", online=True, epochs=3, batch_size=10, drop_last=True
        ),
        augmentation=Augmentation(crop_padding=4, flip=True),
        model=Model(
            name="slim_resnet18", mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)
        ),
        memory=Memory(size=2000, batch_size=10),
        optimizer=Optimizer(learning_rate=0.0599, momentum=0),
        evaluation=Evaluation(last_pass_only=True),
        recipes={
            "er_ace": _tuned(methods.er_ace().replace(parts=(asymmetric,)), 0.0248),
            "mir": _tuned(methods.mir(candidates=13), 0.0140),  # The survey has 128 in all.
            "derpp": _tuned(methods.derpp(alpha=1.7e-7, beta=1.74), 0.0135),
            "agem": _tuned(methods.agem(), 0.0020, batch_size=200),
            "scr": _scr(),
            "lpr": _tuned(methods.lpr(), 0.1),
            "ocar_ace": methods.ocar(asymmetric=True),
        },
        seeds=(0, 1, 2, 3, 4),
        methods=("er", "steady"),
    )
