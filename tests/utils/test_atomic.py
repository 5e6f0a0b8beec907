import stat
from pathlib import Path

from jaxcl.utils import atomic


def test_a_private_file_stays_private():
    path = Path("learner")
    atomic.write(path, b"old")
    path.chmod(0o600)
    atomic.write(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)
