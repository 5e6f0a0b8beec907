"""Keeping JAX from reusing what it traced before the user's code was edited.

Its caches know a function by its identity, which a changed global does not alter. A version is any
hashable value that does change with the code, and None stands for jaxcl's own.
"""

import contextlib
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import jax

_VERSION = jax.make_user_context(None)  # All of JAX's caches of traces have it in their keys.


def scope(version: Hashable) -> AbstractContextManager[Any]:
    """Enter a version: even the user's own jitted functions are traced anew for each."""
    return contextlib.nullcontext() if version is None else _VERSION(version)
