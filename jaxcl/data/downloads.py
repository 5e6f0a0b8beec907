"""Download a benchmark's files. Each appears under its name only once its checksum is right."""

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxcl.errors import InputError

_RETRIES = 2  # For each host, after pauses of 1 and 2 seconds.


class Download(NamedTuple):
    hosts: tuple[str, ...]  # Tried in turn.
    sha256: Mapping[str, str]  # By file.
    megabytes: int


def offline() -> bool:
    return os.environ.get("JAXCL_OFFLINE", "0") not in ("", "0")


def fetch(download: Download, folder: Path, shown: bool) -> None:
    """Download the files that `folder` lacks. One that it has is never replaced."""
    if offline():
        raise InputError("JAXCL_OFFLINE forbids a download.")
    mirror = os.environ.get("JAXCL_MIRROR", "").rstrip("/")
    hosts = [f"{mirror}/{folder.name}/"] if mirror else download.hosts
    for name, sha256 in download.sha256.items():
        if (folder / name).exists():
            continue
        failures = []
        for host in hosts:
            if shown:
                print(f"Downloading {host}{name}", file=sys.stderr)
            failure = _attempt(host, name, sha256, folder, shown)
            if failure is None:
                break
            failures.append(f"{host}{name}: {failure}.")
        else:
            raise InputError("\n".join([f"Could not download {name}.", *failures]))


def _attempt(host: str, name: str, sha256: str, folder: Path, shown: bool) -> str | None:
    """Try one host, and return the reason for a failure, or None."""
    import pooch
    import requests

    pooch.get_logger().setLevel(logging.WARNING)
    source = pooch.Pooch(folder, host, {name: f"sha256:{sha256}"}, retry_if_failed=_RETRIES)
    try:
        source.fetch(name, progressbar=shown and sys.stderr.isatty())
        # Its temporary file was private, and a data folder may be a whole team's.
        (folder / name).chmod(folder.stat().st_mode & 0o666)
    except requests.HTTPError as error:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    except requests.exceptions.ChunkedEncodingError:
        return "the transfer was cut short"
    except requests.RequestException as error:
        return f"the server could not be reached ({type(error).__name__})"
    except ValueError as error:  # Pooch has no error of its own for a checksum.
        if sha256 not in str(error):
            return str(error).rstrip(".")
        return f"the checksum is wrong: its SHA-256 should be {sha256}"
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    return None
