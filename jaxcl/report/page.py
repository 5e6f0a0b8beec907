"""Render report.html: one file, with Plotly and every picture inside."""

import base64
import importlib.resources
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from jaxcl.report import curves, drawing, reproducing
from jaxcl.report.cells import ABSENT, Table
from jaxcl.report.comparison import short
from jaxcl.report.curves import Band
from jaxcl.report.plot_data import Line, PlotData
from jaxcl.report.provenance import provenance
from jaxcl.report.tables import summary
from jaxcl.results.results import Results

_ALL_POINTS = 120_000  # At 16 bytes each. Plotly is 5 MB, and the page is to stay under 10.
_PICTURE_BYTES = 1_500_000
_MOST_TASKS = 20
_MOST_ROWS = 1000
_MOST_OPEN = 60  # Rows. A longer table starts folded, so that it buries nothing.


def render(
    loaded: Sequence[Results],
    plot: PlotData | None,
    tables: Mapping[str, Table],
    pictures: Mapping[str, bytes],
) -> str:
    """`pictures` are PNG files, by the figure's name."""
    assets, fields = (
        importlib.resources.files("jaxcl.report"),
        plot.comparison.fields if plot else [],
    )
    if plot and not plot.comparison.has_choices and len(plot.comparison.series) > _MOST_OPEN:
        tables = {"best": summary(plot.comparison, plot.comparison.shown), **tables}
    plotly = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.from_string((assets / "page.html").read_text("utf-8")).render(
        title=", ".join(results.workdir.name for results in loaded),
        tables={name: _narrowed(table, fields) for name, table in tables.items()},
        most_open=_MOST_OPEN,
        most_rows=_MOST_ROWS,
        caption=" ".join(plot.caption) if plot and plot.lines else "",
        chart=_chart(plot) if plot and plot.lines else None,
        pictures=dict(_within_budget(pictures)),
        directories=[
            {
                "path": results.workdir,
                "commands": "\n".join(reproducing.commands(results)),
                "config": _json(results.config),
                "provenance": _json(provenance(results)),
            }
            for results in loaded
        ],
        plotly=plotly.read_text("utf-8"),
        script=(assets / "page.js").read_text("utf-8"),
    )


def _narrowed(table: Table, fields: Sequence[str]) -> Table:
    """With one column for all the settings, which can wrap where a column for each cannot."""
    if not (paths := [key for key in table.columns if key in fields]):
        return table
    rows = [
        row | {"setting": ", ".join(f"{short(p)}={row[p]}" for p in paths if row[p] is not ABSENT)}
        for row in table.rows
    ]
    others = {key: title for key, title in table.columns.items() if key not in paths}
    return table._replace(columns={"method": "method", "setting": "setting"} | others, rows=rows)


def _chart(plot: PlotData) -> dict[str, Any]:
    views: dict[str, dict[int, Band]] = {}
    for i, line in enumerate(plot.lines):
        for name, curve in _views(plot, line):
            views.setdefault(name, {})[i] = curve
    points = max(60, _ALL_POINTS // sum(map(len, views.values())))

    def pack(curve: Band) -> list[str]:
        time, mean, deviation = curves.thin(plot.within_span(curve), points)
        return [_base64(np.asarray(a, "<f4").tobytes()) for a in (plot.x(time), mean, deviation)]

    switches = plot.x(np.arange(plot.limits[0] + 1, plot.limits[1]))
    return {
        "lines": [{"label": s.label, "colour": s.colour, "dash": s.dash} for s in plot.lines],
        "views": [
            {"name": name, "curves": {i: pack(curve) for i, curve in by_line.items()}}
            for name, by_line in views.items()
        ],
        "time": plot.time_title,
        "switches": switches.tolist(),
    }


def _views(plot: PlotData, line: Line) -> Iterator[tuple[str, Band]]:
    if (followed := plot.followed_accuracy(line)) is not None:
        yield f"accuracy on {plot.subject}, %", drawing.percent(followed)
    yield "WC-ACC, %", drawing.percent(line.worst_case)
    yield "average accuracy, %", drawing.percent(line.average)
    yield from ((name, line.scalar(name)) for name in line.scalar_names)
    for task in np.unique(np.linspace(0, plot.span[1], _MOST_TASKS).round().astype(int)):
        if task < line.tasks.mean.shape[1]:
            yield f"accuracy on task {task}, %", drawing.percent(line.tasks.column(task))


def _within_budget(pictures: Mapping[str, bytes]) -> Iterator[tuple[str, str | None]]:
    room = _PICTURE_BYTES
    for name, content in pictures.items():
        fits = len(content) <= room
        room -= len(content) if fits else 0
        yield name, _base64(content) if fits else None


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _json(content: Any) -> str:
    return json.dumps(content, indent=1, ensure_ascii=False)
