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
