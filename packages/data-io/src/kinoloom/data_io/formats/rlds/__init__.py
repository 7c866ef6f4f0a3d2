"""RLDS, as in Open X-Embodiment: the TFRecord files of tensorflow-datasets, read without TensorFlow."""

import re
from itertools import islice
from pathlib import Path

from ...episode import Dataset
from ...errors import DatasetError
from ...meaning import Stated
from ...storage import scandir
from ..common.arrays import natural
from ..common.folders import DETECTION_LIMIT

LOOKS_LIKE = "an RLDS folder with dataset_info.json and features.json"

_VERSION = re.compile(r"\d+\.\d+\.\d+")


def detect(path: Path) -> bool:
    return bool(_find(path))


def read(path: Path, *, allow_outside: bool = False, stated: Stated | None = None) -> Dataset:
    from .reader import RldsDataset

    found = _find(path)
    if len(names := sorted({folder.parent.name for folder in found})) > 1:
        raise DatasetError(
            f"{path} holds {len(names)} RLDS datasets; give the folder of one of them: {', '.join(names)}"
        )
    *older, newest = sorted(found, key=lambda folder: natural(folder.name))
    dataset = RldsDataset(newest, allow_outside, stated or {})
    dataset.notes += tuple(f"{folder} is not read, as it is an older version" for folder in older)
    return dataset


def _find(path: Path) -> list[Path]:
    """The version folders at `path`, in it, or in the folders that it holds."""
    if _is_dataset(path):
        return [path]
    entries = _entries(path)
    return _versions(entries) or [found for entry in entries for found in _versions(_entries(entry))]


def _versions(entries: list[Path]) -> list[Path]:
    return [entry for entry in entries if _VERSION.fullmatch(entry.name) and _is_dataset(entry)]


def _is_dataset(folder: Path) -> bool:
    """Hugging Face's `datasets` has a dataset_info.json too, so that alone does not decide."""
    try:
        return (folder / "dataset_info.json").is_file() and (
            (folder / "features.json").is_file() or any(folder.glob("*.tfrecord*"))
        )
    except OSError:
        return False


def _entries(folder: Path) -> list[Path]:
    try:
        with scandir(folder) as entries:
            return [folder / entry.name for entry in islice(entries, DETECTION_LIMIT) if entry.is_dir()]
    except OSError:
        return []
