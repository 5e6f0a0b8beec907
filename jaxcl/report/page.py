"""Render report.html: one file, with Plotly, every picture and the commands of the runs inside."""

import base64
import functools
import importlib.resources
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from jaxcl.report import curves
from jaxcl.report.comparison import Comparison
from jaxcl.report.curves import Band
from jaxcl.report.formats import ABSENT, ReportTable
from jaxcl.report.plot_data import PlotData, PlotLine
from jaxcl.report.tables import summary
from jaxcl.results.results import Results
from jaxcl.results.settings import field_of
from jaxcl.storage import description
from jaxcl.storage.description import Description, differences, overrides_in

_ALL_POINTS = 120_000  # At 16 bytes each. Plotly is 5 MB, and the page is to stay under 10.
_PICTURE_BYTES = 1_500_000
_MOST_TASKS = 20
_MOST_OPEN = 60  # Rows. A longer table starts folded, so that it buries nothing.
_BASE = "digits"  # The experiment that a derived command overrides.


def render(
    loaded: Sequence[Results],
    plot: PlotData | None,
    tables: Mapping[str, ReportTable],
    pictures: Mapping[str, bytes],
) -> str:
    """Fill page.html. `pictures` are PNG files by the figure's name."""
    if plot:
        comparison = plot.comparison
        if not comparison.has_choices and len(comparison.series) > _MOST_OPEN:
            tables = {"best": summary(comparison, plot.shown), **tables}
        tables = {name: _narrowed(table, comparison) for name, table in tables.items()}
    loader = jinja2.PackageLoader("jaxcl.report", ".")
    jinja = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    plotly = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    return jinja.get_template("page.html").render(
        loaded=loaded,
        tables=tables,
        most_open=_MOST_OPEN,
        plot=plot,
        chart=_chart(plot) if plot and plot.lines else None,
        pictures=dict(_within_budget(pictures)),
        commands=commands,
        as_json=functools.partial(json.dumps, indent=1, ensure_ascii=False),
        plotly=plotly.read_text("utf-8"),
    )


def _narrowed(table: ReportTable, comparison: Comparison) -> ReportTable:
    """Put all the settings in one column, which can wrap where a column for each cannot."""
    paths = [key for key in table.columns if key in comparison.fields]
    if not paths:
        return table
    rows = []
    for row in table.rows:
        words = comparison.in_words(row, [path for path in paths if row[path] is not ABSENT])
        rows.append(row | {"setting": ", ".join(words)})
    others = {key: title for key, title in table.columns.items() if key not in paths}
    return table._replace(columns={"method": "method", "setting": "setting"} | others, rows=rows)


def _chart(plot: PlotData) -> dict[str, Any]:
    """Gather the data of page.js."""
    views: dict[str, dict[int, Band]] = {}
    for i, line in enumerate(plot.lines):
        for name, curve in _views(plot, line).items():
            if curve:
                views.setdefault(name, {})[i] = curve
    points = max(60, _ALL_POINTS // sum(map(len, views.values())))

    def pack(curve: Band) -> list[str]:
        time, mean, deviation = curves.thin(plot.within_span(curve), points)
        arrays = (np.asarray(array, "<f4") for array in (plot.x(time), mean, deviation))
        return [base64.b64encode(array.tobytes()).decode() for array in arrays]

    return {
        "lines": [{"label": line.label, **line.pen._asdict()} for line in plot.lines],
        "views": [
            {"name": name, "curves": {i: pack(curve) for i, curve in by_line.items()}}
            for name, by_line in views.items()
        ],
        "time": plot.time_title,
        "switches": plot.x(np.array(plot.span[1:])).tolist(),
    }


def _views(plot: PlotData, line: PlotLine) -> dict[str, Band | None]:
    scalars = {name: line.scalar(name) for name in line.scalar_names}
    if plot.measure.name:
        on = {plot.measure.title(f"on {name}"): line.domain(name) for name in plot.domain_names}
        return {**on, **{f"training {name}": curve for name, curve in scalars.items()}}
    tasks = np.linspace(0, plot.span[-1], _MOST_TASKS).round().astype(int)
    return {
        plot.followed_title: plot.followed(line),
        "WC-ACC, %": line.worst_case,
        "average accuracy, %": line.average,
        "accuracy on the current task, %": line.current,
        **scalars,
        **{f"accuracy on task {task}, %": line.task(task) for task in tasks},
    }


def _within_budget(pictures: Mapping[str, bytes]) -> Iterator[tuple[str, str]]:
    """Encode the pictures that fit. The page only names the others."""
    room = _PICTURE_BYTES
    for name, content in pictures.items():
        included = content if len(content) <= room else b""
        room -= len(included)
        yield name, base64.b64encode(included).decode()


def commands(results: Results) -> list[str]:
    """List the commands that make a directory's runs: as typed, or else as its config implies."""
    config = results.config
    if description.is_monitored(config):
        return ["# jaxcl.Monitor recorded these runs. Only their own training loop can make them."]
    typed = [entry.get("arguments") for entry in results._provenance.get("commands", [])]
    if typed and all(typed):
        return list(dict.fromkeys(shlex.join(["jaxcl", *arguments]) for arguments in typed))
    fields, lacking = _changed_fields(config)
    swept: dict[str, list[str]] = {}
    for axis in config["sweep"]:
        for path, values in axis["values"].items():
            words = list(map(_typed, values))
            if len(axis["values"]) > 1 or axis["methods"] or any("," in word for word in words):
                lacking.append(f"the sweep of {path}")
            else:
                swept[path] = list(dict.fromkeys(swept.get(path, []) + words))
    if config["own_data"]:
        lacking.append("your data, unless data.source is its path")
    flags = [f"--config.{path}={_typed(value)}" for path, value in fields.items()]
    flags += [f"--{key}={_typed(config[key])}" for key in ("methods", "seeds")]
    flags += [f"--sweep={path}={_typed(words)}" for path, words in swept.items()]
    flags += {f"--select={choice['metric']}" for choice in config["selected"].values()}
    command = shlex.join(["jaxcl", "run", "--config", _BASE, *flags])
    note = f"# It lacks what no flag can say: {', '.join(dict.fromkeys(lacking))}."
    return [note, command] if lacking else [command]


def _changed_fields(config: Description) -> tuple[dict[str, Any], list[str]]:
    """Find the fields that differ from the base's: values by path, and the paths of any code."""
    # These import JAX, which takes seconds that most reports can do without.
    from jaxcl.config.fields import as_dict
    from jaxcl.config.loading import load_config
    from jaxcl.methods.recipes import BUILT_IN

    base = as_dict(load_config(_BASE))
    shared = [key for key in description.identity(config) if key in base]
    ours, theirs = ({key: each[key] for key in shared} for each in (base, config))
    fields = {path: value for path, _, value in differences(ours, theirs)}
    code = list(config["source_fingerprints"])
    for name, recipe in config["recipes"].items():
        shipped = as_dict(BUILT_IN[name]()) if name in BUILT_IN else {}
        for path, value in overrides_in(recipe).items():
            if (path, value) not in overrides_in(shipped).items():
                fields[f"recipes.{name}.{path}"] = value
        parts = recipe | {"overrides": shipped.get("overrides")}
        changes = list(differences(shipped, parts, f"recipes.{name}"))
        if any(path.endswith(".kind") or dict in map(type, values) for path, *values in changes):
            code.append(f"recipes.{name}")
        else:
            fields |= {path: value for path, _, value in changes}
    code += [p for p, value in fields.items() if description.is_code(field_of(p), value)]
    return {path: value for path, value in fields.items() if path not in code}, code


def _typed(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    return ("/" if any(isinstance(item, list) for item in value) else ",").join(map(_typed, value))
