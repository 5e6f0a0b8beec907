"""Build the C++ kernels with the system's compiler, cache them, and call them through `jax.ffi`."""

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
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax import Array

from jaxcl.errors import InputError
from jaxcl.utils import atomic, paths

NARROWEST = 4  # Lanes of a vector.

_ONE_AT_A_TIME = threading.Lock()
_SOURCES = Path(__file__).parent / "cpp"
_HANDLERS = ["convolve", "window_gradient", "sparse_product"]
_HANDLERS += ["moments", "normalise", "normalise_backward"]
_FLAGS = "-std=c++17 -O2 -march=native -ffp-contract=fast -fPIC -shared -fvisibility=hidden"


class Epilogue(NamedTuple):
    """What a kernel applies to its result: min(relu(value × scale + bias + shortcut), cap)."""

    scale: Array | None = None  # [channels]
    bias: Array | None = None  # [channels]
    shortcut: Array | None = None  # Shaped like the result.
    cap: Array | None = None  # [channels]
    relu: bool = False

    @property
    def arrays(self) -> list[Array]:
        return [each for each in self[:-1] if each is not None]

    @property
    def settings(self) -> list[bool]:
        return [*(each is not None for each in self[:-1]), self.relu]


def call(
    handler: str,
    lanes: int,
    arrays: Sequence[Array],
    shapes: Sequence[Sequence[int]],
    settings: Sequence[int] = (),
) -> list[Array]:
    """Call a handler of `cpp/handlers.cc` on NHWC and HWIO arrays, for float32 of `shapes`."""
    devices = max(1, jax.sharding.get_abstract_mesh().size)  # A sweep's devices share the cores.
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    kernel = jax.ffi.ffi_call(f"jaxcl_{handler}_{lanes}", results, vmap_method="sequential")
    return list(kernel(*arrays, settings=np.array([*settings, devices], np.int64)))


def wanted() -> bool:
    """Tell whether this is a CPU, and `JAXCL_KERNELS` does not choose XLA's path."""
    choice = os.environ.get("JAXCL_KERNELS") or "cpp"
    if choice not in ("cpp", "xla"):
        raise InputError(f"JAXCL_KERNELS is {choice!r}, and must be cpp or xla.")
    return choice == "cpp" and jax.default_backend() == "cpu"


def widest() -> int | None:
    """Return this machine's lanes a vector, or None on XLA's path. The first call may compile."""
    return _registered(None) if wanted() else None


def lanes_for(channels: int) -> int | None:
    """Return the lanes of the widest vectors that `channels` fill. Each width has its library."""
    most = widest()
    if most is None or channels >= most:
        return most
    return _registered(2 ** (channels.bit_length() - 1)) if channels >= NARROWEST else None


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
        jax.ffi.register_ffi_target(f"jaxcl_{name}_{lanes}", handler, platform="cpu")
    return lanes


def _loaded(lanes: int | None) -> ctypes.CDLL:
    """Load the library from the cache, or else build it. By default it has the widest vectors.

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
        kept = folder / f"{key}-{_hash(built.read_bytes())}.so"
        with contextlib.suppress(OSError):  # Without a cache, each process builds its own.
            atomic.write(kept, built.read_bytes())  # Processes that build at once need no lock.
            return ctypes.CDLL(str(kept))
        return ctypes.CDLL(str(built))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
