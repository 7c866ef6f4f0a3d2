"""`meta/info.json`: the version, the features, and where the files lie."""

import math
import re
import string
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage.reading import RESTORE, inside, read_json
from ..common.arrays import role_of

AXES_KEY = "kinoloom.axes"
"""A key in a feature, which LeRobot's tools carry along: the shape of a row before it was flattened."""

_FIELDS = ("episode_chunk", "episode_index", "chunk_index", "file_index", "video_key")
_STATED = ("total_episodes", "total_frames", "splits")
_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)?|float(16|32|64)?|double")


@dataclass(frozen=True)
class PathTemplate:
    """A path pattern such as `data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet`."""

    root: Path
    pattern: str
    allow_outside: bool = False

    def __post_init__(self) -> None:
        try:
            for _, field, spec, _ in string.Formatter().parse(self.pattern):
                if field is not None and (
                    field not in _FIELDS or not re.fullmatch(r"\d{0,2}[ds]?", spec or "")
                ):
                    raise ValueError(f"{{{field}{':' + spec if spec else ''}}} is not understood")
            self.pattern.format(**dict.fromkeys(_FIELDS[:-1], 0), video_key="camera")
        except (ValueError, TypeError) as error:
            raise DatasetError(
                f"{self.root / 'meta/info.json'}: bad path template {self.pattern!r} ({error}); "
                f"use only the fields {', '.join(_FIELDS)}"
            ) from None

    @lru_cache(maxsize=4096)  # noqa: B019 - a template is two short paths, and every sample asks again
    def expand(self, **fields: int | str) -> str:
        return str(self.root / self._inside(self.pattern.format(**fields)))

    def existing(self, camera: str = "*") -> list[Path]:
        """Every file that the pattern could name."""
        pattern = self.pattern.replace("{video_key}", camera)
        pattern = self._inside(re.sub(r"(\{[^}]*\})+", "*", pattern))
        return sorted((self.root / "/" if pattern.startswith("/") else self.root).glob(pattern.lstrip("/")))

    def _inside(self, relative: str) -> str:
        return inside(relative, self.root / "meta/info.json", allow_outside=self.allow_outside)


@dataclass(frozen=True)
class Info:
    version: str
    fps: float
    robot: str | None
    chunks_size: int
    dtypes: dict[str, str]
    """The declared dtype of each feature."""
    labels: dict[str, list[str]]
    data: PathTemplate
    video: PathTemplate | None
    shapes: dict[str, tuple[int, ...]]
    """The declared shape of each feature that has one."""
    depths: dict[str, dict[str, Any]]
    """The features that are depth maps, with what says how they are stored."""
    axes: dict[str, tuple[int, ...]]
    """The shape that a row had, for each column that a conversion has flattened."""
    stated: dict[str, Any]
    """The totals and splits, which reading does not depend on."""

    @property
    def shares_files(self) -> bool:
        """Whether one file holds many episodes, as it does from v3.0 on."""
        return self.version.startswith("v3")

    def unflattened(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """A column's rows in the shape that they had before a conversion."""
        axes = self.axes.get(name)
        return (
            values.reshape(-1, *axes) if axes and math.prod(values.shape[1:]) == math.prod(axes) else values
        )

    @cached_property
    def videos(self) -> list[str]:
        return [name for name, dtype in self.dtypes.items() if dtype == "video"]

    @cached_property
    def images(self) -> list[str]:
        """The pictures inside the tables, whether encoded or plain arrays."""
        return [name for name, dtype in self.dtypes.items() if dtype == "image" or name in self.plain_images]

    @cached_property
    def plain_images(self) -> list[str]:
        arrays = [name for name in self.shapes if self.dtypes[name] == "uint8"]
        return [name for name in arrays if role_of(name, np.dtype(np.uint8), self.shapes[name]) == "camera"]

    @cached_property
    def numeric(self) -> list[str]:
        return [
            n for n, dtype in self.dtypes.items() if _NUMERIC.fullmatch(dtype) and n not in self.plain_images
        ]


def read_info(root: Path, *, allow_outside: bool = False) -> Info:
    path = root / "meta" / "info.json"
    raw = read_json(path)

    def field(key: str, kind: Any, default: Any = None) -> Any:
        value = raw.get(key) if isinstance(raw, dict) else None
        value = default if value is None else value
        if not isinstance(value, kind) or isinstance(value, bool):
            fault = "is missing" if value is None else f"cannot be {value!r}"
            raise DatasetError(f'{path}: "{key}" {fault}; correct it, or {RESTORE}')
        return value

    version = "v" + str(field("codebase_version", str | float)).strip().lower().removeprefix("v")
    if not re.fullmatch(r"v[23](\.\d+)*", version):
        raise DatasetError(
            f"{path}: LeRobot {version} is not supported; convert the dataset to v2.0, v2.1 or v3.0"
        )
    if (storage := field("storage_format", str, "lerobot")).lower() != "lerobot":
        raise DatasetError(
            f"{path}: the episodes are stored as {storage.capitalize()}, which is not read; use a copy of "
            "the dataset in LeRobot's usual layout, with parquet and video files"
        )
    fps, chunks_size = field("fps", int | float), field("chunks_size", int | float, 1000)
    for key, value in (("fps", fps), ("chunks_size", chunks_size)):
        if not (math.isfinite(value) and value > 0):
            raise DatasetError(f'{path}: "{key}" is {value}; set it to a positive number')
    dtypes, shapes, depths, axes = {}, {}, {}, {}
    for name, feature in field("features", dict).items():
        if not isinstance(feature, dict) or not isinstance(feature.get("dtype"), str):
            raise DatasetError(f'{path}: feature {name!r} has no "dtype"; correct it, or {RESTORE}')
        dtypes[name] = feature["dtype"].strip().lower()
        if isinstance(shape := feature.get("shape"), list) and all(isinstance(side, int) for side in shape):
            shapes[name] = tuple(shape)
        if isinstance(sides := feature.get(AXES_KEY), list) and all(type(n) is int and n > 0 for n in sides):
            axes[name] = tuple(sides)
        parts = [part for key in ("video_info", "info") if isinstance(part := feature.get(key), dict)]
        details = {key.removeprefix("video."): value for part in parts for key, value in part.items()}
        # Older datasets flag a video as depth without saying how to get distances back, so it stays a camera.
        if details.get("is_depth_map") and (dtypes[name] == "image" or "depth_min" in details):
            depths[name] = details
    has_video = "video" in dtypes.values()
    return Info(
        version=version,
        fps=float(fps),
        robot=str(raw["robot_type"]) if raw.get("robot_type") else None,
        chunks_size=math.ceil(chunks_size),
        dtypes=dtypes,
        labels={name: _labels(feature.get("names")) for name, feature in raw["features"].items()},
        data=PathTemplate(root, field("data_path", str), allow_outside),
        video=PathTemplate(root, field("video_path", str), allow_outside) if has_video else None,
        shapes=shapes,
        depths=depths,
        axes=axes,
        stated={key: raw[key] for key in _STATED if raw.get(key) is not None},
    )


def _labels(names: Any) -> list[str]:
    """`names` may be null, a list, nested lists, a dict of lists, or a dict from label to position."""
    if isinstance(names, dict):
        by_position = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if by_position else list(names.values())
    if isinstance(names, list):
        return [label for part in names for label in _labels(part)]
    return [names] if isinstance(names, str) else []
