"""`jaxcl.run`: claim this process's runs, train them, select hyperparameters and report."""

import contextlib
import hashlib
import json
import os
import time
import warnings
from collections.abc import Iterator, Sequence

from jaxcl.config.checks import validate
from jaxcl.config.schema import Config
from jaxcl.errors import InputError
from jaxcl.parallel import scheduling
from jaxcl.prepare.experiment import ResolvedRun
from jaxcl.report import notes
from jaxcl.report.report import Report
from jaxcl.results.results import Reader, Results
from jaxcl.results.tracking import Tracker
from jaxcl.runner import selection
from jaxcl.runner.hosts import Hosts, Stopped, connect
from jaxcl.runner.job import Job
from jaxcl.runner.loop import Trainer
from jaxcl.runner.progress import overview
from jaxcl.runner.recording import Saver, append_provenance
from jaxcl.storage.locks import Busy, Lock
from jaxcl.utils import runtime

_TABLE_SHARE = 0.02  # Of the time, at most, for keeping results.csv current between waves.


def run(
    config: Config,
    workdir: str | os.PathLike[str] | None = None,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    stop_after: int | None = None,
    redo: Sequence[str] = (),
    accept_edits: bool = False,
    select: str | None = None,
    shard: tuple[int, int] | None = None,
    distributed: bool = False,
    device_memory: float | None = None,
    runs_per_device: int | None = None,
    progress: bool = True,
    report: bool = True,
    tensorboard: str | os.PathLike[str] | None = None,
    callback: Tracker | None = None,
) -> Results:
    """Train and evaluate each of the config's methods, on each swept setting and seed.

    Runs that `workdir` already has are kept if finished, and resumed if not.

    Args:
        config: The experiment, from `jaxcl.load_config` or `jaxcl.config.Config`.
        workdir: A path or a bucket's URL. By default under `runs/`, named from config and data.
        data_dir: Holds one folder per data set. By default `$JAXCL_DATA_DIR`, or the user's cache.
        stop_after: Stop once each run has made this many steps in all.
        redo: Methods whose earlier runs are set aside, to be run again.
        accept_edits: Go on although your own code has been edited, and record that.
        select: A metric on the probe (the validation set), such as `"val_acc"`. Each method's best
            hyperparameters by it are rerun on fresh seeds.
        shard: `(i, n)` does the i-th of n disjoint parts of the runs, from 0.
        distributed: Share the runs among the processes of `jax.distributed`, which is started
            unless it has been. Each process makes the same call.
        device_memory: The GB that a wave (the runs that train together) may take of each
            accelerator, or of the host. By default 80%.
        runs_per_device: Vectorise up to so many runs on each device, in place of jaxcl's choice.
        progress: Whether to report on standard error.
        report: Whether to end by writing `report.html`, `figures/` and `tables/`.
        tensorboard: A local folder for TensorBoard's live scalars.
        callback: Called with each run's `Chunk` of new steps, every 1 to 10 seconds. If it raises,
            the runs are saved first.

    Returns:
        All the runs that `workdir` holds, including those of earlier calls.

    Raises:
        InputError: Before any training, if the config, the data or the directory is wrong, or
            another process has the same runs; later, if the directory cannot be written.
    """
    options = dict(locals(), shown=progress)
    with connect(distributed) as hosts, runtime.training():
        job = Job.from_options(options | {"config": validate(config)})
        return Execution(job, hosts).complete(report)


class Execution:
    """Carries out one process's share of a job."""

    def __init__(self, job: Job, hosts: Hosts):
        self.runs = job.runs  # With any reruns, once they are known.
        self._job = job
        self._hosts = hosts
        self._reader = Reader(job.workdir)
        self._table_due = 0.0

    def complete(self, report: bool) -> Results:
        job = self._job
        with self._hosts.holding_signals():
            try:
                runs = self._own(self.runs)
                with self._open([run.id.path for run in runs]) as lock:
                    self._train(runs, lock)
                self._hosts.meet()
                if job.select:
                    self._select(job.select)
            except Stopped:
                self._hosts.follow()
                job.note("Interrupted, and saved. The same command, less any --redo, goes on.")
        results = self._reader.write_csv()
        if report and self._hosts.index == 0 and not self._hosts.signal:
            self._report(results)
        return results

    def _report(self, results: Results) -> None:
        """Write the report. Of several shards, the one that ends last does."""
        job = self._job
        over = {record.id for record in results._records if not job.has_steps_left(record)}
        if job.shards > 1 and not over.issuperset([*job.sweep.runs, *results._reruns]):
            return
        try:
            job.note(f"Report: {Report(results).write(results.workdir)}")
        except Exception as error:  # The runs are safe, and their results are still to be returned.
            warnings.warn(
                f"No report was written, which `jaxcl report` can make up for: {error}",
                stacklevel=1,
            )

    @contextlib.contextmanager
    def _open(self, keys: list[str]) -> Iterator[Lock]:
        """Claim this process's runs. The first host prepares the directory, and the others wait."""
        job = self._job
        hosts = self._hosts
        if len(set(hosts.meet(self._hash_command()))) > 1:
            raise InputError("The hosts differ in their config, data or flags. Give each the same.")
        if hosts.index == 0:
            job.workdir.check(job.sweep.description, job.redo, job.accept_edits)
            with job.workdir.claim([*keys, *(f"{method}/" for method in job.redo)]) as lock:
                job.workdir.open(job.sweep.description, job.redo, job.accept_edits)
                lock.narrow(keys)
                hosts.meet(lock.id)
                hosts.meet()
                yield lock
            return
        posted = hosts.meet()  # The first host's lock is among these.
        if job.workdir.holders().isdisjoint(posted):
            raise InputError(
                f"{job.workdir.path} is another directory on process {hosts.index} than on process "
                "0. All hosts need one --workdir, in a bucket or on a shared file system."
            )
        with job.workdir.claim(keys) as lock:
            hosts.meet()
            yield lock

    def _hash_command(self) -> str:
        job = self._job
        # The other hashes of the user's code may see values that are each process's own.
        hashes = job.sweep.description["code_fingerprints"]
        traces = {path: entry and entry["traces"] for path, entry in hashes.items()}
        shared = job.sweep.description | {"code_fingerprints": traces}
        command = shared, job.shard, job.shards, job.select, job.stop, job.redo
        return hashlib.sha256(json.dumps(command, sort_keys=True).encode()).hexdigest()

    def _train(self, runs: Sequence[ResolvedRun], lock: Lock) -> None:
        job = self._job
        remaining = job.remaining(runs, self._refresh(lock)._records)
        if not remaining:
            return
        started = [run for run in runs if run.id in remaining]
        append_provenance(job, started, (self._hosts.index, self._hosts.count))
        job.note(overview(job.workdir, [run.experiment for run in started]))

        def after_wave() -> None:
            if time.monotonic() >= self._table_due:
                self._refresh(lock)

        trainer = Trainer(job, Saver(job.workdir, lock), self._hosts.stopping, after_wave)
        try:
            trainer.train(runs, remaining)
        except Stopped:
            self._refresh(lock)
            raise
        self._refresh(lock)
        if self._hosts.stopping():
            raise Stopped

    def _select(self, metric: str) -> None:
        job = self._job
        choice = selection.choose(job.sweep, self._reader.read(), metric)
        # The hosts go on together or not at all, even if one sees the last trace late.
        views = self._hosts.meet("unfinished" if choice is None else "finished")
        if choice is None or "unfinished" in views:
            job.note("Nothing is selected yet. The command that ends the last run will do that.")
            return
        selected, reruns = choice
        selected = dict.fromkeys(job.sweep.config.methods) | selected  # None ends an earlier one.
        for method in (method for method, own in selected.items() if own is None):
            job.note(
                f"Every setting of {method} diverged or has no {metric} on some seed, so "
                "none is selected."
            )
        own = self._own(reruns)
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(job.workdir.claim(run.id.path for run in own))
            except Busy:
                if job.shards == 1 or self._hosts.count > 1:
                    raise
                job.note("Another shard is rerunning the selected settings.")
                return
            job.workdir.open(job.sweep.description | {"selected": selected})
            for warning in notes.grid_warnings(self._reader.read()):
                job.note(warning)
            self.runs = [*self.runs, *reruns]
            self._train(own, lock)
        self._hosts.meet()

    def _refresh(self, lock: Lock) -> Results:
        """Bring results.csv up to date, and delete the checkpoints that nothing needs."""
        began = time.monotonic()
        methods = self._job.sweep.config.methods
        self._job.workdir.tidy(methods, lambda: self._reader.read()._records, lock.id)
        results = self._reader.write_csv()
        self._table_due = began + (time.monotonic() - began) / _TABLE_SHARE
        return results

    def _own(self, runs: Sequence[ResolvedRun]) -> list[ResolvedRun]:
        return scheduling.runs_of_host(runs, self._hosts.index, self._hosts.count)
