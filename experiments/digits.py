"""The stability gap on the UCI digits, which need no download.

jaxcl run --config digits    # a minute or two on two cores

Expect ACC and min-ACC near 92% and 20% from `er`, and 91% and 65% from `er_ed`.
"""

from jaxcl.config import Config, Data, Memory, Model, Optimizer, Stream

VARIANTS = {
    "online": {"methods": ("er", "er_ed", "er_mt_ed")},
}


def get_config() -> Config:
    return Config(
        data=Data(source="digits"),
        stream=Stream(tasks=5, epochs=20, batch_size=32),
        model=Model(name="mlp", width=128),
        memory=Memory(size=100),
        optimizer=Optimizer(learning_rate=0.05, momentum=0.9),
        seeds=(0, 1, 2),
        methods=("finetune", "er", "er_lwf", "er_ed"),
    )
