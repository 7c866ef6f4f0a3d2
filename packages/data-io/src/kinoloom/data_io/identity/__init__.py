"""What episodes are known by: digests of what they hold, and the keys of their recordings."""

from .digests import (
    NumberDigests,
    episode_names,
    frame_sizes,
    instruction_digests,
    number_digests,
    picture_digests,
    timing_digests,
    video_outlines,
    whole_picture_digests,
)
from .recordings import joined, marks_of, recording_keys

__all__ = [
    "NumberDigests",
    "episode_names",
    "frame_sizes",
    "instruction_digests",
    "joined",
    "marks_of",
    "number_digests",
    "picture_digests",
    "recording_keys",
    "timing_digests",
    "video_outlines",
    "whole_picture_digests",
]
