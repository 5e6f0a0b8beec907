"""Reach gs://, s3:// and az:// through fsspec, and keep local copies of data from there."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import filelock
import fsspec

from jaxcl.errors import InputError
from jaxcl.utils import paths

_FILE_SYSTEMS = {"gs": "gcs", "s3": "s3", "az": "az"}  # Each scheme's name in fsspec.
_VERSION = "size", "generation", "ETag", "etag"  # What a listing says of an object's content.


def file_system(url: str) -> Any:
    """Raises `InputError` if jaxcl cannot use this URL."""
    scheme, _, rest = url.partition("://")
    if scheme not in _FILE_SYSTEMS or not rest.strip("/"):
        raise InputError(f"{url} is neither a local path nor a gs://, s3:// or az:// bucket.")
    if set(rest) & set("[*?"):  # fsspec would take it for a pattern.
        raise InputError(f"A path in a bucket cannot have [, * or ?, as {url} does.")
    try:
        # A cached listing would hide other processes' locks and traces.
        return fsspec.filesystem(_FILE_SYSTEMS[scheme], use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}.") from error


def copy_of(folder: str, name: str) -> Path:
    """The local copy of the file or folder `name` in the URL `folder`, brought up to date.

    Where the bucket has nothing of that name, neither has the copy, unless jaxcl downloaded it.
    """
    root, url = paths.data(folder), f"{folder.rstrip('/')}/{name}"
    system, listed = file_system(url), root / ".listings" / f"{name}.json"
    try:
        listed.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{listed}.lock"):
            known = json.loads(listed.read_bytes()) if listed.exists() else {}
            wanted = _listing(system, folder, url)
            for path in (path for path in known if known[path] != wanted.get(path)):
                (root / path).unlink(missing_ok=True)

            def download(path: str) -> None:
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                system.get_file(f"{folder.rstrip('/')}/{path}", str(root / path))

            stale = [p for p in wanted if wanted[p] != known.get(p) or not (root / p).exists()]
            # Until they have all come, they are listed with no version.
            _record(listed, wanted | dict.fromkeys(stale))
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(download, stale))
            _record(listed, wanted)
    except Exception as error:  # A bucket's client has errors of its own.
        raise InputError(f"Cannot copy {url} to {root}: {error!r}.") from error
    return root / name


def _listing(system: Any, folder: str, url: str) -> dict[str, Any]:
    """The version of each object at or under `url`, by its path within `folder`."""
    prefix, versions = folder.partition("://")[2].rstrip("/") + "/", {}
    for key, about in system.find(url, detail=True).items():
        if ".." in PurePosixPath(path := key.removeprefix(prefix)).parts or path.startswith("/"):
            raise ValueError(f"{key} cannot be a file's name")
        if about["type"] == "file" and not key.endswith("/"):  # Consoles mark folders so.
            versions[path] = [about.get(each) for each in _VERSION]
    return versions


def _record(file: Path, versions: dict[str, Any]) -> None:
    partial = Path(f"{file}.partial")
    partial.write_text(json.dumps(versions))
    partial.replace(file)
