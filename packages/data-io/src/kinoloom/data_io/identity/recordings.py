"""The key of each episode's recording, which all of its cuts, copies and conversions have too.

An episode has several marks: 64-bit numbers, with 0 for none. Episodes that share a mark are of one
recording, and the least of their own keys is the key of them all.
"""

import re
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ..episode import Dataset
from .digests import combined, number_digests, picture_digests, video_digest
from .tables import episode_table

Marks = NDArray[np.uint64]

_OWN = np.uint64(1 << 63)
"""Set in every digest and in no key that comes from the name of a take, so that the latter is the less."""
_NONE = np.uint64(2**64 - 1)
_COUNTERS = re.compile(r"(source\.)*(index|(episode|frame|task)_index|timestamp)")
_LEAST_ALIKE = 3


def recording_keys(dataset: Dataset) -> NDArray[np.uint64]:
    """A key for each episode that follows from what it holds, or 0 if it cannot be read.

    It follows the numbers where they tell episodes apart, and else the pictures. Captions, names and
    positions play no part. An episode that is cut from a longer recording has the key of that, and an
    episode of a view or a conversion has the key of its source.
    """
    return marks_of(dataset, pictures=False)[:, 0]


def marks_of(dataset: Dataset, *, pictures: bool = True) -> Marks:
    """[episodes, 4]: the recording's key, the episode's own key, and digests of its content and pictures.

    The last finds an episode in a dataset that has other numbers for it. It is 0 without `pictures`.
    """
    if origins := dataset.origins():
        marks = np.concatenate([marks_of(origin, pictures=pictures)[kept] for origin, kept in origins])
        if len(origins) > 1:
            marks[:, 0] = joined(marks[:, :3])
        return marks
    marks = np.zeros((len(dataset), 4), np.uint64)
    marks[:, :3] = (content := _content(dataset))[:, None]
    if dataset.recordings is not None or dataset.inherited_keys is not None:
        given = _cut_from(dataset) if dataset.inherited_keys is None else dataset.inherited_keys
        own = np.where(given != 0, given, content)
        together = np.arange(len(dataset)) if dataset.recordings is None else dataset.recordings
        numbered = np.unique(together, return_inverse=True)[1].astype(np.uint64) + np.uint64(1)
        marks[:, 0], marks[:, 1] = joined(np.column_stack([own, content, numbered])), own
    if pictures and dataset.cameras:
        footage = _marked(picture_digests(dataset, dataset.cameras[:1]))
        order = np.argsort(footage)
        shown, held = footage[order], content[order]
        # Pictures that come with different numbers, such as black ones, are no sign of one recording.
        placeholders = shown[1:][(shown[1:] == shown[:-1]) & (held[1:] != held[:-1])]
        marks[:, 3] = np.where(np.isin(footage, placeholders) | (dataset.lengths == 0), 0, footage)
    return marks


def joined(marks: Marks) -> NDArray[np.uint64]:
    """For each row, the least first mark of all rows that shared marks lead to."""
    rows, columns = np.nonzero(marks)
    distinct, numbers = np.unique(marks[rows, columns], return_inverse=True)
    leaders, before = np.arange(len(marks)), None
    while before is None or (leaders != before).any():
        before, least = leaders.copy(), np.full(len(distinct), len(marks))
        np.minimum.at(least, numbers, leaders[rows])
        np.minimum.at(leaders, before[rows], least[numbers])
        while (leaders != (onward := leaders[leaders])).any():
            leaders = onward
    keys = np.full(len(marks), _NONE)
    np.minimum.at(keys, leaders, np.where(marks[:, 0] == 0, _NONE, marks[:, 0]))
    return np.where(keys == _NONE, 0, keys)[leaders]


def _content(dataset: Dataset) -> NDArray[np.uint64]:
    """The digest of the numbers, with that of the pictures where the numbers say too little."""
    has_roles = dataset.state_columns or dataset.action_columns
    others = [name for name in dataset.columns if not _COUNTERS.fullmatch(name)]
    numbers = number_digests(dataset, None if has_roles else others)
    content, telling = numbers.values, numbers.varies != 0
    if dataset.cameras:
        # Sorted, a value that most episodes have lies in the middle.
        usual = telling & (content == np.sort(content)[len(content) // 2 :][:1])
        if 2 * usual.sum() > len(dataset) or not telling.all():
            pictures = picture_digests(dataset, dataset.cameras)
            alike, rest = len(np.unique(pictures[usual])), len(np.unique(pictures[~usual]))
            if 2 * usual.sum() > len(dataset) and alike >= max(_LEAST_ALIKE, rest + 1):
                telling &= ~usual
            both = np.where(content <= 1, pictures, combined(content, pictures))
            content = np.where(telling, content, both)
    return np.where(dataset.lengths == 0, 0, _marked(content))


def _marked(digests: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return np.where(digests == 0, 0, digests | _OWN)


def _cut_from(dataset: Dataset) -> NDArray[np.uint64]:
    """The key of the take or the video that each episode is a part of, or 0."""

    @cache
    def key_of(whole: str | Path | None) -> int:
        if isinstance(whole, str):
            return xxh3_64_intdigest(whole.encode(errors="surrogatepass")) >> 1
        return 1 if whole is None else (digest := video_digest(whole)) and digest | int(_OWN)

    def read(episodes: list[int]) -> list[int]:
        return [key_of(dataset.cut_from(index)) for index in episodes]

    keys = episode_table(dataset, "cut from", read)[:, 0]
    return np.where(keys == 1, 0, keys)
