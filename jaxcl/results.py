"""Reading a work directory, finished or not. Every metric is computed from the stored traces."""

import csv
import functools
import io
import math
import os
from pathlib import Path
from typing import Any

from jaxcl import metrics
from jaxcl.errors import InputError
from jaxcl.trace import Record, Trace
from jaxcl.workdir import Workdir

_COLUMNS = "method", "seed", "model", "status", *metrics.NAMES


class Results:
    """The runs of a work directory, as they were when `jaxcl.load` or `jaxcl.run` returned."""

    def __init__(self, workdir: Path, config: dict[str, Any], records: list[Record]):
        self.workdir = workdir
        self.config = config  # The content of config.json.
        self._records = records

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of `results.csv`: one per finished run and model. Undefined metrics are NaN."""
        rows = []
        for record in self._records:
            for model in record.models if record.status != "unfinished" else ():
                row = dict.fromkeys(_COLUMNS, math.nan) | {"method": record.method}
                row |= {"seed": record.seed, "model": model, "status": record.status}
                if record.status == "done":
                    row |= metrics.compute(record.trace(model))
                rows.append(row)
        return rows

    def trace(
        self, method: str | None = None, seed: int | None = None, model: str = "student"
    ) -> Trace:
        """The trace of one run. `method` or `seed` may be left out if that leaves only one."""
        found = [r for r in self._records if method in (None, r.method) and seed in (None, r.seed)]
        if len(found) != 1:
            seeds: dict[str, list[int]] = {}
            for record in self._records:
                seeds.setdefault(record.method, []).append(record.seed)
            raise InputError(
                f"{len(found)} runs in {self.workdir} have method={method!r} and seed={seed!r}. "
                f"Name one of its methods and seeds: {seeds}."
            )
        if model not in found[0].models:
            raise InputError(
                f"The model {model!r} was not evaluated, only {' and '.join(found[0].models)}. "
                'evaluation.ema=true adds "ema".'
            )
        return found[0].trace(model)

    def __repr__(self) -> str:
        return f"<jaxcl.Results: {len(self._records)} runs in {self.workdir}>"


def load(workdir: str | os.PathLike[str]) -> Results:
    """Read a work directory. Unfinished runs have traces, but no rows."""
    directory = Workdir(workdir)
    config = directory.description()
    records = [record for method in config["methods"] for record in directory.records(method)]
    return Results(directory.path, config, records)


def write_csv(results: Results) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for row in results.rows:
        writer.writerow("" if isinstance(v, float) and math.isnan(v) else v for v in row.values())
    Workdir(results.workdir).write("results.csv", text.getvalue().encode())
