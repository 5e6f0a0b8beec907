import subprocess
import sys
from pathlib import Path

import jax
import psutil
import pytest

from jaxcl.utils import machine


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {"memory.max": "4000\n"}, 4000),  # A container.
        ("0::/job/step\n", {"job/memory.max": "3000\n", "job/step/memory.max": "max\n"}, 3000),
        ("5:cpu:/\n4:memory:/job\n", {"memory/job/memory.limit_in_bytes": "2000\n"}, 2000),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        (None, {}, None),  # Not Linux.
    ],
)
def test_memory_is_the_lowest_limit_of_the_machine_and_its_groups(
    tmp_path, groups, files, expected
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.memory_bytes(tmp_path) == (expected or psutil.virtual_memory().total)


def test_warnings_are_shown_whatever_level_an_experiment_logs_at(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    script = """
import logging, warnings
from jaxcl.utils import machine
machine.enable_compilation_cache()
logging.basicConfig(level=logging.ERROR)
warnings.warn("Take care.")
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "UserWarning: Take care." in ended.stderr


def mappings():
    return Path("/proc/self/maps").read_text().count("\n")


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
@pytest.mark.slow
def test_programs_are_dropped_only_when_their_mappings_near_the_limit(monkeypatch):
    function = jax.jit(lambda x: x.sum())
    for size in range(1, 20):
        function(jax.numpy.ones(size, device=jax.devices("cpu")[0]))
    before = mappings()
    monkeypatch.setattr(machine, "_most_mappings", lambda: 3 * before)
    machine.make_room_for_programs()
    assert function._cache_size() == 19
    monkeypatch.setattr(machine, "_most_mappings", lambda: before)
    machine.make_room_for_programs()
    assert function._cache_size() == 0 and mappings() < before - 19
