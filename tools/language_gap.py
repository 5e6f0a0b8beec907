"""Take a language model on to a new domain with Hugging Face's Trainer, and record the old ones.

    pip install torch transformers accelerate
    python -m tools.language_gap runs/gap new.txt --old wiki.txt plays.txt --replay 0.05

Each domain is a UTF-8 file. Its probe is rows from its last tenth, which is not trained on.
It prints the share of the time that the callback took.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import jaxcl

_TOKENS = 64  # Of a row.
_CHARACTERS = 1_000_000  # Of a file.


class TimedCallback(jaxcl.TransformersCallback):
    seconds = 0.0

    def on_train_begin(self, *arguments: Any, **given: Any) -> None:
        self._timed(super().on_train_begin, *arguments, **given)

    def on_step_end(self, *arguments: Any, **given: Any) -> None:
        self._timed(super().on_step_end, *arguments, **given)

    def _timed(self, event: Any, *arguments: Any, **given: Any) -> None:
        began = time.perf_counter()
        event(*arguments, **given)
        self.seconds += time.perf_counter() - began


def _rows(file: Path, tokenizer: Any, probed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the [rows, tokens] to train on, and those of the probe."""
    ids = tokenizer(file.read_text("utf-8")[:_CHARACTERS], verbose=False)["input_ids"]
    rows = np.reshape(ids[: len(ids) // _TOKENS * _TOKENS], (-1, _TOKENS))
    train, held = np.split(rows, [len(rows) * 9 // 10])
    return train, held[:: len(held) // probed][:probed]


def _dataset(rows: np.ndarray) -> list[dict[str, Any]]:
    return [{"input_ids": row, "labels": row} for row in rows.tolist()]


def main(args: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    domains = {file.stem: _rows(file, tokenizer, args.probe_rows) for file in [*args.old, args.new]}
    *old, new = (train for train, _ in domains.values())
    random = np.random.default_rng(args.seed)
    rows = np.resize(random.permutation(new), (args.steps * args.batch_size, _TOKENS))
    for place in range(round(args.replay * len(rows))):  # The trainer shuffles them.
        rows[place] = random.choice(old[place % len(old)])
    callback = TimedCallback(
        args.workdir,
        {name: _dataset(probe) for name, (_, probe) in domains.items()},
        "replay" if args.replay else "plain",
        trains_on=args.new.stem,
        ema=args.ema,
        dense_steps=args.dense_steps,
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            seed=args.seed,
            save_strategy="no",
            bf16=args.bfloat16,
            use_cpu=not torch.cuda.is_available(),
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
        trainer = transformers.Trainer(
            model, settings, train_dataset=_dataset(rows), callbacks=[callback]
        )
        began = time.perf_counter()
        trainer.train()
    training = time.perf_counter() - began - callback.seconds
    print(
        f"Training took {training:.0f} s, and the callback added {callback.seconds / training:.1%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flag = parser.add_argument
    flag("workdir")
    flag("new", type=Path)
    flag("--old", type=Path, nargs="+", required=True)
    flag("--model", default="distilbert/distilgpt2")
    flag("--replay", type=float, default=0.0, help="the share of rows from the old domains")
    flag("--bfloat16", action="store_true")
    flag("--ema", type=float)
    flag("--dense-steps", type=int)
    for name, default in {"steps": 300, "batch-size": 4, "probe-rows": 8, "seed": 0}.items():
        flag(f"--{name}", type=int, default=default)
    flag("--learning-rate", type=float, default=2e-4)
    main(parser.parse_args())
