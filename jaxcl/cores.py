"""A CPU as several devices, so that each core can train runs of its own."""

import os

_MOST = 8  # Each device holds a copy of the data, and a container may see cores that it cannot use.


def as_devices() -> None:
    """Call before JAX is imported. JAX's own settings, where set, prevail."""
    if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(min(cores or 1, _MOST)))
