"""Which kind of device a command runs on, and at what precision."""

import collections
from collections.abc import Iterable

import jax

from jaxcl.config.schema import Compute
from jaxcl.errors import InputError

_COSTS = {
    "gpu": "keeps a GPU from its TensorFloat-32 units",
    "tpu": "takes a TPU six passes for each product",
}


def keep_to_the_cpu() -> None:
    """Call before JAX's first use. On one worker of a pod, starting the TPU would wait for all."""
    jax.config.update("jax_platforms", "cpu")


def require(platform: str) -> None:
    """JAX itself falls back to the CPU, for example where another process has the TPU."""
    if (found := jax.default_backend()) == platform:
        return
    try:
        jax.devices(platform)
        cause = f"JAX has chosen the {found}. Set JAX_PLATFORMS"
    except RuntimeError as error:
        extra = "jaxcl[tpu]" if platform == "tpu" else "jaxcl[cuda12] or jaxcl[cuda13]"
        cause = f"JAX has no such device ({error}). Install {extra}, and check that it is free"
    raise InputError(f"--platform is {platform}, but {cause}.")


def in_words(computes: Iterable[Compute]) -> str:
    """For the start of a run."""
    platform, computes = jax.default_backend(), list(dict.fromkeys(computes))
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    devices = ", ".join(f"{count} × {kind}" for kind, count in kinds.items())
    precisions = [
        each.dtype if platform == "cpu" else f"{each.dtype} at precision {each.matmul_precision}"
        for each in computes
    ]
    line = f"Devices: {devices}, in {' and '.join(dict.fromkeys(precisions))}"
    if platform in _COSTS and Compute() in computes:
        line += f", which {_COSTS[platform]}. The variant :native uses the device's own precision"
    return line
