"""Parse the command line and run its command. `python -m jaxcl.main` may leave out `run`."""

import argparse
import gc
import inspect
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from jaxcl.errors import InputError
from jaxcl.utils import machine, paths

BAD_INPUT = 2

_RUN_EPILOG = """\
--config.SECTION.FIELD=VALUE overrides one field; --dry-run lists them all.

example:
  jaxcl run --config digits:online --methods er,er_mt_ed --seeds 0-5 --config.memory.size=50

exit status: 0 done or stopped as asked, 2 bad input, 3 some run diverged, 128 + n after signal n"""

_REPRODUCE_EPILOG = """\
It trains as `jaxcl run` does, and then says whether each figure of the experiment's paper and of
jaxcl's manual came out within its spread. --dry-run lists those figures.

example:
  jaxcl reproduce --config digits --methods er

exit status: as `jaxcl run`, and 4 if a figure is outside its spread or none could be compared"""

_DATA_DIR = "default: $JAXCL_DATA_DIR, else your cache folder"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxcl", description="Continual learning, evaluated per step.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, epilog in [
        ("run", "train and evaluate an experiment", _RUN_EPILOG),
        ("reproduce", "the same, and compare with the published figures", _REPRODUCE_EPILOG),
    ]:
        command = commands.add_parser(
            name,
            help=summary,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An abbreviation would stop working when a flag is added.
        )
        _add_run_flags(command)
    report_help = "tables, figures and a page from work directories"
    _add_report_flags(commands.add_parser("report", help=report_help, allow_abbrev=False))
    _add_export_flags(commands.add_parser("export", help="write a run's model", allow_abbrev=False))
    _add_data_actions(commands.add_parser("data", help="list, download and inspect data sets"))
    return parser


def _add_run_flags(run: argparse.ArgumentParser) -> None:
    flag = run.add_argument
    flag(
        "--config",
        required=True,
        metavar="FILE[:VARIANT]",
        help=f"a Python file with get_config(), or one of {', '.join(paths.shipped())}; variants "
        "such as online, single_pass and small combine with commas",
    )
    flag("--methods", metavar="A,B", help="run these in place of the experiment's list")
    flag("--seeds", metavar="0-5", help="an inclusive range, or a list with commas")
    flag(
        "--sweep",
        metavar="FIELD=A,B",
        action="append",
        default=[],
        help="an axis of the grid, such as optimizer.learning_rate=0.01,0.1; repeatable",
    )
    flag("--select", metavar="METRIC", help="rerun each method's best setting on fresh seeds")
    flag(
        "--redo",
        metavar="A,B",
        action="append",
        default=[],
        help="set these methods' runs aside; run them again",
    )
    flag("--accept-edits", action="store_true", help="go on after a harmless edit of your own code")
    flag("--workdir", metavar="DIR", help="a folder or a bucket; by default one under runs/")
    flag("--data-dir", metavar="DIR", help=_DATA_DIR)
    flag("--platform", choices=("cpu", "gpu", "tpu"), help="refuse to run on any other device")
    flag("--stop-after", metavar="N", type=int, help="stop once every run has made N steps in all")
    flag("--dry-run", action="store_true", help="print the config and the plan; train nothing")
    flag("--no-report", dest="report", action="store_false", help="write no page or figures")
    flag("--tensorboard", metavar="DIR", help="write live scalars there")
    flag = run.add_argument_group("several processes, and large sweeps").add_argument
    flag("--shard", metavar="I/N", help="do the I-th of N parts of the runs, counting from 0")
    flag("--distributed", action="store_true", help="share the runs through jax.distributed")
    flag("--coordinator", metavar="HOST:PORT", help="process 0's address, where JAX cannot find it")
    flag("--process", metavar="I/N", help="this process's number, where JAX cannot find it")
    flag(
        "--device-memory", metavar="GB", type=float, help="for a wave; default: 80%% of a device's"
    )
    flag("--runs-per-device", metavar="N", type=int, help="vectorise up to N runs on each device")


def _add_report_flags(report: argparse.ArgumentParser) -> None:
    flag = report.add_argument
    flag("directories", nargs="+", metavar="DIR", help="work directories, finished or not")
    flag("--out", metavar="FOLDER", help="default: DIR itself, or ./report for several")
    flag("--baseline", metavar="METHOD", help="to pair the others with; default: er, or the first")
    flag("--task", metavar="N", type=int, help="the task to follow, from 0")
    flag("--classes", metavar="A,B", help="names or numbers of classes to follow in its place")
    flag("--span", metavar="FIRST-LAST", type=_span, help="show only the steps of these tasks")
    flag("--metrics", metavar="A,B", help="to draw against swept fields; default: acc,wc_acc")
    flag("--tolerance", metavar="X", type=float, help="harm to a score that is safe; default: 1%%")
    flag("--no-files", action="store_true", help="only print the tables")
    flag = report.add_argument_group("for a paper").add_argument
    flag("--methods", metavar="A,B", help="only these, in this order")
    flag(
        "--name",
        metavar="METHOD=TEXT",
        action="append",
        default=[],
        help="what to call a method, or a DIR that stands side by side; repeatable",
    )
    flag("--columns", metavar="A,B", help="the tables' metrics, in this order")
    flag("--bold", action="store_true", help="set each metric's best mean in bold")
    flag("--side-by-side", action="store_true", help="one table, with columns for each DIR")
    flag("--overlay", action="store_true", help="draw all methods on one pair of axes")
    flag("--no-caption", dest="caption", action="store_false", help="figures without a caption")
    flag("--no-settings", dest="settings", action="store_false", help="name no needless setting")


def _span(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"write tasks as in 16-50, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _report(args: argparse.Namespace) -> int:
    from jaxcl.report.report import Report

    options = {k: v for k, v in vars(args).items() if k in inspect.signature(Report).parameters}
    names = {key: text for key, _, text in (given.partition("=") for given in args.name)}
    report = Report(*args.directories, names=names, **options)
    print(report, flush=True)
    if not args.no_files:
        only, *others = args.directories
        folder = args.out or ("report" if others or args.side_by_side else only)
        print(f"Report: {report.write(folder)}")
    return 0


def _add_export_flags(export: argparse.ArgumentParser) -> None:
    export.description = "Flags that are not needed to leave exactly one run may be left out."
    flag = export.add_argument
    flag("directory", metavar="DIR", help="a work directory")
    flag("--out", required=True, metavar="FOLDER", help="gets model.safetensors and model.jax")
    flag("--format", choices=("jax", "onnx"), default="jax", help="onnx writes model.onnx instead")
    flag("--method", metavar="NAME")
    flag("--seed", metavar="N", type=int)
    flag(
        "--where", metavar="FIELD=VALUE", action="append", default=[], help="in a sweep; repeatable"
    )
    flag("--model", choices=("student", "ema"), help="default: the first that the run evaluated")
    flag("--config", metavar="FILE[:VARIANT]", help="if the method or the network is your own")
    flag("--data-dir", metavar="DIR", help="where model.weights may lie; " + _DATA_DIR)


def _add_data_actions(data: argparse.ArgumentParser) -> None:
    data.add_argument("--data-dir", metavar="DIR", help=_DATA_DIR)
    actions = data.add_subparsers(dest="action")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=summary, allow_abbrev=False)
        parser.add_argument("--data-dir", metavar="DIR", default=argparse.SUPPRESS, help=_DATA_DIR)
        return parser

    action("list", "the benchmarks, and which of them are here")
    download = action("download", "fetch and decode now what a run would on first use")
    download.add_argument("sources", nargs="+", metavar="SOURCE")
    flag = action("inspect", "the shape, the counts per class and a contact sheet").add_argument
    flag("source", metavar="SOURCE", help="a name, tfds:NAME or a path, as data.source takes")
    flag("--sheet", metavar="FILE.png", help="draw examples of each class")
    flag("--image-size", metavar="N", type=int, help="as data.image_size")
    flag("--channels", choices=("first", "last"), help="as data.channels")
    flag("--layout", metavar="LEVELS", help="as data.layout, such as domain/class")
    flag("--label-column", metavar="NAME", help="as data.label_column: a name, or a number from 0")
    flag("--text-column", metavar="NAME", help="as data.text_column")
    flag("--exclude", metavar="A,B", help="as data.exclude: folders, files or columns")
    flag("--header", choices=("true", "false"), help="as data.header")
    flag("--decimal", choices=("point", "comma"), help="as data.decimal")
    flag("--encoding", metavar="NAME", help="as data.encoding")
    flag("--split", metavar="HOW", help="as data.split: random, names or COLUMN=VALUE")
    flag("--repeats", choices=("drop", "keep"), help="as data.repeats")
    flag("--trust", metavar="A,B", help="as data.trust: columns, masks or scales")


def take_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separate each `--config.a.b=VALUE` or `--config.a.b VALUE` from the other arguments."""
    others = []
    overrides = {}
    rest = iter(arguments)
    for argument in rest:
        if not argument.startswith("--config."):
            others.append(argument)
            continue
        flag, equals, value = argument.partition("=")
        value = value if equals else next(rest, "--")
        if not equals and value.startswith("--"):
            raise InputError(f"{flag} needs a value, as in {flag}=VALUE.")
        overrides[flag.removeprefix("--config.")] = value
    return others, overrides


def main(arguments: Sequence[str]) -> int:
    try:
        others, overrides = take_overrides(arguments)
        args = _parser().parse_args(others if others[:1] in (["run"], ["reproduce"]) else arguments)
        if args.command == "data":
            from jaxcl.cli import data

            return data.run(args)
        if args.command == "report":
            return _report(args)
        from jaxcl.cli import commands  # JAX takes seconds to import, and --help should not.

        if args.command == "export":
            return commands.export(args)
        return commands.run(args, overrides, arguments)
    except InputError as error:
        print(f"jaxcl: {error}", file=sys.stderr)
        return BAD_INPUT


def _exit_on_signal(number: int, _: object) -> NoReturn:
    # An exception could be swallowed by the import or the callback that it happens to land in.
    # Training holds signals back until it has saved, and every file is replaced atomically.
    if sys.stderr.isatty():
        os.write(2, b"\x1b[?25h\n")  # The bar may have hidden the cursor.
    os._exit(128 + number)


def command() -> NoReturn:
    """Change process-wide settings, which a library may not, and run `main`: the entry point."""
    for number in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every console has ±.
    warnings.formatwarning = lambda message, *_, **__: f"jaxcl: warning: {message}\n"
    if os.environ.get("MPLBACKEND", "").startswith("module://"):
        del os.environ["MPLBACKEND"]  # A notebook's, which this environment may not have.
    gc.set_threshold(machine.OBJECTS_A_COLLECTION)
    machine.enable_compilation_cache()
    machine.as_devices()
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # As in `jaxcl run --dry-run | head`.
        os._exit(128 + 13)
    sys.exit(status)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("--") and sys.argv[1] != "--help":
        sys.argv.insert(1, "run")
    command()
