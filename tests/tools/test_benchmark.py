"""The benchmarks' command line. None of them is run here."""

import importlib
import inspect
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import DOCS
from tools.benchmark.__main__ import NAMES, parse

ROOT = DOCS.parent


def documented():
    pages = ROOT / "README.md", *sorted(DOCS.glob("*.md"))
    text = "\n".join(page.read_text("utf-8") for page in pages).replace("\\\n", " ")
    commands = re.findall(r"python -m tools\.benchmark +([^`\n]+)", text)
    return [re.sub(r"[][]", "", command) for command in commands]  # Brackets mark the optional.


def test_the_help_gives_each_name_a_line_without_importing_jax(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    command = sys.executable, "-X", "importtime", "-m", "tools.benchmark", "--help"
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert re.findall(r"^ {4,}(\S+) +\S", result.stdout, re.M) == list(NAMES)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "argparse" in imported and "jax" not in imported


@pytest.mark.parametrize("name", NAMES)
def test_each_name_has_a_help(name, capsys):
    with pytest.raises(SystemExit) as stopped:
        parse([name, "--help"])
    assert stopped.value.code == 0
    assert importlib.import_module(f"tools.benchmark.{name}").__doc__ in capsys.readouterr().out


@pytest.mark.parametrize("command", documented())
def test_a_command_in_the_docs_parses_into_what_its_benchmark_takes(command):
    name, options = parse(shlex.split(command))
    inspect.signature(importlib.import_module(f"tools.benchmark.{name}").run).bind(**vars(options))


@pytest.mark.parametrize(
    "before", ["start", "sweep", "kills --seed 1 --", "data train FOLDER --gigabytes 1 --"]
)
def test_the_flags_of_a_run_are_passed_on_as_given(before):
    flags = ["--config", "digits", "--seeds=0-1", "--config.stream.epochs", "1"]
    assert parse([*before.split(), *flags])[1].flags == flags


@pytest.mark.parametrize("command", ["", "stopwatch", "growth", "kills --kils=2"])
def test_a_wrong_command_is_refused(command):
    with pytest.raises(SystemExit) as stopped:
        parse(command.split())
    assert stopped.value.code == 2
