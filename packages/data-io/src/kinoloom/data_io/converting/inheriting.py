"""What a conversion takes over from a source that is a LeRobot dataset itself.

LeRobot merges only datasets that declare their features in the same words. GR00T keeps more in `meta/`.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..formats.lerobot.reader import LeRobotDataset
from ..media.encoding import Encoding
from ..storage import listdir
from ..storage.reading import read_json

_REBUILT = ("info", "stats", "episodes", "episodes_stats", "tasks", "recordings", "splits", "kinoloom")
"""The stems of what a conversion writes anew in `meta/`."""
_LOOKUP_TABLES = ("subtasks.parquet", "tasks_high_level.parquet")
"""Texts that columns point at by number, whichever episodes there are."""
_MODALITY = "modality.json"
_USUAL_KEYS = {
    "state": "observation.state",
    "action": "action",
    "video": "observation.images.{}",
    "annotation": "annotation.{}",
}
"""The feature that an entry of GR00T's modality.json stands for, unless it has an "original_key"."""


def lerobot_source(dataset: Dataset) -> LeRobotDataset | None:
    """The LeRobot dataset that the first episode is read from, if it is."""
    source = dataset[0].unedited.dataset
    return source if isinstance(source, LeRobotDataset) else None


def declared_features(source: LeRobotDataset) -> dict[str, Any]:
    """The source's features, as LeRobot would compare them. Its upgrade from v2.1 gives columns a rate."""
    info = read_json(source.path / "meta/info.json")
    rate = {} if source.files.info.shares_files else {"fps": int(source.files.info.fps)}
    return {
        name: each | ({} if each["dtype"] == "video" else rate) for name, each in info["features"].items()
    }


def describes(feature: Mapping[str, Any], encoding: Encoding) -> bool:
    """Whether all that a camera's declaration says of its encoding is true of this one."""
    true = {"video.codec": encoding.codec, "video.pix_fmt": encoding.pixel_format}
    details = [part for key in ("info", "video_info") if isinstance(part := feature.get(key), dict)]
    return all(part.get(key) in (None, value) for part in details for key, value in true.items())


def annotations(episode: Episode, columns: Mapping[str, NDArray[Any]]) -> dict[str, list[tuple[int, str]]]:
    """For each of GR00T's `annotation.*` columns, the task that each of its values stands for."""
    source = episode.unedited.dataset
    if not isinstance(source, LeRobotDataset):
        return {}
    return {
        name: [(n, source.files.tasks[n]) for n in np.unique(values).tolist() if n in source.files.tasks]
        for name, values in columns.items()
        if name.startswith("annotation.") and values.dtype.kind in "iu"
    }


def copy_metadata(source: LeRobotDataset, root: Path, renamed: Mapping[str, str]) -> Iterator[str]:
    """Write what else the source has in `meta/` and still holds, and yield notes on what does not."""
    meta, names = source.path / "meta", {_MODALITY, *_LOOKUP_TABLES}
    with suppress(OSError, DatasetError):  # A web server may list nothing.
        names.update(name for name in listdir(meta) if name.partition(".")[0] not in ("", *_REBUILT))
    for name in sorted(name for name in names if (meta / name).exists()):
        if name in _LOOKUP_TABLES:
            (root / "meta" / name).write_bytes((meta / name).read_bytes())
        elif name == _MODALITY and (modality := _read_modality(meta / name)):
            if lost := _rename(modality, renamed):
                yield f"left out of meta/{name}, as their features are not in the result: {', '.join(lost)}"
            (root / "meta" / name).write_text(json.dumps(modality, indent=4), encoding="utf-8")
        else:
            yield f"meta/{name} was left out, as it may not be true of the result"


def _read_modality(path: Path) -> dict[str, Any] | None:
    """The file, if it is as GR00T writes it."""
    with suppress(DatasetError):
        if isinstance(modality := read_json(path), dict) and all(
            isinstance(entries, dict) and all(isinstance(entry, dict) for entry in entries.values())
            for entries in (modality.get(kind) or {} for kind in _USUAL_KEYS)
        ):
            return modality
    return None


def _rename(modality: dict[str, Any], renamed: Mapping[str, str]) -> list[str]:
    """Point each entry at its feature's new name. Remove those whose feature is gone, and return them."""
    lost = []
    for kind, usual in _USUAL_KEYS.items():
        for name, entry in list((modality.get(kind) or {}).items()):
            old = str(entry.get("original_key") or usual.format(name))
            if old not in renamed:
                lost.append(f"{kind}.{name}")
                del modality[kind][name]
            elif renamed[old] != old:
                entry["original_key"] = renamed[old]
    return lost
