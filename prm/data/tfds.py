"""TFDS builders for PRM800K and its MATH split. Neither needs TensorFlow."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from prm import files
from prm.data import jsonl
from prm.errors import UserError

try:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils
except ImportError:
    raise UserError("TFDS is not installed; install prm with its tfds extra: '.[tfds]'") from None

gcs_utils._is_gcs_disabled = True  # Or it asks Google's bucket, and cloud metadata, about each set.

URL = "https://github.com/openai/prm800k/raw/main/prm800k/"
SHA256 = {
    "data/phase1_train.jsonl": "e9da6a73f827ffb9a8c0dc644c541d34ed76b3d4d1e4896ff5f7b37ddf5ae34d",
    "data/phase1_test.jsonl": "f4b3bc5b095e45c816453dc4d748b755c680d61d55f9895d929a335b487c727d",
    "data/phase2_train.jsonl": "1110237feeb51d1bc200cb37b8f965cfdc1036eac7d506094049366fe7dc1089",
    "data/phase2_test.jsonl": "6b172efa884ac8341a946dd82e06947c135b7254109fb3f7aa907c715d98aaad",
    "math_splits/train.jsonl": "90d96daeac3fe343ebb1e22ce93dd99690f75983e957f88de42f87cffe1e8076",
    "math_splits/test.jsonl": "35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132",
}
_PREFIXES = {
    "prm800k": ("data/phase1_", "data/phase2_"),
    "prm800k/phase1": ("data/phase1_",),
    "prm800k/phase2": ("data/phase2_",),
    "math": ("math_splits/",),
}


class _Official(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Each example keeps its row as JSON, so that TFDS and plain files share one reader."""

    VERSION = tfds.core.Version("1.0.0")
    downloaded: files.PathLike | None = None

    def _info(self) -> Any:
        features = {"index": np.int64, "problem": np.str_, "json": np.str_}
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            homepage="https://github.com/openai/prm800k",
        )

    def _fetch(self, manager: Any, name: str) -> Any:
        directory = files.make_path(self.downloaded or ".")
        own = [directory / name, directory / name.rpartition("/")[2]] if self.downloaded else []
        try:
            path = next(filter(lambda p: p.exists(), own), None) or manager.download(URL + name)
        except (OSError, tfds.download.DownloadError) as error:
            advice = "download it yourself, and pass --downloaded DIR to `prm data prepare`"
            raise UserError(f"{URL + name}: {type(error).__name__}; {advice}") from None
        if files.hash_file(path) != SHA256[name]:
            raise UserError(f"{path}: its checksum is not that of the official {name}")
        return path

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        config = self.builder_config
        prefixes = _PREFIXES[
            f"{self.name}/{config.name}".removesuffix("/all") if config else self.name
        ]
        return {
            split: self._generate_examples(
                [self._fetch(dl_manager, f"{p}{split}.jsonl") for p in prefixes]
            )
            for split in ("train", "test")
        }

    def _generate_examples(self, paths: list[Any]) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, row in enumerate(row for path in paths for row in jsonl.read_rows(path)):
            problem = row.get("question", row)["problem"]
            yield index, {"index": index, "problem": problem, "json": json.dumps(row)}


class Prm800k(_Official):
    """Step ratings of MATH solutions, by OpenAI's labellers (Lightman et al., 2023)."""

    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name=n) for n in ("all", "phase1", "phase2")
    ]


class Math(_Official):
    """MATH (Hendrycks et al., 2021), in PRM800K's split of 12,000 and 500 problems."""


def prepare(name: str, downloaded: files.PathLike | None = None) -> Any:
    """Builds a data set under TFDS_DATA_DIR, unless it is there already."""
    if name not in _PREFIXES:
        raise UserError(f"no data set is called {name!r}; choose from {', '.join(_PREFIXES)}")
    family, _, config = name.partition("/")
    builder = (Math if family == "math" else Prm800k)(
        config=config or None, file_format="array_record"
    )
    builder.downloaded = downloaded
    with contextlib.redirect_stdout(sys.stderr):
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    return builder


def read_data_set(spec: str) -> Iterator[jsonl.Row]:
    """The rows of NAME[:SPLIT], in the official files' order. The split is `train` by default."""
    name, _, split = spec.partition(":")
    if split not in ("", "train", "test"):
        raise UserError(f"tfds:{spec}: the splits are train and test")
    source = prepare(name).as_data_source(split=split or "train")
    for index, text in sorted((int(example["index"]), example["json"]) for example in source):
        yield jsonl.make_row(json.loads(text), f"tfds:{spec}:{index + 1}")
