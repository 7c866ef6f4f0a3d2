"""Joins the metadata, the tables and the videos of a LeRobot dataset into episodes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Dataset, Episode, Size, VideoSpan
from ...errors import DatasetError
from ...storage import as_path
from ...storage.fingerprints import file_fingerprint
from ...storage.reading import RESTORE
from .files import LeRobotFiles
from .listing import has_no_tasks, read_recordings
from .pictures import decode_pictures, named_files, stored_files
from .problems import dataset_problems, episode_problems

_PROBED_EPISODES = 64
"""How many episodes are tried, evenly spread, before a camera or a table counts as absent."""


class LeRobotDataset(Dataset):
    format = "lerobot"
    needs_files = reads_in_bulk = True

    def __init__(self, path: Path, allow_outside: bool = False) -> None:
        self.path, self.reads_outside = path, allow_outside
        self.files = LeRobotFiles(path, allow_outside)
        info = self.files.info
        self.version, self.robot, self.fps, self.labels = info.version, info.robot, info.fps, info.labels
        self.lengths = self.files.lengths
        self.recordings = read_recordings(path, self.files.listing.numbers["episode_index"])
        probes = np.linspace(0, len(self) - 1, min(len(self), _PROBED_EPISODES), dtype=int).tolist()
        pictured = self._find_cameras(probes)
        self.cameras = tuple(name for name in pictured if name not in info.depths)
        self.depth_cameras = tuple(name for name in pictured if name in info.depths)
        self._find_splits()
        self.columns = self._find_columns(probes)
        self._embedded: set[str] = set()
        read = {*info.videos, *info.images, *info.numeric}
        for name, dtype in info.dtypes.items():
            if name not in read:
                self.notes += (f"{name} is not read, as its dtype is {dtype!r}",)
        self.action_columns = _parts(self.columns, "action", "actions")
        self.state_columns = _parts(self.columns, "observation.state", "state", "observation.states")

    def _episode(self, index: int) -> Episode:
        return LeRobotEpisode(self, index)

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        rows = [self.files.rows(index) for index in indices]
        return zip(indices, self.files.tables.read_many(rows, names), strict=True)

    def expects_instructions(self) -> bool:
        return not has_no_tasks(self.path)

    def problems(self) -> Iterator[str]:
        return dataset_problems(self.files, self)

    def _find_splits(self) -> None:
        """Read the splits, each of which is a range of `episode_index`, such as "0:50"."""
        stated, ids = self.files.info.stated.get("splits"), self.files.listing.numbers["episode_index"]
        splits = {}
        ranges = stated if isinstance(stated, dict) else {}
        for name, text in ranges.items():
            if not (ends := re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", str(text))):
                self.notes += (f"split {name} is left out, as {text!r} is no range of episodes",)
                continue
            start, stop = int(ends[1] or 0), int(ends[2] or ids[-1] + 1)
            splits[name] = np.flatnonzero((ids >= start) & (ids < stop))
            if len(splits[name]) < stop - start:
                self.notes += (f"split {name} is {text}, but has only {len(splits[name])} episodes",)
        if list(splits) == ["train"] and (others := len(self) - len(splits["train"])):
            # Tools that append or merge episodes leave the old range, since LeRobot never reads it.
            self.notes += (f"the only split, train, lacks {others} of the episodes; it is taken to be all",)
            splits["train"] = np.arange(len(self))
        self.splits = splits

    def _find_cameras(self, probes: list[int]) -> tuple[str, ...]:
        declared = self.files.info.videos
        found = [c for c in declared if any(as_path(self.files.video_path(i, c)).exists() for i in probes)]
        self.notes += tuple(
            f"camera {c} is declared but has no video files" for c in declared if c not in found
        )
        # With no video downloaded at all the names stay, so that asking for a frame names the missing file.
        kept = {*found, *self.files.info.images} or set(declared)
        return tuple(name for name in self.files.info.dtypes if name in kept)

    def _find_columns(self, probes: list[int]) -> tuple[str, ...]:
        declared = self.files.info.numeric
        for index in probes:
            with suppress(DatasetError):
                stored = self.files.tables.names_in(self.files.rows(index).path)
                self.notes += tuple(
                    f"column {c} is declared but not stored" for c in declared if c not in stored
                )
                return tuple(name for name in declared if name in stored)
        return tuple(declared)


class LeRobotEpisode(Episode):
    dataset: LeRobotDataset

    def __init__(self, dataset: LeRobotDataset, index: int) -> None:
        super().__init__(dataset, index)
        self._files = dataset.files

    @property
    def task(self) -> str:
        return self.task_at(0)

    def task_at(self, step: int) -> str:
        # Where an episode lists several tasks their order means nothing, so the row decides.
        listed = self._files.listing.tasks_of(self.index)
        if len(listed) != 1 and "task_index" in self.dataset.columns and len(self):
            text = self._files.tasks.get(int(self._column("task_index")[step].item()))
            if text is not None:
                return text
        return listed[0] if listed else ""

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        return self._seconds_in("timestamp")

    def column(self, name: str) -> NDArray[Any]:
        """Pictures that are plain arrays count as a camera, and can be had as they are stored too."""
        return self._column(name) if name in self._files.info.plain_images else super().column(name)

    def problems(self) -> Iterator[str]:
        return episode_problems(self._files, self)

    def video(self, camera: str) -> VideoSpan | None:
        if camera not in self._files.info.videos or not len(self):
            return None
        with self._files.video(self.index, camera) as video:
            numbers = self._frame_numbers(video, camera, np.arange(len(self)))
        path = as_path(self._files.video_path(self.index, camera))
        return VideoSpan(path, int(numbers[0])) if (np.diff(numbers) == 1).all() else None

    def fingerprint(self, camera: str) -> str | None:
        files, index = self._files, self.index
        try:
            table = file_fingerprint(files.rows(index).path)
            if camera in files.info.images:
                return f"{table}:{camera}:{index}{self._picture_files_fingerprint(camera)}"
            video = file_fingerprint(files.video_path(index, camera))
        except (OSError, DatasetError):
            return None
        return f"{(video, table)}{files.span_s(index, camera)}{len(self)}:{self.dataset.fps}:{index}"

    def _picture_files_fingerprint(self, camera: str) -> str:
        """The fingerprint of pictures that lie in files of their own, or "" where the table embeds them.

        Embedded pictures are slow to read, so the first episode that has some stands for all.
        """
        if camera in self.dataset._embedded or not len(self):
            return ""
        path, column = self._files.tables.read_arrow(self._files.rows(self.index), camera)
        if pictures := named_files(column, self._files.info, path):
            return xxhash.xxh3_128_hexdigest(ascii(list(map(file_fingerprint, pictures))).encode())
        self.dataset._embedded.add(camera)
        return ""

    def _possible_task_changes(self) -> Sequence[int]:
        if len(self._files.listing.tasks_of(self.index)) == 1 or "task_index" not in self.dataset.columns:
            return ()
        return [int(step) + 1 for step in np.flatnonzero(np.diff(self._column("task_index").ravel()))]

    def _column(self, name: str) -> NDArray[Any]:
        return self._files.tables.read(self._files.rows(self.index), name)

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        if camera in self._files.info.images:
            path, column = self._files.tables.read_arrow(self._files.rows(self.index), camera)
            where = f"{path}: {camera} of episode {self.index}"
            return decode_pictures(column, steps, size, crop, self._files.info, camera, where)
        with self._files.video(self.index, camera) as video:
            return video.frames(self._frame_numbers(video, camera, steps), size, crop=crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        from .depth import from_files, from_video  # It imports PyAV and Pillow, which are slow to load.

        info, chosen = self._files.info, steps if steps.size else np.array([0])
        if camera in info.images:
            path, column = self._files.tables.read_arrow(self._files.rows(self.index), camera)
            where = f"{path}: {camera} of episode {self.index}"
            maps = from_files(stored_files(column, chosen, info, where), info.depths[camera], where)
        else:
            with self._files.video(self.index, camera) as video:
                times_s = video.timestamps[self._frame_numbers(video, camera, chosen)] - video.timestamps[0]
            path = self._files.video_path(self.index, camera)
            maps = from_video(path, times_s.tolist(), info.depths[camera])
        return maps[: len(steps)]

    def _frame_size(self, camera: str) -> Size:
        if camera in self._files.info.images:
            return super()._frame_size(camera)
        with self._files.video(self.index, camera) as video:
            self._frame_numbers(video, camera, np.arange(len(self)))
            return video.height, video.width

    def _frame_numbers(
        self, video: fastdecode.VideoReader, camera: str, steps: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """A frame per row where the counts agree, whatever the clocks say; otherwise the nearest in time."""
        first, stop = self._files.frame_range(video, self.index, camera)
        if stop - first == len(self):
            return steps + first
        start_s, _ = self._files.span_s(self.index, camera)
        shown_s, half_frame_s = video.timestamps, 0.5 / video.fps
        if "timestamp" in self.dataset.columns:
            wanted_s = start_s + self._column("timestamp").reshape(-1)[steps].astype(np.float64)
        else:
            wanted_s = start_s + steps / self._files.info.fps
        numbers = ((shown_s[1:] + shown_s[:-1]) / 2).searchsorted(wanted_s)
        is_near = np.abs(shown_s[numbers] - wanted_s) <= half_frame_s + 1e-4
        off = ~is_near | (numbers < first) | (numbers >= stop)
        if off.any():
            raise DatasetError(
                f"{self._files.video_path(self.index, camera)} has no frame at {wanted_s[off][0]:.3f} s "
                f"for step {steps[off][0]} of episode {self.index}: it holds {stop - first} frames for "
                f"{len(self)} rows, so the video is cut short or the metadata is wrong; {RESTORE}"
            )
        return numbers.astype(np.int64)


def _parts(columns: Sequence[str], *stems: str) -> tuple[str, ...]:
    """The first column named by a stem, or else all of `<stem>.<part>`."""
    for stem in stems:
        if stem in columns:
            return (stem,)
    for stem in stems:
        if parts := tuple(name for name in columns if name.startswith(f"{stem}.")):
            return parts
    return ()
