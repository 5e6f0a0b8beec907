"""Checkpoints by themselves. `tests/runner/test_resuming.py` has them within runs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from jaxcl.storage import checkpoints
from tests.support import assert_same

ONE_HOST = """
import sys
from pathlib import Path
import jax, numpy as np
from jaxcl.storage import checkpoints

address, me = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, me, cluster_detection_method="deactivate", coordinator_bind_address=address
)
for count in range(1 + 2 * me):  # If either waited for the other, process 1 would hang.
    path = Path(f"step-1-{me}-{count}").absolute()
    checkpoints.save(path, {"weights": np.full((2, 3), 10 * me + count, np.float32)})
    assert checkpoints.read(path)["weights"][0, 0] == 10 * me + count
"""


@pytest.mark.parametrize("folder", ["plain", "rate[0.1]"])
def test_each_row_comes_back_in_its_type(folder):
    states = {
        "step": np.array([3, 4, 5], np.int32),
        "memory": {
            "x": np.arange(12).reshape(3, 4).astype(ml_dtypes.bfloat16),
            "filled": np.eye(3, dtype=bool),
        },
    }
    rows = [
        {"step": states["step"][i], "memory": {k: a[i] for k, a in states["memory"].items()}}
        for i in (2, 0)
    ]
    path = Path(folder, "step-1-abc-0").absolute()
    checkpoints.save(path, states)
    assert_same(checkpoints.restore(path, rows[0], [2, 0]), rows)


@pytest.mark.slow
def test_each_host_saves_in_its_own_time_and_one_process_reads_them_all():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = sys.executable, "-c", ONE_HOST, address
    hosts = [subprocess.Popen([*command, me], env=environment) for me in "01"]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    for name, value in ("0-0", 0), ("1-0", 10), ("1-2", 12):
        stored = checkpoints.read(Path(f"step-1-{name}").absolute())
        assert_same(stored, {"weights": np.full((2, 3), value, np.float32)})
