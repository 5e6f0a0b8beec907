"""Banking77 (Casanueva et al., 2020): customers' questions with 77 intents, in 7 tasks.

jaxcl run --config banking77
jaxcl run --config banking77 --config.data.source=mine.csv    # with the columns text and label
"""

from jaxcl.config import Config, Data, Evaluation, Memory, Model, Optimizer, Stream


def get_config() -> Config:
    return Config(
        data=Data(source="banking77"),
        stream=Stream(tasks=7, class_order="shuffled", epochs=1, batch_size=128),
        model=Model(name="linear"),
        memory=Memory(size=1000),
        optimizer=Optimizer(learning_rate=0.03),
        evaluation=Evaluation(probe_per_class=5),
        methods=("er", "ncm", "slda", "steady"),
    )
