"""Random changes to the inputs of a step. The memory, the probe and the test set keep theirs."""

from jaxcl.core.augmentation.settings import Augmentation

__all__ = ["Augmentation"]
