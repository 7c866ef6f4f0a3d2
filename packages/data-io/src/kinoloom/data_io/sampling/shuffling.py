"""Keyed shuffles that need no table: a Feistel network, repeated until its result is in range."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_WORD = 2**64 - 1
_BLOCK = 4096
"""How many positions of a stream are shuffled together, which costs little more than a batch of them."""


def permute(index: int, count: int, key: str) -> int:
    """Where the shuffle of range(count) that `key` names takes an index."""
    while (index := _mixed(index, count, _round_keys(key))) >= count:
        pass
    return index


class Order:
    """An endless stream of range(count), shuffled anew for each pass."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._last: tuple[tuple[int, int] | None, NDArray[np.int64]] = None, np.empty(0, np.int64)

    def at(self, position: int, seed: int) -> int:
        epoch, offset = divmod(position, self._count)
        return permute(offset, self._count, f"{seed}:{epoch}")

    def at_each(self, positions: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
        blocks, offsets = np.divmod(positions, _BLOCK)
        if len(positions) == 1:
            return np.array([self.at(int(positions[0]), seed)])
        if (blocks != blocks[0]).any():
            return self._shuffled(positions, seed)
        block, (known, indices) = int(blocks[0]), self._last
        if known != (seed, block):
            indices = self._shuffled(block * _BLOCK + np.arange(_BLOCK), seed)
            self._last = (seed, block), indices
        return indices[offsets]

    def _shuffled(self, positions: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
        epochs, whose = np.unique(positions // self._count, return_inverse=True)
        keys = np.array([_round_keys(f"{seed}:{epoch}") for epoch in epochs.tolist()], np.uint64).T
        indices, left = (positions % self._count).astype(np.uint64), np.arange(len(positions))
        while len(left):
            indices[left] = _mixed(indices[left], self._count, keys[:, whose[left]])
            left = left[indices[left] >= self._count]
        return indices.astype(np.int64)


@lru_cache(maxsize=64)
def _round_keys(key: str) -> list[int]:
    digest = hashlib.blake2b(key.encode(), digest_size=48).digest()
    return [int.from_bytes(digest[i : i + 8], "little") for i in range(0, 48, 8)]


def _mixed(index: Any, count: int, round_keys: Iterable[Any]) -> Any:
    """One pass through the network, of an integer or of an array of uint64."""
    half = max((count - 1).bit_length() + 1, 4) // 2
    left, right = index >> half, index & (1 << half) - 1
    for round_key in round_keys:
        mixed = (right ^ round_key) * 0xBF58476D1CE4E5B9 & _WORD
        mixed = (mixed ^ mixed >> 31) * 0x94D049BB133111EB & _WORD
        left, right = right, left ^ mixed >> (64 - half)
    return left << half | right
