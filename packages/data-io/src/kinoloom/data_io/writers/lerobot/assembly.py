"""Turns a stream of episodes, whose videos are already in place, into LeRobot v3.0's tables and metadata."""

import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kinoloom.norm_stats import RunningStats

from ...formats.lerobot.info import AXES_KEY
from ...formats.lerobot.listing import NO_TASKS_KEY
from ...stats.surveying import Kind, kind_of
from . import summary
from .content import EpisodeContent, Numbering
from .rolling import (
    CHUNKS_SIZE,
    DATA_FILE_MB,
    DATA_PATH,
    EPISODES_PATH,
    OWN_COLUMNS,
    VIDEO_FILE_MB,
    VIDEO_PATH,
    RollingTable,
    VideoPosition,
    position,
    to_column,
    to_lists,
)
from .summary import PixelHistogram

_GROUP_BYTES, _GROUP_EPISODES = 4 << 20, 1000
"""Reading one episode decodes its whole row group, while many small groups slow a full scan."""


class Assembly:
    """Writes the tables a row group at a time, and last `meta/info.json`, which makes them a dataset."""

    def __init__(
        self, root: Path, fps: float, data_file_mb: float = DATA_FILE_MB, video_file_mb: float = VIDEO_FILE_MB
    ) -> None:
        self.numbering = Numbering(fps)
        self._root, self._fps = root, int(fps) if fps == int(fps) else fps
        self._data_file_mb, self._video_file_mb = data_file_mb, video_file_mb
        self._data, self._listing = RollingTable(root, DATA_PATH), RollingTable(root, EPISODES_PATH)
        self._pending: list[EpisodeContent] = []
        self._pending_bytes = self._file_bytes = self._file = 0
        self._lengths, self._files = array("q"), array("q")
        self._kinds: dict[str, Kind] = {}
        self._videos: dict[str, VideoPosition] = {}
        self._histograms: dict[str, PixelHistogram] = {}
        self._depths: dict[str, RunningStats] = {}

    def add(self, episode: EpisodeContent) -> None:
        """Append an episode with the features of the first. Its arrays are kept, so they must not change."""
        columns = {**episode.columns, **self.numbering.advance(episode), **self.numbering.repoint(episode)}
        if not self._kinds:
            self._kinds, self._videos = {n: kind_of(v) for n, v in columns.items()}, dict(episode.videos)
        size = sum(values.nbytes for values in (*columns.values(), *episode.embedded.values()))
        if self._file_bytes and self._file_bytes + size > self._data_file_mb * 2**20:
            self._flush()
            self._file, self._file_bytes = self._file + 1, 0
        self._pending.append(replace(episode, columns=columns))
        self._lengths.append(episode.length)
        self._files.append(self._file)
        self._file_bytes += size
        self._pending_bytes += size
        for camera, histogram in episode.histograms.items():
            earlier = self._histograms.get(camera)
            self._histograms[camera] = histogram if earlier is None else earlier + histogram
        for name, values in episode.depths.items():
            self._depths.setdefault(name, RunningStats(skip_nonfinite=True)).update(values)
        if self._pending_bytes >= _GROUP_BYTES or len(self._pending) >= _GROUP_EPISODES:
            self._flush()

    def close(self) -> None:
        try:
            self._data.close()
        finally:
            self._listing.close()

    def finish(
        self,
        robot: str | None,
        names: Mapping[str, Sequence[str]],
        splits: Mapping[str, range] | None = None,
        *,
        no_tasks: bool = False,
        declared: Mapping[str, Any] | None = None,
        axes: Mapping[str, tuple[int, ...]] | None = None,
        embedded: Mapping[str, Any] | None = None,
        camera_order: Sequence[str] = (),
    ) -> None:
        """Write the metadata. `no_tasks` records that the source never had instructions.

        A feature is described in the words of `declared` wherever those have its dtype and shape. `axes`
        are the shapes that flattened columns had, and `embedded` declares the columns that hold no numbers.
        """
        self._flush()
        self.close()
        meta, numbering = self._root / "meta", self.numbering
        pq.write_table(_task_table(list(numbering.tasks), no_tasks), meta / "tasks.parquet")
        written = summary.WrittenColumns(self._root, list(self._kinds), self._lengths, self._files)
        statistics = summary.overall(written, self._kinds, self._histograms, self._depths)
        (meta / "stats.json").write_text(json.dumps(statistics, indent=4), encoding="utf-8")
        columns = {
            name: {"dtype": dtype, "shape": shape, "names": list(names.get(name, ())) or None}
            for name, (dtype, shape) in self._kinds.items()
        }
        cameras = {camera: self._describe(video) for camera, video in self._videos.items()}
        own = {name: columns.pop(name) for name in OWN_COLUMNS}
        features = columns | {name: {} for name in camera_order} | cameras | dict(embedded or {}) | own
        features |= {n: each for n, each in (declared or {}).items() if _agree(each, features.get(n))}
        features |= {name: features[name] | {AXES_KEY: shape} for name, shape in (axes or {}).items()}
        splits = {"train": range(numbering.episodes)} if splits is None else splits
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot,
            "total_episodes": numbering.episodes,
            "total_frames": numbering.frames,
            "total_tasks": len(numbering.tasks),
            "chunks_size": CHUNKS_SIZE,
            "data_files_size_in_mb": self._data_file_mb,
            "video_files_size_in_mb": self._video_file_mb,
            "fps": self._fps,
            "splits": {name: f"{span.start}:{span.stop}" for name, span in splits.items()},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH if cameras else None,
            "features": features,
        }
        (meta / "info.json").write_text(json.dumps(info, indent=4), encoding="utf-8")

    def _flush(self) -> None:
        group, self._pending, self._pending_bytes = self._pending, [], 0
        if not group:
            return
        lengths = np.array([episode.length for episode in group])
        columns = {
            name: np.concatenate(
                [episode.columns[name].reshape(-1, *shape) for episode in group], dtype=dtype
            )
            for name, (dtype, shape) in self._kinds.items()
        }
        table = {name: to_column(values) for name, values in columns.items()}
        table |= {n: pa.chunked_array([each.embedded[n] for each in group]) for n in group[0].embedded}
        self._data.append(table, self._file)
        rows = pa.Table.from_pylist([self._row(episode) for episode in group])
        listing = dict(zip(rows.column_names, rows.columns, strict=True))
        statistics = {
            name: summary.of_episodes(values, lengths)
            for name, values in columns.items()
            if summary.has_statistics(name, values.shape[1:])
        }
        for name in self._depths:
            statistics[name] = summary.of_episode_depths([episode.depths[name] for episode in group])
        for camera in self._histograms:
            statistics[camera] = summary.of_episode_pictures(
                [episode.histograms[camera] for episode in group]
            )
        for name, some in statistics.items():
            listing |= {f"stats/{name}/{key}": to_lists(values) for key, values in some.items()}
        self._listing.append(listing, self._file)

    def _row(self, episode: EpisodeContent) -> dict[str, Any]:
        start = int(episode.columns["index"][0])
        row = {
            "episode_index": int(episode.columns["episode_index"][0]),
            "tasks": list(dict.fromkeys(text for _, text in episode.instructions)),
            "length": episode.length,
            **{f"data/{key}": value for key, value in position(self._file).items()},
            "dataset_from_index": start,
            "dataset_to_index": start + episode.length,
        }
        for camera, video in episode.videos.items():
            first = video.first_frame
            span = {"from_timestamp": first / self._fps, "to_timestamp": (first + episode.length) / self._fps}
            row |= {
                f"videos/{camera}/{key}": value for key, value in {**position(video.file), **span}.items()
            }
        return row | {f"meta/episodes/{key}": value for key, value in position(self._file).items()}

    def _describe(self, video: VideoPosition) -> dict[str, Any]:
        details = {
            "video.height": video.size[0],
            "video.width": video.size[1],
            "video.codec": video.codec,
            # LeRobot edits no dataset that names a format which its encoder for that codec lacks.
            "video.pix_fmt": None
            if (video.codec, video.pixel_format) == ("h264", "gbrp")
            else video.pixel_format,
            "video.is_depth_map": False,
            "video.fps": self._fps,
            "video.channels": 3,
            "has_audio": False,
        }
        shape = (*video.size, 3)
        return {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"], "info": details}


def _agree(declared: Mapping[str, Any], ours: Mapping[str, Any] | None) -> bool:
    """Whether two declarations have one dtype and shape. A camera's channels may come first."""
    if ours is None or declared["dtype"] != ours["dtype"]:
        return False
    shape = list(ours["shape"])
    return declared.get("shape") in (shape, [shape[-1], *shape[:-1]] if ours["dtype"] == "video" else shape)


def _task_table(tasks: list[str], no_tasks: bool) -> pa.Table:
    """LeRobot reads this file with pandas, and looks for the text in the index."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns, "pandas_version": "2.0.0"}
    metadata = {b"pandas": json.dumps(pandas)} | ({NO_TASKS_KEY: ""} if no_tasks else {})
    return pa.table({"task_index": range(len(tasks)), "task": tasks}, metadata=metadata)
