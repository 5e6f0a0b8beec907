"""The manual's examples run, its links lead somewhere, and its tables are the code's."""

import importlib
import inspect
import json
import re
import tomllib
from pathlib import Path

import matplotlib
import pytest

import jaxcl
from jaxcl.config import Config
from jaxcl.config.fields import as_dict, for_method
from jaxcl.methods.base import HOOKS
from jaxcl.methods.recipes import BUILT_IN
from jaxcl.prepare.sweep import Sweep
from jaxcl.storage.description import FORMAT_VERSION
from tests.support import DOCS, example, prepare, run
from tools import reference


def page(name):
    return (DOCS / name).read_text("utf-8")


def section(name, heading):
    return re.split(r"\n#+ ", page(name).split(f"# {heading}\n")[1])[0]


def cells(kind):
    return [
        cell for cell in json.loads(page("tutorial.ipynb"))["cells"] if cell["cell_type"] == kind
    ]


@pytest.mark.slow
def test_the_tutorial_runs_and_shows_what_it_says(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    matplotlib.use("agg")
    scope = {}
    for cell in cells("code"):
        exec("".join(cell["source"]), scope)
    scope["plt"].close("all")
    rows = {row["method"]: row for row in scope["results"].rows}
    assert {name: row["status"] for name, row in rows.items()} == dict.fromkeys(
        ("er", "steady", "mine"), "done"
    )
    trace = scope["results"].trace("er")
    first_task = trace.accuracy[:, 0]
    assert first_task[trace.task > 0].min() < 0.5 < first_task[trace.task_end - 1].min()
    assert rows["er"]["min_acc"] < 0.5 and rows["steady"]["min_acc"] > 0.8
    assert scope["predictions"].tolist() == [0, "cross"]


def test_the_tutorial_is_stored_without_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells("code"))


def test_the_training_loop_example():
    exec(example("serving.md", 3), scope := {})
    assert scope["loss"].shape == (3, 20) and scope["accuracy"].min() > 0.9


def test_the_overrides_example():
    Path("mine.py").write_text(example("extending.md", 3))
    config = jaxcl.load_config("mine.py", {"recipes.er.memory.size": "200"})
    er, adam = (for_method(config, name) for name in config.methods)
    assert (er.memory.size, er.optimizer.learning_rate) == (200, 0.05)
    assert (adam.memory.size, adam.optimizer.learning_rate) == (100, 0.001)


def test_the_python_example():
    exec(example("configuration.md", 1), {})
    assert [row["status"] for row in jaxcl.load("runs/example").rows] == ["done"] * 3


@pytest.mark.slow
def test_the_experiment_file_example():
    Path("mine.py").write_text(example("configuration.md"))
    results = run(jaxcl.load_config("mine.py:quick", {"methods": "gentle"}))
    assert [row["status"] for row in results.rows] == ["done"] * 3
    assert results.config["recipes"]["gentle"]["distillation"]["weight"] == 0.3


@pytest.mark.slow
def test_the_arrays_example():
    with pytest.warns(UserWarning, match="no test set"):
        exec(example("data.md"), {})
    assert len(jaxcl.load("runs/arrays").rows) == 1


def test_the_stream_examples_build():
    rows = re.findall(r"^\| [^|]+ \| (`stream\..*`) \| (.*) \|$", page("streams.md"), re.M)
    assert len(rows) == 7
    for fields, expected in rows:
        changes = dict(field.split("=") for field in re.findall("`(.*?)`", fields))
        tasks = prepare(jaxcl.load_config("digits", changes)).stream.task_cells
        assert " / ".join(" ".join(map(str, task.nonzero()[0])) for task in tasks) == expected


def test_the_sweep_example():
    Path("grid.py").write_text(example("sweeps.md"))
    methods = [run.method for run in Sweep(jaxcl.load_config("grid.py")).runs]
    assert (methods.count("er"), methods.count("er_ed")) == (2 * 3 * 3, 2 * 2 * 2 * 3)


def test_every_field_is_described_under_its_section():
    for name, fields in as_dict(Config()).items():
        if isinstance(fields, dict) and fields:
            text = section("reference.md", f"`{name.capitalize()}`")
            assert set(re.findall(r"^- `(\w+)`: ", text, re.M)) >= set(fields)
            assert f"[`{name}`](reference.md#{name})" in section("configuration.md", "Fields")


def test_the_reference_is_the_generated_one():
    assert page("reference.md") == reference.page(), "Run python -m tools.reference."


def test_the_public_names_are_listed():
    modules = "jaxcl", "jaxcl.config", "jaxcl.methods", "jaxcl.models"
    _, *pieces = re.split(r"^## `(.*)`$", page("reference.md"), flags=re.M)
    listed = {
        module: re.findall(r"^### `(.*)`$", text, re.M)
        for module, text in zip(pieces[::2], pieces[1::2], strict=True)
    }
    public = {module: list(importlib.import_module(module).__all__) for module in modules}
    public["jaxcl.methods"].remove("Augmentation")  # It stands under jaxcl.config.
    assert listed == public
    anchors = [name.lower() for names in listed.values() for name in names]
    assert len(set(anchors)) == len(anchors)


@pytest.mark.parametrize("module", reference.MODULES)
def test_every_public_name_method_and_property_has_its_own_docstring(module):
    docstrings = {}
    for name, value in reference.public_names(module).items():
        docstrings[name] = value.__doc__  # Unlike inspect.getdoc, this inherits nothing.
        for kind in inspect.getmro(value) if inspect.isclass(value) else ():
            if kind.__module__.startswith("jaxcl."):
                members = reference.members(kind).items()
                docstrings |= {f"{kind.__name__}.{key}": each.__doc__ for key, each in members}
    # A dataclass or a named tuple that has none is given its signature.
    assert not [name for name, doc in docstrings.items() if not doc or doc.startswith(f"{name}(")]


def test_every_hook_is_listed_in_order():
    table = section("extending.md", "Hooks")
    assert re.findall(r"^\|[^|]*\|[^|]*\| `(\w+)` \|", table, re.M) == HOOKS
    assert f"out of {len(HOOKS)}." in table


def test_every_method_is_described():
    text = page("methods.md") + page("latent-replay.md") + page("pretrained.md")
    first_cells = " ".join(re.findall(r"^\| ([^|]*)", text, re.M))
    assert set(BUILT_IN) <= set(re.findall(r"`(\w+)`", first_cells))


def test_the_format_is_the_present_one():
    assert f"## The work directory, format {FORMAT_VERSION}\n" in page("formats.md")


def test_the_layers_are_those_that_the_linter_holds():
    rows = re.findall(r"^\| (`.*?) \|", section("development.md", "Layers"), re.M)
    linter = tomllib.loads(page("../pyproject.toml"))["tool"]["importlinter"]
    layers = linter["contracts"][0]["layers"]
    assert [re.findall(r"\w+", row) for row in rows] == [re.findall(r"\w+", x) for x in layers]


def test_the_files_that_the_developers_page_names_exist():
    files = re.findall(r"`([\w/]+\.py)`", page("development.md"))
    roots = DOCS.parent, DOCS.parent / "jaxcl"
    assert files and not [f for f in files if not any((root / f).exists() for root in roots)]


@pytest.mark.parametrize(
    "name", ["../README.md", "tutorial.ipynb", *sorted(p.name for p in DOCS.glob("*.md"))]
)
def test_links_lead_to_a_page_and_a_heading(name):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page(name)):
        target = (DOCS / name).parent / file if file else DOCS / name
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/(.*?)\)", section("../README.md", "Manual"))
    assert sorted(linked) == sorted(p.name for p in DOCS.iterdir() if p.suffix in (".md", ".ipynb"))
