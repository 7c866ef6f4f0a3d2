"""Video datasets in which each recording also has an HDF5 file, with a row of numbers for each frame."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.files import user_cache

from ...catalogue import lookup
from ...episode import Episode
from ...errors import DatasetError
from ...storage import open_for_library
from ...storage.fingerprints import folder_fingerprints
from ...storage.lfs import refuse_lfs_pointer
from ...storage.reading import RESTORE
from .episode import SpanEpisode
from .spans import SpanDataset

_PROBED_EPISODES = 16
"""How many episodes are tried, evenly spread, before a camera or a column counts as absent."""


class RobotDataset(SpanDataset):
    """A video dataset that also has actions and state."""

    clock_ms: str | None = None
    """The array that says when each step began, if the files have one."""

    @abstractmethod
    def numbers_file(self, index: int) -> Path:
        """The HDF5 file with the columns of an episode's recording."""

    def stand_in(self, file: Any, name: str, rows: int) -> NDArray[Any] | None:
        """All `rows` of a column that the open HDF5 `file` holds in part or not at all, if they are known."""
        return None

    def find_cameras_and_columns(self, name: str, cameras: Sequence[str], columns: Sequence[str]) -> None:
        """Keep what was downloaded of the catalogue entry's cameras and columns, and of the further ones."""
        entry = lookup(name)
        probes = np.unique(np.linspace(0, len(self) - 1, _PROBED_EPISODES, dtype=int)).tolist()
        known = (*entry.cameras, *cameras)
        here = [c for c in known if any((self.root / self.file(i, c)).exists() for i in probes)]
        self.cameras = tuple(here) or entry.cameras
        wanted = (*entry.action, *entry.state, *columns)
        stored: set[str] = set()
        for index in probes:
            with suppress(DatasetError), _opened(self.numbers_file(index)) as file:
                stored |= {column for column in wanted if own_array(file, column) is not None}
        self.columns = tuple(column for column in wanted if column in stored)
        self.action_columns = tuple(column for column in entry.action if column in stored)
        self.state_columns = tuple(column for column in entry.state if column in stored)
        if not stored:
            self.notes += (f"there are no actions or state, since {self.numbers_file(0)} is not readable",)

    def fingerprints(self) -> Iterable[str] | None:
        return folder_fingerprints(self.root, user_cache(), pictures=True)

    def _episode(self, index: int) -> Episode:
        return (LostEpisode if self.listing.rows["is_lost"][index] else RobotEpisode)(self, index)


class RobotEpisode(SpanEpisode):
    dataset: RobotDataset

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        """A frame is kept for each step of control, whatever times the videos give them."""
        if (name := self.dataset.clock_ms) is None:
            return None
        times = np.empty(0)
        # Clips can be had without the numbers.
        with suppress(DatasetError), _opened(self.dataset.numbers_file(self.index)) as file:
            if (array := own_array(file, name)) is not None:
                times = np.ravel(array[self._first : self._first + len(self)]).astype(np.float64)
        return (times - times[0]) / 1000 if len(times) == len(self) else None

    def problems(self) -> Iterator[str]:
        """Add the videos whose length differs from the columns'. An unreadable file fails when it is read."""
        yield from super().problems()
        path, rows = self.dataset.numbers_file(self.index), None
        with suppress(DatasetError), _opened(path) as file:
            arrays = (own_array(file, name) for name in self.dataset.state_columns)
            rows = next((len(array) for array in arrays if array is not None), None)
        if rows is None:
            return
        for camera in self.cameras:
            with suppress(DatasetError), self._video(camera) as video:
                if abs(len(video) - rows) > 1:  # The publishers' videos often lack the last step.
                    yield (
                        f"{self._path(camera)} has {len(video)} frames for the {rows} rows of {path.name}, "
                        f"so they may be misaligned; leave the recording out, or {RESTORE}"
                    )

    def _column(self, name: str) -> NDArray[Any]:
        path = self.dataset.numbers_file(self.index)
        self._require_length()
        with _opened(path) as file:
            array = own_array(file, name)
            state = own_array(file, self.dataset.state_columns[0]) if self.dataset.state_columns else None
            if state is not None and (array is None or len(array) < len(state)):
                whole = self.dataset.stand_in(file, name, len(state))
                array = array if whole is None else whole
            if array is None:
                raise DatasetError(f"{path} has no {name}, which other episodes have; leave the episode out")
            if state is not None and len(array) != len(state):
                raise DatasetError(
                    f"{path} has {len(array)} rows of {name} for {len(state)} of state, so they cannot be "
                    "matched to frames; leave the episode out"
                )
            if len(array) < self._first + len(self):
                raise DatasetError(
                    f"{path} has {len(array)} rows of {name}, but episode {self.index} runs to frame "
                    f"{self._first + len(self)}; {RESTORE}"
                )
            return np.asarray(array[self._first : self._first + len(self)])


class LostEpisode(RobotEpisode):
    """An episode whose metadata is damaged."""

    def fingerprint(self, camera: str) -> None:
        return None

    def problems(self) -> Iterator[str]:
        return iter(())

    def _raise(self, *_: object) -> NoReturn:
        raise DatasetError(self.dataset.listing.captions[self._row["caption"]])

    _caption = _column = _path = _raise  # type: ignore[assignment]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    if not path.is_file():
        raise DatasetError(f"{path} is missing; {RESTORE}")
    try:
        with open_for_library(path) as source, h5py.File(source, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        refuse_lfs_pointer(path)
        raise DatasetError(f"{path} cannot be read ({error}); {RESTORE}") from None


def own_array(file: Any, name: str, *, may_be_empty: bool = False) -> Any:
    """A column of numbers that is stored in the file itself, since HDF5 can point to any other. Else None."""
    import h5py

    node = file
    for part in name.split("/"):
        if not isinstance(node, h5py.Group) or not isinstance(node.get(part, getlink=True), h5py.HardLink):
            return None
        node = node[part]
    own = isinstance(node, h5py.Dataset) and not node.is_virtual and not node.external
    return node if own and node.shape and (node.size or may_be_empty) and node.dtype.kind in "biuf" else None
