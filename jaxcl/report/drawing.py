"""Drawing helpers that all figures share. They use no pyplot, and change none of its settings."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxcl.report import curves
from jaxcl.report.curves import Band
from jaxcl.report.plot_data import Pen, PlotData

SMALL = 8  # Points.
ROUND = 1, 2, 5, 10  # The steps between ticks.
_WIDTH = 7.0  # Inches: about a page's text.
_POINTS = 3000
_MOST_TASKS = 40  # The dips of more would run together into a block.


def text(words: str, width: int = 200) -> str:
    """Wrap text, and keep matplotlib from reading a user's $ as the start of a formula."""
    lines = textwrap.wrap(words, width, max_lines=4, break_on_hyphens=False)
    return "\n".join(lines).replace("$", r"\$")


def sheet(rows: int, columns: int, height: float, **shared: Any) -> tuple[Figure, np.ndarray]:
    """Make a figure with `[rows, columns]` axes. `height` is that of one row, in inches."""
    figure = Figure(figsize=(_WIDTH, 0.8 + rows * height), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=SMALL, which="both")
    return figure, axes


def panels(labels: Sequence[str], height: float, sharey: bool = True) -> tuple[Figure, list[Axes]]:
    """Make a figure with a panel for each label, in two columns."""
    columns = min(2, len(labels))
    figure, grid = sheet(math.ceil(len(labels) / 2), columns, height, sharex=True, sharey=sharey)
    if grid.size > len(labels):
        grid[-1, -1].remove()
        grid[-2, -1].tick_params(labelbottom=True)
    for ax, label in zip(figure.axes, labels, strict=True):
        title(ax, label, 84 // columns)
    return figure, figure.axes


def title(ax: Axes, words: str, width: int = 40) -> None:
    ax.set_title(text(words, width), fontsize=SMALL + 1, loc="left")


def legend(figure: Figure, entries: Sequence[tuple[str, Pen]]) -> None:
    """Add a legend on the right, and make the figure tall enough for it."""
    handles = [Line2D([], [], color=pen.colour, linestyle=pen.dash) for _, pen in entries]
    labels = [text(label, 28) for label, _ in entries]
    needed = 1.0 + sum(0.06 + 0.14 * len(label.splitlines()) for label in labels)
    figure.set_figheight(max(needed, figure.get_figheight()))
    figure.legend(handles, labels, loc="outside right center", fontsize=SMALL, frameon=False)


def labelled(figure: Figure, x: str, y: str, caption: Sequence[str]) -> Figure:
    """Name the axes that all panels share, and put the caption above them."""
    figure.supxlabel(text(x), fontsize=SMALL + 1)
    figure.supylabel(text(y, int(12 * figure.get_figheight())), fontsize=SMALL + 1)
    heading = text(" ".join(caption), 120)
    figure.suptitle(heading, fontsize=SMALL - 1, color="0.35", x=0.99, ha="right")
    return figure


def draw(ax: Axes, curve: Band, pen: Pen) -> None:
    x, mean, spread = curve
    ax.fill_between(x, mean - spread, mean + spread, color=pen.colour, alpha=0.2, linewidth=0)
    ax.plot(x, mean, color=pen.colour, linestyle=pen.dash, linewidth=1.1)


def over_time(plot: PlotData, ax: Axes, curve: Band, pen: Pen, peaks: bool = False) -> None:
    """Draw a curve thinned or, of many tasks, each one's mean and its lowest or its peak."""
    curve = plot.within_span(curve)
    if len(plot.span) > _MOST_TASKS:
        curve, extremes = curves.by_task(curve, np.fmax if peaks else np.fmin)
        ax.plot(plot.x(curve.time), extremes, color=pen.colour, linewidth=0.4)
    else:
        curve = curves.thin(curve, _POINTS)
    draw(ax, curve._replace(time=plot.x(curve.time)), pen)


def caption(plot: PlotData, thin: str = "lowest") -> list[str]:
    """Return the caption for curves that `over_time` has drawn."""
    remark = f"Each task's mean, and thin, its {thin}."
    return [*plot.caption, remark] if len(plot.span) > _MOST_TASKS else plot.caption


def mark_time(plot: PlotData, axes: Sequence[Axes], across: bool = True) -> None:
    """Draw lines at the switches, darker where something new arrives. Of many, draw only ticks."""
    tasks = np.array(plot.span[1:], int)
    across = across and len(plot.span) <= _MOST_TASKS
    low, high = (0, 1) if across else (1, 1.025)
    for ax in axes:
        where = ax.get_xaxis_transform()
        for novel, grey in (False, "0.85"), (True, "0.7" if across else "0.3"):
            x = plot.x(tasks[plot.novel[tasks] == novel])
            ax.vlines(x, low, high, grey, linewidth=0.5, transform=where, zorder=0.5, clip_on=False)
        ax.set_xlim(*plot.x([plot.span.start, plot.span.stop]))
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=ROUND))


def render(figure: Figure) -> tuple[bytes, bytes]:
    """Return the figure as a PNG and as a PDF."""
    png = io.BytesIO()
    pdf = io.BytesIO()
    # Publishers refuse Type 3 fonts, and a date would make each file differ.
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(png, format="png", dpi=200)
        figure.set_layout_engine("none")  # Laying it out again would be half of the time.
        figure.savefig(pdf, format="pdf", dpi=200, metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue()
