"""`jaxcl.Report`: the tables and figures of some work directories, and writing them all."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jaxcl.errors import InputError, unknown
from jaxcl.report import formats, tables
from jaxcl.report.comparison import Comparison
from jaxcl.report.options import Options, as_names, as_span, as_task, by_title, check
from jaxcl.report.plot_data import PlotData
from jaxcl.results.results import Results, load
from jaxcl.storage import files
from jaxcl.storage.files import AnyPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Report:
    """Tables and figures from the traces of work directories, finished or not.

    `print(report)` gives the tables as a terminal shows them.

    Args:
        *sources: Work directories, or their `Results`. Several must have the same data, tasks
            and kind of probe (validation set), unless they stand `side_by_side`.
        baseline: The method that the others are paired with. By default `er`, or the first.
        task: The task, from 0, whose accuracy is followed. By default the first.
        classes: Names or numbers of classes to follow in its place.
        span: The first and the last task that the figures over time show.
        metrics: The metrics that the figure `sweep` draws against each swept field. By default
            `acc` and `wc_acc`.
        tolerance: The harm to a domain's score that is safe, in its unit. By default 1% of it.
        methods: Only these methods, in this order.
        names: What to call methods, as in `{"derpp": "DER++"}`, and directories that stand side by
            side, by their paths.
        columns: The tables' metrics, in this order. `"seeds"`, `"memory_bytes"`, the costs and
            what a part logs are columns too.
        bold: Set each metric's best mean in bold.
        side_by_side: Make one table, with a group of columns for each directory, and no figures.
            The directories may have any data.
        overlay: Draw all methods on one pair of axes, however many they are.
        caption: Whether figures have their grey caption.
        settings: If false, legends, titles and tables name only the settings that tell two of one
            method's lines apart.

    Raises:
        InputError: If a source is no work directory, their runs cannot be compared, or an
            argument names a method, task, class, metric or column that they do not have.
    """

    def __init__(
        self,
        *sources: Results | str | os.PathLike[str],
        baseline: str | None = None,
        task: int | None = None,
        classes: Sequence[str | int] | None = None,
        span: tuple[int, int] | None = None,
        metrics: Sequence[str] | None = None,
        tolerance: float | None = None,
        methods: Sequence[str] | None = None,
        names: Mapping[str, str] | None = None,
        columns: Sequence[str] | None = None,
        bold: bool = False,
        side_by_side: bool = False,
        overlay: bool = False,
        caption: bool = True,
        settings: bool = True,
    ):
        if not sources or not all(isinstance(s, Results | str | os.PathLike) for s in sources):
            raise InputError('A report takes work directories, as in Report("runs/a", "runs/b").')
        if not isinstance(names or {}, Mapping):
            raise InputError(f'names must look like {{"derpp": "DER++"}}, not {names!r}.')
        loaded = [each if isinstance(each, Results) else load(each) for each in sources]
        self._loaded = list({str(each.workdir): each for each in loaded}.values())
        options = Options(
            baseline=baseline,
            task=as_task(task),
            classes=as_names(classes),
            span=as_span(span),
            metrics=as_names(metrics),
            tolerance=tolerance,
            methods=as_names(methods),
            names=dict(names or {}),
            columns=as_names(columns),
            bold=bold,
            overlay=overlay,
            caption=caption,
            settings=settings,
        )
        self._plot = None
        if side_by_side:
            titled = by_title(options, self._loaded)
            self._tables = {"summary": tables.side_by_side(titled, options)}
        else:
            check(options, self._loaded)
            self._plot = PlotData(Comparison(self._loaded, options))

    def table(self, name: str = "summary") -> "DataFrame":
        """Build one of the report's tables.

        Args:
            name: `"summary"` for each metric's mean and deviation over seeds, `"selected"` for the
                same without a selection's tuning, `"differences"` for paired differences from the
                baseline, `"switches"` for the old tasks' dip in accuracy at each task switch,
                `"dips"` for the same over all switches, or `"domains"` for each domain's score.

        Returns:
            A pandas `DataFrame` with the columns of the table's CSV file. Metrics are fractions.

        Raises:
            InputError: If there is no table of that name.
        """
        import pandas

        if name not in self._tables:
            raise unknown("table", name, self._tables)
        return pandas.DataFrame(self._tables[name].records())

    def figure(self, name: str | None = None) -> "Figure":
        """Draw one of the report's figures.

        Args:
            name: `"accuracy"`, `"worst_case"`, `"switches"`, `"heat_map"`, `"current_task"`,
                `"score"`, `"probe_loss"`, `"gradients"`, `"logits"`, `"scalars"`, `"sweep"`, or one
                scalar's, such as `"loss"`. By default `"accuracy"`, or else `"score"`.

        Returns:
            A new matplotlib figure, as the file of this name under `figures/` has it.

        Raises:
            InputError: If there is no such figure, or the runs have not recorded what it needs.
        """
        from jaxcl.report.figures import FIGURES, scalars

        if not self._plot:
            raise InputError("A table side by side has no figures. Report on each directory alone.")
        name = name or ("score" if self._plot.measure.name else "accuracy")
        if name not in (*FIGURES, *self._plot.scalar_names):
            raise unknown("figure", name, [*FIGURES, *self._plot.scalar_names])
        figure = FIGURES[name](self._plot) if name in FIGURES else scalars(self._plot, [name])
        if not self._plot.options.caption:
            figure.suptitle("").set_in_layout(False)
        return figure

    def write(self, folder: str | os.PathLike[str]) -> AnyPath:
        """Write `report.html`, `figures/` and `tables/`, replacing only an earlier report's files.

        Args:
            folder: A path or a bucket's URL. It is created if need be.

        Returns:
            The path of `report.html`.

        Raises:
            InputError: If another file would be replaced, or the folder cannot be written.
        """
        import matplotlib  # It takes a second.

        from jaxcl.report import drawing, figures, page

        place = files.locate(folder)
        filled = {name: table for name, table in self._tables.items() if table.rows}
        contents = {}
        for name, table in filled.items():
            for suffix, convert in formats.FORMATS.items():
                contents[f"tables/{name}.{suffix}"] = convert(table).encode(errors="replace")
        pictures = {}
        for name in figures.FIGURES:
            # The runs may have nothing for it. Names are not LaTeX.
            with contextlib.suppress(InputError), matplotlib.rc_context({"text.usetex": False}):
                png, pdf = drawing.render(self.figure(name))
                contents |= {f"figures/{name}.png": png, f"figures/{name}.pdf": pdf}
                pictures[name] = png
        html = page.render(self._loaded, self._plot, filled, pictures)
        replace_files(place, contents | {"report.html": html.encode(errors="replace")})
        return place / "report.html"

    def __str__(self) -> str:
        if not self._plot:
            return formats.as_text(self._tables["summary"])
        others = (self._tables[name] for name in ("differences", "dips", "domains"))
        blocks = [formats.as_text(table) for table in others if table.rows]
        return "\n\n".join([tables.closing_text(self._plot.comparison), *blocks])

    def __repr__(self) -> str:
        return f"<jaxcl.Report: {', '.join(str(r.workdir) for r in self._loaded)}>"

    @functools.cached_property
    def _tables(self) -> dict[str, formats.ReportTable]:
        assert self._plot, "A table side by side is made at once."
        return tables.all_tables(self._plot.comparison)


def summary(results: Results) -> str:
    """Write the table that `jaxcl run` prints at its end."""
    return tables.closing_text(Comparison([results], Options()))


def replace_files(place: AnyPath, contents: Mapping[str, bytes]) -> None:
    """Write files, by relative path, in place of an earlier report's. The user's own all stay."""
    listing = place / ".jaxcl-report"
    # In this order, another process's files are listed by the time that they are seen.
    present = [name for name in contents if files.exists(place / name)]
    earlier = set((files.read(listing) or b"").decode(errors="replace").splitlines())
    for name in present:
        if name not in earlier:
            raise InputError(
                f"{place / name} is not from an earlier report, and would be replaced. "
                "Move it, or choose another folder with --out."
            )
    files.write(listing, "\n".join(sorted(earlier.union(contents))).encode())
    for name, content in contents.items():
        files.write(place / name, content)
    for name in earlier.difference(contents):
        if re.fullmatch(r"(tables|figures)/\w+\.\w+", name):  # The list may come from anyone.
            with files.writing(place / name):
                files.remove(place / name)
    files.write(listing, "\n".join(contents).encode())
