"""The manual's examples run, and its table of fields is the config."""

import re
from pathlib import Path

import pytest

import jaxcl
from jaxcl.config import Config
from jaxcl.config.fields import as_dict
from jaxcl.sweep import Sweep
from tests.support import DOCS, example, prepare, run


def page(name):
    return (DOCS / name).read_text("utf-8")


def test_the_python_example():
    exec(example("results.md"), {})
    assert [row["status"] for row in jaxcl.load("runs/example").rows] == ["done"] * 3


def test_the_experiment_file_example():
    Path("mine.py").write_text(example("configuration.md"))
    results = run(jaxcl.load_config("mine.py:quick", {"methods": "gentle"}))
    assert [row["status"] for row in results.rows] == ["done"] * 3
    assert results.config["recipes"]["gentle"]["distillation"]["weight"] == 0.3


def test_the_arrays_example():
    with pytest.warns(UserWarning, match="no test set"):
        exec(example("data.md"), {})
    assert len(jaxcl.load("runs/arrays").rows) == 1


def test_the_stream_examples_build():
    cells = re.findall(r"^\| [^|]+ \| (`stream\..*`) \| (.*) \|$", page("streams.md"), re.M)
    assert len(cells) == 6
    for fields, expected in cells:
        changes = dict(field.split("=") for field in re.findall("`(.*?)`", fields))
        tasks = prepare(jaxcl.load_config("digits", changes)).stream.task_cells
        assert " / ".join(" ".join(map(str, own.nonzero()[0])) for own in tasks) == expected


def test_the_sweep_example():
    Path("grid.py").write_text(example("sweeps.md"))
    methods = [run.method for run in Sweep(jaxcl.load_config("grid.py")).runs]
    assert (methods.count("er"), methods.count("er_ed")) == (2 * 3 * 3, 2 * 2 * 2 * 3)


def test_every_field_is_listed_with_its_default():
    text = page("configuration.md")
    listed = dict(re.findall(r"^\| `(\w+\.\w+)` \| `?([^|`]+)`? \|", text, re.M))
    assert listed == {
        f"{name}.{key}": str(value).removesuffix(".0")
        for name, section in as_dict(Config()).items()
        if isinstance(section, dict)
        for key, value in section.items()
    }
