"""Building, keeping and doing without the C++ library."""

import json
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import jaxcl
from jaxcl.errors import InputError
from jaxcl.kernels import library
from jaxcl.utils import paths
from tests.kernels.support import needs_kernels
from tests.support import MODULE, posix

pytestmark = [needs_kernels, posix]


@pytest.fixture
def builds(monkeypatch):
    """A compiler that counts its calls, and builds a library of one line."""
    Path("one.cc").write_text('extern "C" int jaxcl_lanes() { return 4; }')
    script = Path("compiler").absolute()
    script.write_text(
        '#!/bin/sh\necho >> builds\nfor last; do :; done\nc++ -shared -fPIC one.cc -o "$last"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    return lambda: len(Path("builds").read_text())


def kept():
    return sorted(paths.cache().glob("kernels/*/*"))


def test_a_library_is_built_once_for_each_source_width_jaxlib_and_processor(builds, monkeypatch):
    for _ in range(2):
        assert library._loaded(None).jaxcl_lanes() == 4
    assert builds() == 1
    Path("other").mkdir()
    changes = [
        (library, "_SOURCES", Path("other")),
        (library.jaxlib, "__version__", "0.0"),
        (paths.platform, "machine", lambda: "another"),
    ]
    for count, change in enumerate(changes, 2):
        monkeypatch.setattr(*change)
        library._loaded(None)
        assert builds() == count
    library._loaded(4)
    assert builds() == len(kept()) == 5


def test_a_damaged_library_is_never_loaded(builds):
    library._loaded(None)
    (file,) = kept()
    whole = file.read_bytes()
    file.unlink()  # This process has it mapped.
    file.write_bytes(whole[:-100] + bytes(100))
    library._loaded(None)
    assert builds() == 2 and file.read_bytes() == whole


def test_builds_at_the_same_time_leave_whole_files(builds):
    with ThreadPoolExecutor(4) as pool:
        assert [each.jaxcl_lanes() for each in pool.map(library._loaded, [None] * 4)] == [4] * 4
    assert all(file.stem.endswith(library._hash(file.read_bytes())) for file in kept()) and kept()


def test_it_works_without_a_cache(builds):
    paths.cache().write_text("A file in the folder's place.")
    assert library._loaded(None).jaxcl_lanes() == 4


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "no-such-compiler"), ("c++ -include missing.h", "missing.h")],
)
def test_a_failed_build_names_its_cause(monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(UserWarning, match=f"could not build.*{cause}.*JAXCL_KERNELS=xla"):
        assert library._register.__wrapped__(None) is None


def test_the_setting_chooses_xla_in_silence_and_refuses_other_words(monkeypatch):
    monkeypatch.setenv("JAXCL_KERNELS", "xla")
    with warnings.catch_warnings(action="error"):
        assert library.widest() is None and library.lanes_for(20) is None
    monkeypatch.setenv("JAXCL_KERNELS", "off")
    with pytest.raises(InputError, match="JAXCL_KERNELS is 'off', and must be cpp or xla"):
        library.widest()


_EXPERIMENT = """
from flax import linen
from jaxcl.config import Config, Data, Model

class Network(linen.Module):
    classes: int

    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Conv(16, (3, 3))(linen.Conv(4, (3, 3))(x)))
        return linen.Dense(self.classes)(x.reshape(len(x), -1))

def get_config():
    model = Model(network=Network)
    return Config(data=Data(source="digits"), model=model, seeds=(0,), methods=("finetune",))
"""


@pytest.mark.slow
def test_a_run_without_a_compiler_says_so_once_and_records_it():
    Path("own.py").write_text(_EXPERIMENT)
    command = [*MODULE, "--config=own.py", "--stop-after=2", "--no-report"]
    losses = {}
    for name, own in ("xla", {"PATH": str(Path(sys.executable).parent), "CXX": ""}), ("cpp", {}):
        done = subprocess.run(
            [*command, "--workdir", name], env=os.environ | own, capture_output=True, text=True
        )
        assert done.returncode == 0 and done.stderr.count("could not build") == (name == "xla")
        (recorded,) = json.loads(Path(name, "provenance.json").read_text())["commands"]
        assert recorded["kernels"].startswith(name)
        losses[name] = jaxcl.load(name).trace("finetune", 0).loss
    assert losses["cpp"] == pytest.approx(losses["xla"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-march=native", "-DJAXCL_LANES=4"])
def test_the_source_builds_without_warnings(flags):
    command = ["c++", "-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", flags, "-c"]
    files = ["-isystem", jax.ffi.include_dir(), library._SOURCES / "handlers.cc"]
    subprocess.run([*command, *files], check=True)
