"""Where each episode, and each of its lists, lies in the shards. Building it reads only headers."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from kinoloom.runtime.terminal import progress

from ...storage import as_path, map_concurrently, open_ranges
from ...storage.fingerprints import file_fingerprint
from ...storage.indexes import Arrays, cached_index
from . import records
from .info import Feature, Shard
from .values import EpisodeRecord

LOST = -1
"""The start of an episode that is listed but cannot be read. It counts as one step, so that it is met."""

_SILENT_EPISODES = 2000


def load_index(root: Path, shards: Sequence[Shard], slots: Mapping[str, int], counter: Feature) -> Arrays:
    """`shard`, `start`, `length` and `lists` for each episode; `found` and `fault` for each shard.

    `counter` is the feature whose values are counted to give an episode's length.
    """

    def build() -> Arrays:
        parts = []
        is_slow = sum(shard.episodes for shard in shards) > _SILENT_EPISODES
        with progress(f"Indexing {root}", len(shards), show=is_slow) as advance:
            for part in map_concurrently(lambda each: _scan(*each, slots, counter), enumerate(shards), root):
                parts.append(part)
                advance(len(parts), "")
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    fingerprints = [f"{file_fingerprint(shard.path)}:{shard.episodes}" for shard in shards]
    return cached_index("rlds-1", root, [*fingerprints, *slots, repr(counter)], build)


def choose_step_counter(features: Sequence[Feature]) -> Feature:
    """The feature whose values count the steps: `is_first`, or else the one that is quickest to count."""

    def cost(feature: Feature) -> tuple[bool, bool, bool, int]:
        size = math.prod(feature.shape)
        return feature.key != "steps/is_first", size <= 0, feature.encoding != "none", size

    return min(features, key=cost)


def _scan(number: int, shard: Shard, slots: Mapping[str, int], counter: Feature) -> Arrays:
    episodes, fault = [], ""
    lost = (LOST, 1, np.zeros((len(slots), 3), np.uint32))
    file, close = open_ranges(shard.path)
    try:
        for start, size in records.records(file, as_path(shard.path).stat().st_size):
            episodes.append(lost)
            with suppress(ValueError):
                lists = np.zeros_like(lost[2])
                for key, kind, first, count in records.entries(file, start, size):
                    if key in slots:
                        lists[slots[key]] = kind, first - start, count
                episodes[-1] = start, EpisodeRecord(file, "", start, 0, slots, lists).count(counter), lists
    except ValueError as error:
        fault = str(error)
    finally:
        close()
    found = len(episodes)
    if fault or not found:
        episodes += [lost] * min(shard.episodes - found, 1 << 20)
    return {
        "shard": np.full(len(episodes), number, np.int32),
        "start": np.array([episode[0] for episode in episodes], np.int64),
        "length": np.array([episode[1] for episode in episodes], np.int64),
        "lists": np.array([episode[2] for episode in episodes], np.uint32).reshape(-1, len(slots), 3),
        "found": np.array([found]),
        "fault": np.array([fault]),
    }
