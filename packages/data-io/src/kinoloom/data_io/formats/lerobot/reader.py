"""Joins the metadata, the tables and the videos of a LeRobot dataset into episodes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Dataset, Episode, Size, VideoSpan
from ...errors import DatasetError
from ...meaning import FIRST_RELEASE, Stated
from ...storage import as_path
from ...storage.fingerprints import file_fingerprint
from ...storage.reading import RESTORE
from .declared import depth_units, read_splits
from .files import LeRobotFiles
from .listing import has_no_tasks
from .pictures import decode_pictures, named_files, stored_files
from .problems import dataset_problems, episode_problems
from .recordings import read_recordings

_PROBED_EPISODES = 64
"""How many episodes are tried, evenly spread, before a camera or a table counts as absent."""
_PROBED_TABLES = 4
"""How many tables must lack a declared column before it counts as absent."""


class LeRobotDataset(Dataset):
    format = "lerobot"
    needs_files = reads_in_bulk = True

    def __init__(self, path: Path, allow_outside: bool = False, stated: Stated | None = None) -> None:
        self.path, self.reads_outside = path, allow_outside
        self.files = LeRobotFiles(path, allow_outside)
        info = self.files.info
        self.version, self.robot, self.fps, self.labels = info.version, info.robot, info.fps, info.labels
        self.lengths = self.files.lengths
        episode_ids = self.files.listing.numbers["episode_index"]
        self.recordings, self.inherited_keys = read_recordings(path, episode_ids)
        probes = np.linspace(0, len(self) - 1, min(len(self), _PROBED_EPISODES), dtype=int).tolist()
        pictured = self._find_cameras(probes)
        depths = depth_units(self.files, probes, (stated or {}).get("depth"))
        self.cameras = tuple(name for name in pictured if name not in depths)
        self.depth_cameras = tuple(name for name in pictured if name in depths)
        for name in self.depth_cameras:
            if depths[name]:
                self.know("depth", depths[name], name)
        self.splits, notes = read_splits(self.files)
        self.notes += (*notes, *(f"episodes may be missing: {each}" for each in self.files.listing.faults))
        if list(self.splits) == ["train"]:
            self.first_reading = {"splits": {"train": np.arange(len(self))}}
        self._tasks: dict[int, list[tuple[int, str]]] = {}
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
        info, read = self.files.info, self.files.tables.read_many(rows, names)
        if info.axes:
            read = ({name: info.unflattened(name, values) for name, values in each.items()} for each in read)
        return zip(indices, read, strict=True)

    def expects_instructions(self) -> bool:
        return not has_no_tasks(self.path)

    def problems(self) -> Iterator[str]:
        return dataset_problems(self.files, self)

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
        declared, stored, seen = self.files.info.numeric, set[str](), set[str]()
        for index in probes:
            with suppress(DatasetError):
                stored.update(self.files.tables.names_in(path := self.files.rows(index).path))
                seen.add(path)
            if seen and (stored.issuperset(declared) or len(seen) == _PROBED_TABLES):
                break
        absent = [name for name in declared if seen and name not in stored]
        self.notes += tuple(f"column {name} is declared but not stored" for name in absent)
        return tuple(name for name in declared if name not in absent)


class LeRobotEpisode(Episode):
    dataset: LeRobotDataset

    def __init__(self, dataset: LeRobotDataset, index: int) -> None:
        super().__init__(dataset, index)
        self._files = dataset.files

    @property
    def task(self) -> str:
        return self.task_at(0)

    def task_at(self, step: int) -> str:
        step += len(self) if step < 0 else 0
        tasks = self._known_tasks()
        return tasks[bisect_right(tasks, step, key=itemgetter(0)) - 1][1]

    def tasks_by_step(self) -> list[tuple[int, str]]:
        return list(self._known_tasks())

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        if "timestamp" not in self.dataset.columns:
            return None
        return self._files.bookkeeping.timestamps_s(self._files.rows(self.index))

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
            if camera in files.info.images:
                table = file_fingerprint(files.rows(index).path)
                return f"{table}:{camera}:{index}{self._picture_files_fingerprint(camera)}"
            video, table, span = files.place(index, camera)
            return f"{file_fingerprint(video)}:{file_fingerprint(table)}{span}:{self.dataset.fps}"
        except (OSError, DatasetError):
            return None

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

    def _known_tasks(self) -> list[tuple[int, str]]:
        """As in LeRobot, each row's `task_index` decides. The episode's own list stands in for it."""
        if (known := self.dataset._tasks.get(self.index)) is not None:
            return known
        listed, texts = self._files.listing.tasks_of(self.index), self._files.tasks
        own = listed[0] if listed else ""
        if not texts or not len(self) or "task_index" not in self.dataset.columns:
            return [(0, own)]
        if len(listed) == 1 and (
            (len(texts) == 1 and own in texts.values()) or self.dataset.fact("release").value == FIRST_RELEASE
        ):
            return [(0, own)]
        try:
            changes = self._files.bookkeeping.task_changes(self._files.rows(self.index))
        except DatasetError:
            if len(listed) != 1 or own not in self._files.task_texts:
                raise
            return [(0, own)]  # Clips can be had without the tables.
        known = []
        for step, number in changes:
            if (text := texts.get(number, own)) != (known[-1][1] if known else None):
                known.append((step, text))
        self.dataset._tasks[self.index] = known
        return known

    def _column(self, name: str) -> NDArray[Any]:
        return self._files.info.unflattened(name, self._files.tables.read(self._files.rows(self.index), name))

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
            maps = from_files(stored_files(column, chosen, info, where), where)
            maps = maps.astype(np.float32) / np.float32(1 / self.dataset.depth_unit_m(camera))
        else:
            with self._files.video(self.index, camera) as video:
                shown_s = self._files.shown_s(video, self.index, camera)
                times_s = shown_s[self._frame_numbers(video, camera, chosen)] - shown_s[0]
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
        # Only the episode's own frames, and one on either side, so that a shared file costs no more.
        before = max(first - 1, 0)
        shown_s = self._files.shown_s(video, self.index, camera)[before : stop + 1]
        half_frame_s = 0.5 / video.fps
        if "timestamp" in self.dataset.columns:
            wanted_s = start_s + self._column("timestamp").reshape(-1)[steps].astype(np.float64)
        else:
            wanted_s = start_s + steps / self._files.info.fps
        numbers = ((shown_s[1:] + shown_s[:-1]) / 2).searchsorted(wanted_s)
        is_near = np.abs(shown_s[numbers] - wanted_s) <= half_frame_s + 1e-4
        numbers += before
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
