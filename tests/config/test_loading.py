import dataclasses
import importlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxcl
from jaxcl import InputError, load_config
from jaxcl.config import axes
from jaxcl.config.checks import validate
from jaxcl.config.fields import for_method
from jaxcl.methods import Method, Part


@pytest.mark.parametrize(
    ("name", "settings"),
    [  # Tasks, network, width, batch, memory, epochs, rate, images a class.
        ("digits", (5, "mlp", 128, 32, 100, 20, 0.05, None)),
        ("split_mnist", (5, "mlp", None, 256, 1000, 10, 0.03, None)),
        ("split_mnist:small", (5, "mlp", None, 128, 1000, 3, 0.03, None)),
        ("cifar10", (5, "slim_resnet18", None, 256, 1000, 10, 0.1, None)),
        ("cifar10:small", (5, "slim_resnet18", 8, 64, 200, 5, 0.05, 1000)),
        ("cifar100", (10, "resnet32", None, 128, 2000, 10, 0.1, None)),
        ("cifar100:small", (10, "slim_resnet18", 8, 64, 500, 5, 0.05, 150)),
        ("mini_imagenet", (20, "slim_resnet18", None, 128, 10000, 10, 0.1, None)),
        ("mini_imagenet:small", (4, "slim_resnet18", 8, 32, 200, 5, 0.05, 100)),
    ],
)
def test_shipped_experiments(name, settings):
    c = load_config(name)
    assert settings == (
        *(c.stream.tasks, c.model.name, c.model.width, c.stream.batch_size, c.memory.size),
        *(c.stream.epochs, c.optimizer.learning_rate, c.data.train_per_class),
    )
    assert (c.optimizer.momentum, c.evaluation.every, c.stream.online) == (0.9, 1, False)
    online = load_config(name + (",online" if ":" in name else ":online"))
    assert online.stream == dataclasses.replace(c.stream, online=True)
    assert "er_mt_ed" in online.methods


@pytest.mark.parametrize(("variant", "memory"), [("", 2000), (":sparse,memory5000", 5000)])
def test_the_full_width_protocol(variant, memory):
    c = load_config(f"cifar100_full_width{variant}")
    assert (c.model.name, c.model.width, c.stream.tasks) == ("full_resnet18", None, 10)
    assert (c.stream.online, c.stream.epochs, c.stream.batch_size) == (True, 1, 10)
    assert (c.memory.size, c.memory.batch_size, c.memory.policy) == (memory, 64, "reservoir")


@pytest.mark.parametrize(
    ("path", "given", "expected"),
    [
        ("memory.size", "500", 500),
        ("memory.size", np.int64(500), 500),
        ("optimizer.learning_rate", "1e-3", 0.001),
        ("optimizer.learning_rate", 1, 1.0),
        ("evaluation.ema", "true", True),
        ("optimizer.reset", "False", False),
        ("optimizer.reset", True, True),
        ("optimizer.reset", "once", "once"),
        ("model.weights", Path("w.safetensors"), "w.safetensors"),
        ("data.train_per_class", "None", None),
        ("seeds", "0-2, 7", (0, 1, 2, 7)),
        ("seeds", range(2), (0, 1)),
        ("seeds", np.arange(2), (0, 1)),
        ("methods", "er, er_clip", ("er", "er_clip")),
    ],
)
def test_overrides_take_the_type_of_their_field(path, given, expected):
    value = load_config("cifar10:small", {path: given})
    for key in path.split("."):
        value = getattr(value, key)
    assert value == expected and type(value) is type(expected)


def test_a_method_is_overridden_by_the_names_of_its_parts():
    changes = {"recipes.er_mt_ed.distillation.weight": "0.5", "recipes.er_mt_ed.ema.momentum": 0.9}
    expected = jaxcl.methods.er_mt_ed(weight=0.5, momentum=0.9)
    assert load_config("digits:online", changes).recipes == {"er_mt_ed": expected}
    with pytest.warns(UserWarning, match="er_mt_ed is not among the methods"):
        load_config("digits", changes)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("memory.sise", 5, "Did you mean 'memory.size'"),
        ("memry.size", 5, "Did you mean 'memory.size'"),
        ("memory.size.x", 5, "Unknown field"),
        ("memory", 5, "memory.size"),
        ("memory.size", -1, "memory.size cannot be -1.* greater than or equal to 0"),
        ("memory.size", "1.5", "valid integer"),
        ("memory.size", True, "not a switch"),
        ("memory.policy", "fifo", "'class_balanced' or 'reservoir'"),
        ("stream.tasks", 0, "stream.tasks cannot be 0"),
        ("optimizer.learning_rate", "nan", "learning_rate cannot be 'nan'"),
        ("optimizer.momentum", 1, "less than 1"),
        ("evaluation.ema", "maybe", "valid boolean"),
        ("data.source", (1, 2), "a name, a path, or a dict"),
        ("stream.class_order", "shufled", "'natural', 'shuffled' or a list"),
        ("stream.task_classes", [[0], []], "not empty"),
        ("stream.task_classes", [[0.5]], "names or whole numbers"),
        ("stream.classes_per_task", "3,0", "greater than or equal to 1"),
        ("stream.blur", 1, "less than 1"),
        ("model.name", "swin", "Choose from: linear, mlp"),
        ("methods", "er,er_edd", "Did you mean 'er_ed'"),
        ("methods", "", "methods is empty"),
        ("seeds", "5-0", "write a range"),
        ("seeds", "-1", "write a range"),
        ("seeds", "0-9999999999", "over 1,000,000"),
        ("seeds", "0-2,1", "1 more than once"),
        ("recipes.er_ed.distillation.temperature", 0, "temperature cannot be 0"),
        ("recipes.er_ed.weight", 1, "Did you mean 'recipes.er_ed.distillation.weight'"),
        ("recipes.er.distillation.weight", 1, "Unknown field"),
        ("recipes.mine", "er", "must be a method"),
        ("recipes.mine", Method([type("Memory", (Part,), {})()]), "cannot be called 'memory'"),
        ("recipes.mine", jaxcl.methods.er_ed(weight=-1), "recipes.mine.distillation.weight"),
        ("recipes", {"../up": jaxcl.methods.er()}, "cannot name a method"),
        ("recipes", {"=cell": jaxcl.methods.er()}, "cannot name a method"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_values_are_named(path, value, message):
    with pytest.raises(InputError, match=message):
        load_config("digits", {path: value})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("~no-such-user/e.py", "no experiment file"),
        ("digit", "Did you mean 'digits'"),
        ("cifar10:smal", "Did you mean 'small'"),
        ("experiments/none.py:small", "no experiment file .*none.py"),
    ],
)
def test_unknown_experiments(name, message):
    with pytest.raises(InputError, match=message):
        load_config(name)


OWN = """\
from jaxcl import methods
from jaxcl.config import Config, Memory
VARIANTS = {"big": {"memory.size": 99}, "bigger": {"memory.size": 999}}
def get_config():
    return Config(memory=Memory(size=7), recipes={"soft": methods.er_ed(weight=0.3)})
"""


def test_an_experiment_file_imports_its_neighbour():
    Path("folder").mkdir()
    Path("folder/shared_settings.py").write_text(OWN)
    Path("folder/own.py").write_text("from shared_settings import get_config")
    assert load_config("folder/own.py").memory.size == 7


def test_an_experiment_file_with_variants_in_order():
    Path("my é:1.py").write_text(OWN.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert load_config(Path("my é:1.py"), {"methods": "soft,er"}).memory.size == 7
    config = load_config("my é:1.py:bigger,online,big")
    assert (config.memory.size, config.stream.online) == (99, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size=7", "sise=7", "own.py, line 5: TypeError.*sise"),
        ("size=7", "size=-7", "memory.size cannot be -7"),
        ("():", "()", "SyntaxError.*line 4"),
        ("get_config", "config", "needs a function get_config"),
        ("return", "", "returns a jaxcl.config.Config"),
        ('{"memory.size": 99}', "99", "VARIANTS must look like"),
    ],
)
def test_a_broken_experiment_file(old, new, message):
    Path("own.py").write_text(OWN.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_config("own.py")


def test_a_clones_path_to_an_experiment_works_until_there_is_such_a_folder():
    assert jaxcl.load_config("experiments/digits.py:online") == jaxcl.load_config("digits:online")
    Path("experiments").mkdir()
    with pytest.raises(InputError, match="no experiment file"):
        jaxcl.load_config("experiments/digits.py")


def write_experiment(size, module):
    """Write an experiment that takes its memory's size from a module beside it."""
    file = Path(str(size), *module.split(".")).with_suffix(".py")
    file.parent.mkdir(parents=True)
    file.write_text(f"SIZE = {size}")
    Path(f"{size}/mine.py").write_text(
        f"import jaxcl\nfrom {module} import SIZE\n"
        "def get_config(): return jaxcl.load_config('digits', {'memory.size': SIZE})"
    )
    return f"{size}/mine.py"


@pytest.mark.parametrize("module", ["shared_size", "bare_folder.size", "imported_before"])
def test_an_experiment_is_not_given_the_neighbour_of_another(module, monkeypatch):
    first, second = (write_experiment(size, module) for size in (50, 500))
    if module == "imported_before":
        monkeypatch.syspath_prepend(Path("50").absolute())
        importlib.import_module(module)
    assert load_config(first).memory.size == load_config(first).memory.size == 50
    with pytest.raises(InputError, match=f"has a module {module}"):
        load_config(second)


def test_a_neighbour_may_be_named_like_a_shipped_experiment():
    file = write_experiment(70, "rotated_mnist")
    assert [load_config(file).memory.size for _ in range(2)] == [70, 70]


@pytest.mark.parametrize("variants", ["tuned,original", "original,tuned"])
def test_the_original_methods_keep_their_tuned_rates(variants):
    config = for_method(load_config(f"digits:{variants}"), "er_ace")
    assert (config.optimizer.learning_rate, config.model.cosine_scale) == (0.1, 10)


def test_a_methods_own_value_replaces_the_files_axis_for_it_alone():
    config = load_config("core50", {"recipes.ar1.memory.size": 200})
    sizes = {
        name: {
            for_method(axes.applied(config, each), name).memory.size
            for each in axes.settings(config, name)
        }
        for name in ("ar1", "ar1_undersample")
    }
    assert sizes == {"ar1": {200}, "ar1_undersample": {500, 1000, 1500}}


def test_a_later_sweep_replaces_a_methods_own_value():
    config = load_config("core50", {"recipes.ar1.memory.size": 200})
    config = validate(replace(config, sweep=(*config.sweep, *axes.parse(["memory.size=10,20"]))))
    grid = (axes.applied(config, each) for each in axes.settings(config, "ar1"))
    assert {for_method(each, "ar1").memory.size for each in grid} == {10, 20}


def test_an_own_value_leaves_the_axes_of_other_methods_alone():
    Path("grid.py").write_text(
        "from jaxcl.config import Axis, Config\n"
        "def get_config(): return Config(sweep=[Axis({'memory.size': (5, 9)}, methods=['er'])])"
    )
    changed = load_config("grid.py", {"recipes.er_ed.memory.size": 7})
    assert changed.sweep == load_config("grid.py").sweep


def test_a_sweep_without_effect_is_refused_under_a_methods_own_path_too():
    sweep = {"recipes.steady.optimizer.momentum": (0, 0.5)}
    with pytest.raises(InputError, match="momentum is SGD's"):
        load_config("digits", {"methods": "steady", "sweep": sweep})
