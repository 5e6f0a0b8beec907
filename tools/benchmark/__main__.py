"""Measure what jaxcl costs in time and memory. `NAME --help` gives a benchmark's options."""

import argparse
import ast
import importlib
import sys
from pathlib import Path

# Each is a module of this package, whose `run` takes the options as keywords.
NAMES = (
    "step",
    "data",
    "growth",
    "guard",
    "heads",
    "kills",
    "learner",
    "monitor",
    "report",
    "start",
    "sweep",
)


def _add_options(name: str, parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    match name:
        case "step":
            networks = ["slim_resnet18", "cnn"]
            flag("--networks", nargs="+", choices=networks, default=networks)
            flag("--seeds", type=int, default=3, help="runs in the sweep")
            flag("--steps", type=int, default=3, help="steps in each timed call")
            flag("--repeats", type=int, default=7, help="timed calls, after one warm-up")
        case "data":
            flag("action", choices=("open", "train"))
            flag("source", help="a data set to open, or a folder to train on")
            flag("--data-dir", default="")
            flag("--image-size", type=int, default=0)
            flag("--gigabytes", type=float, default=10)
            flag("flags", nargs="*", default=[], help="of `jaxcl run`, after --")
        case "growth":
            one = parser.add_mutually_exclusive_group(required=True).add_argument
            one("config", nargs="?")
            one("--whole", nargs="*", choices=("tasks", "permuted", "classes"))
            one("--absurd", action="store_true")
            flag("--memory", type=int, default=1000)
            flag("--epochs", type=int, default=1)
            flag("--repeats", type=int, default=3)
        case "guard":
            flag("--source", default="mnist")
            flag("--methods", nargs="+", default=["stable", "er"])
            flag("--seeds", type=int, nargs="+", default=[0, 1, 2])
            flag("--max-drop", type=float, default=0.05)
            flag("--rows", type=int, default=640, help="of each class, to train on")
            flag("--probe-rows", type=int, default=100, help="of each class")
        case "heads":
            flag("sources", nargs="*", help="of sentences or tables")
            flag("--photographs", nargs="+", default=[])
            flag("--seeds", type=int, nargs="+", default=[0])
        case "learner":
            flag("table", help="a source of over 3,000 rows of numbers")
            flag("--peers", metavar="PYTHON")
            flag("--encoder")
        case "kills":
            flag("--kills", type=int, default=20)
            flag("--seed", type=int, default=0)
            flag("flags", nargs="*", help="of `jaxcl run`, after --")
        case "monitor":
            for size, default in {
                "steps": 10**6,
                "rows": 5000,
                "classes": 100,
                "tasks": 20,
            }.items():
                flag(f"--{size}", type=int, default=default)
            flag("--predictions", choices=("labels", "names", "logits"), default="labels")
        case "report":
            flag("folder", type=Path, help="filled, unless it exists")
            sizes = {"methods": 10, "seeds": 10, "steps": 20_000, "tasks": 20, "classes": 100}
            for size, default in sizes.items():
                flag(f"--{size}", type=int, default=default)
            flag("--rates", type=float, nargs="*", default=[], help="to sweep over")


def parse(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    """Parse a benchmark's name and options. Its docstring is read as text, to spare JAX."""
    listing = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    benchmarks = listing.add_subparsers(metavar="NAME", required=True)
    for name in NAMES:
        source = Path(__file__).with_name(f"{name}.py").read_text("utf-8")
        text = ast.get_docstring(ast.parse(source)) or ""
        parser = benchmarks.add_parser(name, help=text.partition("\n")[0], description=text)
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        _add_options(name, parser)
    if not arguments or arguments[0] not in NAMES:
        listing.parse_args(arguments[:1])  # Exits with the help, or with an error.
    name, *rest = arguments
    parser = benchmarks.choices[name]
    if name in ("start", "sweep"):  # All their options are those of `jaxcl run`.
        return name, argparse.Namespace(flags=parser.parse_known_args(rest)[1])
    return name, parser.parse_intermixed_args(rest) if name == "data" else parser.parse_args(rest)


if __name__ == "__main__":
    name, options = parse(sys.argv[1:])
    sys.exit(importlib.import_module(f"tools.benchmark.{name}").run(**vars(options)))
