"""`dataset_info.json` and `features.json`: the shards, and what each key of a record holds."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DatasetError
from ...storage.reading import inside, read_json
from ..common.files import laid_out_as

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_ORIGIN = "tensorflow-datasets writes it"


@dataclass(frozen=True)
class Shard:
    path: str
    split: str
    episodes: int


@dataclass(frozen=True)
class Feature:
    key: str
    """The feature's name in a record, such as "steps/observation/image"."""
    encoding: str
    """One of "none", "bytes" or "zlib" for numbers, or else "image", "text" or "unknown"."""
    dtype: np.dtype[Any] = np.dtype(np.uint8)  # noqa: RUF009 - a dtype cannot change
    shape: tuple[int, ...] = ()
    """The shape of one value, with -1 for a side that varies."""
    nested: bool = False
    """Whether a step holds a sequence of such values."""

    @property
    def shape_key(self) -> str | None:
        """Where the shape of each step's value is stored, if it is."""
        if self.nested:
            return f"{self.key}/ragged_row_lengths_0"
        return f"{self.key}/shape" if self.encoding != "image" and self.shape.count(-1) > 1 else None

    @property
    def value_key(self) -> str:
        if self.nested:
            return f"{self.key}/ragged_flat_values"
        return f"{self.key}/value" if self.shape_key else self.key


def read_shards(root: Path, *, allow_outside: bool) -> tuple[str, str | None, list[Shard]]:
    """The dataset's name, its version and its shards, with those of "train" first."""
    path = root / "dataset_info.json"
    raw, shards = read_json(path), []
    with laid_out_as(_ORIGIN, path):
        name, kind = str(raw["name"]), (raw.get("fileFormat") or "tfrecord").strip().lower()
        if kind != "tfrecord":
            raise DatasetError(
                f"{path}: {kind!r} files are not read; use `tfds convert_format --out_file_format tfrecord`"
            )
        for split in sorted(raw["splits"], key=lambda split: split["name"] != "train"):
            counts = [int(count) for count in split.get("shardLengths", [])]
            digits = max(5, len(str(len(counts))))
            for number, count in enumerate(counts):
                index, total = f"{number:0{digits}}", f"{len(counts):0{digits}}"
                fields = {"DATASET": name, "SPLIT": split["name"], "FILEFORMAT": kind}
                fields |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
                relative = _expand(split.get("filepathTemplate") or _TEMPLATE, fields)
                relative = inside(relative, path, allow_outside=allow_outside)
                shards.append(Shard(str(root / relative), str(split["name"]), count))
    return name, str(raw["version"]) if raw.get("version") else None, shards


def read_features(root: Path) -> tuple[dict[str, Feature], dict[str, Feature]]:
    """What each step has, by its name within a step, and what each episode has once."""
    path = root / "features.json"
    raw = read_json(path)
    with laid_out_as(_ORIGIN, path):
        top = dict(raw["featuresDict"]["features"])
        if "sequence" not in top.get("steps", {}):
            raise DatasetError(f'{path} has no sequence of "steps", so it is not RLDS; give an RLDS dataset')
        steps = _leaves("steps", top.pop("steps")["sequence"]["feature"], 0)
        once = [leaf for name, node in top.items() for leaf in _leaves(name, node, 1)]
        return {leaf.key.removeprefix("steps/"): leaf for leaf in steps}, {leaf.key: leaf for leaf in once}


def _leaves(key: str, node: dict[str, Any], depth: int) -> Iterator[Feature]:
    """`depth` counts the sequences around a node, and only one more than the steps' own is understood."""
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            yield from _leaves(f"{key}/{name}", child, depth)
    elif "sequence" in node:
        for leaf in _leaves(key, node["sequence"]["feature"], depth + 1):
            plain = leaf.encoding == "none" and not depth and -1 not in leaf.shape
            yield replace(leaf, nested=True) if plain else Feature(leaf.key, "unknown")
    elif "text" in node or node.get("tensor", {}).get("dtype") in ("string", "str", "object"):
        yield Feature(key, "unknown" if node.get("tensor", {}).get("shape", {}).get("dimensions") else "text")
    elif "classLabel" in node:
        yield Feature(key, "none", np.dtype(np.int64))
    elif (spec := node.get("image") or node.get("tensor")) and _NUMERIC.fullmatch(spec["dtype"]):
        shape = tuple(max(int(side), -1) for side in spec.get("shape", {}).get("dimensions", []))
        encoding = "image" if "image" in node else spec.get("encoding") or "none"
        known = encoding in ("image", "none", "bytes", "zlib")
        yield Feature(key, encoding if known else "unknown", np.dtype(spec["dtype"]), shape)
    else:
        yield Feature(key, "unknown")


def _expand(template: str, fields: dict[str, str]) -> str:
    return re.sub(r"\{([^}]*)\}", lambda field: fields[field[1]], template)
