"""From episodes to training samples: clips, windows, mixtures, splits and the cache of frames."""

from ..media.pictures import fit_frames
from .cameras import tiled
from .clips import NoClips
from .frame_cache import MIN_BYTES
from .rows import Rows
from .samples import EpisodeSamples, blame, evenly, unmeasured, unopenable
from .shuffling import permute
from .splitting import History, named_parts, split_together
from .windows import WindowBatch

__all__ = [
    "MIN_BYTES",
    "EpisodeSamples",
    "History",
    "NoClips",
    "Rows",
    "WindowBatch",
    "blame",
    "evenly",
    "fit_frames",
    "named_parts",
    "permute",
    "split_together",
    "tiled",
    "unmeasured",
    "unopenable",
]
