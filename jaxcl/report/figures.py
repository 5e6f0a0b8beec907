"""The figures. Each function raises `InputError` if the runs have recorded nothing for it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from jaxcl.errors import InputError
from jaxcl.report import curves, drawing
from jaxcl.report.comparability import DIRECTORY, OLD_DOMAINS
from jaxcl.report.comparison import Comparison, Series
from jaxcl.report.curves import Band
from jaxcl.report.drawing import ROUND, SMALL
from jaxcl.report.formats import estimate
from jaxcl.report.plot_data import Pen, PlotData, PlotLine
from jaxcl.report.tables import TITLES
from jaxcl.results.settings import field_of, is_number, plain
from jaxcl.storage.trace import LOGIT_EDGES

_MOST_OVERLAID = 4  # More lines hide one another, as do two of one colour.
_HEAT_COLUMNS = 400  # Fewer than a panel has pixels, so that none is dropped.
_MOST_HISTOGRAMS = 4
_SWEPT_METRICS = "acc", "wc_acc"
_MOST_TICKS = 7
_MOST_PANELS = 12


def accuracy(plot: PlotData) -> Figure:
    _require_accuracy(plot)
    drawn = {line: curve for line in plot.lines if (curve := plot.followed(line))}
    _require(drawn, "an evaluation")
    figure = _compare(plot, drawn, functools.partial(drawing.over_time, plot))
    drawing.mark_time(plot, figure.axes)
    return drawing.labelled(figure, plot.time_title, plot.followed_title, drawing.caption(plot))


def current_task(plot: PlotData) -> Figure:
    drawn = {line: curve for line in plot.lines if np.isfinite((curve := line.current).mean).any()}
    _require(drawn, "an evaluation of a task that is being learnt")
    figure = _compare(plot, drawn, functools.partial(drawing.over_time, plot))
    drawing.mark_time(plot, figure.axes)
    y = plot.measure.title("on the current task")
    return drawing.labelled(figure, plot.time_title, y, drawing.caption(plot))


def score(plot: PlotData) -> Figure:
    _require(plot.domain_names, "the scores of a Monitor with a metric")
    drawn = {name: {line: line.domain(name) for line in plot.lines} for name in plot.domain_names}
    return _in_panels(plot, drawn, plot.measure.title(), plot.measure.lower_is_better)


def probe_loss(plot: PlotData) -> Figure:
    found = {line: curve for line in plot.lines if (curve := line.probe_loss)}
    _require(found, "evaluation.loss=true")
    drawn = {f"task {plot.task}": {line: own.column(plot.task) for line, own in found.items()}}
    return _in_panels(plot, drawn, "loss on the probe", peaks=True)


def scalars(plot: PlotData, names: Sequence[str] = ()) -> Figure:
    lines = [line for line in plot.lines if line.series.is_served]
    drawn = {
        name: {line: line.scalar(name) for line in lines if name in line.scalar_names}
        for name in names or plot.scalar_names[1:]
    }
    _require(drawn, "a part that logs something")
    return _in_panels(plot, drawn, "", peaks=True)


def _in_panels(
    plot: PlotData, drawn: dict[str, dict[PlotLine, Band]], y: str, peaks: bool
) -> Figure:
    """Draw each quantity's lines in a panel with a scale of its own."""
    shown = list(drawn)[:_MOST_PANELS]
    figure, axes = drawing.panels(shown, 2.2 if len(shown) == 1 else 1.6, sharey=False)
    for ax, name in zip(axes, shown, strict=True):
        for line, curve in drawn[name].items():
            drawing.over_time(plot, ax, curve, line.pen, peaks)
    drawing.mark_time(plot, axes)
    lines = dict.fromkeys(line for name in shown for line in drawn[name])
    drawing.legend(figure, [(line.label, line.pen) for line in lines])
    cut = [f"The first {len(shown)} of {len(drawn)}."] if len(drawn) > len(shown) else []
    caption = drawing.caption(plot, "peak" if peaks else "lowest")
    return drawing.labelled(figure, plot.time_title, y, caption + cut)


def switches(plot: PlotData) -> Figure:
    _require_accuracy(plot)
    drawn = {line: curve for line in plot.lines if (curve := plot.close_up(line))}
    _require(drawn, "a second task that has ended, with evaluations within it")
    figure = _compare(plot, drawn, drawing.draw)
    for ax in figure.axes:
        ax.axvline(0, color="0.7", linewidth=0.5, zorder=0.5)
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=ROUND))
    y = "accuracy on the old tasks, %"
    caption = [*plot.caption, "Each seed's switches are averaged."]
    return drawing.labelled(figure, "steps since a task switch", y, caption)


def _compare(plot: PlotData, drawn: dict[PlotLine, Band], draw: Callable[..., None]) -> Figure:
    """Draw accuracies on one pair of axes or, if they would hide one another, on one each."""
    colours = {line.pen.colour for line in drawn}
    apart = len(drawn) > min(_MOST_OVERLAID, len(colours)) and not plot.options.overlay
    if apart:
        figure, axes = drawing.panels([line.label for line in drawn], 1.25)
    else:
        figure, _ = drawing.sheet(1, 1, 2.2)
        axes = figure.axes * len(drawn)
        drawing.legend(figure, [(line.label, line.pen) for line in drawn])
    for ax, (line, curve) in zip(axes, drawn.items(), strict=True):
        draw(ax, curve, Pen(line.pen.colour) if apart else line.pen)
        if not plot.measure.name:
            ax.set_ylim(-2, 102)
    return figure


def worst_case(plot: PlotData) -> Figure:
    _require_accuracy(plot)
    _require(plot.lines, "an evaluation")
    figure, _ = drawing.sheet(2, 1, 1.7, sharex=True, sharey=True)
    upper, lower = figure.axes
    for line in plot.lines:
        drawing.over_time(plot, upper, line.worst_case, line.pen)
        drawing.over_time(plot, lower, line.average, line.pen)
    drawing.title(upper, "WC-ACC")
    drawing.title(lower, "average over the tasks so far")
    drawing.mark_time(plot, figure.axes)
    upper.set_ylim(-2, 102)
    drawing.legend(figure, [(line.label, line.pen) for line in plot.lines])
    return drawing.labelled(figure, plot.time_title, "accuracy, %", drawing.caption(plot))


def heat_map(plot: PlotData) -> Figure:
    _require_accuracy(plot)
    _require(plot.lines, "an evaluation")
    labels = [line.label for line in plot.lines]
    figure, axes = drawing.panels(labels, 2.6 if len(labels) == 1 else 1.7)
    left, right = plot.x([plot.span.start, plot.span.stop])
    edges = np.linspace(left, right, _HEAT_COLUMNS + 1)
    edges = edges if plot.task_end is None else curves.in_tasks(edges, plot.task_end)
    for ax, line in zip(axes, plot.lines, strict=True):
        lowest = curves.pool_minima(line.tasks, edges).T[: plot.span.stop]
        extent = left, right, len(lowest) - 0.5, -0.5
        image = ax.imshow(lowest, "viridis", aspect="auto", interpolation="none", extent=extent)
        image.set_clim(0, 100)
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=ROUND))
    drawing.mark_time(plot, axes, across=False)
    bar = figure.colorbar(image, ax=axes, aspect=20 * figure.get_figheight() / 3)
    bar.set_label("accuracy, %", fontsize=SMALL + 1)
    bar.ax.tick_params(labelsize=SMALL)
    caption = [*(c.replace(" ± deviation", "") for c in plot.caption), "A column shows its lowest."]
    return drawing.labelled(figure, plot.time_title, "task", caption)


def gradients(plot: PlotData) -> Figure:
    lines = [line for line in plot.lines if "gradient_cosine" in line.scalar_names]
    lines = [line for line in lines if line.series.is_served]  # A run's models share its gradients.
    _require(lines, "evaluation.gradients=true")
    height = 2.2 if len(lines) == 1 else 1.1
    figure, axes = drawing.sheet(len(lines), 2, height, sharex=True, sharey="col")
    for (norms, cosine), line in zip(axes, lines, strict=True):
        for name, colour in ("stability_norm", "black"), ("plasticity_norm", line.pen.colour):
            time, mean, deviation = line.scalar(name)
            # A logarithmic axis has no place for zero, or for a band that reaches it.
            mean = np.where(np.isfinite(mean) & (mean > 0), mean, np.nan)
            curve = Band(time, mean, np.minimum(deviation, 0.9 * mean))
            drawing.over_time(plot, norms, curve, Pen(colour), peaks=True)
        drawing.over_time(plot, cosine, line.scalar("gradient_cosine"), Pen(line.pen.colour))
        drawing.title(norms, line.label)
        cosine.set_ylabel("cosine", fontsize=SMALL + 1)
        cosine.set_ylim(-1.05, 1.05)
    drawing.mark_time(plot, figure.axes)
    top = max(ax.dataLim.y1 for ax in axes[:, 0])
    if np.isfinite(top):
        bottom = max(top / 1e4, min(ax.dataLim.y0 for ax in axes[:, 0]))
        norms.set(yscale="log", ylim=(min(bottom, top / 10) / 1.5, top * 1.5))
        norms.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
        norms.yaxis.set_minor_formatter(NullFormatter())
    caption = ["Plasticity in colour, stability in black.", *drawing.caption(plot, "peak")]
    return drawing.labelled(figure, plot.time_title, "gradient norm", caption)


def logits(plot: PlotData) -> Figure:
    counts = {line: found for line in plot.lines if (found := _logit_counts(line.series, plot))}
    _require(counts, "evaluation.logits=true, and a task that has ended")
    tasks = sorted({task for by_task in counts.values() for task in by_task})
    tasks = [task for task in tasks if task > 0] or tasks  # The first has no old classes.
    places = np.linspace(0, len(tasks) - 1, min(len(tasks), _MOST_HISTOGRAMS)).round().astype(int)
    tasks = [tasks[place] for place in places]
    # One scale for all, since how far the logits grow is the point.
    histograms = [each for by_task in counts.values() for each in by_task.values()]
    total = np.cumsum(np.sum(histograms, axis=(0, 1)))
    first, last = np.searchsorted(total, np.array([0.001, 0.999]) * total[-1])
    edges = LOGIT_EDGES[first : last + 2]
    height = 1.6 if len(counts) == 1 else 0.8
    figure, axes = drawing.sheet(len(counts), len(tasks), height, sharex=True)
    for row, (line, by_task) in zip(axes, counts.items(), strict=True):
        for ax, task in zip(row, tasks, strict=True):
            if task in by_task:
                old, new = by_task[task] / np.maximum(by_task[task].sum(1, keepdims=True), 1)
                ax.stairs(new[first : last + 1], edges, color=line.pen.colour, fill=True)
                ax.stairs(old[first : last + 1], edges, color="black")
            ax.set_yticks([])
            ax.spines["left"].set_visible(False)
        label = drawing.text(line.label, 22)
        row[0].set_ylabel(label, fontsize=SMALL, rotation=0, ha="right", va="center")
    for ax, task in zip(axes[0], tasks, strict=True):
        drawing.title(ax, f"after task {task}")
    x = "logits on the task's test rows: of its own classes in colour, of older ones in black"
    return drawing.labelled(figure, x, "", ["All seeds together."])


def _logit_counts(series: Series, plot: PlotData) -> dict[int, np.ndarray]:
    """Sum the seeds' `[old and new, bins]` histograms, for each task that has them."""
    finished = min(len(record.logit_counts) for record in series.drawn)
    totals = {
        task: np.sum([r.logit_counts[task, r.models.index(series.model)] for r in series.drawn], 0)
        for task in range(plot.span.start, min(plot.span.stop, finished))
    }
    return {task: total for task, total in totals.items() if total.any()}


def sweep(plot: PlotData) -> Figure:
    """Draw metrics against each field that varies."""
    comparison = plot.comparison
    varied = _sweep_axes(comparison)
    found = {axis: lines for axis in varied if (lines := _sweep_lines(comparison, axis))}
    _require(found, "a method's finished runs with two values of one field, all else being equal")
    drawn = [series for lines in found.values() for line in lines for series in line]
    by_name = {series.name: series for series in drawn}
    pens = dict(zip(by_name, plot.pens(list(by_name.values())), strict=True))
    metrics = plot.options.metrics or (
        comparison.metrics[:2] if plot.measure.name else _SWEPT_METRICS
    )
    figure, axes = drawing.sheet(len(found), len(metrics), 2.2)
    for row, (axis, lines) in zip(axes, found.items(), strict=True):
        name = ", with ".join(path.removeprefix("recipes.") for path in axis)
        for ax, metric in zip(row, metrics, strict=True):
            factor = 100 if comparison.in_percent(metric) else 1
            x = _place(ax, {series: series.setting[axis[0]] for line in lines for series in line})
            for line in lines:
                ordered = sorted(line, key=x.__getitem__)
                _draw_points(ax, x, ordered, metric, factor, pens[line[0].name])
            ax.set_xlabel(drawing.text(name, 40), fontsize=SMALL)
            drawing.title(ax, TITLES.get(metric, metric) + (", %" if factor > 1 else ""))
    drawing.legend(figure, list(pens.items()))
    caption = ["Mean ± deviation over seeds."]
    if any(series.is_chosen for series in drawn):
        caption = ["Mean ± deviation over the tuning's seeds. A ring marks what was selected."]
    if len(varied) > 1:
        selected = "selected setting, or else its " if comparison.has_choices else ""
        caption.append(f"Other fields as in a method's {selected}best setting by val_acc.")
    if any(len(series.done) < len(series.runs) for series in drawn):
        caption.append("A hollow point leaves out diverged or unfinished runs.")
    if any(series.at_chance for series in drawn):
        caption.append("A cross has runs that ended at chance.")
    return drawing.labelled(figure, "", "", caption)


def _sweep_axes(comparison: Comparison) -> list[tuple[str, ...]]:
    """List the fields that vary, with those of a joint axis together."""

    def shared(path: str) -> str:  # A method's own value shares the axis of the others' values.
        return field_of(path) if field_of(path) in comparison.fields else path

    swept = [tuple(axis["values"]) for each in comparison.loaded for axis in each.config["sweep"]]
    others = [
        (path,) for path in comparison.fields if path not in sum(swept, (DIRECTORY, OLD_DOMAINS))
    ]
    return list(dict.fromkeys(tuple(map(shared, axis)) for axis in [*swept, *others]))


def _sweep_lines(comparison: Comparison, axis: Sequence[str]) -> list[list[Series]]:
    """Find, for each method and model, the series that differ from its best in `axis` alone."""

    def rank(line: Sequence[Series]) -> tuple[bool, float]:
        return max((series.is_chosen, series.score) for series in line)

    fields = set(map(field_of, axis))
    found: dict[str, dict[str, list[Series]]] = {}
    for series in comparison.at_stage("sweep"):
        if axis[0] in series.setting:
            rest = str({p: value for p, value in plain(series.setting).items() if p not in fields})
            found.setdefault(series.name, {}).setdefault(rest, []).append(series)
    lines = ([line for line in by_rest.values() if len(line) > 1] for by_rest in found.values())
    best = [max(each, key=rank) for each in lines if each]
    return [line for line in best if any(series.done for series in line)]


def _place(ax: Axes, values: dict[Series, Any]) -> dict[Series, float]:
    """Set the ticks for the series' values of a field, and return each one's position."""
    if all(map(is_number, values.values())):
        x = {series: float(value) for series, value in values.items()}
        ticks = {f"{value:g}": value for value in sorted(x.values())}
        ax.set_xscale("log" if 0 < 8 * min(x.values()) <= max(x.values()) else "linear")
    else:
        names = list(dict.fromkeys(map(str, values.values())))
        x = {series: names.index(str(value)) for series, value in values.items()}
        ticks = {drawing.text(name[-24:], 12): i for i, name in enumerate(names)}
    labels = list(ticks)[:: -(-len(ticks) // _MOST_TICKS)]
    tilt: dict[str, Any] = {"rotation": 45, "ha": "right"} if sum(map(len, labels)) > 20 else {}
    ax.set_xticks([ticks[label] for label in labels], labels, **tilt)
    ax.set_xticks([], minor=True)
    return x


def _draw_points(
    ax: Axes,
    places: dict[Series, float],
    line: Sequence[Series],
    metric: str,
    factor: int,
    pen: Pen,
) -> None:
    x = np.array([places[series] for series in line], float)
    cells = [estimate(list(series.values(metric).values())) for series in line]
    mean, std = factor * np.array([(cell.value, cell.spread["std"]) for cell in cells]).T
    ax.errorbar(x, mean, np.nan_to_num(std), color=pen.colour, ls=pen.dash, linewidth=1.1)
    faces = [pen.colour if len(series.done) == len(series.runs) else "white" for series in line]
    ax.scatter(x, mean, 14, faces, edgecolors=pen.colour, zorder=3)
    chosen = [series.is_chosen for series in line]
    ax.scatter(x[chosen], mean[chosen], 70, "none", edgecolors=pen.colour, zorder=3)
    failed = [bool(series.at_chance) for series in line]
    ax.scatter(x[failed], mean[failed], 40, pen.colour, marker="x", zorder=3)


def _require_accuracy(plot: PlotData) -> None:
    _require(not plot.measure.name, 'accuracies. For another metric there is "score"')


def _require(found: Any, what: str) -> None:
    if not found:
        raise InputError(f"This figure needs {what}.")


FIGURES: dict[str, Callable[..., Figure]] = {
    figure.__name__: figure
    for figure in (
        *(accuracy, worst_case, switches, heat_map, score, current_task, probe_loss),
        *(gradients, logits, scalars, sweep),
    )
}
