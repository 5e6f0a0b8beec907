"""Prepare the small TFDS data sets that the tests read. Needs the extra `tfds`.

    python tools/prepare_tfds_sample.py tests/data/readers/tfds

They hold the first three classes of the UCI digits, in each of TFDS's two formats.
"""

import sys
from collections.abc import Iterator
from typing import Any

import tensorflow_datasets as tfds

from jaxcl.data.dataset import Split
from jaxcl.data.readers import benchmarks


class FewDigits(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = {
            "scan": tfds.features.Image(shape=(8, 8, 1)),
            "digit": tfds.features.ClassLabel(names=["zero", "one", "two", "never used"]),
            "is_even": tfds.features.ClassLabel(num_classes=2),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("scan", "digit"),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        dataset = benchmarks.digits().subset(classes=3, train_per_class=10, at_random=False)
        return {
            "train": self._generate_examples(dataset.train, labelled=True),
            "validation": self._generate_examples(dataset.test, labelled=True),
            "test": self._generate_examples(dataset.test, labelled=False),
        }

    def _generate_examples(self, split: Split, labelled: bool) -> Iterator[tuple[int, Any]]:
        for row, label in enumerate(split.y[:30].tolist()):
            digit = label if labelled else -1
            yield row, {"scan": split.x[row], "digit": digit, "is_even": 1 - label % 2}


if __name__ == "__main__":
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # It would look this data set up online.
    for form in "array_record", "tfrecord":
        builder = FewDigits(data_dir=f"{sys.argv[1]}/{form}", file_format=form)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(num_shards=2))
