from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ..clips import Clips

_KEPT_BYTES = 128 << 20


class ClipStream(Dataset[dict[str, Any]]):
    """Shuffled clips for a `DataLoader`, indexed by position in the stream.

    Its length is one pass, and later positions go on into further passes. A sample has `frames`
    ([N, H, W, 3] uint8), `task` and `episode`; with `numbers`, also `state` and `actions` ([N, D]
    float32) where the dataset has them.
    """

    def __init__(self, clips: Clips, seed: int = 0, *, numbers: bool = False) -> None:
        self._clips, self._seed, self._numbers = clips, seed, numbers
        self._kept: dict[int, dict[str, NDArray[np.float32]]] = {}
        self._kept_bytes = 0

    def __len__(self) -> int:
        return len(self._clips)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: int) -> dict[str, Any]:
        clip = self._clips.at(position, self._seed)
        sample = {"frames": torch.from_numpy(clip.frames), "task": clip.task, "episode": clip.episode}
        if self._numbers:
            for name, values in self._numbers_of(clip.episode).items():
                sample[name] = torch.from_numpy(values[clip.steps])
        return sample

    def _numbers_of(self, index: int) -> dict[str, NDArray[np.float32]]:
        """Reading columns costs more than reading a cached frame, so they are kept while there is room."""
        if (numbers := self._kept.get(index)) is None:
            episode = self._clips.dataset[index]
            columns = {"state": episode.state, "actions": episode.actions}
            numbers = {
                name: values.astype(np.float32) for name, values in columns.items() if values is not None
            }
            if self._kept_bytes < _KEPT_BYTES:
                self._kept[index] = numbers
                self._kept_bytes += sum(values.nbytes for values in numbers.values())
        return numbers
