"""What a dataset's episodes are usually like, judged from a few of them, evenly spread."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode, Size
from ..errors import StorageError
from ..storage.lru import sweep_caches

Kind = tuple[str, tuple[int, ...]]
"""The dtype of a column, and the shape of one of its rows."""

_Value = TypeVar("_Value", bound=Hashable)
_PROBED_EPISODES = 15


@dataclass(frozen=True)
class Survey:
    """What a dataset's episodes are usually like. A column or camera that none could read is left out."""

    kinds: dict[str, Kind]
    """The dtype and the shape of one row, for each column."""
    sizes: dict[str, Size]
    """The (height, width) of each camera."""
    depth_sizes: dict[str, Size]
    fps: float | None
    keyframes: bool
    failures: dict[str, str]
    """The first reason why a column or camera could not be read; under "", why an episode could not."""
    widest: dict[str, Kind]
    """As `kinds`, but with a dtype that holds the values of every episode that had the usual shape."""

    def width(self, column: str) -> int:
        """How many numbers a row of the column has; 0 if it cannot be read."""
        return math.prod(self.kinds[column][1]) if column in self.kinds else 0


def survey(dataset: Dataset) -> Survey:
    """Read a few episodes, evenly spread, and tell the commonest shapes, sizes and rate."""
    kinds: dict[str, Counter[Kind]] = defaultdict(Counter)
    sizes: dict[str, Counter[Size]] = defaultdict(Counter)
    depth_sizes: dict[str, Counter[Size]] = defaultdict(Counter)
    rates: Counter[float] = Counter()
    keyframes, failures = False, dict[str, str]()

    @contextmanager
    def trying(name: str) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except Exception as error:  # Whoever goes on to read the episode meets it again, and reports it.
            failures.setdefault(name, str(error))

    for index in probed_episodes(dataset):
        sweep_caches()
        with trying(""):
            episode = dataset[index]
            for name in episode.columns:
                with trying(name):
                    kinds[name].update([kind_of(episode.column(name))])
            for camera in episode.cameras:
                with trying(camera):
                    sizes[camera].update([episode.frame_size(camera)])
            for camera in episode.depth_cameras:
                with trying(camera):
                    depth_sizes[camera].update([episode.depth(camera, [0]).shape[1:]])
            if fps := rate_of(episode):
                rates[fps] += 1
            keyframes = keyframes or episode.keyframes is not None
    every = dataset.rates()
    stated, counts = np.unique(every[every > 0], return_counts=True)
    fps = float(stated[counts.argmax()]) if stated.size else max(rates, key=rates.__getitem__, default=None)
    usual = _commonest(kinds)
    widest = {
        name: (np.result_type(*(dtype for dtype, other in kinds[name] if other == shape)).name, shape)
        for name, (_, shape) in usual.items()
    }
    return Survey(usual, _commonest(sizes), _commonest(depth_sizes), fps, keyframes, failures, widest)


def probed_episodes(dataset: Dataset) -> list[int]:
    # Damaged episodes have one step, and in a partial download they may be most.
    filled = np.flatnonzero(dataset.lengths >= (2 if (dataset.lengths > 1).any() else 1))
    return list(
        map(int, filled[np.linspace(0, len(filled) - 1, min(len(filled), _PROBED_EPISODES), dtype=int)])
    )


def kind_of(values: NDArray[Any]) -> Kind:
    return values.dtype.name, values.shape[1:] or (1,)


def describe(kind: Kind) -> str:
    return f"{kind[0]}{list(kind[1])}"


def rate_of(episode: Episode) -> float | None:
    """The stated rate, or else that of the timestamps, to three figures."""
    if episode.fps:
        return episode.fps
    times = episode.timestamps_s
    period = np.median(np.diff(times)) if times is not None and len(times) > 1 else 0
    return float(f"{1 / period:.3g}") if 0 < period < np.inf else None


def _commonest(counts: Mapping[str, Counter[_Value]]) -> dict[str, _Value]:
    return {name: seen.most_common(1)[0][0] for name, seen in counts.items() if seen}
