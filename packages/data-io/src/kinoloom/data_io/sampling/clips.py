"""Clips of a fixed length, rate and size, from episodes of any."""

from __future__ import annotations  # Evaluating them for each sample would slow it.

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from random import Random
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from fastdecode import DecodeError

from ..episode import Dataset, Episode, Size
from ..errors import DatasetError
from .cameras import RandomCrop, View
from .clip_steps import ClipSteps
from .clocks import Clocks
from .frame_cache import FrameCache
from .lengths import MAX_SHARE, Long, Short, most_clips
from .samples import MAX_OFFSETS, EpisodeSamples, Sample, chosen_episodes, unmeasured
from .shuffling import permute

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

    No episode gives a pass more than `max_share` times the clips of the median one; it then gives others in
    each pass. The stream draws one of an episode's `wordings` for each clip.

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
        max_share: float | None = MAX_SHARE,
    ) -> None:
        if num_frames < 1 or not all(rate is None or rate > 0 for rate in (fps, source_fps)):
            raise ValueError(f"num_frames and fps must be positive, not {num_frames} and {fps}")
        if num_frames > MAX_OFFSETS:
            raise ValueError(f"num_frames must be at most {MAX_OFFSETS}, not {num_frames}")
        if start_every < 1:
            raise ValueError(f"start_every must be at least 1, not {start_every}")
        if max_share is not None and not max_share >= 1:
            raise ValueError(f"max_share must be at least 1, not {max_share}")
        for rule, choices in ((long, get_args(Long)), (short, get_args(Short))):
            if rule not in choices:
                raise ValueError(f"there is no rule {rule!r}; use one of: {', '.join(choices)}")
        self._view = View(dataset, camera, size, cache, crop)
        self.size, self.cameras, self.camera = size, self._view.cameras, self._view.cameras[0]
        self.num_frames, self._short, self._pass = num_frames, short, 0
        # A gap of under half the time between a clip's frames does not show in it.
        share = 0.5 / num_frames if long == "speedup" else 0
        self._clocks = Clocks(dataset, fps, source_fps, by_time, 0.5, share)
        self._steps = ClipSteps(num_frames, self._clocks, long, short, start_every)
        self.varies = crop is not None or long == "random_cut"
        """Whether a clip is cut or cropped anew each time that the stream meets it."""

        chosen = chosen_episodes(dataset, episodes)
        lengths, spans = dataset.lengths[chosen], self._steps.span(self._clocks.strides[chosen])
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
        counts = self._steps.spare(lengths, spans) + 1 if long == "every_start" else 1
        super().__init__(dataset, chosen[kept], np.where(lengths > 0, counts, 0)[kept], skip_bad)
        self._thinned: dict[int, tuple[int, int]] = {}
        """For each episode that has more starts than clips in a pass, the two numbers."""
        self.thin(most_clips(self.counts, max_share))

    def thin(self, most: int | None) -> None:
        """Let no episode give a pass more than `most` clips."""
        if most and (over := self.counts > most).any():
            pairs = zip(self.episodes[over].tolist(), self.counts[over].tolist(), strict=True)
            self._thinned = {episode: (starts, most) for episode, starts in pairs} | self._thinned
            super().__init__(self.dataset, self.episodes, np.minimum(self.counts, most), self._skip_bad)

    def in_pass(self, number: int) -> Clips:
        """These clips with the starts of that pass, which differ only where `max_share` holds some back."""
        if not self._thinned:
            return self
        clips = copy(self)
        clips._pass = number
        return clips

    def passes(self, index: int) -> int:
        """After how many passes `clips[index]` has the same start again."""
        return len(self._starts_of(*super()._place(index))) if self._thinned else 1

    def wordings(self, episode: int, task: str) -> list[str]:
        """Those of which the stream draws one for a clip of that episode, and with that task."""
        wordings = self.dataset[episode].wordings if self.dataset.has_wordings else []
        return wordings if len(wordings) > 1 else [task]

    def at(self, position: int, seed: int = 0) -> Clip:
        return self.drawn(self.index_at(position, seed), position // len(self), position, seed)

    def drawn(self, index: int, in_pass: int, position: int, seed: int) -> Clip:
        """`clips[index]` with the start of that pass, and the cut, crop and wording of that position."""
        return self._worded(self.in_pass(in_pass)._readable(index, f"{seed}:{position}"), position, seed)

    def fixed_at(self, position: int, seed: int = 0) -> Clip:
        """As `at`, but with no random cut or crop."""
        return self._worded(
            self.in_pass(position // len(self))[self.index_at(position, seed)], position, seed
        )

    def describe(self, index: int) -> tuple[str | None, str]:
        """The fingerprint and the task of `clips[index]`, without decoding it.

        The fingerprint changes whenever the pixels may, and is None where the format cannot tell.
        """
        episode, number = self._place(range(len(self))[index])
        steps, _ = self._steps.of(episode, number, None)
        source = self._view.fingerprint(episode)
        return source and f"{source}{steps.tolist()}", episode.task_at(int(steps[0]))

    def digest(self, index: int) -> str:
        """Text that identifies the pixels of `clips[index]` by their content, in any copy of the dataset."""
        episode, number = self._place(range(len(self))[index])
        return self._view.digest(episode, self._steps.of(episode, number, None)[0])

    def batch(self, positions: Sequence[int], seed: int = 0, *, threads: int = 1) -> list[Clip]:
        if not self._view.decodes_together:
            return super().batch(positions, seed)
        requests, clips = [], []
        # After a fault they are read one by one, which names or skips the culprit.
        with suppress(DatasetError, DecodeError, OSError):
            for position in positions:
                episode, number = self.in_pass(position // len(self))._place(self.index_at(position, seed))
                rng_key = f"{seed}:{position}"
                steps, padded = self._steps.of(episode, number, rng_key)
                requests.append((episode, steps, rng_key))
                task = draw_wording(
                    self.wordings(episode.index, episode.task_at(int(steps[0]))), position, seed
                )
                clips.append((task, episode.index, steps, padded))
            decoded = self._view.frames_together(requests, threads)
            return [Clip(frames, *rest) for frames, rest in zip(decoded, clips, strict=True)]
        return super().batch(positions, seed)

    def _read(self, episode: Episode, number: int, rng_key: str | None) -> Clip:
        steps, padded = self._steps.of(episode, number, rng_key)
        frames = self._view.frames(episode, steps, rng_key)
        return Clip(frames, episode.task_at(int(steps[0])), episode.index, steps, padded)

    def _worded(self, clip: Clip, position: int, seed: int) -> Clip:
        task = draw_wording(self.wordings(clip.episode, clip.task), position, seed)
        return clip if task is clip.task else replace(clip, task=task)

    def _starts_of(self, episode: Episode, number: int) -> range:
        """The starts that take turns to be an episode's clip of this number. They share the episode out."""
        starts, clips = self._thinned.get(episode.index, (1, 1))
        return range(number * starts // clips, (number + 1) * starts // clips)

    def _place(self, index: int) -> tuple[Episode, int]:
        """With `"discard"`, other clips stand in for those of an episode whose gaps leave room for none."""
        for attempt in range(min(len(self), _STAND_INS) + 1):
            episode, number = super()._place(
                permute(attempt - 1, len(self), f"gaps:{index}") if attempt else index
            )
            if episode.index in self._thinned:
                starts = self._starts_of(episode, number)
                number = starts[permute(self._pass % len(starts), len(starts), f"start:{number}")]
            clock = self._clocks.of(episode) if self._short == "discard" else None
            if clock is None or len(clock.starts(self.num_frames - 1, 1)):
                return episode, number
        raise NoClips(
            f"{self.dataset.path} has no clip of {self.num_frames} frames between the gaps in its "
            "timestamps; take fewer frames, or change the rule for short ones"
        )


def draw_wording(wordings: Sequence[str], position: int, seed: int) -> str:
    """The one that the clip at a position of a stream gets."""
    if len(wordings) == 1:
        return wordings[0]
    return wordings[int(Random(f"wording:{seed}:{position}").random() * len(wordings))]


class NoClips(DatasetError):
    """The length filters left no episode."""
