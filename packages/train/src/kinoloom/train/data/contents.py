"""What each episode of a dataset holds, as a run stores it, and how to find those episodes again."""

import base64
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io.identity import (
    episode_names,
    instruction_digests,
    number_digests,
    picture_digests,
    timing_digests,
    video_outlines,
    whole_picture_digests,
)
from kinoloom.data_io.sampling import named_parts

from .members import SplitDataset

LENGTH, STATE, ACTIONS, PICTURES, OUTLINE, RATE, PART, INSTRUCTION, ALL_PICTURES, TIMES = range(_WIDTH := 10)
"""The columns of a table. A digest is 0 for what cannot be read. `OUTLINE` outlasts damage in a video."""
_DIGESTS = {
    STATE: "another state",
    ACTIONS: "other actions",
    PICTURES: "other pictures",
    ALL_PICTURES: "other pictures",
    INSTRUCTION: "another instruction",
    TIMES: "other timestamps",
}
_ANY = 1
"""A digest that agrees with all others."""


@dataclass(frozen=True)
class Contents:
    table: NDArray[np.uint32]
    """A row for each episode."""
    names: list[str | None]

    @classmethod
    def of(cls, source: SplitDataset, *, by_files: bool, keep_failed: bool) -> "Contents":
        view, numbers = source.view, number_digests(source.view)
        table = np.zeros((len(view), _WIDTH), np.uint32)
        table[:, LENGTH], table[:, RATE] = view.lengths, np.rint(np.nan_to_num(view.rates()) * 1000) % 2**32
        pictures = picture_digests(view, source.cameras)
        digests = (
            numbers.state * numbers.finite,
            numbers.actions * numbers.finite,
            np.minimum(pictures, _ANY) if source.is_generated else pictures,
            whole_picture_digests(view, source.cameras),
            instruction_digests(view),
            timing_digests(view),
        )
        for column, each in zip(_DIGESTS, digests, strict=True):
            table[:, column] = each.astype(np.uint32) | (each != 0)
        table[:, OUTLINE] = video_outlines(view, source.cameras).astype(np.uint32)
        for bit, part in enumerate(named_parts(view) if by_files else ()):
            table[:, PART] |= part.astype(np.uint32) << (bit + 1)
        if not keep_failed and view.failed is not None:
            table[:, PART] |= view.failed
        return cls(table, episode_names(view))

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Contents":
        table = unpacked(stored["contents"], np.uint32).reshape(-1, _WIDTH)
        return cls(table, stored["names"] or [None] * len(table))

    def stored(self) -> dict[str, Any]:
        return {
            "contents": packed(self.table),
            "names": self.names if any(self.names) else [],
        }

    def label(self, index: int) -> str:
        return f"episode {index}" + (f" ({name})" if (name := self.names[index]) else "")

    def find_in(self, now: "Contents") -> NDArray[np.int64]:
        """The number that each episode has `now`, or -1. What it holds decides, and only then its name."""
        if np.array_equal(self.table, now.table):
            return np.arange(len(self.table))
        found, taken = np.full(len(self.table), -1), np.zeros(len(now.table), bool)
        rows, same_count = (self.table.tolist(), now.table.tolist()), len(self.table) == len(now.table)

        def by(*columns: int) -> Callable[[list[int], str | None, int], Hashable]:
            return lambda row, *_: key if min(key := tuple(row[c] for c in columns)) > 1 else None

        ways: list[Callable[[list[int], str | None, int], Hashable]] = [
            lambda row, name, _: (*row, name),
            lambda row, *_: tuple(row) if all(row[: PICTURES + 1]) else None,
            lambda row, *_: tuple(row[: PICTURES + 1]) if all(row[: PICTURES + 1]) else None,
            by(STATE, ACTIONS),
            by(ACTIONS, PICTURES),
            by(STATE, PICTURES),
            by(PICTURES),
            by(ACTIONS),
            by(STATE),
            by(OUTLINE),
            lambda _, name, index: name or (index + 1 if same_count else None),
        ]
        for way in ways:
            waiting: dict[Hashable, deque[int]] = defaultdict(deque)
            for index in np.flatnonzero(~taken).tolist():
                waiting[way(rows[1][index], now.names[index], index)].append(index)
            for index in np.flatnonzero(found < 0).tolist():
                if (key := way(rows[0][index], self.names[index], index)) and waiting[key]:
                    found[index] = number = waiting[key].popleft()
                    taken[number] = True
        return found


def differences(then: NDArray[np.uint32], now: NDArray[np.uint32]) -> list[str]:
    """What an episode has that it did not have, by two rows. What either could not read is passed over."""
    said = []
    if then[PART] != now[PART]:
        said.append("another outcome" if (then[PART] ^ now[PART]) & 1 else "another split in the files")
    is_read = all(then[column] and now[column] for column in (STATE, ACTIONS, PICTURES))
    # The length of a damaged episode is a guess, and so is all that follows from it.
    if then[LENGTH] != now[LENGTH]:
        return [*said, f"{now[LENGTH]} steps in place of {then[LENGTH]}"] if is_read else said
    if is_read and then[RATE] != now[RATE]:
        said.append(f"{now[RATE] / 1000:g} fps in place of {then[RATE] / 1000:g}")
    differing = [c for c in _DIGESTS if then[c] != now[c] and min(then[c], now[c]) > _ANY]
    return said + list(dict.fromkeys(_DIGESTS[column] for column in differing))


def is_mended(then: NDArray[np.uint32], now: NDArray[np.uint32]) -> bool:
    """Whether an episode differs only in what could not be read, or in bytes within the same video."""
    said, digests = differences(then, now), list(_DIGESTS)
    if said:
        return said == [_DIGESTS[PICTURES]] and bool(0 != then[OUTLINE] == now[OUTLINE])
    return bool(np.count_nonzero(now[digests]) > np.count_nonzero(then[digests]))


def packed(array: NDArray[Any]) -> str:
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<")).tobytes()).decode()


def unpacked(text: str, dtype: type[np.unsignedinteger[Any]]) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), np.dtype(dtype).newbyteorder("<")).astype(dtype)
