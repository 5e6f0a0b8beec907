"""Record the embeddings that sentence-transformers gives.

pip install sentence-transformers
python -m tools.record_sentences
"""

import importlib
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

sentences: Any = importlib.import_module("tests.models.sentences")

if __name__ == "__main__":
    models = {kind: SentenceTransformer(name) for kind, name in sentences.ENCODERS.items()}
    np.savez(sentences.RECORDED, **{k: own.encode(sentences.ODD) for k, own in models.items()})
