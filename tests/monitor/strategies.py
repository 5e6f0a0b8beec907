"""Every supervised strategy that Avalanche ships, and some of a user's, on a tiny problem."""

import copy
import functools
import importlib
import inspect
import pkgutil
import random

import numpy as np
import torch
import torchvision
from avalanche import benchmarks, models, training
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models.packnet import PackNetModel
from avalanche.training import plugins, supervised
from avalanche.training.templates import BaseTemplate
from torch import nn

CLASSES, INPUTS, FEATURES = 4, 6, 12


def shipped():
    """Return the classes of all modules in `avalanche.training.supervised`, by module and name."""
    found = {}
    for each in pkgutil.iter_modules(supervised.__path__):
        try:
            module = importlib.import_module(f"{supervised.__name__}.{each.name}")
        except ImportError:  # The first LaMAML needs `higher`.
            continue
        for name, member in vars(module).items():
            kind = inspect.unwrap(member)  # A deprecated class is wrapped in a function.
            is_strategy = inspect.isclass(kind) and BaseTemplate in kind.__mro__
            if is_strategy and kind.__module__ == module.__name__:
                found[name + "_v2" * each.name.endswith("_v2")] = kind
    return found


def benchmark(name):
    generator = torch.Generator().manual_seed(0)
    shape = {"AR1": (3, 97, 97)}.get(name, (INPUTS,))
    centres = torch.randn(CLASSES, *shape, generator=generator)

    def rows(count):
        y = torch.arange(count) % CLASSES
        x = centres[y] + torch.randn(count, *shape, generator=generator)
        dataset = torch.utils.data.TensorDataset(x, y)
        dataset.targets = y.tolist()
        return dataset

    heads = name in ("PNNStrategy", "PackNet", "ExpertGateStrategy", "many heads")
    train, test = (rows(16), rows(8)) if name == "AR1" else (rows(48), rows(80))
    return benchmarks.nc_benchmark(
        train, test, 2, heads, shuffle=False, class_ids_from_zero_in_each_exp=heads
    )


class Net(models.BaseModel, nn.Module):
    def __init__(self, outputs=CLASSES):
        super().__init__()
        layers = nn.Linear(INPUTS, FEATURES), nn.BatchNorm1d(FEATURES), nn.Dropout(0.1)
        self.features = nn.Sequential(*layers, nn.Softplus())
        self.classifier = nn.Linear(FEATURES, outputs)

    def get_features(self, x):
        return self.features(x)

    def forward(self, x):
        return self.classifier(self.features(x))


def plain():
    return nn.Sequential(nn.Linear(INPUTS, FEATURES), nn.ReLU(), nn.Linear(FEATURES, CLASSES))


def with_head(head):
    return models.TrainEvalModel(Net().features, nn.Linear(FEATURES, CLASSES), head)


def small_alexnet(weights=None):
    """Return what ExpertGate reads of an AlexNet, which it would download."""
    features = nn.Sequential(nn.Linear(INPUTS, 256 * 36), nn.Unflatten(1, (256, 6, 6)))
    net = nn.Sequential()
    net.features = features
    net.avgpool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net.classifier = nn.Sequential(nn.Linear(256, 2))
    return net


def without_downloads(monkeypatch):
    monkeypatch.setattr(torchvision.models, "alexnet", small_alexnet)
    mobilenet = models.mobilenetv1.mobilenet_w1
    monkeypatch.setattr(models.mobilenetv1, "mobilenet_w1", lambda pretrained: mobilenet())


def mend_bic(monkeypatch):
    """Drop an argument of BiC's that PyTorch no longer has."""
    schedule = torch.optim.lr_scheduler.MultiStepLR
    monkeypatch.setattr(plugins.bic, "MultiStepLR", lambda *a, verbose, **k: schedule(*a, **k))


def variational():
    model = models.MlpVAE((1, 1, INPUTS), nhid=2)
    optimizer = torch.optim.Adam(model.parameters())
    return {"model": model, "optimizer": optimizer, "criterion": models.VAE_loss}


def generative():
    generator = build(training.VAETraining, variational(), [plugins.GenerativeReplayPlugin()])
    generate = generator.model.generate
    generator.model.generate = lambda count: generate(count).flatten(1)
    generator._criterion = lambda x, out: models.VAE_loss(x.view_as(out[0]), out)
    return {"generator_strategy": generator}


def icarl():
    model = Net()
    parts = {"feature_extractor": model.features, "classifier": model.classifier, "model": model}
    return parts | {"memory_size": 8, "buffer_transform": None, "fixed_memory": True}


def er_aml():
    model = Net()
    return {"model": model, "feature_extractor": model.features, "batch_size_mem": 4}


# What each needs beyond a model, an optimiser and a criterion.
ARGUMENTS = {
    "AETraining": lambda: {
        "model": models.expert_gate.ExpertAutoencoder((256, 6, 6), 2, "cpu"),
        "criterion": models.expert_gate.AE_loss,
        "eval_every": -1,
    },
    "AGEM": lambda: {"patterns_per_exp": 8, "sample_size": 4},
    "AR1": lambda: {"rm_sz": 4, "train_epochs": 1},
    "BiC": lambda: {"mem_size": 16, "val_percentage": 0.5, "stage_2_epochs": 5},
    "CWRStar": lambda: {"cwr_layer_name": "classifier"},
    "CoPE": lambda: {"model": Net(8), "n_classes": CLASSES, "p_size": 8},
    "ER_AML": er_aml,
    "EWC": lambda: {"ewc_lambda": 1},
    "ExpertGateStrategy": lambda: {
        "model": models.ExpertGate((INPUTS,), "cpu"),
        "ae_latent_dim": 2,
        "ae_train_mb_size": 24,
    },
    "GEM": lambda: {"patterns_per_exp": 8},
    "GSS_greedy": lambda: {"model": plain(), "input_size": [INPUTS], "mem_size": 48},
    "GenerativeReplay": generative,
    "ICaRL": icarl,
    "LFL": lambda: {"lambda_e": 0.1},
    "LaMAML": lambda: {"model": plain(), "n_inner_updates": 2},
    "LaMAML_v2": lambda: {"model": models.MTSimpleMLP(INPUTS, FEATURES), "n_inner_updates": 2},
    "LearningToPrompt": lambda: {
        "model_name": "simpleMLP",
        "num_classes": CLASSES,
        "use_cls_features": False,
        "use_vit": False,
    },
    "LwF": lambda: {"alpha": 1, "temperature": 2},
    "MER": lambda: {"model": plain(), "n_inner_steps": 1},
    "MIR": lambda: {"mem_size": 16, "subsample": 8, "batch_size_mem": 4},
    "PNNStrategy": lambda: {"model": models.PNN(1, INPUTS, FEATURES)},
    "PackNet": lambda: {
        "model": PackNetModel(plain()),
        "post_prune_epochs": 1,
        "prune_proportion": 0.5,
    },
    "SCR": lambda: {
        "model": models.SCRModel(Net().features, nn.Linear(FEATURES, 4)),
        "batch_size_mem": 4,
    },
    "StreamingLDA": lambda: {
        "slda_model": Net(),
        "output_layer_name": "features",
        "input_size": FEATURES,
        "num_classes": CLASSES,
    },
    "SynapticIntelligence": lambda: {"si_lambda": 0.1},
    "VAETraining": variational,
}


class Averaged:
    """Evaluates a moving average, which it swaps in and out."""

    average = None

    def after_training_iteration(self, strategy, **_):
        self.average = self.average or copy.deepcopy(strategy.model).eval()
        for old, new in zip(self.average.parameters(), strategy.model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.2)

    def before_eval(self, strategy, **_):
        self.learner = strategy.model
        strategy.model = self.average or strategy.model

    def after_eval(self, strategy, **_):
        strategy.model = self.learner


class Adapting(training.Naive):
    """Learns from what it is tested on, with its optimiser and generators of its own."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.generators = torch.Generator(), np.random.default_rng(0), random.Random(0)
        self.calls = np.zeros(1)

    def forward(self):
        ours, numpys, pythons = self.generators
        self.calls += 1
        noise = torch.rand((), generator=ours) + numpys.random() + pythons.random() + self.calls[0]
        if self.is_eval:
            with torch.enable_grad():
                self.model(self.mb_x).softmax(1).max(1).values.mean().neg().backward()
            self.optimizer.step()
        return self.model(self.mb_x.mul_(1 + noise / 100))


class Shrinking(training.Naive):
    """Changes its model before any callback of an experience, and after all of them."""

    def _before_training_exp(self, **options):
        self.model.classifier.weight.data.neg_()
        super()._before_training_exp(**options)

    def _after_training_exp(self, **options):
        super()._after_training_exp(**options)
        self.model.classifier.bias.data[0] += 1


class Unusual(training.Naive):
    """Shuffles what it evaluates, and leaves labels in place of scores, in its criterion."""

    def make_eval_dataloader(self, **_):
        super().make_eval_dataloader(shuffle=True)

    def criterion(self):
        loss = super().criterion()
        if self.is_eval:
            self.mb_output = self.mb_output.argmin(1)
        return loss


def scheduled():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    plugin = plugins.LRSchedulerPlugin(scheduler, metric="val_loss")
    return {"model": model, "optimizer": optimizer, "plugins": [plugin], "eval_every": 1}


def updating(head, plugin):
    return lambda: {"model": with_head(head()), "plugins": [plugin()]}


# Plugins and models of Avalanche's that change how it predicts or when, and a user's own.
OTHERS = {
    **{
        plugin.__name__: (training.Naive, updating(head, plugin))
        for head, kinds in [
            (models.NCMClassifier, plugins.update_ncm),
            (models.FeCAMClassifier, plugins.update_fecam),
        ]
        for plugin in map(functools.partial(getattr, kinds), kinds.__all__)
    },
    "no updates": (
        training.Naive,
        lambda: updating(models.NCMClassifier, plugins.NCMOracle)() | {"train_epochs": 0},
    ),
    "RWalkPlugin": (training.Naive, lambda: {"plugins": [plugins.RWalkPlugin(delta_t=2)]}),
    "GDumbPlugin": (training.Naive, lambda: {"plugins": [plugins.GDumbPlugin()]}),
    "LRSchedulerPlugin": (training.Naive, scheduled),
    "EarlyStoppingPlugin": (
        training.Naive,
        lambda: {"plugins": [plugins.EarlyStoppingPlugin(1, "train")], "eval_every": 1},
    ),
    "growing head": (
        training.Naive,
        lambda: {"model": models.IncrementalClassifier(INPUTS, masking=False)},
    ),
    "many heads": (training.Naive, lambda: {"model": models.MTSimpleMLP(INPUTS, FEATURES)}),
    "lazy layer": (training.Naive, lambda: {"model": nn.LazyLinear(CLASSES)}),
    "averaged": (training.Naive, lambda: {"plugins": [Averaged()]}),
    "adapting": (Adapting, dict),
    "shrinking": (Shrinking, dict),
    "unusual": (Unusual, dict),
}
ALL = {name: (kind, ARGUMENTS.get(name, dict)) for name, kind in shipped().items()} | OTHERS


def build(kind, arguments, extra):
    model = arguments["model"] if "model" in arguments else Net()
    usual = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5),
        "criterion": nn.CrossEntropyLoss(),
        "train_mb_size": 8,
        "train_epochs": 2,
        "eval_mb_size": 16,
        "device": "cpu",
        "evaluator": plugins.EvaluationPlugin(
            accuracy_metrics(experience=True, stream=True), loggers=[]
        ),
    }
    named = inspect.signature((training.Naive if kind is Adapting else kind).__init__).parameters
    given = {key: value for key, value in (usual | arguments).items() if key in named}
    return kind(**given | {"plugins": [*extra, *arguments.get("plugins", [])]})


def make(name, extra=()):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    kind, arguments = ALL[name]
    return build(kind, arguments(), extra)
