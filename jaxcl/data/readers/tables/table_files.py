"""Choose among a folder's tables or lists: one for training, and one for testing."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from jaxcl.data.dataset import Origin
from jaxcl.data.readers import inventory, splits
from jaxcl.data.readers.images.finder import Finder
from jaxcl.data.readers.tables import examples, parquet
from jaxcl.data.settings import Data, Reading
from jaxcl.errors import InputError

Splits = dict[str, list[Path]]
_BEFORE_NUMBER = "|".join((*splits.TRAIN_NAMES, *splits.TEST_NAMES, "data"))
# Writers may add a hash to the number, and Spark its codec too.
_SHARD = re.compile(
    rf"(?:\d+-of-|^|(?<![a-z])(?:part|shard|chunk)[-_.]?|({_BEFORE_NUMBER})[-_.])\d+"
    r"(?:-[0-9a-f]{8}[-0-9a-f]*)?(?:\.[a-z]\w*)*$"
)


def by_split(root: Path, files: Sequence[Path]) -> Splits:
    """Group the Parquet files, or else the text files near the top, by the split in their paths."""
    shards = [path for path in files if path.suffix.lower() in parquet.SUFFIXES]
    texts = [path for path in filter(examples.is_table, files) if root in path.parents[:2]]
    found: Splits = collections.defaultdict(list)
    for path in dict.fromkeys([*shards, *texts]):
        folders = () if path.suffix == ".txt" else path.parent.parts[len(root.parts) :]
        above = filter(splits.is_split, folders)
        split = splits.named_in(path.stem) or next(map(splits.named_in, above), "")
        found[split or ""].append(path)
    found.pop("", None)
    return dict(found) or ({"train": shards} if shards else {})


def lacks_labels(path: Path, train: Path, data: Data) -> bool:
    """Tell whether it is a competition's test table: without the labels' column, or with -1 in it.

    One with a column that the training table lacks may have its labels in that.
    """
    table, training = (examples.read_table(each, data, head=True) for each in (path, train))
    if not table.label_columns():
        has_only_paths = len(table.kept) == 1 and training.file_column() is not None
        return has_only_paths or set(table.spelling) < set(training.spelling)
    column = table.label_column()
    heads_and_wholes = (examples.read_table(path, data, head) for head in (True, False))
    return all(own.frame[column].dropna().isin([-1, "-1"]).all() for own in heads_and_wholes)


def locate(root: Path, files: Sequence[Path], found: Splits, data: Reading) -> Origin:
    if "train" not in found:
        only = next(path for paths in found.values() for path in paths)
        raise InputError(f"{root} has no table named train. To read {only.name} alone, name it.")
    chosen, unlabelled = dict.fromkeys(_one_set(root, found, "train"), "train"), []
    for split in (split for split in splits.TEST_NAMES if split in found):
        if not all(lacks_labels(path, found["train"][0], data) for path in found[split]):
            chosen |= dict.fromkeys(_one_set(root, found, split), split)
            break
        unlabelled += found[split]
    origin = examples.locate(root, chosen, data, Finder(root, None, files))
    notes = [f"{path} is not used: it has no labels." for path in unlabelled]
    return origin._replace(files=[*origin.files, *unlabelled], notes=notes)


def _one_set(root: Path, found: Splits, split: str) -> list[Path]:
    """Return the split's files, if they are shards of one table.

    A download may hold several data sets, and numbers in names may be those of folds or tasks.
    """
    paths = found[split]
    kinds = {(p.parent, _SHARD.sub(r"\1#", p.stem.lower())): p for p in paths}
    is_parquet = paths[0].suffix.lower() in parquet.SUFFIXES
    if len(others := list(kinds.values()) if is_parquet else paths) > 1:
        hint = f" If they are shards, name them {split}-1, {split}-2." if is_parquet else ""
        one, other = (inventory.relative_name(root, path) for path in others[:2])
        raise InputError(
            f"The layout of {root} is ambiguous: its {split} split could be {one} or {other}. "
            f"Name the folder of the one that you mean, or the other in data.exclude.{hint}"
        )
    parquet.check_shards(paths, split)
    return paths
