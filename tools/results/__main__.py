"""Train a table of docs/results.md, and print it in Markdown beside any published values.

    python -m tools.results runs/results distillation      # a paper's table, for an accelerator
    python -m tools.results runs/results digits            # minutes on two cores
    python -m tools.results runs/results                   # no training: all tables as they stand

Repeat a command to resume it.
"""

import argparse
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import jaxcl
from tools.results.markdown import RATE, ended, lines, workdir
from tools.results.tables import TABLES, Table

FACTORS = 0.25, 0.5, 1, 2  # Of the experiment's rate.
_THE_TABLES_OWN = {"--config", "--methods", "--select", "--sweep", "--workdir"}


def run(config: str, directory: Path, methods: list[str], *flags: str) -> None:
    chosen = f"--config={config}", f"--workdir={directory}", f"--methods={','.join(methods)}"
    command = [sys.executable, "-m", "jaxcl.main", *chosen, "--no-report", *flags]
    status = subprocess.call(command, stdout=sys.stderr)
    if status not in (0, 3):  # A run that diverged is in the table.
        sys.exit(status)


def best_rate(trials: list[dict[str, Any]], method: str) -> float:
    """By the probe's final accuracy, which counts as 0 for a run that diverged."""
    scores = defaultdict(list)
    for trial in (trial for trial in trials if trial["method"] == method):
        scores[trial[RATE]].append(trial["val_acc"] if trial["status"] == "done" else 0)
    return max(sorted(scores), key=lambda rate: float(np.mean(scores[rate])))


def train(folder: Path, table: Table, config: str, flags: list[str]) -> None:
    methods = list(dict.fromkeys(row.method for row in table.rows if row.config == config))
    directory = workdir(folder, config)
    if table.tuning_seeds is None:
        return run(config, directory, methods, *table.flags, *flags)
    tuned, tuning = jaxcl.load_config(config, {"seeds": table.tuning_seeds}), folder / "tuning"
    usual = tuned.optimizer.learning_rate
    grid = f"--sweep={RATE}={','.join(f'{usual * factor:g}' for factor in FACTORS)}"
    cheaply = "--config.evaluation.every=0", "--config.evaluation.test_every=0"
    seeds = f"--seeds={table.tuning_seeds}"
    run(config, workdir(tuning, config), methods, *flags, grid, seeds, *cheaply)
    trials = ended(workdir(tuning, config))
    if len(trials) < len(methods) * len(FACTORS) * len(tuned.seeds):
        return print(f"No rates are chosen until all trials of {config} end.", file=sys.stderr)
    rates = {method: best_rate(trials, method) for method in methods}
    for rate in sorted(set(rates.values())):
        at_this_rate = [method for method in methods if rates[method] == rate]
        run(config, directory, at_this_rate, f"--sweep={RATE}={rate:g}", *table.flags, *flags)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other flags, such as --data-dir=DIR and --seeds=0, go to `jaxcl run`.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, help="has a work directory for each experiment")
    parser.add_argument("table", nargs="?", choices=TABLES, help="the one to train")
    parser.add_argument("--only", metavar="EXPERIMENT", help="train these of its rows alone")
    args, flags = parser.parse_known_args(arguments)
    if args.table is None and (args.only or flags):
        parser.error("flags are for training: name a table right after the folder")
    if args.table is None and not args.folder.is_dir():
        parser.error(f"there is no folder {args.folder}. To train, name a table after the folder")
    if fixed := _THE_TABLES_OWN & {flag.partition("=")[0] for flag in flags}:
        parser.error(f"the table decides {', '.join(sorted(fixed))}")
    if args.table:
        configs = list(dict.fromkeys(row.config for row in TABLES[args.table].rows))
        if args.only not in (None, *configs):
            parser.error(f"--only takes one of {' '.join(configs)}")
        for config in [args.only] if args.only else configs:
            train(args.folder, TABLES[args.table], config, flags)
    try:
        for name in [args.table] if args.table else TABLES:
            print(f"{name}\n", *lines(args.folder, TABLES[name]), "", sep="\n")
    except jaxcl.InputError as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
