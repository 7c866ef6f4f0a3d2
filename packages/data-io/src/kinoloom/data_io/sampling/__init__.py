"""From episodes to training samples: clips, windows, mixtures, splits and the cache of frames."""

from .cameras import tiled
from .clips import NoClips
from .frame_cache import MIN_BYTES
from .rows import Rows
from .samples import EpisodeSamples, blame, evenly, unmeasured, unopenable
from .shuffling import permute
from .windows import WindowBatch

__all__ = [
    "MIN_BYTES",
    "EpisodeSamples",
    "NoClips",
    "Rows",
    "WindowBatch",
    "blame",
    "evenly",
    "permute",
    "tiled",
    "unmeasured",
    "unopenable",
]
