"""Writes LeRobot v3.0 datasets."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from ...errors import DatasetError
from ...files import replacing
from .rolling import CHUNKS_SIZE, DATA_PATH, VIDEO_PATH, RollingTable, RollingVideo
from .summary import Summary

_OWN_COLUMNS = ("timestamp", "frame_index", "episode_index", "index", "task_index")


class LeRobotWriter:
    """Writes a LeRobot v3.0 dataset, which appears at `path` only when the `with` block ends well.

    Columns are stored bit for bit, and pictures as H.264. The first episode fixes the features.
    `names` labels the dimensions of columns.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fps: float,
        *,
        robot: str | None = None,
        names: Mapping[str, Sequence[str]] | None = None,
        data_file_mb: float = 100,
        video_file_mb: float = 200,
    ) -> None:
        if not 0 < fps < np.inf:
            raise DatasetError(f"{path}: fps must be positive, not {fps}")
        self._path = Path(path).expanduser().resolve()
        self._fps = int(fps) if fps == int(fps) else fps
        self._robot, self._names = robot, names or {}
        self._data_file_mb, self._video_file_mb = data_file_mb, video_file_mb
        self._features: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._videos: dict[str, RollingVideo] = {}
        self._tasks: dict[str, int] = {}
        self._episodes: list[dict[str, Any]] = []
        self._summary = Summary()
        self._frames = 0
        self._root: Path | None = None

    def __enter__(self) -> Self:
        if self._path.exists() and (not self._path.is_dir() or any(self._path.iterdir())):
            raise DatasetError(f"{self._path} already exists; choose a new or empty folder")
        self._cleanup = ExitStack()
        self._root = self._cleanup.enter_context(replacing(self._path))
        self._root.mkdir()
        self._table = RollingTable(self._root, self._data_file_mb)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        parts: list[RollingTable | RollingVideo] = [self._table, *self._videos.values()]
        if error is not None:
            for part in parts:
                with suppress(Exception):  # The first failure is the one to report.
                    part.close()
            self._cleanup.__exit__(kind, error, traceback)
        else:
            with self._cleanup:
                for part in parts:
                    part.close()
                self._write_metadata()
        self._root = None

    def add_episode(
        self,
        task: str,
        columns: Mapping[str, ArrayLike],
        videos: Mapping[str, NDArray[np.uint8]] | None = None,
    ) -> None:
        """Append `columns`, each [T, ...] numbers, and `videos`, each [T, H, W, 3] uint8 RGB."""
        if self._root is None:
            raise RuntimeError("use LeRobotWriter in a `with` block")
        arrays = {name: np.asarray(values) for name, values in columns.items()}
        videos = videos or {}
        length = self._check(arrays, videos)
        steps = np.arange(length)
        arrays |= {
            "timestamp": (steps / self._fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(length, len(self._episodes)),
            "index": self._frames + steps,
            "task_index": np.full(length, self._tasks.setdefault(task, len(self._tasks))),
        }
        row = {"episode_index": len(self._episodes), "tasks": [task], "length": length}
        row |= {f"data/{key}": value for key, value in self._table.append(arrays).items()}
        row |= {"dataset_from_index": self._frames, "dataset_to_index": self._frames + length}
        for camera, frames in videos.items():
            if camera not in self._videos:
                self._videos[camera] = RollingVideo(self._root, camera, self._fps, self._video_file_mb)
            row |= {f"videos/{camera}/{key}": v for key, v in self._videos[camera].append(frames).items()}
        row |= self._summary.add(arrays, videos)
        self._episodes.append(row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0})
        self._frames += length

    def _check(self, arrays: dict[str, NDArray[Any]], videos: Mapping[str, NDArray[np.uint8]]) -> int:
        where = f"{self._path}: episode {len(self._episodes)}"
        for name, values in arrays.items():
            if name in _OWN_COLUMNS or name in videos:
                raise DatasetError(f"{where}: the column name {name!r} is taken; leave it out or rename it")
            if values.dtype.kind not in "biuf" or not values.ndim or 0 in values.shape[1:]:
                raise DatasetError(f"{where}: column {name!r} must be an array of numbers, [T, ...]")
        for name, frames in videos.items():
            if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
                raise DatasetError(f"{where}: camera {name!r} must be uint8 [T, H, W, 3]")
        for name in (*arrays, *videos):
            if "/" in name or "\\" in name or not name.strip("."):
                raise DatasetError(f"{where}: {name!r} cannot name a feature; use dots in place of slashes")
        lengths = {name: len(values) for name, values in (*arrays.items(), *videos.items())}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise DatasetError(f"{where}: the features need one length, at least 1, but have {lengths}")
        features = {name: (values.dtype.name, values.shape[1:] or (1,)) for name, values in arrays.items()}
        features |= {name: ("video", frames.shape[1:]) for name, frames in videos.items()}
        if self._episodes and features != self._features:
            raise DatasetError(
                f"{where} has the features {features}; make them those of episode 0, {self._features}"
            )
        self._features = features
        return next(iter(lengths.values()))

    def _write_metadata(self) -> None:
        assert self._root is not None
        if not self._episodes:
            raise DatasetError(f"{self._path}: a dataset needs at least one episode; call add_episode")
        meta = self._root / "meta"
        (meta / "episodes" / "chunk-000").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(self._episodes), meta / "episodes/chunk-000/file-000.parquet")
        pq.write_table(_task_table(list(self._tasks)), meta / "tasks.parquet")
        statistics = self._summary.overall(self._table.files)
        (meta / "stats.json").write_text(json.dumps(statistics, indent=4), encoding="utf-8")
        own = {name: ("float32" if name == "timestamp" else "int64", (1,)) for name in _OWN_COLUMNS}
        info = {
            "codebase_version": "v3.0",
            "robot_type": self._robot,
            "total_episodes": len(self._episodes),
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": CHUNKS_SIZE,
            "data_files_size_in_mb": self._data_file_mb,
            "video_files_size_in_mb": self._video_file_mb,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self._episodes)}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if self._videos else None,
            "features": {name: self._describe(name, *kind) for name, kind in (self._features | own).items()},
        }
        (meta / "info.json").write_text(json.dumps(info, indent=4), encoding="utf-8")

    def _describe(self, name: str, dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
        if dtype != "video":
            return {"dtype": dtype, "shape": shape, "names": list(self._names.get(name, ())) or None}
        details = {
            "video.height": shape[0],
            "video.width": shape[1],
            "video.codec": "h264",
            "video.pix_fmt": self._videos[name].pixel_format,
            "video.is_depth_map": False,
            "video.fps": self._fps,
            "video.channels": 3,
            "has_audio": False,
        }
        return {"dtype": dtype, "shape": shape, "names": ["height", "width", "channels"], "info": details}


def _task_table(tasks: list[str]) -> pa.Table:
    """LeRobot reads this file with pandas, and looks for the text in the index."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns, "pandas_version": "2.0.0"}
    return pa.table({"task_index": range(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(pandas)})
