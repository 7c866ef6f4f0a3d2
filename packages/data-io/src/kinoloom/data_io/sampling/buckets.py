"""The clips of one dataset, each in the shape that suits its episode."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..episode import Dataset, Episode, Size
from ..identity import frame_sizes
from .cameras import View
from .clips import Clip, Clips, NoClips
from .clocks import Clocks
from .lengths import MAX_SHARE, MAX_STRETCH, Long, Short, most_clips
from .samples import EpisodeSamples, chosen_episodes
from .shapes import MAX_CROP, MOST_ENLARGED, Bucket, Fit

_STAND_INS = 16
"""How many episodes of other buckets may stand in for a bucket that has only bad ones."""


@dataclass(frozen=True)
class Use:
    """What becomes of one episode."""

    source: str
    episode: int
    share: float
    """Its share of all samples."""
    clips: int
    """How many it gives to a pass over its dataset."""
    starts: int
    """How many it would give without `max_share`."""
    bucket: Bucket | None
    size: Size
    """That of its first camera, or zeros if it cannot be read."""
    stretch: float
    """How many times slower than true it plays."""
    cropped: float
    """The share of its picture that is cut off, before any random crop."""
    enlarged: float
    left_out: str
    """Why it gives no clip, in words that follow "is", or ""."""


class BucketedClips(EpisodeSamples[Clip]):
    """`Clips` in which each episode has the nearest of some `buckets`, [frames, height, width].

    An episode of one step is a picture. With `pictures` it is a clip of one frame, at the size of any bucket
    unless some have one frame. An episode is left out if it would lose more than `max_crop` of its picture,
    or be slowed down more than `max_stretch` times, in every bucket. Other arguments are those of `Clips`.
    """

    def __init__(
        self,
        dataset: Dataset,
        buckets: Sequence[Bucket],
        *,
        episodes: Sequence[int] | None = None,
        pictures: bool = True,
        long: Long = "every_start",
        short: Short = "slowdown",
        min_frames: int = 1,
        max_frames: int | None = None,
        max_share: float | None = MAX_SHARE,
        max_stretch: float | None = MAX_STRETCH,
        max_crop: float | None = MAX_CROP,
        **rules: Any,
    ) -> None:
        if pictures and all(frames > 1 for frames, _, _ in buckets):
            buckets = [*buckets, *((1, height, width) for _, height, width in buckets)]
        self._buckets = buckets = list(dict.fromkeys((f, h, w) for f, h, w in buckets))
        self.cameras = View(dataset, rules.get("camera"), buckets[0][1:]).cameras
        self._chosen = chosen = chosen_episodes(dataset, episodes)
        self._sizes = sizes = np.stack([frame_sizes(dataset, each)[chosen] for each in self.cameras], axis=1)
        lengths, is_read = dataset.lengths[chosen], sizes.all((1, 2))
        clocks = Clocks(dataset, rules.get("fps"), rules.get("source_fps"), rules.get("by_time", True))
        fit = Fit.of(buckets, lengths, clocks.strides[chosen], sizes, long)

        is_still = np.array([frames == 1 for frames, _, _ in buckets])[:, None]
        of_kind = is_still == ((lengths == 1) & is_read & is_still.any() | is_still.all())
        most_stretch = {"slowdown": max_stretch, "discard": 1.0}.get(short) or np.inf
        too_short, too_cropped = fit.stretch > most_stretch, fit.cropped > (max_crop or 0) + 1e-9
        too_cropped &= max_crop is not None
        within = of_kind & ~too_short & ~too_cropped
        self._nearest = nearest = fit.nearest(np.where(within.any(0), within, of_kind))
        self._fit, own = fit.chosen(nearest), (nearest, np.arange(len(chosen)))
        if short != "slowdown":
            self._fit.stretch[:] = 1

        slower = f"shorter than max_stretch = {most_stretch:g} allows"
        faults = {
            "empty": lengths == 0,
            "too short or too long": (lengths < min_frames) | (lengths > (max_frames or np.inf)),
            "too short for a clip" if short == "discard" else slower: too_short[own],
            f"cropped by more than max_crop = {max_crop} in any of the buckets": too_cropped[own],
        }
        self._reasons, self._faults = ["", *faults], np.select(list(faults.values()), range(1, 5), 0)
        # A damaged episode must be met and named, and not pass for a short one. It joins the most others.
        self._faults[~is_read & (lengths == 1)] = 0
        if (sound := nearest[is_read & (self._faults == 0) & ~is_still[nearest, 0]]).size:
            nearest[~is_read] = np.bincount(sound).argmax()
        if lengths.any() and self._faults.all():
            raise NoClips(self._none_left(dataset, min_frames, max_frames))

        def clips_of(bucket: Bucket, episodes: Sequence[int]) -> Clips:
            rule = "slowdown" if bucket[0] == 1 else short
            more = rules | {"size": bucket[1:], "long": long, "short": rule, "max_share": None}
            return Clips(dataset, bucket[0], episodes=episodes, **more)

        is_kept, self.parts_by_bucket = self._faults == 0, dict[Bucket, Clips]()
        for number in np.unique(nearest[is_kept]).tolist() or [0]:
            bucket, is_own = buckets[number], nearest == number
            clips = self.parts_by_bucket[bucket] = clips_of(bucket, chosen[is_kept & is_own].tolist())
            if rules.get("skip_bad") and len(others := chosen[is_kept & is_read & ~is_own]):
                with suppress(NoClips):
                    clips.stand_ins = clips_of(
                        bucket,
                        others[np.argsort(-dataset.lengths[others], kind="stable")[:_STAND_INS]].tolist(),
                    )
        parts = self._parts = list(self.parts_by_bucket.values())
        self._all_starts = np.concatenate([each.counts for each in parts])
        for each in parts:
            each.thin(most_clips(self._all_starts, max_share))
        self._firsts = np.cumsum([0, *map(len, parts)])
        self.varies = any(each.varies for each in parts)
        kept, counts = (
            np.concatenate([getattr(it, name) for it in parts]) for name in ("episodes", "counts")
        )
        super().__init__(dataset, kept, counts, skip_bad=False)

    def locate(self, index: int) -> tuple[Clips, int]:
        index = range(len(self))[index]
        number = int(self._firsts.searchsorted(index, "right")) - 1
        return self._parts[number], index - int(self._firsts[number])

    def first_of(self, bucket: Bucket) -> int:
        """The index of a bucket's first clip."""
        return int(self._firsts[list(self.parts_by_bucket).index(bucket)])

    def uses(self) -> Iterator[Use]:
        """What becomes of each chosen episode."""
        counts = zip(self.counts.tolist(), self._all_starts.tolist(), strict=True)
        given, fit = dict(zip(self.episodes.tolist(), counts, strict=True)), self._fit
        for row, episode in enumerate(self._chosen.tolist()):
            (clips, starts), (height, width) = given.get(episode, (0, 0)), self._sizes[row, 0].tolist()
            bucket, reason = self._buckets[self._nearest[row]], self._reasons[self._faults[row]]
            stretch, cropped, enlarged = (float(it[row]) for it in (fit.stretch, fit.cropped, fit.enlarged))
            how = (height, width), stretch if np.isfinite(stretch) else bucket[0], cropped, enlarged, reason
            yield Use("", episode, clips / len(self), clips, starts, bucket if clips else None, *how)

    def left_out(self) -> dict[str, int]:
        """How many episodes give no clip, by reason."""
        counts = np.bincount(self._faults, minlength=len(self._reasons)).tolist()
        return {
            reason: count for reason, count in zip(self._reasons, counts, strict=True) if reason and count
        }

    @property
    def starts(self) -> int:
        """How many clips there would be without `max_share`."""
        return int(self._all_starts.sum())

    @property
    def blurred(self) -> int:
        """How many episodes are enlarged more than `MOST_ENLARGED` times."""
        return int(np.count_nonzero((self._fit.enlarged > MOST_ENLARGED) & (self._faults == 0)))

    @property
    def capped(self) -> int:
        """How many episodes `max_share` holds back."""
        return int(np.count_nonzero(self.counts < self._all_starts))

    def at(self, position: int, seed: int = 0) -> Clip:
        clips, number = self.locate(self.index_at(position, seed))
        return clips.drawn(number, position // len(self), position, seed)

    def _readable(self, index: int, rng_key: str | None) -> Clip:
        clips, number = self.locate(index)  # A clip that cannot be read is replaced by one of its shape.
        return clips._readable(number, rng_key)

    def _read(self, episode: Episode, number: int, rng_key: str | None) -> Clip:
        raise NotImplementedError

    def _none_left(self, dataset: Dataset, min_frames: int, max_frames: int | None) -> str:
        lengths, fit = dataset.lengths[self._chosen], self._fit
        worst = int(np.bincount(self._faults[lengths > 0]).argmax())
        first = int(np.flatnonzero(self._faults == worst)[0])
        if worst == len(self._reasons) - 1:
            own, size = self._sizes[first, 0].tolist(), list(self._buckets[self._nearest[first]][1:])
            return (
                f"{dataset.path} has pictures of {own}, which would lose {fit.cropped[first]:.0%} at {size}; "
                "give size or buckets their shape, or raise max_crop"
            )
        found = f"{dataset.path} has episodes of {lengths.min()} to {lengths.max()} frames"
        if worst == len(self._reasons) - 2:
            return (
                f"{found}, which are {self._reasons[worst]}; take fewer frames, raise max_stretch, or change "
                "the rule for short ones"
            )
        wanted = f"at least {min_frames}" if max_frames is None else f"{min_frames} to {max_frames}"
        return f"{found}, but clips are taken from those of {wanted}; change min_frames or max_frames"
