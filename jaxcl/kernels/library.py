"""Building the C++ kernels with the system's compiler, keeping them, and telling XLA of them."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
import warnings
from pathlib import Path

import jax
import jaxlib

from jaxcl.errors import InputError
from jaxcl.utils import paths

NARROWEST = 4  # Lanes of a vector.

_ONE_AT_A_TIME = threading.Lock()
_SOURCES = Path(__file__).parent / "cpp"
_HANDLERS = ["convolve", "window_gradient", "sparse_product", "dense_product"]
_HANDLERS += ["moments", "normalise", "normalise_backward"]
_FLAGS = "-std=c++17 -O2 -march=native -ffp-contract=fast -fPIC -shared -fvisibility=hidden"


def wanted() -> bool:
    """Whether this is a CPU, and `JAXCL_KERNELS` does not choose XLA's path."""
    choice = os.environ.get("JAXCL_KERNELS") or "cpp"
    if choice not in ("cpp", "xla"):
        raise InputError(f"JAXCL_KERNELS is {choice!r}, and must be cpp or xla.")
    return choice == "cpp" and jax.default_backend() == "cpu"


def widest() -> int | None:
    """The lanes of this machine's vectors, or None on XLA's path. The first call may compile."""
    return _registered(None) if wanted() else None


def lanes_for(channels: int) -> int | None:
    """The widest vectors that so many channels fill. Each width is a library of its own."""
    if (most := widest()) is None or channels >= most:
        return most
    return _registered(2 ** (channels.bit_length() - 1)) if channels >= NARROWEST else None


def target(handler: str, lanes: int) -> str:
    return f"jaxcl_{handler}_{lanes}"


def _registered(lanes: int | None) -> int | None:
    with _ONE_AT_A_TIME:  # XLA refuses a second handler of the same name.
        return _register(lanes)


@functools.cache
def _register(lanes: int | None) -> int | None:
    try:
        library = _loaded(lanes)
    except (OSError, subprocess.CalledProcessError) as error:
        printed = getattr(error, "stderr", "").strip().splitlines()
        cause = next((line for line in printed if "error" in line), error)
        warnings.warn(
            f"jaxcl could not build its CPU kernels ({cause}), so networks take XLA's slower "
            "path. Install g++ or clang++, or name a compiler in CXX. JAXCL_KERNELS=xla chooses "
            "that path without this message.",
            stacklevel=1,
        )
        return None
    lanes = int(library.jaxcl_lanes())
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"jaxcl_{name}"))
        jax.ffi.register_ffi_target(target(name, lanes), handler, platform="cpu")
    return lanes


def _loaded(lanes: int | None) -> ctypes.CDLL:
    """The library from the cache, or else newly built. By default it has the widest vectors.

    A file's name ends with the hash of its content, since a damaged one may crash or mislead.
    """
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS.split()]
    command += [f"-DJAXCL_LANES={lanes}"] if lanes else []
    sources = [file.read_bytes() for file in sorted(_SOURCES.iterdir())]
    key = _hash(repr((sources, command, jaxlib.__version__)).encode())
    folder = paths.for_processor("kernels")
    for kept in sorted(folder.glob(f"{key}-*.so")):
        with contextlib.suppress(OSError):  # Such as one for another system's C++ library.
            if kept.stem == f"{key}-{_hash(kept.read_bytes())}":
                return ctypes.CDLL(str(kept))
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, "kernels.so")
        files = ["-isystem", jax.ffi.include_dir(), str(_SOURCES / "handlers.cc"), "-o", str(built)]
        subprocess.run([*command, *files], check=True, capture_output=True, text=True)
        with contextlib.suppress(OSError):  # Without a cache, each process builds its own.
            return ctypes.CDLL(str(_keep(built.read_bytes(), folder, key)))
        return ctypes.CDLL(str(built))


def _keep(content: bytes, folder: Path, key: str) -> Path:
    """It appears whole or not at all, so processes that build at once need no lock."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, "partial")
        partial.write_bytes(content)
        return partial.replace(folder / f"{key}-{_hash(content)}.so")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
