"""Where jaxcl keeps what is not in a work directory."""

import os
from pathlib import Path

import platformdirs


def cache() -> Path:
    """For what can be made again: decoded data and compiled programs."""
    return _absolute(os.environ.get("JAXCL_CACHE_DIR") or platformdirs.user_cache_dir("jaxcl"))


def data(given: str | os.PathLike[str] | None = None) -> Path:
    """Has a folder for each data set."""
    chosen = given or os.environ.get("JAXCL_DATA_DIR")
    return _absolute(chosen) if chosen else cache()


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path)).absolute()
