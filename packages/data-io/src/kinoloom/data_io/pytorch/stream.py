from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from mmap import mmap
from typing import Any, Generic

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from ..sampling.clips import Clip
from ..sampling.rows import Rows
from ..sampling.samples import S, Samples
from ..sampling.windows import Window, WindowBatch, Windows

_WATCHED = 1 << 16
"""How many of a stream's first positions tell that a loader has begun again."""


class _Stream(Dataset[dict[str, Any]], Generic[S]):
    """Indexing depends on the position alone. Only iterating, also by a `DataLoader`, moves on a pass."""

    def __init__(self, samples: Samples[S], seed: int) -> None:
        self._samples, self._seed, self._loops = samples, seed, 0
        # For each watched position the first pass that has not served it, and then the present pass.
        # Forked workers share the mapping, and PyTorch shares a tensor with those that it spawns.
        self._passes = torch.frombuffer(mmap(-1, 4 * (min(len(samples), _WATCHED) + 1)), dtype=torch.int32)

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        start, self._loops = self._loops * len(self), self._loops + 1
        return (self[position] for position in range(start, start + len(self)))

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self._at([position])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        start = self._start_of_pass(positions)
        return self._at([start + position for position in positions])

    def batch(self, positions: Sequence[int]) -> dict[str, Any]:
        """The samples at one or more positions, as a `DataLoader` would collate them."""
        whole: dict[str, Any] = default_collate(self._at(positions))
        return whole

    @abstractmethod
    def _at(self, positions: Sequence[int]) -> list[dict[str, Any]]: ...

    def _start_of_pass(self, positions: Sequence[int]) -> int:
        """The first position of the present pass, or of the next if this one has served any of `positions`.

        A `DataLoader` tells a dataset nothing of its epochs. Its workers each come to the same answer.
        """
        passes = self._passes.numpy()
        watched = [position for position in positions if 0 <= position < len(passes) - 1]
        number = int(passes[[*watched, -1]].max())
        passes[watched], passes[-1] = number + 1, number
        return number * len(self)


class ClipStream(_Stream[Clip]):
    """Shuffled `Clips`, or a `Mixture` of them, for a `DataLoader`, indexed by position in the stream.

    Its length is one pass, and later positions go on into further passes. Each epoch of a loader gets the
    next pass. A sample has `frames` ([N, H, W, 3] uint8), `task`, `episode`, `source` and `skipped`; with
    `numbers`, also `state` and `actions` ([N, D] float32) where the dataset has them. The videos of a batch
    are decoded on `threads`.
    """

    def __init__(
        self, clips: Samples[Clip], seed: int = 0, *, numbers: bool = False, threads: int = 1
    ) -> None:
        super().__init__(clips, seed)
        self._threads = threads
        self._numbers: dict[str, Rows] | None = {} if numbers else None

    def _at(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        samples = self._samples.batch(positions, self._seed, threads=self._threads)
        return [
            self._fields(sample, position) | {"source": sample.source, "skipped": sample.skipped}
            for sample, position in zip(samples, positions, strict=True)
        ]

    def _fields(self, sample: Clip, position: int) -> dict[str, Any]:
        fields = {"frames": torch.from_numpy(sample.frames), "task": sample.task, "episode": sample.episode}
        if self._numbers is not None:
            if (numbers := self._numbers.get(sample.source)) is None:
                member, _ = self._samples.locate(self._samples.index_at(position, self._seed))
                numbers = self._numbers[sample.source] = Rows(member.dataset, finite=False)
            for name, rows in numbers.of(sample.episode).items():
                fields[name] = torch.from_numpy(rows[sample.steps])
        return fields


class WindowStream(_Stream[Window]):
    """Shuffled `Windows`, or a `Mixture` of them, for a `DataLoader`, indexed by position in the stream.

    Each epoch of a loader gets the next pass. A sample has `frames` (by camera), `state` and `actions` where
    there are any, `padded` (by those three names), `task`, `episode`, `step`, `source` and `skipped`. A
    `transform` takes the windows of one dataset together, and gives other fields in place of all but the last
    two: arrays or lists, with a row for each.
    """

    def __init__(
        self,
        windows: Samples[Window],
        seed: int = 0,
        *,
        transform: Callable[[WindowBatch], dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(windows, seed)
        self._transform = transform or _plain

    def batch(self, positions: Sequence[int]) -> dict[str, Any]:
        """The samples at one or more positions as a `DataLoader` would collate them, but made whole."""
        rows, fields = zip(*self._parts(positions), strict=True)
        whole: dict[str, Any] = _joined(fields, rows)
        return whole

    def _at(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        parts = self._parts(positions)
        by_row = {row: _one(fields, number) for rows, fields in parts for number, row in enumerate(rows)}
        return [by_row[row] for row in range(len(positions))]

    def _parts(self, positions: Sequence[int]) -> Iterator[tuple[Sequence[int], dict[str, Any]]]:
        for part in self._samples.parts(positions, self._seed):
            assert isinstance(part.samples, Windows)
            windows = replace(part.samples.arrays(part.positions, part.seed), source=part.source)
            origin = {"source": [part.source] * len(windows), "skipped": windows.skipped}
            yield part.rows, self._transform(windows) | origin


def _plain(windows: WindowBatch) -> dict[str, Any]:
    names = ("frames", "padded", "task", "episode", "step", "state", "actions")
    return {name: each for name in names if (each := getattr(windows, name)) is not None}


def _one(field: Any, row: int) -> Any:
    if isinstance(field, dict):
        return {name: _one(each, row) for name, each in field.items()}
    if isinstance(field, np.ndarray):
        return torch.from_numpy(field[row]) if field.ndim > 1 else field[row].item()
    return field[row]


def _joined(fields: Sequence[Any], rows: Sequence[Sequence[int]]) -> Any:
    """A field of each part as one of the whole batch."""
    first, count = fields[0], sum(map(len, rows))
    if isinstance(first, dict):
        if any(each.keys() != first.keys() for each in fields):
            raise ValueError("the members of the mixture differ in their fields; give a transform")
        return {name: _joined([each[name] for each in fields], rows) for name in first}
    is_array = isinstance(first, np.ndarray)
    if len(fields) == 1:
        return torch.from_numpy(first) if is_array else first
    if is_array and any(each.shape[1:] != first.shape[1:] for each in fields):
        raise ValueError("the members of the mixture differ in their shapes; give a transform")
    whole = np.empty((count, *first.shape[1:]), first.dtype) if is_array else np.empty(count, object)
    for places, each in zip(rows, fields, strict=True):
        whole[places] = each
    return torch.from_numpy(whole) if is_array else whole.tolist()
