"""What a command says as it trains: an overview, and a progress bar or plain lines."""

import collections
import contextlib
import datetime
import sys
import time
from collections.abc import Sequence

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
_SECONDS_OF_ESTIMATE = 600  # The time left goes by the speed over so many.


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
    return f"Devices: {devices}, in {' and '.join(dict.fromkeys(map(form.format, computes)))}"


class ProgressBar(rich.progress.Progress):
    """Shows one task at a time: as a bar on a terminal, and elsewhere in plain lines."""

    def __init__(self, shown: bool):
        console = rich.console.Console(stderr=True)
        console.quiet = not (shown and sys.stderr.isatty() and console.is_interactive)
        super().__init__(
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=console.quiet,
            speed_estimate_period=_SECONDS_OF_ESTIMATE,
        )
        self._in_lines = shown and console.quiet
        self._last_line = time.monotonic()

    def show(self, task_id: rich.progress.TaskID, status: str, milestone: bool = False) -> None:
        """Show a task's status and time left. A `milestone` gets its line even if none is due."""
        task = self.tasks[task_id]
        if task.time_remaining is not None:
            status += f"  {datetime.timedelta(seconds=task.time_remaining)} left"
        for each in self.task_ids:
            self.update(each, description=status, visible=each == task_id)
        due = milestone or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._in_lines and due:
            note(f"{task.percentage:3.0f}%  {status}")
            self._last_line = time.monotonic()
