"""The view: a `Dataset` whose episodes read those of another."""

from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..errors import DatasetError
from .columns import ColumnSlice, find_slice
from .forwarding import View, ViewEpisode


class EditedDataset(View):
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
        super().__init__(source)
        self._slices: dict[str, ColumnSlice] = {}
        if state is not None:
            self.know("state", self._choose_columns(state, "state"), origin="user")
        if action is not None:
            self.know("action", self._choose_columns(action, "action"), origin="user")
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


class EditedEpisode(ViewEpisode):
    """Its pictures are the source's, and so are their fingerprints and digests: caches serve both."""

    dataset: EditedDataset

    @property
    def cameras(self) -> list[str]:
        return list(self.dataset.cameras)

    @property
    def columns(self) -> list[str]:
        return [*self.source.columns, *self.dataset._slices]

    def _column(self, name: str) -> NDArray[Any]:
        return self.dataset._edited(name, self.source.column(self.dataset._stored_name(name)), self.index)


def _listed(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
