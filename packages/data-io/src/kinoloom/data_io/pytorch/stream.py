from typing import Any

import torch
from torch.utils.data import Dataset

from ..clips import Clips


class ClipStream(Dataset[dict[str, Any]]):
    """Shuffled clips for a `DataLoader`, indexed by position in the stream.

    Its length is one pass, and later positions go on into further passes. A sample has `frames`
    ([N, H, W, 3] uint8), `task` and `episode`; with `numbers`, also `state` and `actions` ([N, D]
    float32) where the dataset has them.
    """

    def __init__(self, clips: Clips, seed: int = 0, *, numbers: bool = False) -> None:
        self._clips, self._seed, self._numbers = clips, seed, numbers

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, position: int) -> dict[str, Any]:
        clip = self._clips.at(position, self._seed)
        sample = {"frames": torch.from_numpy(clip.frames), "task": clip.task, "episode": clip.episode}
        if self._numbers:
            episode = self._clips.dataset[clip.episode]
            for name, values in (("state", episode.state), ("actions", episode.actions)):
                if values is not None:
                    sample[name] = torch.from_numpy(values[clip.steps].astype("float32", copy=False))
        return sample
