"""A work directory's runs as lines of `experiments/results.csv`."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxcl
from jaxcl.main import take_overrides
from jaxcl.results.ledger import ABOUT, FILE, METRICS, Figure, LedgerLine
from jaxcl.storage.description import overrides_in
from jaxcl.utils.text import csv_text


def lines(workdir: Path, data: str, hardware: str) -> Iterator[LedgerLine]:
    """Make a line for each run, with its own command. `data` stands for a folder of images."""
    results = jaxcl.load(workdir)
    for run in results.rows:
        experiment, overrides, commit = _origin(run, results._provenance.get("commands", []))
        swept = {path: str(run[path]) for path in results._swept if run[path] == run[path]}
        # Only a method's own path reaches a field that it sets for itself.
        own = overrides_in(results.config["recipes"][run["method"]])
        prefix = f"recipes.{run['method']}."
        overrides |= {prefix * (path in own) + path: value for path, value in swept.items()}
        overrides |= {"data.source": data} if "data.source" in overrides else {}
        # Rounded as the file has them, so that the tables made now equal those made from it.
        figures = {
            name: Figure(round(100 * run[name], 2)) for name in METRICS if run[name] == run[name]
        }
        about = run["model"], run["status"], commit, data, hardware
        yield LedgerLine(experiment, run["method"], (run["seed"],), overrides, *about, figures)


def merged(old: Sequence[LedgerLine], new: Iterator[LedgerLine]) -> list[LedgerLine]:
    """Add the new lines. A run replaces any line of the same row that has its seed."""
    added = list(new)
    replaced = {(*_row(line), seed) for line in added for seed in line.seeds}
    kept = [line for line in old if replaced.isdisjoint((*_row(line), s) for s in line.seeds)]
    return kept + added


def write(lines: Iterable[LedgerLine], file: Path = FILE) -> None:
    def cell(figure: Figure | None) -> str:
        return " ± ".join(f"{round(value, 2):g}" for value in figure or () if value == value)

    rows = [
        [command(line), *(getattr(line, key) for key in ABOUT)]
        + [cell(line.figures.get(name)) for name in METRICS]
        for line in sorted(lines, key=lambda line: (line.experiment, line.method, line.seeds))
    ]
    file.write_text(csv_text([["command", *ABOUT, *METRICS], *rows]), "utf-8", newline="")


def command(line: LedgerLine) -> str:
    """Write the command that makes a line's runs, in the form that `ledger.read` parses."""
    first, *others = line.seeds
    is_range = others and others == list(range(first + 1, first + len(line.seeds)))
    seeds = f"{first}-{others[-1]}" if is_range else ",".join(map(str, line.seeds))
    flags = [f"--config.{path}={value}" for path, value in sorted(line.overrides.items())]
    chosen = "--config", line.experiment, "--methods", line.method, "--seeds", seeds
    return shlex.join(["jaxcl", "run", *chosen, *flags])


def _row(line: LedgerLine) -> tuple[Any, ...]:
    return line.experiment, line.method, line.model, frozenset(line.setting.items())


def _origin(run: dict[str, Any], commands: Sequence[Any]) -> tuple[str, dict[str, str], str]:
    """Return the experiment, overrides and commit of the last command that trained the run."""
    own = [each for each in commands if run["seed"] in each["runs"].get(run["method"], ())]
    if not own or not own[-1]["arguments"]:
        raise jaxcl.InputError(f"{run['method']} was not trained by `jaxcl run`.")
    commit, *later = {each["commit"] for each in own}
    if later or not commit or commit.endswith("-dirty"):
        raise jaxcl.InputError(f"{run['method']} was not trained by the code of one commit.")
    others, overrides = take_overrides(own[-1]["arguments"])
    words = [word for argument in others for word in argument.split("=", 1)]
    # Another method's settings did nothing to this run.
    foreign = [
        p for p in overrides if p.startswith("recipes.") and p.split(".")[1] != run["method"]
    ]
    kept = {path: value for path, value in overrides.items() if path not in foreign}
    return words[words.index("--config") + 1], kept, commit[:7]
