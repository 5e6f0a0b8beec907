"""`jaxcl.Monitor`: what a training loop calls, and the order in which it may."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from jaxcl.errors import InputError
from jaxcl.evaluation import schedule
from jaxcl.monitor import directory, inputs, tasks
from jaxcl.monitor import scores as scoring
from jaxcl.monitor.journal import Journal
from jaxcl.monitor.scoring import Scorer
from jaxcl.results.tracking import TensorBoard
from jaxcl.storage.trace import Record
from jaxcl.storage.workdir import Workdir
from jaxcl.utils import bounds

_EVALUATE_THE_END = (
    "Give the probe's predictions to end_task(probe_predictions=...), or its scores."
)


class Monitor:
    """Records one run of any training loop in a work directory, for `jaxcl report` and `load`.

        with jaxcl.Monitor("runs/mine", probe_labels, method="mine", seed=0) as monitor:
            for task in tasks:
                monitor.start_task(task.classes)
                for batch in task.batches:
                    loss = train(batch)
                    monitor.record(predict(probe), loss)

    With a `metric` in place of the labels, it records any score for each domain:

        monitor.record(scores={"wiki": 3.2, "code": 4.0})

    The probe is a validation set with rows of all the tasks. Arrays may be NumPy's, PyTorch's or
    JAX's, and labels whole numbers or names. What is recorded is saved within two seconds. A call
    that is refused changes nothing. Leaving the `with` block calls `close`, and an exception leaves
    the run unfinished.

    Args:
        workdir: A path or a bucket's URL. Other monitored runs on the same classes may share it.
        probe_labels: `[rows]` The probe's true labels.
        method: The run's name in reports: lower-case letters, digits, `_` and `-`.
        seed: Tells the runs of one method apart. Nothing is seeded with it.
        metric: The name of a score other than accuracy, such as "loss" or "reward".
        lower_is_better: Its direction, which must be given.
        unit: Its unit, for figures and tables.
        probe_domains: `[rows]` Each row's domain, where tasks differ in that.
        classes: The label that each column of logits stands for. By default column j is the label
            j. If the labels are names or negative, or do not fit into logits that have one column
            for each, the columns are the probe's labels in sorted order. Logits need `classes`
            where labels have two orders: "2" and "10", or a categorical's own and the sorted one.
        every: Updates between those that are `due`. 0 leaves only the tasks' ends.
        dense_steps: Make so many updates of each task `due`, and then keep doubling the gaps.
        resume_at: The updates that the loop had made at the checkpoint that it restarts from. What
            was recorded after them is removed, so 0 starts the run again.
        tensorboard: A local folder for TensorBoard's live scalars.

    Raises:
        InputError: If an argument is wrong, the directory holds jaxcl's own runs or other classes,
            another monitor has this run open, or the run exists and `resume_at` is not given.
    """

    def __init__(
        self,
        workdir: str | os.PathLike[str],
        probe_labels: Any = None,
        method: str = "mine",
        seed: int = 0,
        *,
        metric: str | None = None,
        lower_is_better: bool | None = None,
        unit: str = "",
        probe_domains: Any = None,
        classes: Any = None,
        every: int = 1,
        dense_steps: int | None = None,
        resume_at: int | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
    ):
        # As for jaxcl's own: the name becomes a folder, also where file names ignore case.
        if not (isinstance(method, str) and re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", method)):
            raise InputError(
                f"{method!r} cannot name a method: start with a lower-case letter, "
                "and go on with those, digits, _ or -."
            )
        seed = inputs.as_count(seed, "seed", 0, 2**63 - 1)
        every = inputs.as_count(every, "every", 0, bounds.STEPS)
        if dense_steps is not None:
            if every != 1:
                raise InputError("every and dense_steps are two schedules. Give only one.")
            dense_steps = inputs.as_count(dense_steps, "dense_steps", 1, bounds.STEPS)
        if resume_at is not None:
            resume_at = inputs.as_count(resume_at, "resume_at", 0, bounds.STEPS)
        self._schedule = every, dense_steps
        place = Workdir(workdir)
        self._scorer: Scorer | None = None
        if probe_labels is None and probe_domains is None and classes is None:
            measure = scoring.checked_measure(metric, lower_is_better, unit)
            empty = tasks.empty_with_scores(method, seed, measure)
            self._expected = directory.stored_domains(place, empty.id)
            wanted = directory.describe(measure, method, seed)
        elif (metric, lower_is_better, unit) != (None, None, ""):
            raise InputError("With labels, a Monitor scores accuracy. A metric needs none.")
        else:
            scorer = Scorer(probe_labels, probe_domains, classes, directory.stored_labels(place))
            self._scorer = scorer
            empty = tasks.empty(method, seed, scorer.probe.size, scorer.shape[0])
            wanted = directory.describe(scorer, method, seed)
        tracker = None if tensorboard is None else TensorBoard(tensorboard, place.path.name)
        self._journal = Journal(place, empty, tracker)
        self._journal.open(wanted, resume_at)
        if self._scorer and self._journal.table.columns_are_labels and classes is None:
            self._scorer.take_columns_for_labels()
        self._started = tasks.started_cells(self._journal.table)
        self._announced: np.ndarray | None = None  # The cells of a task that has no update yet.
        # Until its next update, a restarted loop may repeat calls that it made before.
        self._restarted = bool(resume_at)

    @property
    def step(self) -> int:
        """Count the updates recorded so far. Keep this in a checkpoint, for `resume_at`."""
        return self._journal.step

    @property
    def due(self) -> bool:
        """Tell whether `every` or `dense_steps` wants predictions in the next call of `record`."""
        begins = self._announced is not None and not self._continues(self._announced)
        start = self.step if begins else tasks.latest_start(self._journal.table)
        step = np.array(self.step + 1)
        return bool(schedule.due(*self._schedule, step, step - start))

    def baseline(self, scores: Mapping[str, Any]) -> None:
        """Record each domain's score before the first update. A resumed run keeps its own.

        Raises:
            InputError: As `record` does, or if there has been an update.
        """
        self._check_open()
        table, values = self._scored(self._journal.table, scores, None, is_baseline=True)
        if self._restarted:
            return
        if self.step or values is None:
            raise InputError("baseline() takes the scores from before the first update.")
        if self._announced is not None:
            names = np.array(self._journal.table.domain_names)[self._announced]
            self._announced = np.isin(table.domain_names, names)
        self._journal.update(table.replace(baseline=values[0]))

    def start_task(self, classes: Any = None, domains: Any = None) -> None:
        """Say that the next update is the first of a task. The task before it ends.

        Without this call, the whole run is one task. After a restart within a task, announcing
        that task again continues it.

        Args:
            classes: The labels that the task trains on, which may have come before. By default all.
            domains: Its domain or domains, if there are `probe_domains`. By default all. With a
                `metric`, those that it trains on of the domains with a score. By default none.

        Raises:
            InputError: If the probe has no rows of them, or the task before has no update or no
                evaluation.
        """
        self._check_open()
        table = self._journal.table
        if self._scorer:
            cells = self._scorer.task(classes, domains)
        elif classes is not None:
            raise InputError("With a metric there are no classes. Write start_task(domains=...).")
        else:
            if not (self.step or len(table.baseline)):  # No score has confirmed any name yet.
                table = tasks.empty_with_scores(table.method, table.seed, table.measure)
                self._announced = None
            table, names = scoring.announced(table, domains)
            cells = np.isin(table.domain_names, names)
        if self._announced is not None and not self._restarted:
            raise InputError("The task before has no update. Call record() at least once in each.")
        if tasks.is_open(table) and not self._continues(cells):
            self._check_evaluated()
        self._announced = cells
        self._journal.update(table)
        if tasks.is_open(table) and not self._restarted:
            self._journal.update(tasks.ended(table, self.step))
            self._journal.save()

    def record(
        self,
        predictions: Any = None,
        loss: Any = None,
        *,
        scores: Mapping[str, Any] | None = None,
        ema_scores: Mapping[str, Any] | None = None,
    ) -> None:
        """Record one update. Call it after each, also those that are not `due`.

        A row counts as correct if its predicted label, or the largest of all its logits, is its
        true one. Rows of tasks that have not started are not scored.

        Args:
            predictions: For all the probe's rows, in their order: `[rows]` labels or
                `[rows, classes]` logits. None skips this update's evaluation.
            loss: The update's training loss.
            scores: With a `metric`, a number for each domain, in place of predictions.
            ema_scores: The same of a moving average of the weights, if the loop keeps one.

        Raises:
            InputError: If the predictions have the wrong shape or an unknown class, a score is not
                finite, a domain has come or gone, the last task has ended and no other has started,
                or the directory cannot be written.
        """
        self._check_open()
        table = self._table_for_update()
        changed = table is not self._journal.table
        started = tasks.started_cells(table) if changed else self._started
        value = math.nan if loss is None else inputs.as_loss(loss)
        correct, has_nan = self._score(predictions, started, "predictions")
        table, values = self._scored(table, scores, ema_scores)
        correct = values if correct is None else correct
        self._journal.append(table, value, correct)
        self._started = started
        self._announced = None
        self._restarted = False
        if correct is not None or loss is not None:
            self._journal.diverged = has_nan or (loss is not None and not math.isfinite(value))
        if changed:  # A restart must know of each task that its checkpoint has reached.
            self._journal.save()

    def end_task(
        self,
        test_labels: Any = None,
        test_predictions: Any = None,
        *,
        test_domains: Any = None,
        probe_predictions: Any = None,
        scores: Mapping[str, Any] | None = None,
        ema_scores: Mapping[str, Any] | None = None,
    ) -> None:
        """End the task, with a test if there is one. ACC and forgetting need those tests.

        Args:
            test_labels: `[rows]` The test set's true labels, of at least the tasks so far.
            test_predictions: Labels or logits for those rows.
            test_domains: `[rows]` Their domains, if there are `probe_domains`.
            probe_predictions: The probe's, for a task whose last update was not evaluated. They
                count as that update's evaluation.
            scores: The same with a `metric`.
            ema_scores: As for `record`.

        Raises:
            InputError: If the task has no update or no evaluation, the predictions are wrong as for
                `record`, or the earlier tasks' test rows are missing or have changed in number.
        """
        self._check_open()
        table = self._journal.table
        if not self.step or (self._announced is not None and not self._repeats(self._announced)):
            raise InputError("This task has no update. Call record() at least once in each.")
        if test_labels is None and test_predictions is None:
            table = tasks.ended(table, self.step)
        elif test_labels is None or test_predictions is None:
            raise InputError("Give both test_labels and test_predictions, or neither.")
        else:
            rows = self._labels.rows(test_labels, test_domains, "test")
            hits, _ = self._labels.score(test_predictions, rows, self._started, "test_predictions")
            table = tasks.tested(table, self.step, rows.size, hits)
        correct, has_nan = self._score(probe_predictions, self._started, "probe_predictions")
        table, values = self._scored(table, scores, ema_scores)
        correct = values if correct is None else correct
        if correct is None:
            self._check_evaluated()
        self._journal.update(table, correct)
        self._announced = None
        self._journal.diverged |= has_nan
        self._journal.save()

    def flush(self) -> None:
        """Save now. Call it before the loop writes a checkpoint, so that a kill leaves no hole.

        Raises:
            InputError: If the directory cannot be written.
        """
        if not self._journal.closed.is_set():
            self._journal.save()

    def close(self, finished: bool = True) -> None:
        """Save the run, bring `results.csv` up to date, and let other monitors open the run.

        A finished run is `"done"`, or `"diverged"` if its last loss was not finite or its last
        logits had a NaN. Calling this again does nothing.

        Args:
            finished: False leaves the run unfinished, for a loop that stops early to go on later.

        Raises:
            InputError: If the directory cannot be written.
        """
        try:
            if finished and self.step and not self._journal.closed.is_set():
                self._finish()
        finally:
            self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.close(finished=error is None)

    def _finish(self) -> None:
        table = self._journal.table
        try:
            if tasks.is_open(table) and not (table.metric and self._journal.diverged):
                self._check_evaluated(stacklevel=4)
        except InputError as error:  # Raising would lose the model of a loop that is through.
            warnings.warn(f"The run stays unfinished. {error}", stacklevel=3)
            return
        status = "diverged" if self._journal.diverged else "done"
        ended = tasks.ended(table, self.step)
        self._journal.update(ended.replace(status=status, ended_by_close=tasks.is_open(table)))

    def _evaluate_latest(self, scores: Any = None, ema_scores: Any = None) -> None:
        """Give the latest update its scores, while its task goes on. Without any, it diverged."""
        self._journal.update(*self._scored(self._journal.table, scores, ema_scores))
        self._journal.diverged = scores is None

    def _table_for_update(self) -> Record:
        """Return the table of tasks, with any that the next update starts."""
        table = self._journal.table
        if self._announced is not None and not self._continues(self._announced):
            return tasks.started(table, self._announced, self.step)
        if tasks.is_open(table):
            return table
        # The loop announces no tasks. Its one task goes on after a restart.
        cells = np.full(len(table.probe_size), not table.metric)
        if not self.step:
            return tasks.started(table, cells, 0)
        if (
            self._restarted
            and len(table.task_end) == 1
            and (table.metric or table.task_classes.all())
        ):
            return tasks.reopened(table)
        raise InputError(
            f"Task {len(table.task_end) - 1} ended with update {self.step}. Call start_task() "
            "before the next."
        )

    def _repeats(self, cells: np.ndarray) -> bool:
        """Tell whether a restarted loop that announces these cells means its latest task."""
        return self._restarted and np.array_equal(self._journal.table.task_classes[-1], cells)

    def _continues(self, cells: np.ndarray) -> bool:
        return self._repeats(cells) and tasks.is_open(self._journal.table)

    def _score(self, predictions: Any, started: np.ndarray, what: str) -> tuple[Any, bool]:
        if predictions is None:
            return None, False
        return self._labels.score(predictions, self._labels.probe, started, what)

    @property
    def _labels(self) -> Scorer:
        if self._scorer is None:
            raise InputError("This Monitor has a metric, and no labels. Give it scores={...}.")
        return self._scorer

    def _scored(
        self, table: Record, scores: Any, ema_scores: Any, is_baseline: bool = False
    ) -> tuple[Record, np.ndarray | None]:
        """Return the table with what the evaluations have shown, and any scores as an array."""
        if self._scorer and self._scorer.columns_are_labels and not table.columns_are_labels:
            table = table.replace(columns_are_labels=True)
        if scores is None and ema_scores is None:
            return table, None
        if self._scorer:
            raise InputError("This Monitor scores predictions. For scores, make one with metric=.")
        by_model = {"student": scores} | ({} if ema_scores is None else {"ema": ema_scores})
        if not is_baseline:
            table = scoring.with_models(table, list(by_model), bool(self._journal.evaluated))
        return scoring.read(table, by_model, self._expected)

    def _check_evaluated(self, stacklevel: int = 3) -> None:
        """Refuse to end a task that has no evaluation, and warn if its last update has none."""
        if self._journal.evaluated <= tasks.latest_start(self._journal.table):
            task = len(self._journal.table.task_end) - 1
            raise InputError(f"No update of task {task} was evaluated. {_EVALUATE_THE_END}")
        if self._journal.evaluated < self.step:
            warnings.warn(
                "A task's last update was not evaluated, so an earlier one stands for its end. "
                + _EVALUATE_THE_END,
                stacklevel=stacklevel,
            )

    def _check_open(self) -> None:
        if self._journal.closed.is_set():
            raise InputError(
                f"This Monitor is closed. To go on, open another with resume_at={self.step}."
            )
