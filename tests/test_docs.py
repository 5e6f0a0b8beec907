"""The manual's examples run, its links lead somewhere, and its tables are the code's."""

import importlib
import re
import tomllib
from pathlib import Path

import pytest

import jaxcl
from jaxcl.config import Config
from jaxcl.config.fields import as_dict
from jaxcl.prepare.sweep import Sweep
from tests.support import DOCS, example, prepare, run


def page(name):
    return (DOCS / name).read_text("utf-8")


def test_the_python_example():
    exec(example("api.md"), {})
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
    assert len(cells) == 7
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


def test_the_readmes_example():
    exec(example("../README.md"), scope := {})
    assert scope["accuracy"].shape == (
        5 * 20 * 8,
        5,
    )  # A task has about 250 rows, in batches of 32.


def test_the_public_names_are_listed():
    rows = re.findall(r"^\| `(jaxcl[.\w]*)` \| (`.*?) \|", page("api.md"), re.M)
    listed = {(module, name) for module, names in rows for name in re.findall(r"\w+", names)}
    modules = "jaxcl", "jaxcl.config", "jaxcl.methods"
    assert listed == {(m, name) for m in modules for name in importlib.import_module(m).__all__}


def test_the_layers_are_those_that_the_linter_holds():
    table = page("development.md").split("## Layers")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.M)
    row_of = {name: n for n, row in enumerate(rows) for name in re.findall(r"\w+", row)}
    linter = tomllib.loads(page("../pyproject.toml"))["tool"]["importlinter"]
    modules = [name for layer in linter["contracts"][0]["layers"] for name in layer.split(" | ")]
    assert set(modules) == set(row_of)
    assert modules == sorted(modules, key=row_of.get)


@pytest.mark.parametrize("name", ["../README.md", *sorted(p.name for p in DOCS.glob("*.md"))])
def test_links_lead_to_a_page_and_a_heading(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page(name)):
        target = (DOCS / name).parent / file if file else DOCS / name
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
