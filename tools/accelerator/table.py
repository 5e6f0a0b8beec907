"""The distillation paper's table, evaluated after every step, and the survey's `steady`."""

import functools
import signal
import sys

import jaxcl
from jaxcl.data import sources
from jaxcl.data.settings import Reading
from tools.accelerator import stand_ins
from tools.accelerator.pieces import Piece, Result, Site, provenance
from tools.results.markdown import published
from tools.results.tables import TABLES

_ROWS = TABLES["distillation"].rows
_NEEDED_MOST_FIRST = "mini_imagenet", "cifar10", "cifar100"  # A CPU takes hours a run on the first.
_SURVEY = "cifar100_survey"
_SMALL = {"stream.epochs": 1, "stream.batch_size": 16, "model.width": 8, "memory.size": 20}


def pieces(site: Site) -> dict[str, Piece]:
    """List the table's pieces, with one seed of every cell before the other five."""
    data, seeds = (["cifar10"], [1]) if site.small else (_NEEDED_MOST_FIRST, [1, 6])
    configs = [config for name in data for config in (name, f"{name}:online")]
    configs += [] if site.small else [_SURVEY]
    return {
        f"table-{count}-{config.replace(':', '-')}": functools.partial(_cells, config, count)
        for count in seeds
        for config in configs
    }


def _cells(config: str, seeds: int, site: Site) -> Result:
    rows = [row for row in _ROWS if row.experiment == config]
    methods = ["steady"] if config == _SURVEY else [row.method for row in rows]
    flags = [f"--config={config}", f"--seeds=0-{seeds - 1}", f"--methods={','.join(methods)}"]
    if site.small:
        changes = _SMALL | {"data.source": stand_ins.images(site, classes=10, train=36, test=5)}
        flags += [f"--config.{key}={value}" for key, value in changes.items()]
    else:
        try:
            data = Reading(**vars(jaxcl.load_config(config).data))
            sources.locate(data, site.data_dir, shown=False)
        except jaxcl.InputError as error:
            return {"status": "skipped", "cause": [str(error)]}
    workdir = site.work(config.replace(":", "-"))
    status = site.start(workdir, *flags).wait()
    stopped = 128 + signal.SIGTERM
    if status not in (0, 3, stopped) or not (workdir / "provenance.json").exists():
        sys.exit(1)
    kept = "method", "seed", "status", "acc", "min_acc", "wc_acc", "aaa", "plasticity"
    return {
        "status": "saved" if status == stopped else "done",
        "config": config,
        "runs": [{key: run[key] for key in kept} for run in jaxcl.load(workdir).rows],
        "published": {}
        if site.small
        else {row.method: list(published(row).values()) for row in rows},
    } | provenance(workdir)
