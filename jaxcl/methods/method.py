"""`Method`: a few parts, a teacher and some switches, and the traits that follow from them."""

from typing import Any, Literal

from jaxcl.methods.base import HOOKS, Part, has_hook, needs_of
from jaxcl.methods.teachers import Ema, Teacher
from jaxcl.utils.bounds import Steps
from jaxcl.utils.pytree import Node, static


class Method(Node):
    """A continual-learning method. `replace` gives a changed copy.

        Method([CrossEntropy(), ElasticDistillation()], teacher=Snapshot())

    Attributes:
        parts: What it does. Their losses are added, and their other hooks are called in turn.
        replay: Whether it has a memory, and replays from it.
        teacher: `Snapshot()` or `MeanTeacher()`, for a part that distils.
        ema: The moving average, of a mean teacher or for `evaluation.ema`.
        serve_ema: Evaluate, report and export the moving average in place of the student.
        nearest_mean: Add `NearestMean`.
        augment: Shift images by up to a sixteenth of their side, if the config has no augmentation.
        repeats: Updates for each of the stream's steps.
        store_early: Offer rows to the memory after each step, also where tasks have ends.
        overrides: Fields of `model`, `optimizer`, `augmentation` and `memory`, and the stream's
            epochs and batch size, that it sets for itself: `{"optimizer.transform": "adam"}`.
        on_frozen_features: The streaming head that runs in its place where only a head is trained:
            with `model.tuning="head"`, or the `linear` network.
    """

    parts: tuple[Part, ...]
    replay: bool = static(default=True)
    teacher: Teacher = Teacher()
    ema: Ema = Ema()
    serve_ema: bool = static(default=False)
    nearest_mean: bool = static(default=False)
    augment: bool = static(default=False)
    repeats: Steps = static(default=1)
    store_early: bool = static(default=False)
    overrides: Any = static(default=())
    on_frozen_features: Literal["ncm", "slda", "ranpac", "fecam", "random_lda"] | None = static(
        default=None
    )

    def __post_init__(self) -> None:
        if isinstance(self.overrides, dict):  # As pairs, it can be hashed.
            object.__setattr__(self, "overrides", tuple(sorted(self.overrides.items())))


def parts_with(method: Method, hook: str) -> list[Part]:
    """Return the parts to call this hook on."""
    return [part for part in method.parts if has_hook(part, hook)]


class Traits:
    """Which parts of a method have each hook, and what that asks of the code around the step."""

    def __init__(self, method: Method):
        self.parts_with = {hook: parts_with(method, hook) for hook in HOOKS}
        needs = [needs_of(part) for part in method.parts]

        self.chooses_rows = self._uses("task_rows")
        self.composes_batches = self._uses("task_batches")
        self.plans_tasks = self.chooses_rows or self.composes_batches  # On the host.
        self.needs_all_data = any(each.all_data for each in needs)
        self.needs_new_classes = any(each.new_classes for each in needs)

        self.stores_tasks = any(each.task_ids for each in needs)  # With each stored example.
        self.stores_each_step = method.store_early or self._uses("note")
        self.chooses_replay = self._uses("choose")
        self.admits = self._uses("admit")  # It has its own rule for what the memory keeps.

        self.starts_tasks = self._uses("start_task")
        self.counts_tasks = self.stores_tasks or self.starts_tasks or self.admits
        declared = self.stores_tasks or any(each.boundaries for each in needs)
        self.needs_boundaries = declared or self.plans_tasks or self._uses("start_task", "end_task")
        admitting_tasks = [] if self.stores_each_step else self.parts_with["admit"]
        given_tasks = self.parts_with["end_task"] + admitting_tasks
        self.reads_whole_tasks = any(needs_of(part).inputs for part in given_tasks)

        self.changes_inputs = self._uses("transform_batch")
        self.splits_gradient = self._uses("gradients")
        self.distils = type(method.teacher) is not Teacher
        self.logs = self._uses("log")

        self.changes_evaluated = self._uses("eval_weights")  # They are not the stored weights.
        # A task's last evaluation must then wait for its end.
        self.changes_at_task_end = self._uses("end_task", "eval_weights")
        self.fits_heads = any(each.state_per_model for each in needs)
        self.memory_passes = sum(each.memory_pass for each in needs)  # For each evaluation.

    def _uses(self, *hooks: str) -> bool:
        return any(self.parts_with[hook] for hook in hooks)
