"""`jaxcl run`, `reproduce` and `export`. Each takes parsed arguments and returns an exit status."""

import dataclasses
import json
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import jax

from jaxcl.cli import dry_run, reproduce
from jaxcl.config import axes
from jaxcl.config.checks import validate
from jaxcl.config.loading import load_config
from jaxcl.config.schema import Config
from jaxcl.errors import InputError
from jaxcl.report.report import summary
from jaxcl.runner.execution import Execution
from jaxcl.runner.hosts import connect
from jaxcl.runner.job import Job, parse_part
from jaxcl.serving import exporting, onnx_export
from jaxcl.serving.finished import FinishedRun
from jaxcl.serving.predictor import Manner
from jaxcl.utils import runtime

DIVERGED = 3
NOT_REPRODUCED = 4


def run(args: Namespace, overrides: dict[str, str], arguments: Sequence[str]) -> int:
    if args.platform == "cpu":
        keep_to_the_cpu()
    if not args.distributed and (args.coordinator or args.process):
        raise InputError("--coordinator and --process need --distributed.")
    if args.coordinator and not re.fullmatch(r".+:[0-9]{1,5}", args.coordinator):
        raise InputError(f"--coordinator cannot be {args.coordinator!r}: write HOST:PORT.")
    process = None if args.process is None else parse_part("--process", args.process)
    distributed = args.distributed and not args.dry_run
    # The runtime must start before anything touches a device, as an experiment file may.
    with connect(distributed, args.coordinator, process) as hosts, runtime.training():
        if args.platform:
            _require_platform(args.platform)
        config = _config(args, overrides)
        job = Job.from_options(dict(vars(args), config=config, arguments=arguments, shown=True))
        known = reproduce.targets(args.config, job.sweep) if args.command == "reproduce" else []
        if args.dry_run:
            print(dry_run.describe(job, process or (0, 1)))
            if known:
                print(f"\n{reproduce.as_text(reproduce.verdicts(known, None))}")
            return 0
        execution = Execution(job, hosts)
        results = execution.complete(args.report)
    verdicts = reproduce.verdicts(known, results)
    if hosts.index == 0:
        print(f"{summary(results)}\nResults: {results.workdir}")
        if known:
            print(f"\n{reproduce.as_text(verdicts)}")
    diverged = {record.id for record in results._records if record.status == "diverged"}
    if any(run.id in diverged for run in execution.runs):
        return DIVERGED
    return NOT_REPRODUCED if known and reproduce.missed(verdicts) else 0


def export(args: Namespace) -> int:
    keep_to_the_cpu()
    code = load_config(args.config) if args.config else None
    remedy = "Name its experiment file, and any variant, with --config."
    with jax.enable_x64(False):
        chosen = args.directory, args.method, args.seed, dict(map(_pair, args.where))
        run = FinishedRun.open(*chosen, code, remedy, trains=False, data_dir=args.data_dir)
        trained, model = run.trained(args.model)
    record = run.record
    origin = {"method": record.method, "seed": record.seed, "model": model}
    origin |= {"step": len(record.loss), **record.id.changes}
    manner = Manner(run.columns, run.reader)
    if args.format == "onnx":
        place = onnx_export.export(trained, run.class_names, args.out, manner)
    else:
        place = exporting.export(trained, run.class_names, args.out, origin, manner)
    print(f"Exported the {model} of {record.method}, seed {record.seed}, to {place}")
    return 0


def keep_to_the_cpu() -> None:
    """Call before JAX's first use. On one worker of a pod, starting the TPU would wait for all."""
    jax.config.update("jax_platforms", "cpu")


def _require_platform(platform: str) -> None:
    """Refuse any other. JAX itself falls back to the CPU, as where another process has the TPU."""
    if jax.default_backend() == platform:
        return
    try:
        jax.devices(platform)
        cause = f"JAX has chosen the {jax.default_backend()}. Set JAX_PLATFORMS"
    except RuntimeError as error:
        extra = "jaxcl[tpu]" if platform == "tpu" else "jaxcl[cuda12] or jaxcl[cuda13]"
        cause = f"JAX has no such device ({error}). Install {extra}, and check that it is free"
    raise InputError(f"--platform is {platform}, but {cause}.")


def _pair(flag: str) -> tuple[str, Any]:
    path, equals, text = flag.partition("=")
    if not equals:
        raise InputError(f"--where cannot be {flag!r}: write FIELD=VALUE, as in memory.size=500.")
    in_json = {"none": "null", "true": "true", "false": "false"}
    try:
        return path, json.loads(in_json.get(text.lower(), text))
    except ValueError:
        return path, text


def _config(args: Namespace, overrides: dict[str, str]) -> Config:
    swept = axes.parse(args.sweep)
    chosen = {key: vars(args)[key] for key in ("seeds", "methods") if vars(args)[key] is not None}
    config = load_config(args.config, overrides | chosen)
    if not swept:
        return config
    for path in (path for axis in swept for path in axis.values):
        method = axes.owner(path)
        if method not in (None, *config.methods):
            raise InputError(
                f"--sweep {path} would do nothing: {method} is not among the methods to run, "
                f"{', '.join(config.methods)}."
            )
    return validate(dataclasses.replace(config, sweep=(*config.sweep, *swept)))
