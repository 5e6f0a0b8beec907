"""The files of a sentence-transformers model whose network is a BERT or an MPNet."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxcl.data.files import reading
from jaxcl.errors import InputError
from jaxcl.models.bert import BertDimensions
from jaxcl.models.pretrained import hub
from jaxcl.models.pretrained.tensors import TensorFile, read_json
from jaxcl.models.sentences import DEFAULT, SentenceEncoder

_TO_BERT = {
    r"^(bert|mpnet)\.": "",
    r"attn\.q\.": "self.query.",
    r"attn\.k\.": "self.key.",
    r"attn\.v\.": "self.value.",
    r"attn\.o\.": "output.dense.",
    r"attention\.LayerNorm": "attention.output.LayerNorm",
}
_PLAIN = {
    "model_type": ("bert", "mpnet"),
    "hidden_act": ("gelu",),
    "position_embedding_type": ("absolute", None),
}
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
_MPNETS_FIRST_POSITION = 2


def load(source: str | None, data_dir: Path) -> SentenceEncoder:
    """Read a folder, or a model on Hugging Face, and refuse what would give other embeddings."""
    source = source or DEFAULT
    path, beside = hub.locate(source, data_dir, "The encoder")

    def needed(name: str) -> Path:
        file = beside(name)
        if file is None:
            raise InputError(f"{source} has no {name}, as a model of sentence-transformers does.")
        return file

    config = read_json(needed("config.json"))
    settings = read_json(needed("sentence_bert_config.json"))
    with reading(f"The config of {source}"):
        modules = json.loads(needed("modules.json").read_bytes())
        folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        odd = [f"{key}={config.get(key)}" for key in _PLAIN if config.get(key) not in _PLAIN[key]]
        odd += sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"})
        modes = _pooling_modes(read_json(needed(f"{folders['Pooling']}/config.json")))
        if len(modes) != 1 or modes[0] not in _POOLINGS:
            odd.append(f"the pooling {' and '.join(modes)}")
        if odd:
            raise InputError(f"{source} has {odd[0]}, which jaxcl's sentence encoder has not.")
        size = _dimensions(config)
        tokenizer = needed("tokenizer.json").read_text("utf-8")
        longest = settings.get("max_seq_length")
        longest = longest or read_json(needed("tokenizer_config.json"))["model_max_length"]
    return SentenceEncoder(
        size,
        tokenizer,
        min(int(longest), size.positions),
        bool(settings.get("do_lower_case")),
        _POOLINGS[modes[0]],  # type: ignore[arg-type]
        "Normalize" in folders,
        _params(TensorFile(path, source), size),
    )


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    if "pooling_mode" in config:
        return np.ravel(config["pooling_mode"]).tolist()
    switches = (key for key, is_on in config.items() if is_on and key.startswith("pooling_mode_"))
    return [key.removeprefix("pooling_mode_") for key in switches]


def _dimensions(config: dict[str, Any]) -> BertDimensions:
    is_mpnet = config["model_type"] == "mpnet"
    return BertDimensions(
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"] - is_mpnet * _MPNETS_FIRST_POSITION,
        width=config["hidden_size"],
        hidden=config["intermediate_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        epsilon=config["layer_norm_eps"],
        buckets=config["relative_attention_num_buckets"] if is_mpnet else 0,
    )


def _params(file: TensorFile, size: BertDimensions) -> dict[str, Any]:
    for pattern, replacement in _TO_BERT.items():
        file.tensors = {re.sub(pattern, replacement, k): v for k, v in file.tensors.items()}
    width = size.width

    def table(name: str, columns: int = width) -> np.ndarray:
        return file.take(f"{name}.weight", (file.shape(f"{name}.weight")[0], columns))

    def norm(name: str) -> dict[str, np.ndarray]:
        return file.layer_norm(f"{name}.LayerNorm", width)

    words = file.take("embeddings.word_embeddings.weight", (size.vocabulary, width))
    positions = table("embeddings.position_embeddings")[-size.positions :]
    params = {"words": {"embedding": words}, "norm": norm("embeddings")}
    if size.buckets:
        params["relative"] = {"embedding": table("encoder.relative_attention_bias", size.heads)}
    else:  # Every token is of the first type.
        positions = positions + table("embeddings.token_type_embeddings")[0]
    params["positions"] = {"embedding": positions}
    for i in range(size.depth):
        layer = f"encoder.layer.{i}"
        for role in "query", "key", "value":
            params[f"{role}{i}"] = file.dense(f"{layer}.attention.self.{role}", width, width)
        params[f"output{i}"] = file.dense(f"{layer}.attention.output.dense", width, width)
        params[f"first{i}"] = norm(f"{layer}.attention.output")
        params[f"up{i}"] = file.dense(f"{layer}.intermediate.dense", width, size.hidden)
        params[f"down{i}"] = file.dense(f"{layer}.output.dense", size.hidden, width)
        params[f"second{i}"] = norm(f"{layer}.output")
    file.check_none_left("a plain BERT or MPNet", ("pooler.", "embeddings.position_ids"))
    return params
