"""A view in which some cameras and columns have other names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kinoloom.runtime.errors import suggest

from ..episode import Crop, Dataset, Episode, Size, VideoSpan
from ..errors import DatasetError
from .forwarding import View, ViewEpisode

_ROLES = ("action_columns", "state_columns", "action_candidates", "state_candidates")
_LISTS = ("cameras", "depth_cameras", "columns", *_ROLES)


class RenamedDataset(View):
    def __init__(self, source: Dataset, names: Mapping[str, str]) -> None:
        super().__init__(source)
        self._new, self._old = names, {new: old for old, new in names.items()}
        known = list(dict.fromkeys((*source.cameras, *source.depth_cameras, *source.columns)))
        for old, new in names.items():
            if old not in known:
                raise DatasetError(f"{self.path} has no {old!r} to rename; {suggest(old, known)}")
            if self._old[new] != old or (new in known and new not in names):
                raise DatasetError(f"{self.path} would have {new!r} twice; rename {old!r} to something else")
        for attribute in _LISTS:
            setattr(self, attribute, tuple(self.renamed(getattr(source, attribute))))
        self.labels = dict(zip(self.renamed(source.labels), source.labels.values(), strict=True))
        self.meaning = {(key, names.get(name, name)): fact for (key, name), fact in source.meaning.items()}
        if (flag := source.fact("executed")).value in names:
            self.know("executed", names[flag.value], origin=flag.origin)

    def renamed(self, names: Iterable[str]) -> list[str]:
        return [self._new.get(name, name) for name in names]

    def stored(self, name: str) -> str:
        """The source's name for one of the view's."""
        return self._old.get(name, name)

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        for index, read in self.source.read_columns(indices, list(map(self.stored, names))):
            yield index, {name: read[self.stored(name)] for name in names}

    def _episode(self, index: int) -> Episode:
        return RenamedEpisode(self, index, self.source._episode(index))


class RenamedEpisode(ViewEpisode):
    dataset: RenamedDataset

    @property
    def depth_cameras(self) -> list[str]:
        return self.dataset.renamed(self.source.depth_cameras)

    @property
    def cameras(self) -> list[str]:
        return self.dataset.renamed(self.source.cameras)

    @property
    def columns(self) -> list[str]:
        return self.dataset.renamed(self.source.columns)

    def digest(self, name: str, indices: ArrayLike | None = None) -> str:
        return self.source.digest(self.dataset.stored(name), indices)

    def fingerprint(self, camera: str) -> str | None:
        return self.source.fingerprint(self.dataset.stored(camera))

    def video(self, camera: str) -> VideoSpan | None:
        return self.source.video(self.dataset.stored(camera))

    def _column(self, name: str) -> NDArray[Any]:
        if name in self.dataset._new:
            self._require("column", name, self.columns)
        return self.source.column(self.dataset.stored(name))

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        return self.source._frames(self.dataset.stored(camera), steps, size, crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        return self.source._depth(self.dataset.stored(camera), steps)

    def _frame_size(self, camera: str) -> Size:
        return self.source._frame_size(self.dataset.stored(camera))
