"""A 64-bit digest of the numbers and of each camera, for all of a dataset's episodes at once.

They are the same in any copy of the files, and 0 for what cannot be read. Numbers are hashed whole, and
pictures by a sample, so that no video is read whole. Runs store them: they must never change.
"""

import json
import math
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from fastdecode import DecodeError

from ..episode import Dataset, Episode
from ..errors import DatasetError, StorageError
from ..media.timeline import Timeline
from ..storage import is_remote, open_video
from .tables import episode_table, remembered

_BULK_EPISODES = 10_000
_EVEN = 2
_PICTURE_BYTES = 256 << 10
"""How much of a camera that is no video is hashed, unless three pictures are more."""
_WHOLE_BYTES, _PROBED_EPISODES = 1 << 30, 16


class NumberDigests(NamedTuple):
    """Each is [episodes]."""

    state: NDArray[np.uint64]
    actions: NDArray[np.uint64]
    values: NDArray[np.uint64]
    """Of both, rounded to float32, and whichever way they are parted into columns."""
    varies: NDArray[np.uint64]
    """1 if some step differs from the first."""
    finite: NDArray[np.uint64]
    """1 if they can be read, and hold no NaN or infinity."""


def number_digests(dataset: Dataset, columns: Sequence[str] | None = None) -> NumberDigests:
    """The digests of each episode's state and actions. `columns` stand in for both, as the state."""
    state, actions = (dataset.state_columns, dataset.action_columns) if columns is None else (columns, ())
    names, empty = list(dict.fromkeys((*state, *actions))), (1, 1, 1, 0, 1)
    if not names:
        return NumberDigests(*np.tile(np.array(empty, np.uint64), (len(dataset), 1)).T)

    def read(episodes: list[int]) -> list[tuple[int, ...]]:
        rows: dict[int, tuple[int, ...]] = {index: empty for index in episodes if not dataset.lengths[index]}

        def add(some: list[int]) -> None:
            with suppress(DatasetError):
                for index, arrays in dataset.read_columns(some, names):
                    rows[index] = _numbers([arrays[n] for n in state], [arrays[n] for n in actions])

        add([index for index in episodes if index not in rows])
        for index in [index for index in episodes if index not in rows and len(episodes) > 1]:
            add([index])
        return [rows.get(index, (0,) * len(empty)) for index in episodes]

    at_once = _BULK_EPISODES if dataset.reads_in_bulk else 1
    table = episode_table(dataset, f"numbers {[*state]} {[*actions]}", read, at_once=at_once)
    return NumberDigests(*table.reshape(len(dataset), len(empty)).T)


def picture_digests(dataset: Dataset, cameras: Sequence[str]) -> NDArray[np.uint64]:
    """One digest of these cameras for each episode."""
    return _of_cameras(dataset, cameras)[:, 0]


def video_outlines(dataset: Dataset, cameras: Sequence[str]) -> NDArray[np.uint64]:
    """A digest of the first frame and of the file's size, which damage within a video leaves as it is.

    It is 0 where a camera is no video.
    """
    return _of_cameras(dataset, cameras)[:, 1]


def episode_names(dataset: Dataset) -> list[str | None]:
    """The `name` of each episode."""

    def build() -> NDArray[np.uint8]:
        return np.frombuffer(json.dumps([episode.name for episode in dataset]).encode(), np.uint8)

    names: list[str | None] = json.loads(remembered(dataset, "names", build).tobytes())
    return names


def instruction_digests(dataset: Dataset) -> NDArray[np.uint64]:
    """A digest of each episode's wordings, and of any instructions that take over within it."""

    def digest(episode: Episode) -> int:
        with suppress(DatasetError):
            return xxh3_64_intdigest(json.dumps([episode.wordings, episode.tasks_by_step()[1:]]).encode())
        return 0

    def read(episodes: list[int]) -> list[int]:
        return [digest(dataset[index]) for index in episodes]

    def fingerprints() -> list[str]:
        with suppress(OSError, StorageError):
            return list(dataset.caption_fingerprints())
        return [secrets.token_hex()]  # Where a folder cannot be listed, a change could not be told.

    return episode_table(dataset, "instructions", read, also=fingerprints)[:, 0]


def timing_digests(dataset: Dataset) -> NDArray[np.uint64]:
    """A digest of the times of each episode's steps, the same for all even ones. It is 1 without numbers."""

    def digest(episode: Episode) -> int:
        with suppress(DatasetError):
            timeline = Timeline.of(episode)
            return _EVEN if timeline is None else _digest([timeline.times_s.round(3)])
        return 0

    if not dataset.columns:
        return np.ones(len(dataset), np.uint64)
    return episode_table(dataset, "times", lambda episodes: [digest(dataset[n]) for n in episodes])[:, 0]


def whole_picture_digests(dataset: Dataset, cameras: Sequence[str]) -> NDArray[np.uint64]:
    """A digest of every picture of these cameras, where `picture_digests` has only a sample of them.

    It is 1 for videos, whose sample covers each frame's size, and where all pictures are too much to read.
    """

    @cache
    def is_small() -> bool:
        for index in np.flatnonzero(dataset.lengths)[:_PROBED_EPISODES].tolist():
            with suppress(DatasetError):
                pixels = sum(math.prod(dataset[index].frame_size(camera)) for camera in cameras)
                return bool(3 * pixels * dataset.lengths.sum() <= _WHOLE_BYTES)
        return False

    def digest(episode: Episode) -> int:
        with suppress(DatasetError, DecodeError, OSError, IndexError):
            stills = [camera for camera in cameras if is_small() and episode.video(camera) is None]
            return xxh3_64_intdigest("".join(map(episode.digest, stills)).encode()) if stills else 1
        return 0

    def read(episodes: list[int]) -> list[int]:
        return [digest(dataset[index]) for index in episodes]

    if any(map(is_remote, dataset.source_paths or [dataset.path])) or video_outlines(dataset, cameras).all():
        return np.ones(len(dataset), np.uint64)
    return episode_table(dataset, f"all pictures {[*cameras]}", read)[:, 0]


def video_digest(path: Path) -> int:
    """The digest that an episode has if it is all of this video."""
    with suppress(OSError, DecodeError):
        video = open_video(path)
        return video.sketch(0, len(video))
    return 0


def scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output for each value as its state."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def combined(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A digest of two, which is 0 if either is."""
    return np.where((first == 0) | (second == 0), 0, scrambled(scrambled(first) ^ second))


def _of_cameras(dataset: Dataset, cameras: Sequence[str]) -> NDArray[np.uint64]:
    def table_of(camera: str) -> NDArray[np.uint64]:
        def read(episodes: list[int]) -> list[tuple[int, int]]:
            return [_pictures(dataset[index], camera) for index in episodes]

        return episode_table(dataset, f"camera {camera}", read).reshape(len(dataset), 2)

    return reduce(combined, map(table_of, cameras)) if cameras else np.ones((len(dataset), 2), np.uint64)


def _pictures(episode: Episode, camera: str) -> tuple[int, int]:
    """The digest and the outline."""
    if not (length := len(episode)):
        return 1, 0
    with suppress(DatasetError, DecodeError, OSError, IndexError):
        if span := episode.video(camera):
            video, first = open_video(span.path), span.first_frame
            return video.sketch(first, length), video.sketch(first, 1) ^ span.path.stat().st_size
        picture = episode.frames(camera, [0])
        count = min(max(_PICTURE_BYTES // picture.nbytes, 3), length)
        steps = np.linspace(0, length - 1, count).round().astype(np.int64)[1:]
        return _digest([picture, episode.frames(camera, steps)] if len(steps) else [picture]), 0
    return 0, 0


def _numbers(state: list[NDArray[Any]], actions: list[NDArray[Any]]) -> tuple[int, ...]:
    columns = [each.reshape(len(each), -1) for each in (*state, *actions) if each.size]
    if len({len(each) for each in columns}) != 1:
        return _digest(state), _digest(actions), 1, 0, 0
    with np.errstate(all="ignore"):
        values = np.concatenate(columns, 1, dtype=np.float32, casting="unsafe")
        values += 0  # -0 becomes 0.
    if not (is_finite := bool(np.isfinite(values).all())):
        values = np.nan_to_num(values)
    varies = bool((values != values[0]).any())
    return _digest(state), _digest(actions), _digest([values]), varies, is_finite


def _digest(arrays: Iterable[NDArray[Any]]) -> int:
    digest = xxh3_64()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.intdigest()


def frame_sizes(dataset: Dataset, camera: str) -> NDArray[np.int64]:
    """The (height, width) of a camera in each episode, [episodes, 2]. It is 0 where it cannot be read."""

    def size_of(index: int) -> tuple[int, int]:
        with suppress(DatasetError):
            return dataset[index].frame_size(camera) if dataset.lengths[index] else (1, 1)
        return 0, 0

    table = episode_table(dataset, f"size {camera}", lambda episodes: list(map(size_of, episodes)))
    return table.reshape(len(dataset), 2).astype(np.int64)
