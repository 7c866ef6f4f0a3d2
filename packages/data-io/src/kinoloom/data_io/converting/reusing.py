"""Whether a part that an earlier run finished is still whole, and still shows the source as it is."""

import json
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ..episode import Dataset, Episode
from ..storage import open_video
from ..writers.lerobot.content import EpisodeContent
from .plan import ConversionPlan
from .stored import read_part, video_path

_HASHED_FRAMES = 8
_HASHED_BYTES = 1 << 20


def checksum(folder: Path, index: dict[str, Any], plan: ConversionPlan) -> str:
    """A hash of a part's `index`, of its other files, and of the encodings that they are meant to have."""
    described = {key: value for key, value in index.items() if key != "checksum"}
    digest = xxhash.xxh3_128((json.dumps(described) + ascii(plan.encodings)).encode())
    for path in sorted([*folder.glob("*.npz"), *folder.glob("*.mp4")]):
        digest.update(path.name.encode())
        with path.open("rb") as file:
            while block := file.read(_HASHED_BYTES):
                digest.update(block)
    return digest.hexdigest()


def is_whole(folder: Path, index: Any, plan: ConversionPlan, dataset: Dataset) -> bool:
    """Whether a part is as it was written. One with no checksum counts only if its videos are true copies."""
    if "checksum" in index:
        return bool(index["checksum"] == checksum(folder, index, plan))
    stored = list(zip(index["rows"], read_part(folder), strict=True))  # The archive has checksums of its own.
    for number, (camera, name) in enumerate(plan.cameras.items()):
        wanted = plan.encodings[camera].codec, plan.encodings[camera].pixel_format
        if any((each.videos[name].codec, each.videos[name].pixel_format) != wanted for _, each in stored):
            return False
        places = [(each.videos[name].file, row["episode"]) for row, each in stored]
        for file, run in groupby(places, itemgetter(0)):
            if not _is_exact_copy(video_path(folder, number, file), [dataset[i] for _, i in run], camera):
                return False
    return True


def _is_exact_copy(video: Path, episodes: Sequence[Episode], camera: str) -> bool:
    """Whether a video has the very pictures of these episodes and no others."""
    reader, start = open_video(video), 0
    if len(reader) != sum(map(len, episodes)) or not reader.is_plain(np.arange(len(reader))):
        return False
    for episode in episodes:
        for steps in np.array_split(np.arange(len(episode)), -(-len(episode) // _HASHED_FRAMES)):
            if not np.array_equal(reader.frames(start + steps), episode.frames(camera, steps)):
                return False
        start += len(episode)
    return True


def source_digest(episode: Episode, plan: ConversionPlan, numbers: EpisodeContent) -> str:
    """A hash of what an episode was converted from."""
    pictures = [episode.fingerprint(camera) or decoded_digest(episode, camera) for camera in plan.cameras]
    digest = xxhash.xxh3_64(ascii((numbers.length, numbers.instructions, pictures)).encode())
    for values in numbers.columns.values():
        digest.update(values.tobytes())
    for texts in numbers.annotations.values():
        digest.update(ascii(texts).encode())
    return digest.hexdigest()


def decoded_digest(episode: Episode, camera: str) -> str:
    """A hash of a camera's frames, which raises if one does not decode. Reading costs less than encoding."""
    digest = xxhash.xxh3_64()
    for start in range(0, len(episode), _HASHED_FRAMES):
        steps = range(start, min(start + _HASHED_FRAMES, len(episode)))
        digest.update(episode.frames(camera, steps, episode.frame_size(camera)).tobytes())
    return digest.hexdigest()
