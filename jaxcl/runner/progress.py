"""What a command says as it trains: an overview, and a progress bar or plain lines."""

import collections
import contextlib
import datetime
import sys
import time
from collections.abc import Sequence
from typing import Self

import jax
import rich.console
import rich.progress
from rich.filesize import decimal

from jaxcl.config.fields import as_dict
from jaxcl.config.schema import Compute
from jaxcl.prepare.experiment import Experiment
from jaxcl.storage.workdir import Workdir
from jaxcl.utils.pytree import size_in_bytes

_SECONDS_BETWEEN_LINES = 10
_PRECISION_COSTS = {
    "gpu": "keeps a GPU from its TensorFloat-32 units",
    "tpu": "takes a TPU six passes for each product",
}


def note(text: str) -> None:
    # Ctrl-C also ends the `tee` that reads us, just when there is a state to save.
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def overview(workdir: Workdir, experiments: Sequence[Experiment]) -> str:
    """Describe what the config came to on this data."""
    distinct = {(each.stream, each.network): each for each in experiments}.values()
    lines = [f"Work directory: {workdir.path}"]
    lines += [f"Data: {e.config.data.source}, {e.stream.dataset.in_words()}" for e in distinct]
    lines += map(_describe_network, distinct)
    lines += [
        f"Stream: {e.stream.tasks} tasks, scenario {e.stream.settings.scenario}" for e in distinct
    ]
    lines.append(describe_devices([each.config.compute for each in experiments]))
    return "\n".join(dict.fromkeys(lines))


def _describe_network(experiment: Experiment) -> str:
    model = experiment.config.model
    network = experiment.network
    name = as_dict(model.network) or model.name
    if model.tuning == "head" and not experiment.model.latents:
        name = "linear"
    line = f"Network: {name}, {network.parameters:,} parameters"
    if network.frozen_shapes:
        line += f" beside {size_in_bytes(network.frozen_shapes) // 4:,} frozen ones"
    if not experiment.model.latents:
        return line
    if model.tuning == "head":
        line += " in a linear head, whose features"
    else:
        line += f" above layer {model.latent_layer}, whose latents"
    size = decimal(experiment.stream.dataset.input_bytes)
    return f"{line} of {' × '.join(map(str, network.shape))} take {size} in the cache"


def describe_devices(computes: Sequence[Compute]) -> str:
    platform = jax.default_backend()
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    devices = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    form = "{0.dtype}" if platform == "cpu" else "{0.dtype} at precision {0.matmul_precision}"
    line = f"Devices: {devices}, in {' and '.join(dict.fromkeys(map(form.format, computes)))}"
    if platform in _PRECISION_COSTS and Compute() in computes:
        cost = _PRECISION_COSTS[platform]
        line += f", which {cost}. The variant :native uses the device's own precision"
    return line


class ProgressBar:
    """Counts work rather than steps, since a step costs more the more tasks it evaluates."""

    def __init__(self, shown: bool):
        self.total = 0.0
        self._shown = shown
        self._done = self._timed_work = self._timed_seconds = 0.0
        self._last_line = time.monotonic()
        self._apart = 0.0, 0.0  # The first share that `show_apart` was given, and when.
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not (shown and sys.stderr.isatty() and console.is_interactive),
        )
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        """Print a line that stays above the bar."""
        if self._shown:
            note(text)

    def advance(self, work: float, seconds: float | None = None) -> None:
        """Count work as done. `seconds` is None if its time says nothing about the rest."""
        self._done += work
        if seconds is not None:
            self._timed_work += work
            self._timed_seconds += seconds

    def show(self, status: str, milestone: bool = False) -> None:
        self._apart = 0.0, 0.0
        left = None
        if self._timed_work:
            left = max(self.total - self._done, 0) * self._timed_seconds / self._timed_work
        self._display(max(self._done, 0) / max(self.total, 1), status, left, milestone)

    def show_apart(self, status: str, share: float) -> None:
        """Show work that is not in the total. What is reported first may have been done before."""
        if not self._apart[0]:
            self._apart = share, time.monotonic()
        first, began = self._apart
        left = (1 - share) * (time.monotonic() - began) / (share - first) if share > first else None
        self._display(share, status, left, False)

    def _display(self, share: float, status: str, left: float | None, milestone: bool) -> None:
        if left is not None:
            status += f"  {datetime.timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=share, description=status)
        due = milestone or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._bar.disable and due:
            self.note(f"{share:4.0%}  {status}")
            self._last_line = time.monotonic()
