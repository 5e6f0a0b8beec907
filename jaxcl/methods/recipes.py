"""The named methods. A config changes their settings as `recipes.<method>.<part>.<field>`."""

from collections.abc import Callable
from typing import Any, Literal

from jaxcl import methods
from jaxcl.methods import Ema, MeanTeacher, Method, Part, Snapshot
from jaxcl.methods.parts.ar1 import BatchRule, ConsolidationRule


def finetune() -> Method:
    """Train on the new rows alone: the lower bound."""
    return Method((methods.CrossEntropy(),), replay=False)


def er() -> Method:
    """Join each batch with rows from the memory: experience replay."""
    return Method((methods.CrossEntropy(),))


def er_lwf(*, weight: float = 1.0, temperature: float = 2.0) -> Method:
    """Replay, and distil over the old classes only."""
    parts = methods.CrossEntropy(), methods.Distillation(weight, temperature)
    return Method(parts, teacher=Snapshot())


def er_clip(*, max_norm: float = 0.3) -> Method:
    """Replay, with the gradient of the new rows clipped."""
    return Method((methods.CrossEntropy(), methods.PlasticityClipping(max_norm)))


def er_ed(*, weight: float = 1.0, temperature: float = 1.0) -> Method:
    """Replay, and distil elastically from the student as it was before this task."""
    parts = methods.CrossEntropy(), methods.ElasticDistillation(weight, temperature)
    return Method(parts, teacher=Snapshot())


def er_mt_ed(*, weight: float = 1.0, temperature: float = 1.0, momentum: float = 0.99) -> Method:
    """Replay, and distil elastically from the moving average of the student."""
    parts = methods.CrossEntropy(), methods.ElasticDistillation(weight, temperature)
    return Method(parts, teacher=MeanTeacher(), ema=Ema(momentum))


def stable(*, weight: float = 1.0, momentum: float = 0.99) -> Method:
    """Train `er_mt_ed` with shifts and early storing, and serve its teacher with a fitted head."""
    method = _adding(er_mt_ed(weight=weight, momentum=momentum), methods.Discriminant())
    return method.replace(serve_ema=True, augment=True, store_early=True)


def steady() -> Method:
    """Replay with Muon, label smoothing and a RandAugment that keeps colours.

    This is the recommended method. It serves a growing average of the weights, with a fitted head.
    It has one setting for all data, and uses no task boundaries. On frozen features it is
    `random_lda`.
    """
    augmenting = methods.RandAugment(recolor=False)
    head = methods.Discriminant(shrinkage=0.2, momentum=0.995, share=0.11)
    return Method(
        (methods.SmoothedCrossEntropy(0.3), augmenting, head),
        ema=Ema(0.998, share=0.11),
        serve_ema=True,
        augment=True,
        store_early=True,
        overrides=_own_optimizer("muon", 0.01) | {"optimizer.reset": False},
        on_frozen_features="random_lda",
    )


def er_ace(*, original: bool = False) -> Method:
    """Replay, with the new rows' softmax over their own classes (Caccia et al., 2022).

    Only stored rows teach it to tell new classes from old, so they are stored as they come.
    `original` is the authors' code: a cosine head, unseen classes kept, and the two losses added.
    """
    if not original:
        return Method((methods.AsymmetricCrossEntropy(),), store_early=True)
    loss = methods.AsymmetricCrossEntropy(new_weight=1.0, replay_weight=1.0, keep_unseen=True)
    return Method((loss,), store_early=True, overrides={"model.cosine_scale": 10.0})


def derpp(*, alpha: float = 0.1, beta: float = 0.5) -> Method:
    """Replay stored logits (α) and labels (β): DER++ (Buzzega et al., 2020)."""
    return Method((methods.SeparateCrossEntropy(beta), methods.DarkReplay(alpha)))


def agem() -> Method:
    """Keep steps from raising the loss of a draw from the memory: A-GEM (Chaudhry et al., 2019)."""
    return Method((methods.SeparateCrossEntropy(), methods.Projection()))


def ewc(*, weight: float = 10.0, decay: float = 1.0) -> Method:
    """Hold important weights in place, with no memory: online EWC (Schwarz et al., 2018)."""
    return Method((methods.CrossEntropy(), methods.FisherPenalty(weight, decay)), replay=False)


def mir(*, candidates: int = 5, original: bool = False) -> Method:
    """Replay the rows that the next step would harm most (Aljundi et al., 2019).

    `original` is the authors' code: no candidate of the new classes, and the two losses added.
    """
    loss = methods.SeparateCrossEntropy() if original else methods.CrossEntropy()
    return Method((loss, methods.Interference(candidates, other_classes=original)))


def rar(*, repeats: int = 10, original: bool = False) -> Method:
    """Repeat each step, augmented anew: repeated augmented rehearsal (Zhang et al., 2022).

    `original` is the authors' code: RandAugment in place of shifts, and the two losses added.
    """
    if not original:
        return Method((methods.CrossEntropy(),), augment=True, repeats=repeats)
    strong = {"augmentation.rand_augment": 1, "augmentation.magnitude": 14}
    return Method((methods.SeparateCrossEntropy(),), repeats=repeats, overrides=strong)


def scr(*, temperature: float = 0.07) -> Method:
    """Replay with a contrastive loss, and predict by the nearest mean: SCR (Mai et al., 2021)."""
    loss = methods.Contrast(temperature, one_pass=True)
    return Method((loss,), nearest_mean=True, store_early=True)


def icarl() -> Method:
    """Distil, store by herding, and predict by the nearest mean: iCaRL (Rebuffi et al., 2017)."""
    parts = methods.BinaryDistillation(), methods.Herding()
    return Method(parts, teacher=Snapshot(), nearest_mean=True)


def gem(*, margin: float = 0.5) -> Method:
    """Keep steps from raising any stored task's loss: GEM (Lopez-Paz and Ranzato, 2017)."""
    return Method((methods.CrossEntropy(), methods.Constraints(margin)))


def lpr(*, omega: float = 4.0, beta: float = 2.0) -> Method:
    """Spare the activations of stored rows: layerwise proximal replay (Yoo et al., 2024)."""
    return Method((methods.CrossEntropy(), methods.Proximal(omega, beta)))


def ocar(*, asymmetric: bool = False) -> Method:
    """Replay with a natural gradient: OCAR (Urettini and Carta, 2025).

    That has another scale, so it brings the authors' rate, with no momentum. `asymmetric` gives
    OCAR-ACE.
    """
    loss = methods.AsymmetricCrossEntropy() if asymmetric else methods.CrossEntropy()
    plain = _own_optimizer(None, 7e-4) | {"optimizer.momentum": 0.0}
    return Method((loss, methods.Curvature()), store_early=True, overrides=plain)


def mkd(*, weight: float = 5.5, temperature: float = 4.0, momentum: float = 0.99) -> Method:
    """Replay with momentum knowledge distillation (Michel et al., 2024), and the authors' Adam."""
    return Method(
        (methods.MomentumDistillation(weight, temperature),),
        teacher=MeanTeacher(),
        ema=Ema(momentum, warmup_steps=0),
        store_early=True,
        overrides=_own_optimizer("adam", 5e-4),
    )


def cbp(*, rate: float = 1e-4) -> Method:
    """Keep replacing the least useful units: continual backprop (Dohare et al., 2024).

    It keeps the network able to learn. It has no memory, and does nothing against forgetting.
    """
    return Method((methods.CrossEntropy(), methods.UnitReplacement(rate)), replay=False)


def er_undersample() -> Method:
    """Replay, with each class of a task cut to the size of the rarest in the memory."""
    return Method((methods.CrossEntropy(), methods.Undersampling()))


def er_class_weight() -> Method:
    """Replay, with each class weighted by the inverse of its count in the task and the memory."""
    return Method((methods.CrossEntropy(), methods.ClassWeights()))


def ar1(
    *,
    consolidation: ConsolidationRule = "repeated",
    batches: BatchRule = "proportional",
    si_weight: float | None = None,
) -> Method:
    """Train as AR1* (Pellegrini et al., 2020), which replays latents with `model.latent_layer`."""
    parts = (
        methods.CrossEntropy(),
        methods.SharedBatches(batches),
        methods.BatchRenormalisation(),
        methods.CopyWeights(consolidation),
        methods.SynapticIntelligence(si_weight),
        methods.RandomReplacement(),
    )
    return Method(parts)


def ar1_undersample(
    *,
    consolidation: ConsolidationRule = "repeated",
    batches: BatchRule = "pooled",
    si_weight: float | None = None,
) -> Method:
    """Add undersampling to AR1*. So few new rows are left that they are pooled with the memory."""
    method = ar1(consolidation=consolidation, batches=batches, si_weight=si_weight)
    return _adding(method, methods.Undersampling())


def ar1_class_weight(
    *,
    consolidation: ConsolidationRule = "repeated",
    batches: BatchRule = "proportional",
    si_weight: float | None = None,
) -> Method:
    """Add class weights to AR1*."""
    method = ar1(consolidation=consolidation, batches=batches, si_weight=si_weight)
    return _adding(method, methods.ClassWeights())


def joint(*, at_once: bool = False) -> Method:
    """Train on all the data so far, or on all of it from the start: the upper bound."""
    return Method((methods.CrossEntropy(), methods.AllData(at_once)), replay=False)


def ncm(*, distance: Literal["cosine", "euclidean"] = "euclidean") -> Method:
    """Predict by the nearest class mean of frozen features."""
    return _on_frozen_features(methods.StreamingMeans(distance))


def slda(*, prior: float = 1.0) -> Method:
    """Fit a streaming linear discriminant to frozen features (Hayes and Kanan, 2020)."""
    return _on_frozen_features(methods.StreamingLDA(prior))


def ranpac(*, size: int = 10_000, ridge: float = 0.3) -> Method:
    """Fit ridge regression to random features: RanPAC (McDonnell et al., 2023) with no adapter."""
    return _on_frozen_features(methods.RandomRidge(size, ridge))


def random_lda(*, size: int | None = None, ridge: float = 0.3) -> Method:
    """Fit a discriminant by angle to random features. A class of few examples counts in full."""
    return _on_frozen_features(methods.RandomLDA(size, ridge))


def fecam(*, shrinkage: float = 1.0) -> Method:
    """Fit a covariance of frozen features for each class: FeCAM (Goswami et al., 2023)."""
    return _on_frozen_features(methods.ClassCovariances(shrinkage))


def lora(method: Method | None = None) -> Method:
    """Train only a head and LoRA's adapters (Hu et al., 2022), by `method` or else by `er`."""
    method = method or er()
    return method.replace(overrides=dict(method.overrides) | {"model.tuning": "lora"})


def l2p(*, weight: float = 0.1, task_free: bool = False) -> Method:
    """Train a pool of prompts, with no memory: learning to prompt (Wang et al., 2022).

    With `task_free`, the softmax is over the classes of the batch, and not over the task's.
    """
    loss = methods.AsymmetricCrossEntropy() if task_free else methods.TaskCrossEntropy()
    overrides = {
        "model.tuning": "prompts",
        "model.prompt_init": "small",
        "optimizer.transform": "adam",
        "optimizer.learning_rate": 0.001875,  # The authors' 0.03 is for a batch of 256.
        "optimizer.base_batch_size": 16,
    }
    return Method((loss, methods.KeyPull(weight)), replay=False, overrides=overrides)


def _on_frozen_features(head: Part) -> Method:
    """Fit only `head`, in one epoch, since each example counts once."""
    once = {"stream.epochs": 1, "stream.first_task_epochs": None}
    return Method((head,), replay=False, overrides={"model.tuning": "head"} | once)


def _own_optimizer(transform: str | None, rate: float) -> dict[str, Any]:
    """Override the optimiser and both rates, since the experiment's are for SGD."""
    fields = {"transform": transform, "learning_rate": rate, "later_learning_rate": None}
    return {f"optimizer.{field}": value for field, value in fields.items()}


def _adding(method: Method, part: Part) -> Method:
    return method.replace(parts=(*method.parts, part))


_PAPERS = finetune, er, er_lwf, er_clip, er_ed, er_mt_ed, er_undersample, er_class_weight
_LATENT_REPLAY = ar1, ar1_undersample, ar1_class_weight
_OTHERS = joint, er_ace, derpp, agem, ewc, mir, rar, stable, steady, scr, icarl, gem, lpr, ocar, mkd
_PRETRAINED = ncm, slda, ranpac, random_lda, fecam, lora, l2p
BUILT_IN: dict[str, Callable[[], Method]] = {
    recipe.__name__: recipe for recipe in (*_PAPERS, *_LATENT_REPLAY, *_OTHERS, cbp, *_PRETRAINED)
}
