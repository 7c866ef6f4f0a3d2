"""Decodes a camera's pictures once, as thumbnails, and keeps a few numbers for each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastdecode import DecodeError

from ..episode import Episode, Size
from ..errors import DatasetError
from ..storage import open_video

THUMBNAIL = (32, 32)
READ_FRAMES = 32
"""How many pictures are asked for at a time. Some formats hold them at full size meanwhile."""
_BLOCK_FRAMES = 8 * READ_FRAMES
_LAG_S, _LONGEST_LAG, _ASSUMED_FPS = 0.25, 64, 20
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Steps = NDArray[np.int64]
Levels = NDArray[np.float32]


@dataclass(frozen=True)
class Measures:
    """A value for each measured step, in the levels of a pixel, from 0 to 255."""

    steps: Steps
    earlier: Steps
    """Which of the measured steps lies about a quarter of a second before."""
    brightness: Levels
    peak: Levels
    """The brightest value."""
    change: Levels
    """The mean difference from the measured step before."""
    drift: Levels
    """The mean difference from the `earlier` step."""
    shift: Levels
    """The largest difference of any one value from the `earlier` step."""


def second_of(episode: Episode) -> float:
    """The steps in a second, or a usual number where the rate is unknown."""
    return episode.fps or _ASSUMED_FPS


def measure(episode: Episode, camera: str, steps: Steps | None = None, size: Size = THUMBNAIL) -> Measures:
    """Measure the given steps, which rise, or else all. They are read just as a run reads them."""
    steps = np.arange(len(episode)) if steps is None else steps

    def read(some: Steps) -> NDArray[np.uint8]:
        frames = episode.frames(camera, some, size)
        if len(frames) != len(some):
            raise DatasetError(f"{episode}: {len(frames)} pictures came back for {len(some)} steps")
        return frames

    blocks = (
        np.concatenate([*map(read, parts(block, READ_FRAMES))]) for block in parts(steps, _BLOCK_FRAMES)
    )
    return _reduce(steps, blocks, second_of(episode))


def skim(episode: Episode, camera: str) -> Measures:
    """Measure with the least decoding: roughly, and without the frames on which no other depends."""
    if (span := episode.video(camera)) is None:
        return measure(episode, camera)
    try:
        video, first = open_video(span.path), span.first_frame
        needed = ~np.array(video.disposable(range(first, first + len(episode))))
        needed[[0, -1]] = True
        steps = np.flatnonzero(needed)
        blocks = (video.frames(first + some, THUMBNAIL, rough=True) for some in parts(steps, _BLOCK_FRAMES))
        return _reduce(steps, blocks, second_of(episode))
    except (DecodeError, OSError, IndexError):
        return measure(episode, camera)  # The format tells what is amiss, in its own terms.


def parts(steps: Steps, count: int) -> Iterator[Steps]:
    return (steps[start : start + count] for start in range(0, len(steps), count))


def _reduce(steps: Steps, blocks: Iterator[NDArray[np.uint8]], second: float) -> Measures:
    """Only one block of thumbnails, and the last few of the block before, are held at a time."""
    lag, places = min(max(round(_LAG_S * second), 1), _LONGEST_LAG), np.arange(len(steps))
    previous = np.maximum(places - 1, 0)
    earlier = np.minimum(((steps[1:] + steps[:-1]) / 2).searchsorted(steps - lag), previous)
    brightness, peak, change, drift, shift = np.zeros((5, len(steps)), np.float32)
    held, done = None, 0
    for block in blocks:
        new, own = block.reshape(len(block), -1), slice(done, done + len(block))
        held = new if held is None else np.concatenate([held[-_LONGEST_LAG - 1 :], new])
        done += len(new)
        first, mean = done - len(held), np.full(new.shape[1], 1 / new.shape[1], np.float32)
        far = _distance(new, held[earlier[own] - first])
        brightness[own] = new @ (3 * mean.reshape(-1, 3) * _LUMA).ravel()
        change[own], drift[own] = _distance(new, held[previous[own] - first]) @ mean, far @ mean
        peak[own], shift[own] = new.max(1), far.max(1)
    return Measures(steps, earlier, brightness, peak, change, drift, shift)


def _distance(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> NDArray[np.uint8]:
    distance: NDArray[np.uint8] = np.maximum(one, other) - np.minimum(one, other)
    return distance
