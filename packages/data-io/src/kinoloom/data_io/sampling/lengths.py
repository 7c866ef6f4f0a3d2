"""How an episode's length fits a clip's: the steps that a clip covers, and how many clips it may give."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Long = Literal["every_start", "random_cut", "speedup"]
Short = Literal["slowdown", "pad_last", "discard"]

MAX_SHARE = 10.0
MAX_STRETCH = 4.0


def span_of(num_frames: int, stride: NDArray[np.float64], long: Long) -> NDArray[np.int64]:
    """How many steps a clip covers: from its first frame to its last, or as long as it plays."""
    if long == "every_start":
        return (np.rint((num_frames - 1) * stride) + 1).astype(np.int64)
    return np.maximum(np.rint(num_frames * stride), 1).astype(np.int64)


def stretch_of(lengths: NDArray[np.int64], spans: NDArray[np.int64], num_frames: int) -> NDArray[np.float64]:
    """How many times slower each episode must play to fill a clip: 1 or more, and infinite for one step."""
    slower = np.maximum((spans - 1) / np.maximum(lengths - 1, 1), 1)
    return np.where(lengths > 1, slower, np.inf) if num_frames > 1 else np.ones(len(lengths))


def most_clips(counts: ArrayLike, max_share: float | None) -> int | None:
    """The most clips that one of the episodes with these numbers of clips may give to a pass."""
    counts = np.asarray(counts)
    return int(max_share * np.median(counts[counts > 0])) if max_share and counts.any() else None
