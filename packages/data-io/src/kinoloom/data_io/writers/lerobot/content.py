"""An episode on its way into a dataset, and the numbers that LeRobot gives its steps and tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .rolling import OWN_COLUMNS, VideoPosition
from .summary import PixelHistogram


@dataclass(frozen=True)
class EpisodeContent:
    """An episode to be written, whose frames are already in their video files."""

    length: int
    instructions: Sequence[tuple[int, str]]
    """Each instruction, with the step at which it takes over."""
    columns: Mapping[str, NDArray[Any]]
    videos: Mapping[str, VideoPosition]
    histograms: Mapping[str, PixelHistogram]
    annotations: Mapping[str, Sequence[tuple[int, str]]] = field(default_factory=dict)
    """The columns that point into the source's list of tasks, with the text that each value stands for."""
    embedded: Mapping[str, pa.Array] = field(default_factory=dict)
    """The columns that hold text, or the files of pictures."""
    depths: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Of those that are depth maps, a sample in the stored unit, [frames, values, channels]."""


class Numbering:
    """Makes the columns that LeRobot keeps for itself, episode after episode."""

    def __init__(self, fps: float) -> None:
        self.tasks: dict[str, int] = {}
        self.episodes = self.frames = 0
        self._fps = fps

    def number_of(self, task: str) -> int:
        return self.tasks.setdefault(task, len(self.tasks))

    def advance(self, episode: EpisodeContent) -> dict[str, NDArray[Any]]:
        steps, tasks = np.arange(episode.length), np.empty(episode.length, np.int64)
        for start, text in episode.instructions:
            tasks[start:] = self.number_of(text)
        times, owner = (steps / self._fps).astype(np.float32), np.full(len(steps), self.episodes)
        values: list[NDArray[Any]] = [times, steps, owner, self.frames + steps, tasks]
        self.episodes += 1
        self.frames += len(steps)
        return dict(zip(OWN_COLUMNS, values, strict=True))

    def repoint(self, episode: EpisodeContent) -> dict[str, NDArray[Any]]:
        """The episode's annotations as numbers in the new list of tasks, to which their texts are added."""
        columns = {name: episode.columns[name].copy() for name in episode.annotations}
        for name, texts in episode.annotations.items():
            for old, text in texts:
                columns[name][episode.columns[name] == old] = self.number_of(text)
        return columns
