"""The error for wrong input, as opposed to a bug in jaxcl."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A config, flag, data set or work directory cannot be used.

    It is a `ValueError`. Its message names the cause and, where there is one, the remedy. The
    command line prints that message and exits with status 2.
    """


def some(names: Iterable[str]) -> str:
    """Quote the first few names, for a message."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 5:,} more" if len(distinct) > 5 else ""
    return ", ".join(map(repr, distinct[:5])) + more


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Make the error for a name that does not exist, with the nearest one that does."""
    names = list(known)
    head, _, last = name.rpartition(".")  # A field may lie a level further down.
    below = [each for each in names if each.startswith(f"{head}.") and each.endswith(f".{last}")]
    nearest = below or difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")
