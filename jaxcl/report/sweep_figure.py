"""The figure of metrics against each swept hyperparameter."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcl.report import drawing, style
from jaxcl.report.comparison import DIRECTORY, Comparison, Series
from jaxcl.report.plot_data import PlotData
from jaxcl.report.tables import TITLES
from jaxcl.results.settings import field_of, plain

_MOST_TICKS = 7


def sweep(plot: PlotData, metrics: Sequence[str]) -> Figure | None:
    comparison = plot.comparison
    swept = comparison.at_stage("sweep")
    found = {axis: lines for axis in _axes(comparison) if (lines := _slices(swept, axis))}
    if not found:
        return None
    firsts = {line[0].name: line[0] for slices in found.values() for line in slices}
    colours = [plot.colours[series.method] for series in firsts.values()]
    looks = dict(zip(firsts, zip(colours, style.dashes(colours), strict=True), strict=True))
    figure, axes = drawing.sheet(len(found), len(metrics), 2.2)
    for row, (axis, slices) in zip(axes, found.items(), strict=True):
        path, name = axis[0], ", with ".join(each.removeprefix("recipes.") for each in axis)
        for ax, metric in zip(row, metrics, strict=True):
            place = _scale(ax, [series.setting[path] for line in slices for series in line])
            for line in slices:
                line = sorted(line, key=lambda series: place[str(series.setting[path])])
                x = [place[str(series.setting[path])] for series in line]
                _draw(ax, x, line, metric, *looks[line[0].name])
            ax.set_xlabel(drawing.text(name, 40), fontsize=drawing.SMALL)
            drawing.title(ax, f"{TITLES[metric]}, %")
    drawing.legend(figure, [(name, *look) for name, look in looks.items()])
    caption = ["Mean ± deviation over seeds."]
    drawn = [series for slices in found.values() for line in slices for series in line]
    if any(series.is_chosen for series in drawn):
        caption = ["Mean ± deviation over the tuning's seeds. A ring marks what was selected."]
    if len(_axes(comparison)) > 1:
        selected = "selected setting, or else its " if comparison.has_choices else ""
        caption.append(f"Other fields as in a method's {selected}best setting by val_acc.")
    if any(len(series.done) < len(series.runs) for series in drawn):
        caption.append("A hollow point leaves out diverged or unfinished runs.")
    if any(series.at_chance for series in drawn):
        caption.append("A cross has runs that ended at chance.")
    drawing.name_axes(figure, "", "", caption)
    return figure


def _axes(comparison: Comparison) -> list[tuple[str, ...]]:
    """List the fields that vary, with those of a joint axis together.

    A method's own value of a field that varies for others too shares their axis.
    """

    def shared(path: str) -> str:
        return field_of(path) if field_of(path) in comparison.fields else path

    swept = [tuple(axis["values"]) for each in comparison.loaded for axis in each.config["sweep"]]
    others = [(path,) for path in comparison.fields if path not in sum(swept, (DIRECTORY,))]
    return list(dict.fromkeys(tuple(map(shared, axis)) for axis in [*swept, *others]))


def _slices(swept: Sequence[Series], axis: Sequence[str]) -> list[list[Series]]:
    """For each method and model, find the series that differ from its best in `axis` alone."""
    fields = set(map(field_of, axis))
    found: dict[str, dict[str, list[Series]]] = {}
    for series in (series for series in swept if axis[0] in series.setting):
        rest = str({p: value for p, value in plain(series.setting).items() if p not in fields})
        found.setdefault(series.name, {}).setdefault(rest, []).append(series)
    lines = ([line for line in by_rest.values() if len(line) > 1] for by_rest in found.values())
    best = [max(each, key=_rank) for each in lines if each]
    return [line for line in best if any(series.done for series in line)]


def _rank(line: Sequence[Series]) -> tuple[bool, float]:
    return max((series.is_chosen, series.score) for series in line)


def _scale(ax: Axes, values: Sequence[Any]) -> dict[str, float]:
    """Set the ticks, and return each value's position."""
    if all(isinstance(v, numbers.Real) and not isinstance(v, bool) for v in values):
        values = sorted(set(values))
        place = {str(value): float(value) for value in values}
        ax.set_xscale("log" if values[0] > 0 and values[-1] >= 8 * values[0] else "linear")
        ticks = {f"{value:g}": float(value) for value in values}
    else:
        place = {name: float(i) for i, name in enumerate(dict.fromkeys(map(str, values)))}
        ticks = {drawing.text(name[-24:], 12): x for name, x in place.items()}
    labels = list(ticks)[:: -(-len(ticks) // _MOST_TICKS)]
    crowded = sum(map(len, labels)) > 20
    tilt: dict[str, Any] = {"rotation": 45, "ha": "right"} if crowded else {}
    ax.set_xticks([ticks[label] for label in labels], labels, **tilt)
    ax.set_xticks([], minor=True)
    return place


def _draw(
    ax: Axes, x: Sequence[float], line: Sequence[Series], metric: str, colour: str, dash: str
) -> None:
    mean, std = 100 * np.array([series.estimate(metric) for series in line]).T
    ax.errorbar(x, mean, np.nan_to_num(std), color=colour, ls=style.DASHES[dash], linewidth=1.1)
    faces = [colour if len(series.done) == len(series.runs) else "white" for series in line]
    ax.scatter(x, mean, 14, faces, edgecolors=colour, zorder=3)
    chosen = [series.is_chosen for series in line]
    ax.scatter(np.compress(chosen, x), mean[chosen], 70, "none", edgecolors=colour, zorder=3)
    failed = [bool(series.at_chance) for series in line]
    ax.scatter(np.compress(failed, x), mean[failed], 40, colour, marker="x", zorder=3)
