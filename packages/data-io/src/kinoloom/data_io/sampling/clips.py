"""Clips of a fixed length, rate and size, from episodes of any."""

from __future__ import annotations  # Evaluating them for each sample would slow it.

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdecode import DecodeError

from ..episode import Dataset, Episode, Size
from ..errors import DatasetError
from .cameras import RandomCrop, View
from .clocks import Clock, Clocks
from .frame_cache import FrameCache
from .samples import MAX_OFFSETS, EpisodeSamples, Sample, chosen_episodes, unmeasured
from .shuffling import permute

Long = Literal["every_start", "random_cut", "speedup"]
Short = Literal["slowdown", "pad_last", "discard"]

_STAND_INS = 10_000


@dataclass(frozen=True)
class Clip(Sample):
    """A fixed number of frames from one episode, and its instruction."""

    frames: NDArray[np.uint8]
    """The pictures, [N, H, W, 3] RGB."""
    task: str
    """The instruction at the clip's first frame."""
    episode: int
    steps: NDArray[np.int64]
    """The step that each frame shows, [N], which also indexes the episode's state and actions."""
    padded: int = 0
    """How many of the last frames lie past the episode's end or a gap, and repeat the last step before it."""


class Clips(EpisodeSamples[Clip]):
    """Clips of `num_frames` frames that are `1 / fps` seconds apart (by default, consecutive steps).

    An episode longer than that gives a clip for `"every_start"`, or one clip that is a `"random_cut"` of it,
    or one that shows all of it, by `"speedup"`. A shorter one fills a clip by `"slowdown"`, or repeats its
    last frame (`"pad_last"`), or is left out (`"discard"`), as are those outside `min_frames` to
    `max_frames`. `source_fps` replaces the dataset's rate: a higher one plays a slow robot faster.
    With `start_every`, the starts of `"every_start"` are that many steps apart.

    Frames are chosen by their timestamps, and a clip stays on one side of a gap in them. Without `by_time`,
    an episode's steps are taken to be evenly spaced.

    With a `size`, pictures are cropped to its shape, about their centre unless `crop` is given, and resized.
    Only the frames of a clip are decoded, and only from `camera`: by default the first, and several are
    tiled into one picture. With `skip_bad`, a clip that cannot be read is replaced by another, and says so.
    """

    def __init__(
        self,
        dataset: Dataset,
        num_frames: int,
        *,
        size: Size | None = None,
        fps: float | None = None,
        camera: str | Sequence[str] | None = None,
        episodes: Sequence[int] | None = None,
        cache: FrameCache | None = None,
        long: Long = "every_start",
        short: Short = "slowdown",
        crop: RandomCrop | None = None,
        min_frames: int = 1,
        max_frames: int | None = None,
        source_fps: float | None = None,
        start_every: int = 1,
        skip_bad: bool = False,
        by_time: bool = True,
    ) -> None:
        if num_frames < 1 or not all(rate is None or rate > 0 for rate in (fps, source_fps)):
            raise ValueError(f"num_frames and fps must be positive, not {num_frames} and {fps}")
        if num_frames > MAX_OFFSETS:
            raise ValueError(f"num_frames must be at most {MAX_OFFSETS}, not {num_frames}")
        if start_every < 1:
            raise ValueError(f"start_every must be at least 1, not {start_every}")
        for rule, choices in ((long, get_args(Long)), (short, get_args(Short))):
            if rule not in choices:
                raise ValueError(f"there is no rule {rule!r}; use one of: {', '.join(choices)}")
        self._view = View(dataset, camera, size, cache, crop)
        self.size, self.cameras, self.camera = size, self._view.cameras, self._view.cameras[0]
        self._ticks, self._long, self._short = np.arange(num_frames), long, short
        # A gap of under half the time between a clip's frames does not show in it.
        share = 0.5 / num_frames if long == "speedup" else 0
        self._clocks = Clocks(dataset, fps, source_fps, by_time, 0.5, share)
        self._strides = self._clocks.strides
        self._start_every = start_every
        self.varies = crop is not None or long == "random_cut"
        """Whether a clip is cut or cropped anew each time that the stream meets it."""

        chosen = chosen_episodes(dataset, episodes)
        lengths, spans = dataset.lengths[chosen], self._span(self._strides[chosen])
        kept = (lengths >= min_frames) & (max_frames is None or lengths <= max_frames)
        if short == "discard":
            kept &= lengths >= spans
        # A damaged episode must be met and named, and not pass for a short one.
        kept |= np.isin(chosen, list(unmeasured(dataset, chosen[~kept], self.cameras)))
        if lengths.any() and not lengths[kept].any():
            least = max(min_frames, int(spans.min()) if short == "discard" else 1)
            wanted = f"at least {least}" if max_frames is None else f"{least} to {max_frames}"
            raise NoClips(
                f"{dataset.path} has episodes of {lengths.min()} to {lengths.max()} frames, but clips are "
                f"taken from those of {wanted}; change min_frames, max_frames or the rule for short ones"
            )
        counts = self._spare(lengths, spans) + 1 if long == "every_start" else 1
        super().__init__(dataset, chosen[kept], np.where(lengths > 0, counts, 0)[kept], skip_bad)

    def describe(self, index: int) -> tuple[str | None, str]:
        """The fingerprint and the task of `clips[index]`, without decoding it.

        The fingerprint changes whenever the pixels may, and is None where the format cannot tell.
        """
        episode, number = self._place(range(len(self))[index])
        steps, _ = self._steps(episode, number, None)
        source = self._view.fingerprint(episode)
        return source and f"{source}{steps.tolist()}", episode.task_at(int(steps[0]))

    def digest(self, index: int) -> str:
        """Text that identifies the pixels of `clips[index]` by their content, in any copy of the dataset."""
        episode, number = self._place(range(len(self))[index])
        return self._view.digest(episode, self._steps(episode, number, None)[0])

    def batch(self, positions: Sequence[int], seed: int = 0, *, threads: int = 1) -> list[Clip]:
        if not self._view.decodes_together:
            return super().batch(positions, seed)
        requests, clips = [], []
        # After a fault they are read one by one, which names or skips the culprit.
        with suppress(DatasetError, DecodeError, OSError):
            for position in positions:
                episode, number = self._place(self.index_at(position, seed))
                rng_key = f"{seed}:{position}"
                steps, padded = self._steps(episode, number, rng_key)
                requests.append((episode, steps, rng_key))
                clips.append((episode.task_at(int(steps[0])), episode.index, steps, padded))
            decoded = self._view.frames_together(requests, threads)
            return [Clip(frames, *rest) for frames, rest in zip(decoded, clips, strict=True)]
        return super().batch(positions, seed)

    def _read(self, episode: Episode, number: int, rng_key: str | None) -> Clip:
        steps, padded = self._steps(episode, number, rng_key)
        frames = self._view.frames(episode, steps, rng_key)
        return Clip(frames, episode.task_at(int(steps[0])), episode.index, steps, padded)

    def _place(self, index: int) -> tuple[Episode, int]:
        """With `"discard"`, other clips stand in for those of an episode whose gaps leave room for none."""
        for attempt in range(min(len(self), _STAND_INS) + 1):
            episode, number = super()._place(
                permute(attempt - 1, len(self), f"gaps:{index}") if attempt else index
            )
            clock = self._clocks.of(episode) if self._short == "discard" else None
            if clock is None or len(clock.starts(len(self._ticks) - 1, 1)):
                return episode, number
        raise NoClips(
            f"{self.dataset.path} has no clip of {len(self._ticks)} frames between the gaps in its "
            "timestamps; take fewer frames, or change the rule for short ones"
        )

    def _span(self, stride: NDArray[np.float64]) -> NDArray[np.int64]:
        """How many steps a clip covers: from its first frame to its last, or as long as it plays."""
        if self._long == "every_start":
            return (np.rint((len(self._ticks) - 1) * stride) + 1).astype(np.int64)
        return np.maximum(np.rint(len(self._ticks) * stride), 1).astype(np.int64)

    def _spare(self, lengths: ArrayLike, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many clips of `"every_start"` follow an episode's first."""
        return np.asarray(np.maximum(np.subtract(lengths, spans), 0) // self._start_every, np.int64)

    def _steps(self, episode: Episode, number: int, rng_key: str | None) -> tuple[NDArray[np.int64], int]:
        if clock := self._clocks.of(episode):
            return self._timed_steps(clock, episode, number, rng_key)
        length, stride, count = len(episode), self._strides[episode.index], len(self._ticks)
        if self._long == "every_start":
            steps = np.rint(self._ticks * stride).astype(np.int64) + number * self._start_every
        else:
            span = max(int(self._span(stride)), length if self._long == "speedup" else 0)
            start = _cut(max(length - span, 0), rng_key)
            steps = np.rint(start + np.linspace(0, span - 1, count)).astype(np.int64)
        if steps[-1] < length:
            return steps, 0
        if self._short == "pad_last":
            return np.minimum(steps, length - 1), int((steps >= length).sum())
        return np.rint(np.linspace(0, length - 1, count)).astype(np.int64), 0

    def _timed_steps(
        self, clock: Clock, episode: Episode, number: int, rng_key: str | None
    ) -> tuple[NDArray[np.int64], int]:
        """The episode has as many clips as an even one would, and they share out the starts that fit."""
        offsets, is_every = self._ticks.astype(np.float64), self._long == "every_start"
        starts = clock.starts(len(offsets) - 1, self._start_every if is_every else 1)
        if len(starts) and is_every:
            last = int(self._spare(len(episode), self._span(self._strides[episode.index])))
            start = starts[round(number * (len(starts) - 1) / max(last, 1))]
        elif len(starts) and self._long == "random_cut":
            start = starts[_cut(len(starts) - 1, rng_key)]
        else:
            start, reach = clock.longest
            if len(starts) or self._short != "pad_last":
                offsets = np.linspace(0, reach, len(offsets))
        steps, outside = clock.steps(int(start), offsets)
        return steps, int(outside.sum())


def _cut(spare: int, rng_key: str | None) -> int:
    """A number from 0 to `spare`: the middle one, or one that is drawn."""
    return spare // 2 if rng_key is None else int(Random(f"cut:{rng_key}").random() * (spare + 1))


class NoClips(DatasetError):
    """The length filters left no episode."""
