"""Drawing helpers that all figures share. They use no pyplot, and change none of its settings."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxcl.report import curves, style
from jaxcl.report.curves import Band
from jaxcl.report.plot_data import PlotData

WIDTH = 7.0  # Inches: about a page's text.
SMALL = 8  # Points.
_POINTS = 3000
_MOST_TASKS = 40


def text(words: str, width: int = 200) -> str:
    """Wrap text, and keep matplotlib from reading a user's $ as the start of a formula."""
    lines = textwrap.wrap(words, width, max_lines=4, break_on_hyphens=False)
    return "\n".join(lines).replace("$", r"\$")


def sheet(
    rows: int, columns: int, height: float, **shared: bool | str
) -> tuple[Figure, np.ndarray]:
    """A figure with a grid of axes. `height` is that of one row, in inches."""
    figure = Figure(figsize=(WIDTH, 0.8 + rows * height), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared)  # type: ignore[call-overload]
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=SMALL, which="both")
    return figure, axes


def panels(labels: Sequence[str], columns: int, height: float) -> tuple[Figure, list[Axes]]:
    """A figure with a panel for each label, on common scales."""
    columns = min(columns, len(labels))
    rows = math.ceil(len(labels) / columns)
    figure, grid = sheet(rows, columns, height, sharex=True, sharey=True)
    axes = list(grid.flat)
    for ax, label in zip(axes, labels, strict=False):
        title(ax, label, 84 // columns)
    for spare in range(len(labels), len(axes)):
        axes[spare].remove()
        axes[spare - columns].tick_params(labelbottom=True)
    return figure, axes[: len(labels)]


def title(ax: Axes, words: str, width: int = 40) -> None:
    ax.set_title(text(words, width), fontsize=SMALL + 1, loc="left")


def name_axes(figure: Figure, x: str, y: str, caption: Sequence[str]) -> None:
    figure.supxlabel(text(x), fontsize=SMALL + 1)
    figure.supylabel(text(y, int(12 * figure.get_figheight())), fontsize=SMALL + 1)
    heading = text(" ".join(caption), 120)
    figure.suptitle(heading, fontsize=SMALL - 1, color="0.35", x=0.99, ha="right")


def draw(ax: Axes, x: np.ndarray, curve: Band, colour: str, dash: str = "solid") -> None:
    low, high = curve.mean - curve.deviation, curve.mean + curve.deviation
    ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    ax.plot(x, curve.mean, color=colour, linestyle=style.DASHES[dash], linewidth=1.1)


def over_time(
    ax: Axes, plot: PlotData, curve: Band, colour: str, dash: str = "solid", peaks: bool = False
) -> None:
    curve = plot.within_span(curve)
    if _is_crowded(plot):  # Hundreds of dips would run together into a block.
        curve, extremes = curves.by_task(curve, np.fmax if peaks else np.fmin)
        ax.plot(plot.x(curve.time), extremes, color=colour, linewidth=0.4)
    else:
        curve = curves.thin(curve, _POINTS)
    draw(ax, plot.x(curve.time), curve, colour, dash)


def caption(plot: PlotData, thin: str = "lowest") -> list[str]:
    """The caption of a figure over time."""
    remark = f"Each task's mean, and thin, its {thin}."
    return [*plot.caption, remark] if _is_crowded(plot) else plot.caption


def _is_crowded(plot: PlotData) -> bool:
    return plot.limits[1] - plot.limits[0] > _MOST_TASKS


def percent(curve: Band) -> Band:
    return Band(curve.time, 100 * curve.mean, 100 * curve.deviation)


def mark_time(ax: Axes, plot: PlotData, across: bool = True) -> None:
    """Lines at the switches, darker where something new arrives. Of many, only ticks on top."""
    tasks, where = np.arange(plot.limits[0] + 1, plot.limits[1]), ax.get_xaxis_transform()
    across = across and not _is_crowded(plot)
    low, high = (0, 1) if across else (1, 1.025)
    for novel, grey in (False, "0.85"), (True, "0.7" if across else "0.3"):
        x = plot.x(tasks[plot.novel[tasks] == novel])
        ax.vlines(x, low, high, grey, linewidth=0.5, transform=where, zorder=0.5, clip_on=False)
    ax.set_xlim(*plot.x(np.array(plot.limits)))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def legend(figure: Figure, entries: Sequence[tuple[str, str, str]]) -> None:
    """Add a legend on the right. Each entry is a label, a colour and a dash."""
    handles = [Line2D([], [], color=c, linestyle=style.DASHES[dash]) for _, c, dash in entries]
    labels = [text(label, 28) for label, *_ in entries]
    needed = 1.0 + sum(0.06 + 0.14 * len(label.splitlines()) for label in labels)
    figure.set_figheight(max(needed, figure.get_figheight()))
    figure.legend(handles, labels, loc="outside right center", fontsize=SMALL, frameon=False)


def render(figure: Figure) -> dict[str, bytes]:
    """The PNG and the PDF, by suffix.

    Publishers refuse Type 3 fonts, and a date would make each file differ.
    """
    contents = {}
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for suffix, metadata in ("png", None), ("pdf", {"CreationDate": None}):
            figure.savefig(content := io.BytesIO(), format=suffix, dpi=200, metadata=metadata)
            contents[suffix] = content.getvalue()
            figure.set_layout_engine("none")  # Laying it out is half of the time.
    return contents
