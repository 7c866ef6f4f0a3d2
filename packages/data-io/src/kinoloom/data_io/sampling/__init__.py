"""From episodes to training samples: clips, windows, mixtures, splits and the cache of frames."""

from ..media.pictures import fit_frames
from .bucket_mixture import BucketMixture
from .buckets import BucketedClips, Use
from .cameras import tiled
from .clips import NoClips, draw_wording
from .frame_cache import MIN_BYTES
from .rows import Rows
from .samples import EpisodeSamples, blame, evenly, unmeasured, unopenable
from .shapes import MOST_ENLARGED, Bucket, nearest_bucket
from .shuffling import permute
from .splitting import History, named_parts, split_together
from .windows import WindowBatch

__all__ = [
    "MIN_BYTES",
    "MOST_ENLARGED",
    "Bucket",
    "BucketMixture",
    "BucketedClips",
    "EpisodeSamples",
    "History",
    "NoClips",
    "Rows",
    "Use",
    "WindowBatch",
    "blame",
    "draw_wording",
    "evenly",
    "fit_frames",
    "named_parts",
    "nearest_bucket",
    "permute",
    "split_together",
    "tiled",
    "unmeasured",
    "unopenable",
]
