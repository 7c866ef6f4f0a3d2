from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic

import torch
from torch.utils.data import Dataset

from ..sampling.clips import Clip
from ..sampling.rows import Rows
from ..sampling.samples import S, Samples
from ..sampling.windows import Window


class _Stream(Dataset[dict[str, Any]], Generic[S]):
    def __init__(self, samples: Samples[S], seed: int, threads: int = 1) -> None:
        self._samples, self._seed, self._threads = samples, seed, threads

    @abstractmethod
    def _fields(self, sample: S, position: int) -> dict[str, Any]: ...

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        samples = self._samples.batch(positions, self._seed, threads=self._threads)
        return [
            self._fields(sample, position) | {"source": sample.source, "skipped": sample.skipped}
            for sample, position in zip(samples, positions, strict=True)
        ]


class ClipStream(_Stream[Clip]):
    """Shuffled `Clips`, or a `Mixture` of them, for a `DataLoader`, indexed by position in the stream.

    Its length is one pass, and later positions go on into further passes. A sample has `frames`
    ([N, H, W, 3] uint8), `task`, `episode`, `source` and `skipped`; with `numbers`, also `state` and
    `actions` ([N, D] float32) where the dataset has them. The videos of a batch are decoded on `threads`.
    """

    def __init__(
        self, clips: Samples[Clip], seed: int = 0, *, numbers: bool = False, threads: int = 1
    ) -> None:
        super().__init__(clips, seed, threads)
        self._numbers: dict[str, Rows] | None = {} if numbers else None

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

    A sample has `frames` (by camera), `state` and `actions` where there are any, `padded` (by those three
    names), `task`, `episode`, `step`, `source` and `skipped`. With a `transform`, it has what that makes of
    the window, with `source` and `skipped`.
    """

    def __init__(
        self,
        windows: Samples[Window],
        seed: int = 0,
        *,
        transform: Callable[[Window], dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(windows, seed)
        self._transform = transform

    def _fields(self, sample: Window, position: int) -> dict[str, Any]:
        if self._transform is not None:
            return self._transform(sample)
        rows = {"state": sample.state, "actions": sample.actions}
        return {
            "frames": {camera: torch.from_numpy(each) for camera, each in sample.frames.items()},
            "padded": {name: torch.from_numpy(each) for name, each in sample.padded.items()},
            "task": sample.task,
            "episode": sample.episode,
            "step": sample.step,
        } | {name: torch.from_numpy(each) for name, each in rows.items() if each is not None}
