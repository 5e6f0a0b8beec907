"""The built-in methods, their parts, and what a method of your own is made of."""

from jaxcl.core.augmentation import Augmentation
from jaxcl.core.state import Batch, Head, Output, Renorm, Weights, unit
from jaxcl.evaluation.accuracy import masked
from jaxcl.methods.arguments import (
    Admission,
    Context,
    Forward,
    Setup,
    Task,
    Terms,
    Update,
    WithStudent,
)
from jaxcl.methods.base import Needs, Part
from jaxcl.methods.method import Method
from jaxcl.methods.teachers import Ema, MeanTeacher, Snapshot
from jaxcl.models.layer_matrices import layer_matrices, with_layer_matrices
from jaxcl.streams.stream import Batches
from jaxcl.utils import bounds
from jaxcl.utils.pytree import static

# isort: split
# The parts import the names above from here, and the recipes use the parts from here.
from jaxcl.methods.parts.augmentation import RandAugment, SecondView
from jaxcl.methods.parts.cross_entropy import (
    AsymmetricCrossEntropy,
    CrossEntropy,
    SeparateCrossEntropy,
    SmoothedCrossEntropy,
    cross_entropy,
)

# isort: split
from jaxcl.methods.parts.ar1 import (
    BatchRenormalisation,
    CopyWeights,
    RandomReplacement,
    SharedBatches,
)
from jaxcl.methods.parts.balancing import ClassWeights, Undersampling
from jaxcl.methods.parts.cbp import UnitReplacement
from jaxcl.methods.parts.clipping import PlasticityClipping, StepLimit
from jaxcl.methods.parts.discriminant import Discriminant
from jaxcl.methods.parts.distillation import (
    DarkReplay,
    Distillation,
    ElasticDistillation,
    MomentumDistillation,
)
from jaxcl.methods.parts.gem import Constraints, Projection
from jaxcl.methods.parts.icarl import BinaryDistillation, Herding, NearestMean
from jaxcl.methods.parts.joint import AllData
from jaxcl.methods.parts.lpr import Proximal
from jaxcl.methods.parts.mir import Interference
from jaxcl.methods.parts.ocar import Curvature
from jaxcl.methods.parts.penalties import FisherPenalty, SynapticIntelligence
from jaxcl.methods.parts.prompts import KeyPull, TaskCrossEntropy
from jaxcl.methods.parts.scr import Contrast
from jaxcl.methods.parts.streaming_heads import (
    ClassCovariances,
    RandomLDA,
    RandomRidge,
    StreamingLDA,
    StreamingMeans,
)
from jaxcl.methods.recipes import *  # noqa: F403

# ruff: noqa: F405
__all__ = [  # noqa: RUF022
    # Methods.
    "finetune", "er", "er_clip", "er_lwf", "er_ed", "er_mt_ed", "stable", "er_ace", "derpp", "agem",
    "ewc", "mir", "rar", "ar1", "ar1_undersample", "ar1_class_weight", "er_undersample",
    "er_class_weight", "joint", "ncm", "slda", "ranpac", "fecam", "lora", "l2p",
    "steady", "scr", "icarl", "gem", "lpr", "ocar", "mkd", "cbp", "random_lda",
    # Their parts and teachers.
    "CrossEntropy", "SeparateCrossEntropy", "AsymmetricCrossEntropy", "Distillation",
    "ElasticDistillation", "DarkReplay", "FisherPenalty", "SynapticIntelligence", "Projection",
    "PlasticityClipping", "StepLimit", "Interference", "Discriminant", "NearestMean", "CopyWeights",
    "BatchRenormalisation", "ClassWeights", "Undersampling", "SharedBatches", "RandomReplacement",
    "AllData", "StreamingMeans", "StreamingLDA", "RandomRidge", "ClassCovariances",
    "TaskCrossEntropy", "KeyPull", "Contrast", "BinaryDistillation", "Herding", "Constraints",
    "SmoothedCrossEntropy", "Proximal", "Curvature", "MomentumDistillation", "RandAugment",
    "UnitReplacement", "RandomLDA", "Snapshot", "MeanTeacher", "Ema",
    # Writing your own.
    "Method", "Part", "Needs", "static", "bounds", "Setup", "Context", "Forward", "Update", "Task",
    "Batch", "Batches", "Weights", "Output", "Terms", "Head", "Renorm", "WithStudent", "Admission",
    "cross_entropy", "masked", "unit", "layer_matrices", "with_layer_matrices", "Augmentation",
    "SecondView",
]  # fmt: skip
