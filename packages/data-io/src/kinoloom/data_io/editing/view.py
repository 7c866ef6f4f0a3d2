"""The view: a `Dataset` whose episodes read those of another."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Crop, Dataset, Episode, Size, VideoSpan
from ..errors import DatasetError
from .columns import ColumnSlice, find_slice


class EditedDataset(Dataset):
    """A view of a dataset with another state, other actions or fewer cameras. It copies nothing.

    `state` and `action` list columns, each with an optional slice: `["joints[0:6]", "gripper"]`. A slice
    becomes one more column, named with both of its bounds. `cameras` lists those to keep, in order. What is
    None stays as in `source`.

    Raises:
        DatasetError: The source lacks a column or a camera, or a slice does not lie within its column.
    """

    def __init__(
        self,
        source: Dataset,
        *,
        state: Sequence[str] | None = None,
        action: Sequence[str] | None = None,
        cameras: Sequence[str] | None = None,
    ) -> None:
        self.source = source
        for name in inspect.get_annotations(Dataset):
            setattr(self, name, getattr(source, name))
        self.splits = dict(source.splits)  # The default does not pickle.
        self._slices: dict[str, ColumnSlice] = {}
        if state is not None:
            self.state_columns = self._choose_columns(state, "state")
        if action is not None:
            self.action_columns = self._choose_columns(action, "action")
        if cameras is not None:
            self.cameras = self._choose_cameras(cameras)
        self.columns = (*source.columns, *self._slices)
        self.labels = dict(source.labels) | {
            name: labels[each.start : each.stop]
            for name, each in self._slices.items()
            if len(labels := source.labels.get(each.column, ())) == each.width
        }

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        stored = {name: self._stored_name(name) for name in names}
        for index, read in self.source.read_columns(indices, list(dict.fromkeys(stored.values()))):
            yield index, {name: self._edited(name, read[stored[name]], index) for name in names}

    def expects_instructions(self) -> bool:
        return self.source.expects_instructions()

    def rates(self) -> NDArray[np.float64]:
        return self.source.rates()

    def distinct(self, episodes: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.source.distinct(episodes)

    def problems(self) -> Iterator[str]:
        return self.source.problems()

    def _episode(self, index: int) -> Episode:
        return EditedEpisode(self, index, self.source._episode(index))

    def _stored_name(self, name: str) -> str:
        """The source's column that holds one of the view's."""
        return self._slices[name].column if name in self._slices else name

    def _edited(self, name: str, stored: NDArray[Any], index: int) -> NDArray[Any]:
        """One of the view's columns in an episode, from the source's column that holds it."""
        return self._slices[name].of(stored, self, index) if name in self._slices else stored

    def _choose_columns(self, texts: Sequence[str], role: str) -> tuple[str, ...]:
        names: list[str] = []
        for text in _listed(texts):
            name = text
            if text not in self.source.columns:
                found = find_slice(self.source, text, role)
                name = text if str(found) in self.source.columns else str(found)
                self._slices[name] = found
            if name in names:
                raise DatasetError(f"{self.path}: the {role} would hold {name!r} twice; list it once")
            names.append(name)
        return tuple(names)

    def _choose_cameras(self, cameras: Sequence[str]) -> tuple[str, ...]:
        known = self.source.cameras
        for camera in _listed(cameras):
            if camera not in known:
                choice = f"use one of: {', '.join(known)}" if known else "use a dataset with video"
                raise DatasetError(f"{self.path} has no camera {camera!r}; {choice}")
        return tuple(dict.fromkeys(_listed(cameras)))


class EditedEpisode(Episode):
    """Its pictures are the source's, and so are their fingerprints and digests: caches serve both."""

    dataset: EditedDataset

    def __init__(self, dataset: EditedDataset, index: int, source: Episode) -> None:
        super().__init__(dataset, index)
        self.source = source

    @property
    def name(self) -> str | None:
        return self.source.name

    @property
    def task(self) -> str:
        return self.source.task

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
    def columns(self) -> list[str]:
        return [*self.source.columns, *self.dataset._slices]

    def column(self, name: str) -> NDArray[Any]:
        return self._column(name)  # The source refuses a name that it lacks.

    def fingerprint(self, camera: str) -> str | None:
        return self.source.fingerprint(camera)

    def video(self, camera: str) -> VideoSpan | None:
        return self.source.video(camera)

    def problems(self) -> Iterator[str]:
        return self.source.problems()

    def _column(self, name: str) -> NDArray[Any]:
        return self.dataset._edited(name, self.source.column(self.dataset._stored_name(name)), self.index)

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


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
