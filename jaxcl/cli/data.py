"""`jaxcl data`: list, download and inspect data sets, without importing JAX."""

import dataclasses
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError
from rich.filesize import decimal

from jaxcl.data import contact_sheet, sources
from jaxcl.data.dataset import Dataset
from jaxcl.data.readers import benchmarks
from jaxcl.data.settings import Data
from jaxcl.errors import InputError
from jaxcl.utils import paths
from jaxcl.utils.text import aligned


def run(args: Namespace) -> int:
    if args.action == "download":
        for name in args.sources:
            dataset = sources.load(Data(source=name), args.data_dir, shown=True)
            print(f"{name}: {_overview(dataset)}")
    elif args.action == "inspect":
        _inspect(args)
    else:
        print(_listing(paths.data(args.data_dir)))
        bucket = paths.data_bucket(args.data_dir)
        if bucket:
            print(f"That folder has what has been copied from {bucket} so far.")
    return 0


def _listing(root: Path) -> str:
    lines = [f"{'digits':15}ships with jaxcl"]
    for name, benchmark in benchmarks.BENCHMARKS.items():
        download = benchmark.download
        status = f"missing: a download of {download.megabytes} MB" if download else "missing"
        try:
            origin = benchmarks.on_disk(name, root)
            status = str(origin.place) if origin else status
        except InputError as error:
            status = f"unusable: {error}"
        lines.append(f"{name:15}{status}")
    decoded = paths.cache() / "decoded"
    size = sum(file.stat().st_size for file in decoded.rglob("*") if file.is_file())
    return "\n".join(lines) + (
        "\n\ndata.source also takes tfds:NAME, or a path to data of your own.\n"
        f"Data folder: {root}\n"
        f"Decoded copies: {decimal(size)} in {decoded}, which may be deleted"
    )


def _inspect(args: Namespace) -> None:
    if args.sheet and Path(args.sheet).suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--sheet must name a .png or .jpg file, not {args.sheet}.")
    fields = [field.name for field in dataclasses.fields(Data) if hasattr(args, field.name)]
    try:
        data = TypeAdapter(Data).validate_python({name: getattr(args, name) for name in fields})
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise InputError(
            f"{_flag(first['loc'][0])} cannot be {first['input']!r}: {reason}."
        ) from None
    try:
        dataset = sources.load(data, args.data_dir, shown=True)
    except InputError as error:
        named = [
            f"data.{name} is {_flag(name)}" for name in fields[1:] if f"data.{name}" in str(error)
        ]
        if not named:
            raise
        raise InputError(f"{error} For this command, {' and '.join(named)}.") from error
    print(f"{args.source}: {_overview(dataset)}", *_details(dataset), sep="\n")
    if not args.sheet:
        return
    if not dataset.has_images:
        raise InputError(f"{args.source} holds no images, so there is no sheet to draw.")
    try:
        contact_sheet.draw(dataset).save(args.sheet)
    except OSError as error:
        raise InputError(f"Cannot write {args.sheet}: {error.strerror or error}.") from error
    shown = min(dataset.classes, contact_sheet.MOST_CLASSES)
    print(f"\nContact sheet of {shown} classes: {args.sheet}")


def _flag(field: object) -> str:
    return f"--{field}".replace("_", "-")


def _overview(dataset: Dataset) -> str:
    if dataset.text_columns:
        return dataset.in_words()
    shape = " × ".join(map(str, dataset.shape))
    return f"{dataset.in_words()} of {shape} {dataset.train.x.dtype}"


def _details(dataset: Dataset) -> list[str]:
    train = dataset.train
    lines = [f"Fingerprint: {dataset.fingerprint}"]
    if dataset.has_images:
        mean, std = (", ".join(f"{v:.4g}" for v in values) for values in dataset.normalisation)
        lines.append(f"Mean by channel: {mean}; deviation: {std}")
    for name, ids in ("Groups", train.group), ("Tasks", train.task):
        if ids is not None:
            lines.append(f"{name} in training: {len(np.unique(ids)):,}")
    lines += ["", *_counts("class", dataset.class_names, [train.y, dataset.test.y])]
    if train.domain is not None:
        lines += ["", *_counts("domain", dataset.domain_names, [train.domain, dataset.test.domain])]
    return lines


def _counts(kind: str, names: tuple[str, ...], splits: Iterable[np.ndarray | None]) -> list[str]:
    counts = [np.bincount([] if y is None else y, minlength=len(names)) for y in splits]
    # A name may hold a line break, or an escape sequence for the terminal.
    shown = [name if name.isprintable() else ascii(name) for name in names]
    rows = [[name, str(i), *(f"{split[i]:,}" for split in counts)] for i, name in enumerate(shown)]
    return aligned([[kind, "number", "train", "test"], *rows])
