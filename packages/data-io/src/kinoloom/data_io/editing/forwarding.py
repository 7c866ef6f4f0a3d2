"""What all views share: a dataset and an episode that pass every question on to their source."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..episode import Crop, Dataset, Episode, Size, VideoSpan


class View(Dataset):
    def __init__(self, source: Dataset) -> None:
        self.source = source
        for name in inspect.get_annotations(Dataset):
            setattr(self, name, getattr(source, name))
        # The defaults of these do not pickle.
        self.splits, self.labels, self.meaning = dict(self.splits), dict(self.labels), dict(self.meaning)
        self.first_reading = dict(self.first_reading)

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        return self.source.read_columns(indices, names)

    def origins(self) -> list[tuple[Dataset, NDArray[np.int64]]]:
        return [(self.source, np.arange(len(self)))]

    def expects_instructions(self) -> bool:
        return self.source.expects_instructions()

    def rates(self) -> NDArray[np.float64]:
        return self.source.rates()

    def problems(self) -> Iterator[str]:
        return self.source.problems()


class ViewEpisode(Episode):
    def __init__(self, dataset: Dataset, index: int, source: Episode) -> None:
        super().__init__(dataset, index)
        self.source = source

    @property
    def unedited(self) -> Episode:
        return self.source.unedited

    @property
    def unedited_steps(self) -> NDArray[np.int64]:
        return self.source.unedited_steps

    @property
    def name(self) -> str | None:
        return self.source.name

    @property
    def task(self) -> str:
        return self.source.task

    @property
    def wordings(self) -> list[str]:
        return self.source.wordings

    def task_at(self, step: int) -> str:
        return self.source.task_at(step)

    def tasks_by_step(self) -> list[tuple[int, str]]:
        return self.source.tasks_by_step()

    @property
    def fps(self) -> float | None:
        return self.source.fps

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        return self.source.timestamps_s

    @property
    def keyframes(self) -> list[int] | None:
        return self.source.keyframes

    @property
    def depth_cameras(self) -> list[str]:
        return self.source.depth_cameras

    @property
    def cameras(self) -> list[str]:
        return self.source.cameras

    @property
    def columns(self) -> list[str]:
        return self.source.columns

    def column(self, name: str) -> NDArray[Any]:
        return self._column(name)  # The source refuses a name that it lacks.

    def digest(self, name: str, indices: ArrayLike | None = None) -> str:
        return self.source.digest(name, indices) if name in self.cameras else super().digest(name, indices)

    def fingerprint(self, camera: str) -> str | None:
        return self.source.fingerprint(camera)

    def video(self, camera: str) -> VideoSpan | None:
        return self.source.video(camera)

    def problems(self) -> Iterator[str]:
        return self.source.problems()

    def verify(self) -> None:
        self.source.verify()

    def _column(self, name: str) -> NDArray[Any]:
        return self.source.column(name)

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        return self.source._frames(camera, steps, size, crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        return self.source._depth(camera, steps)

    def _frame_size(self, camera: str) -> Size:
        return self.source._frame_size(camera)

    def _require(self, kind: str, name: str, known: Sequence[str]) -> None:
        self.source._require(kind, name, known)  # A format may refuse all of a damaged episode.


class SameEpisode(ViewEpisode):
    """An episode that a view only gives another number, so that reading it costs hardly more."""

    def __init__(self, dataset: Dataset, index: int, source: Episode) -> None:
        self.dataset, self.index = dataset, index
        self.source = source.source if type(source) is SameEpisode else source

    def frames(
        self, camera: str, indices: ArrayLike, size: Size | None = None, *, crop: Crop | None = None
    ) -> NDArray[np.uint8]:
        return self.source.frames(camera, indices, size, crop=crop)

    def frame_size(self, camera: str) -> Size:
        return self.source.frame_size(camera)

    def column(self, name: str) -> NDArray[Any]:
        return self.source.column(name)
