"""The distillation paper's table in the device's own precision, evaluated after every step."""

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
_CHEAPEST_FIRST = "cifar10", "cifar100", "mini_imagenet"
_SMALL = {"stream.epochs": 1, "stream.batch_size": 16, "model.width": 8, "memory.size": 20}


def pieces(site: Site) -> dict[str, Piece]:
    """List the table's pieces, with one seed of every cell before the other five."""
    data, seeds = (_CHEAPEST_FIRST[:1], [1]) if site.small else (_CHEAPEST_FIRST, [1, 6])
    return {
        f"table-{count}-{config.replace(':', '-')}": functools.partial(_cells, config, count)
        for count in seeds
        for name in data
        for config in (name, f"{name}:online")
    }


def _cells(config: str, seeds: int, site: Site) -> Result:
    rows = [row for row in _ROWS if row.experiment == config]
    flags = [f"--config={config}{',' if ':' in config else ':'}native", f"--seeds=0-{seeds - 1}"]
    flags.append(f"--methods={','.join(row.method for row in rows)}")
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
