"""The folders for caches and data sets, and local copies of data sets that lie in buckets.

fsspec and filelock are imported late, since `jaxcl --help` imports this module.
"""

import contextlib
import hashlib
import json
import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import platformdirs

from jaxcl.errors import InputError
from jaxcl.utils import atomic

PACKAGE = Path(__file__).parents[1]  # The folder of jaxcl itself.
# They lie in the package once it is installed, and beside it in a checkout.
EXPERIMENTS = (PACKAGE if (PACKAGE / "experiments").is_dir() else PACKAGE.parent) / "experiments"

_FILE_SYSTEMS = {"gs": "gcs", "s3": "s3", "az": "az"}  # Each scheme's name in fsspec.
_VERSION = "size", "generation", "ETag", "etag"  # What a listing says of an object's content.


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).absolute()


def shipped() -> dict[str, Path]:
    """Return the shipped experiments' files, by name."""
    return {path.stem: path for path in sorted(EXPERIMENTS.glob("*.py"))}


def cache() -> Path:
    """Return the folder for what can be made again: decoded data and compiled programs."""
    return absolute(os.environ.get("JAXCL_CACHE_DIR") or platformdirs.user_cache_dir("jaxcl"))


def for_processor(name: str) -> Path:
    """Return a cache for machine code. A cluster's nodes may share a home but not a kind of CPU."""
    lines = [platform.machine()]
    with contextlib.suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        lines += [line for line in first if line.startswith(("model name", "flags", "Features"))]
    return cache() / name / hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def data(given: str | os.PathLike[str] | None = None) -> Path:
    """Return the folder that holds the data sets. For a bucket, it holds their local copies."""
    url = data_bucket(given)
    if url:
        return cache() / "buckets" / hashlib.sha256(url.rstrip("/").encode()).hexdigest()[:12]
    return absolute(given or os.environ.get("JAXCL_DATA_DIR") or cache())


def data_bucket(given: str | os.PathLike[str] | None = None) -> str | None:
    """Return the data folder's URL, or None if it is on a disk."""
    chosen = os.fspath(given or os.environ.get("JAXCL_DATA_DIR", ""))
    return chosen if "://" in chosen else None


def file_system(path: str | os.PathLike[str]) -> Any:
    """Return fsspec's file system for a path or a URL. Raise `InputError` for an unusable URL."""
    import fsspec

    scheme, is_url, rest = os.fspath(path).partition("://")
    if not is_url:
        return fsspec.filesystem("file")
    if scheme not in _FILE_SYSTEMS or not rest.strip("/"):
        raise InputError(f"{path} is neither a local path nor a gs://, s3:// or az:// bucket.")
    if set(rest) & set("[*?"):  # fsspec would take it for a pattern.
        raise InputError(f"A path in a bucket cannot have [, * or ?, as {path} does.")
    try:
        # A cached listing would hide other processes' locks and traces.
        return fsspec.filesystem(_FILE_SYSTEMS[scheme], use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {path}: {error}.") from error


def local_copy(folder: str, name: str) -> Path:
    """Update the local copy of the file or folder `name` in the URL `folder`, and return its path.

    Where the bucket has nothing of that name, neither has the copy, unless jaxcl downloaded it.
    """
    import filelock

    folder = folder.rstrip("/")
    root = data(folder)
    system = file_system(f"{folder}/{name}")
    listing = root / ".listings" / f"{name}.json"

    def download(path: str) -> None:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        system.get_file(f"{folder}/{path}", str(root / path))

    try:
        listing.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{listing}.lock"):
            known = json.loads(listing.read_bytes()) if listing.exists() else {}
            wanted = _versions(system, folder, name)
            for path, version in known.items():
                if version != wanted.get(path):
                    (root / path).unlink(missing_ok=True)
            stale = [p for p in wanted if wanted[p] != known.get(p) or not (root / p).exists()]
            # Until they have all come, they are listed with no version.
            atomic.write(listing, json.dumps(wanted | dict.fromkeys(stale)).encode())
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(download, stale))
            atomic.write(listing, json.dumps(wanted).encode())
    except Exception as error:  # A bucket's client has errors of its own.
        raise InputError(f"Cannot copy {folder}/{name} to {root}: {error!r}.") from error
    return root / name


def _versions(system: Any, folder: str, name: str) -> dict[str, Any]:
    """Find the version of each object at or under `name`, by its path within `folder`."""
    versions = {}
    for key, about in system.find(f"{folder}/{name}", detail=True).items():
        path = key.removeprefix(folder.partition("://")[2] + "/")
        if ".." in PurePosixPath(path).parts or path.startswith("/"):
            raise ValueError(f"{key} cannot be a file's name")
        if about["type"] == "file" and not key.endswith("/"):  # Consoles mark folders so.
            versions[path] = [about.get(each) for each in _VERSION]
    return versions
