"""What episodes are known by: digests of what they hold, and the keys of their recordings."""

from .digests import NumberDigests, episode_names, number_digests, picture_digests
from .recordings import marks_of, recording_keys

__all__ = [
    "NumberDigests",
    "episode_names",
    "marks_of",
    "number_digests",
    "picture_digests",
    "recording_keys",
]
