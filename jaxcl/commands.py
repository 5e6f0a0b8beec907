"""What each subcommand does with its parsed arguments. Each returns an exit status."""

from argparse import Namespace

from jaxcl import dry_run, runner
from jaxcl.config.loading import load_config
from jaxcl.experiment import Experiment
from jaxcl.results import load
from jaxcl.table import summary
from jaxcl.workdir import Workdir

DIVERGED = 3


def run(args: Namespace, overrides: dict[str, str]) -> int:
    chosen = {key: vars(args)[key] for key in ("seeds", "methods") if vars(args)[key] is not None}
    config = load_config(args.config, overrides | chosen)
    if args.dry_run:
        experiment = Experiment.prepare(config, args.data_dir)
        workdir = Workdir(args.workdir or experiment.default_workdir())
        workdir.check(experiment.description(), runner.methods_to_redo(experiment, args.redo))
        print(dry_run.describe(experiment, workdir, runner.last_step(experiment, args.stop_after)))
        return 0
    results = runner.run(
        config, args.workdir, data_dir=args.data_dir, stop_after=args.stop_after, redo=args.redo
    )
    print(f"{summary(results)}\nResults: {results.workdir}")
    asked = [r for r in results.rows if r["method"] in config.methods and r["seed"] in config.seeds]
    return DIVERGED if any(row["status"] == "diverged" for row in asked) else 0


def report(args: Namespace) -> int:
    loaded = [load(directory) for directory in args.directories]
    print("\n\n".join(f"{results.workdir}\n{summary(results)}" for results in loaded))
    return 0
