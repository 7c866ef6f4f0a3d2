"""Joins the metadata, the tables and the videos of a LeRobot dataset into episodes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Dataset, Episode, Size, VideoSpan
from ...errors import DatasetError
from ...storage import as_path, open_video
from ...storage.fingerprints import file_fingerprint
from ...storage.reading import RESTORE
from . import problems
from .info import read_info
from .listing import is_wordless, read_listing, read_tasks
from .pictures import decode_pictures, named_files, stored_files
from .recordings import read_recordings
from .tables import Place, Tables

_PROBED_EPISODES = 64
"""How many episodes are tried, evenly spread, before a camera or a table counts as absent."""


class LeRobotDataset(Dataset):
    format = "lerobot"

    def __init__(self, path: Path, allow_outside: bool = False) -> None:
        self.path, self.reads_outside = path, allow_outside
        self._info = read_info(path, allow_outside=allow_outside)
        self._listing = read_listing(path, self._info)
        self._tables = Tables(self._info.data, self._info.shares_files)
        self.version, self.robot, self.fps = self._info.version, self._info.robot, self._info.fps
        self.lengths = self._listing.numbers["length"]
        self.recordings = read_recordings(path, self._listing.numbers["episode_index"])
        probes = np.unique(
            np.linspace(0, len(self) - 1, min(len(self), _PROBED_EPISODES), dtype=int)
        ).tolist()
        for camera in self._info.videos:
            self._place_unlisted_videos(camera)
        pictured = self._find_cameras(probes)
        self.cameras = tuple(name for name in pictured if name not in self._info.depths)
        self._depths = [name for name in pictured if name in self._info.depths]
        self._find_splits()
        self.columns = self._find_columns(probes)
        self.labels = self._info.labels
        self._embedded: set[str] = set()
        read = {*self._info.videos, *self._info.images, *self._info.numeric}
        self.notes += tuple(
            f"{n} is not read, as its dtype is {d!r}" for n, d in self._info.dtypes.items() if n not in read
        )
        self.action_columns = _parts(self.columns, "action", "actions")
        self.state_columns = _parts(self.columns, "observation.state", "state", "observation.states")

    def _episode(self, index: int) -> Episode:
        return LeRobotEpisode(self, index)

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        return zip(indices, self._tables.read_many([self._place(i) for i in indices], names), strict=True)

    def expects_instructions(self) -> bool:
        return not is_wordless(self.path)

    def problems(self) -> Iterator[str]:
        return problems.of_dataset(self)

    def _find_splits(self) -> None:
        """A split is a range of `episode_index`, such as "0:50"."""
        stated, ids = self._info.stated.get("splits"), self._listing.numbers["episode_index"]
        splits = {}
        for name, text in stated.items() if isinstance(stated, dict) else ():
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

    def _place_unlisted_videos(self, camera: str) -> None:
        """Where episodes do not name their video, a new file begins wherever their clock falls back."""
        numbers, prefix, template = self._listing.numbers, f"videos/{camera}", self._info.video
        assert template is not None
        if (
            not self._info.shares_files
            or f"{prefix}/file_index" in numbers
            or "{file_index" not in template.pattern
        ):
            return
        if (starts := numbers.get(f"{prefix}/from_timestamp")) is not None:
            files = np.cumsum(np.diff(starts, prepend=-1) <= 0, dtype=np.int64)
        elif (count := len(template.existing(camera))) == len(self):
            files = np.arange(count)
        elif count > 1:
            files = np.full(len(self), -1)
        else:
            return
        numbers[f"{prefix}/file_index"] = np.where(files < 0, -1, files % self._info.chunks_size)
        numbers.setdefault(f"{prefix}/chunk_index", np.maximum(files, 0) // self._info.chunks_size)

    def _find_cameras(self, probes: list[int]) -> tuple[str, ...]:
        declared = self._info.videos
        found = [c for c in declared if any(as_path(self._video_path(i, c)).exists() for i in probes)]
        self.notes += tuple(
            f"camera {c} is declared but has no video files" for c in declared if c not in found
        )
        # With no video downloaded at all the names stay, so that asking for a frame names the missing file.
        kept = {*found, *self._info.images} or set(declared)
        return tuple(name for name in self._info.dtypes if name in kept)

    def _find_columns(self, probes: list[int]) -> tuple[str, ...]:
        declared = self._info.numeric
        for index in probes:
            with suppress(DatasetError):
                stored = self._tables.names_in(self._place(index).path)
                self.notes += tuple(
                    f"column {c} is declared but not stored" for c in declared if c not in stored
                )
                return tuple(name for name in declared if name in stored)
        return tuple(declared)

    def _fields(self, index: int, prefix: str) -> dict[str, int]:
        numbers = self._listing.numbers
        episode = int(numbers["episode_index"][index])
        chunk = episode // self._info.chunks_size
        defaults = (0, 0) if self._info.shares_files else (chunk, episode)
        fields = {"episode_index": episode, "episode_chunk": chunk}
        for name, default in zip(("chunk_index", "file_index"), defaults, strict=True):
            column = numbers.get(f"{prefix}/{name}")
            fields[name] = default if column is None else int(column[index])
        return fields

    def _place(self, index: int) -> Place:
        fields = self._fields(index, "data")
        return Place(self._info.data.expand(**fields), fields["episode_index"], int(self.lengths[index]))

    def _video_path(self, index: int, camera: str) -> str:
        assert self._info.video is not None
        return self._info.video.expand(**self._fields(index, f"videos/{camera}"), video_key=camera)

    def _span_s(self, index: int, camera: str) -> tuple[float, float]:
        """Where an episode starts and ends in its video file."""
        numbers = self._listing.numbers
        duration = int(self.lengths[index]) / self._info.fps
        if (starts := numbers.get(f"videos/{camera}/from_timestamp")) is not None:
            ends = numbers.get(f"videos/{camera}/to_timestamp")
            return float(starts[index]), float(starts[index] + duration if ends is None else ends[index])
        assert self._info.video is not None
        if not self._info.shares_files or "{episode_index" in self._info.video.pattern:
            return 0.0, np.inf
        earlier = np.arange(len(self)) < index
        for name in ("chunk_index", "file_index"):
            if (column := numbers.get(f"videos/{camera}/{name}")) is not None:
                earlier &= column == column[index]
        start = int(self.lengths[earlier].sum()) / self._info.fps
        return start, start + duration

    @cached_property
    def _tasks(self) -> dict[int, str]:
        return read_tasks(self.path)

    @cached_property
    def _task_texts(self) -> set[str]:
        return set(self._tasks.values())


class LeRobotEpisode(Episode):
    dataset: LeRobotDataset

    @property
    def task(self) -> str:
        return self.task_at(0)

    def task_at(self, step: int) -> str:
        # Where an episode lists several tasks their order means nothing, so the row decides.
        listed = self.dataset._listing.tasks_of(self.index)
        if len(listed) != 1 and "task_index" in self.dataset.columns and len(self):
            text = self.dataset._tasks.get(int(self._column("task_index")[step].item()))
            if text is not None:
                return text
        return listed[0] if listed else ""

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        return self._seconds_in("timestamp")

    @property
    def depth_cameras(self) -> list[str]:
        return list(self.dataset._depths)

    def column(self, name: str) -> NDArray[Any]:
        """Pictures that are plain arrays count as a camera, and can be had as they are stored too."""
        return self._column(name) if name in self.dataset._info.plain_images else super().column(name)

    def problems(self) -> Iterator[str]:
        return problems.of_episode(self)

    def video(self, camera: str) -> VideoSpan | None:
        if camera not in self.dataset._info.videos or not len(self):
            return None
        with self._video(camera) as video:
            numbers = self._frame_numbers(video, camera, np.arange(len(self)))
        path = as_path(self.dataset._video_path(self.index, camera))
        return VideoSpan(path, int(numbers[0])) if (np.diff(numbers) == 1).all() else None

    def fingerprint(self, camera: str) -> str | None:
        dataset = self.dataset
        try:
            if camera in dataset._info.images:
                table = file_fingerprint(dataset._place(self.index).path)
                return f"{table}:{camera}:{self.index}{self._stamp_pictures(camera)}"
            files = (
                file_fingerprint(dataset._video_path(self.index, camera)),
                file_fingerprint(dataset._place(self.index).path),
            )
        except (OSError, DatasetError):
            return None
        return f"{files}{dataset._span_s(self.index, camera)}{len(self)}:{dataset.fps}:{self.index}"

    def _stamp_pictures(self, camera: str) -> str:
        """Of those in files of their own. Embedded ones are slow to read, so one episode stands for all."""
        dataset = self.dataset
        if camera in dataset._embedded or not len(self):
            return ""
        path, column = dataset._tables.read_arrow(dataset._place(self.index), camera)
        if files := named_files(column, dataset._info, path):
            return xxhash.xxh3_128_hexdigest(ascii(list(map(file_fingerprint, files))).encode())
        dataset._embedded.add(camera)
        return ""

    def _possible_task_changes(self) -> Sequence[int]:
        if len(self.dataset._listing.tasks_of(self.index)) == 1 or "task_index" not in self.dataset.columns:
            return ()
        return [int(step) + 1 for step in np.flatnonzero(np.diff(self._column("task_index").ravel()))]

    def _column(self, name: str) -> NDArray[Any]:
        return self.dataset._tables.read(self.dataset._place(self.index), name)

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        if camera in self.dataset._info.images:
            path, column = self.dataset._tables.read_arrow(self.dataset._place(self.index), camera)
            where = f"{path}: {camera} of episode {self.index}"
            return decode_pictures(column, steps, size, crop, self.dataset._info, camera, where)
        with self._video(camera) as video:
            return video.frames(self._frame_numbers(video, camera, steps), size, crop=crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        from . import depth

        info, chosen = self.dataset._info, steps if steps.size else np.array([0])
        if camera in info.images:
            path, column = self.dataset._tables.read_arrow(self.dataset._place(self.index), camera)
            where = f"{path}: {camera} of episode {self.index}"
            maps = depth.from_files(stored_files(column, chosen, info, where), info.depths[camera], where)
        else:
            with self._video(camera) as video:
                times_s = video.timestamps[self._frame_numbers(video, camera, chosen)] - video.timestamps[0]
            path = self.dataset._video_path(self.index, camera)
            maps = depth.from_video(path, times_s.tolist(), info.depths[camera])
        return maps[: len(steps)]

    def _frame_size(self, camera: str) -> Size:
        if camera in self.dataset._info.images:
            return super()._frame_size(camera)
        with self._video(camera) as video:
            self._frame_numbers(video, camera, np.arange(len(self)))
            return video.height, video.width

    @contextmanager
    def _video(self, camera: str) -> Iterator[fastdecode.VideoReader]:
        if self.dataset._fields(self.index, f"videos/{camera}")["file_index"] < 0:
            raise DatasetError(
                f"{self.dataset.path / 'meta'} does not say which video of {camera} holds each episode; "
                f"{RESTORE}"
            )
        path = self.dataset._video_path(self.index, camera)
        try:
            yield open_video(path)
        except FileNotFoundError:
            raise DatasetError(f"{path}, the video of episode {self.index}, is missing; {RESTORE}") from None
        except OSError as error:
            raise DatasetError(f"{path} cannot be read ({error.strerror or error}); {RESTORE}") from None
        except fastdecode.DecodeError as error:
            raise DatasetError(f"episode {self.index}: {error}") from error

    def _frame_range(self, video: fastdecode.VideoReader, camera: str) -> tuple[int, int]:
        span_s = np.subtract(self.dataset._span_s(self.index, camera), 0.5 / video.fps)
        first, stop = video.timestamps.searchsorted(span_s).tolist()
        return first, stop

    def _frame_numbers(
        self, video: fastdecode.VideoReader, camera: str, steps: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """A frame per row where the counts agree, whatever the clocks say; otherwise the nearest in time."""
        first, stop = self._frame_range(video, camera)
        if stop - first == len(self):
            return steps + first
        start_s, _ = self.dataset._span_s(self.index, camera)
        shown_s, half_frame_s = video.timestamps, 0.5 / video.fps
        if "timestamp" in self.dataset.columns:
            wanted_s = start_s + self._column("timestamp").reshape(-1)[steps].astype(np.float64)
        else:
            wanted_s = start_s + steps / self.dataset._info.fps
        numbers = ((shown_s[1:] + shown_s[:-1]) / 2).searchsorted(wanted_s)
        off = (
            ~(np.abs(shown_s[numbers] - wanted_s) <= half_frame_s + 1e-4)
            | (numbers < first)
            | (numbers >= stop)
        )
        if off.any():
            raise DatasetError(
                f"{self.dataset._video_path(self.index, camera)} has no frame at {wanted_s[off][0]:.3f} s "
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
