"""Where each episode, and each of its lists, lies in the shards. Building it reads only headers."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.terminal import progress

from ...storage import as_path, map_concurrently, open_ranges
from ...storage.fingerprints import file_fingerprint
from ...storage.indexes import Arrays, cached_index
from . import records
from .info import Feature, Shard
from .outcomes import UNKNOWN, OutcomeMarks
from .values import EpisodeRecord

LOST = -1
"""The start of an episode that is listed but cannot be read. It counts as one step, so that it is met."""

_SILENT_EPISODES = 2000
_UNREAD = "the file cannot be read: "
"""How a fault begins that may pass, so that its index is not kept."""


def load_index(
    root: Path, shards: Sequence[Shard], slots: Mapping[str, int], counter: Feature, marks: OutcomeMarks
) -> Arrays:
    """`shard`, `start`, `length`, `lists` and `outcome` for each episode; `found` and `fault` for each shard.

    `counter` is the feature whose values are counted to give an episode's length.
    """

    def build() -> Arrays:
        parts = []
        is_slow = sum(shard.episodes for shard in shards) > _SILENT_EPISODES
        with progress(f"Indexing {root}", len(shards), show=is_slow) as advance:
            for part in map_concurrently(
                lambda each: _scan(*each, slots, counter, marks), enumerate(shards), root
            ):
                parts.append(part)
                advance(len(parts), "")
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    fingerprints = [f"{file_fingerprint(shard.path)}:{shard.episodes}" for shard in shards]
    return cached_index(
        "rlds-2",
        root,
        [*fingerprints, *slots, repr(counter), repr(marks)],
        build,
        keep=lambda index: not np.char.startswith(index["fault"], _UNREAD).any(),
    )


def choose_step_counter(features: Sequence[Feature]) -> Feature:
    """The feature whose values count the steps: `is_first`, or else the one that is quickest to count."""

    def cost(feature: Feature) -> tuple[bool, bool, bool, int]:
        size = math.prod(feature.shape)
        return feature.key != "steps/is_first", size <= 0, feature.encoding != "none", size

    return min(features, key=cost)


def _scan(
    number: int, shard: Shard, slots: Mapping[str, int], counter: Feature, marks: OutcomeMarks
) -> Arrays:
    episodes: list[tuple[int, int, NDArray[np.uint32], int]] = []
    fault, gap, found = "", 0, 0
    lost = (LOST, 1, np.zeros((len(slots), 3), np.uint32), UNKNOWN)
    try:
        with ExitStack() as stack:
            file, close = open_ranges(shard.path)
            stack.callback(close)
            for place in records.records(file, as_path(shard.path).stat().st_size):
                if isinstance(place, str):
                    fault, gap = fault or place, len(episodes)
                    episodes += [lost] * (len(episodes) < shard.episodes)
                    continue
                (start, size), found = place, found + 1
                episodes.append(lost)
                with suppress(ValueError):
                    lists = np.zeros_like(lost[2])
                    for key, kind, first, count in records.entries(file, start, size):
                        if key in slots:
                            lists[slots[key]] = kind, first - start, count
                    record = EpisodeRecord(file, "", start, 0, slots, lists)
                    record.length = record.count(counter)
                    episodes[-1] = start, record.length, lists, marks.of(record)
    except ValueError as error:
        fault, gap = fault or str(error), len(episodes)
    except OSError as error:
        fault, gap = f"{_UNREAD}{error.strerror or error}", len(episodes)
    if fault or not found:  # Damage may span several records, and those after it keep their numbers.
        episodes[gap:gap] = [lost] * min(shard.episodes - len(episodes), 1 << 20)
    return {
        "shard": np.full(len(episodes), number, np.int32),
        "start": np.array([episode[0] for episode in episodes], np.int64),
        "length": np.array([episode[1] for episode in episodes], np.int64),
        "lists": np.array([episode[2] for episode in episodes], np.uint32).reshape(-1, len(slots), 3),
        "outcome": np.array([episode[3] for episode in episodes], np.int8),
        "found": np.array([found]),
        "fault": np.array([fault]),
    }
