"""Which rows a learner was given, by their hashes: 16 bytes a row."""

import collections
import hashlib
from collections.abc import Iterable

import numpy as np

from jaxcl.errors import InputError

# Its field names are a stored format.
ENTRY = np.dtype([("key", np.uint64), ("unit", np.int32), ("weight", np.float32)])

HELD_OUT = -1  # In place of a weight. Any other row that was not trained on has 0.

Ledger = tuple[np.ndarray, ...]  # Entries in their order, in pages that versions share.
Row = tuple[np.uint64, np.int32]  # Its key and its unit.


def keys_of(rows: Iterable[bytes]) -> np.ndarray:
    digests = (hashlib.blake2b(row, digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


def entries(ledger: Ledger) -> np.ndarray:
    return np.concatenate([np.zeros(0, ENTRY), *ledger])


def with_rows(ledger: Ledger, keys: np.ndarray, units: np.ndarray, weights: np.ndarray) -> Ledger:
    page = np.empty(len(keys), ENTRY)
    page["key"] = keys
    page["unit"] = units
    page["weight"] = weights
    # Pages merge as the digits of a binary counter carry, so an entry is seldom copied.
    while ledger and len(ledger[-1]) <= len(page):
        page = np.concatenate([ledger[-1].view("V16"), page.view("V16")]).view(ENTRY)
        ledger = ledger[:-1]
    return *ledger, page


def has(ledger: Ledger, keys: np.ndarray) -> np.ndarray:
    found = np.zeros(len(keys), bool)
    for page in ledger:
        found |= np.isin(keys, page["key"][np.isin(page["key"], keys)])
    return found


def surplus(ledger: Ledger, other: Ledger, keys: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Mark each of the [rows] as many times as `ledger` has more copies of it than `other`."""
    ours, theirs = (_places(entries(own), keys) for own in (ledger, other))
    met = collections.Counter[Row]()
    marked = []
    for row in zip(keys, units, strict=True):
        met[row] += 1
        marked.append(met[row] <= len(ours[row]) - len(theirs[row]))
    return np.array(marked, bool)


def held_out(ledger: Ledger) -> np.ndarray:
    every = entries(ledger)
    return every["key"][every["weight"] == HELD_OUT]


def without_rows(ledger: Ledger, keys: np.ndarray, units: np.ndarray) -> tuple[Ledger, np.ndarray]:
    """Strike out the latest entry of each row, and return the [rows] weights that they had."""
    every = entries(ledger)
    places = _places(every, keys)
    struck = []
    for row, wanted in enumerate(zip(keys, units, strict=True)):
        if not places[wanted]:
            raise InputError(
                f"Row {row} of x was not trained on with that label, or is forgotten already. "
                "Nothing was forgotten. Give the rows exactly as observe got them."
            )
        struck.append(places[wanted].pop())
    return (np.delete(every, struck),), every["weight"][struck].clip(0).astype(float)


def renumbered(ledger: Ledger, units: np.ndarray) -> Ledger:
    """Move each entry to `units[its unit]`, and drop those that get -1."""
    every = entries(ledger)
    every["unit"] = units[every["unit"]]
    return (every[every["unit"] >= 0],)


def _places(every: np.ndarray, keys: np.ndarray) -> dict[Row, list[int]]:
    """Find the entries that have these keys. A row that has none gets an empty list."""
    places = collections.defaultdict(list)
    for place in np.flatnonzero(np.isin(every["key"], keys)).tolist():
        places[every["key"][place], every["unit"][place]].append(place)
    return places
