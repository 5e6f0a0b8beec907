"""Sentences for the tests, which a model wrote."""

import itertools
from pathlib import Path

import numpy as np

ENCODERS = {
    "bert": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
RECORDED = Path(__file__).with_name("peers_sentences.npz")
ODD = [
    "Where is my card?",
    "",
    '  Café, "naïve"\nand 東京 🙂 ',
    "A [SEP] or </s> in the TEXT",
    " ".join(f"word{i}" for i in range(400)),  # More than either reads.
    "ok",
]
_WORDS = {
    "fruit": "apples pears plums mangoes cherries grapes",
    "tool": "hammers wrenches saws drills pliers chisels",
    "bird": "owls eagles sparrows crows ducks robins",
    "boat": "canoes yachts ferries kayaks sailboats barges",
}
_FRAMES = "I like {}.", 'Tell me, please, about "{}"', "{}\nare here", "où sont les {}?", "more {}"


def topics():
    """Return 120 sentences and their labels. Every fifth has the same frame."""
    pairs = (itertools.product(words.split(), _FRAMES) for words in _WORDS.values())
    x = [frame.format(word) for own in pairs for word, frame in own]
    return np.array(x), np.repeat(list(_WORDS), 30)
