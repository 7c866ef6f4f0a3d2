"""Cuts the arrays of a replay buffer, which join all episodes, at `meta/episode_ends`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...episode import Crop, Dataset, Episode, Size
from ...errors import DatasetError
from ...media.pictures import fit_frames
from ...storage.reading import RESTORE
from ..common.arrays import names_by_role, natural, read_rgb, role_of, state_of, to_metres
from .array import UnsupportedArray, ZarrArray, open_array
from .stores import ENDS, FolderStore, ZarrStore, ZipStore

_PROBED_ROWS = 32


class ZarrDataset(Dataset):
    format = "zarr"
    needs_files = has_fixed_tasks = True

    def __init__(self, path: Path) -> None:
        self.path = path
        store = ZipStore(path) if path.is_file() else FolderStore(path)
        self._edges = np.array([0, *self._read_ends(store)], np.int64)
        self.lengths = np.diff(self._edges)
        self._arrays: dict[str, ZarrArray] = {}
        self._faults: list[str] = []
        for key in sorted(store.below("data"), key=natural):
            try:
                if array := open_array(store, key):
                    self._arrays[key.removeprefix("data/")] = array
            except UnsupportedArray as error:
                self.notes += (str(error),)
            except DatasetError as error:
                self._faults.append(str(error))
        self.notes += tuple(self._faults)
        if not self._arrays:
            raise DatasetError(
                self.notes[0] if self.notes else f"{path} has no arrays under data/; {RESTORE}"
            )
        roles = {name: role_of(name, array.dtype, array.shape[1:]) for name, array in self._arrays.items()}
        self.cameras, self.depth_cameras, self.columns = names_by_role(roles)
        whole = [name for name in ("action", "actions") if name in self.columns]
        parts = [name for name in self.columns if name.startswith("action/")]
        self.action_columns = tuple(whole[:1] or parts)
        robot = {n: self._arrays[n].shape[1:] for n in self.columns if n.startswith(("robot", "obs/"))}
        usual = [name for name in ("state", "agent_pos", "obs") if name in self.columns]
        self.state_columns = tuple(usual[:1]) or state_of(robot)
        if absent := next(self._absent_chunks(), None):
            self.notes += (f"chunks such as {absent} are absent, and read as blank; is the download whole?",)

    def _absent_chunks(self) -> Iterator[str]:
        """The keys of missing chunks. Few rows are tried, since a store can have a file for each frame."""
        for name in (*self.cameras, *self.action_columns, *self.state_columns):
            array = self._arrays[name]
            rows = min(array.shape[0], int(self._edges[-1]))
            for row in np.linspace(0, rows - 1, min(rows, _PROBED_ROWS), dtype=int).tolist():
                yield from array.absent_files(row, row + 1)

    def _read_ends(self, store: ZarrStore) -> NDArray[Any]:
        if ENDS not in store.below("meta") or not (array := open_array(store, ENDS)):
            raise DatasetError(
                f"{self.path} has no {ENDS}, so it is no replay buffer; give the folder that has it"
            )
        self.version = f"v{array.version}"
        if key := next(array.absent_files(0, array.shape[0]), None):
            raise DatasetError(f"{self.path}/{key} is missing; {RESTORE}")
        ends = array.rows(np.arange(array.shape[0]))
        if ends.ndim != 1 or not ends.size or not (np.diff(ends.astype(float), prepend=0) >= 0).all():
            raise DatasetError(f"{array} must list rising row numbers, one for each episode; {RESTORE}")
        return ends

    def _episode(self, index: int) -> Episode:
        return ZarrEpisode(self, index)

    def problems(self) -> Iterator[str]:
        yield from self._faults
        for array in self._arrays.values():
            if array.shape[0] != self._edges[-1]:
                yield f"{array} has {array.shape[0]} rows, but {ENDS} ends at {self._edges[-1]}; {RESTORE}"


class ZarrEpisode(Episode):
    dataset: ZarrDataset

    @property
    def task(self) -> str:
        return ""

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        return self._seconds_in("timestamp")

    def fingerprint(self, camera: str) -> str | None:
        try:
            return self.dataset._arrays[camera].fingerprint(*self._span)
        except OSError:
            return None

    def problems(self) -> Iterator[str]:
        """zarr leaves out a chunk that is all filler, so only one that can hardly be that is named."""
        dataset = self.dataset
        for name in (*dataset.cameras, *dataset.action_columns, *dataset.state_columns):
            if absent := list(dataset._arrays[name].absent_files(*self._span)):
                others = f" with {len(absent) - 1} more chunks" if absent[1:] else ""
                yield (
                    f"{dataset.path}/{absent[0]} is missing{others}, so {name} of episode {self.index} reads "
                    f"as blank there; unless it was, {RESTORE}"
                )

    def _column(self, name: str) -> NDArray[Any]:
        return self._rows(name, np.arange(len(self)))

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        where = f"{self.dataset._arrays[camera]} of episode {self.index}"
        frames = read_rgb(lambda rows: self._rows(camera, rows), steps, len(self), where)
        return fit_frames(frames, size, crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        return to_metres(self._rows(camera, steps))

    def _frame_size(self, camera: str) -> Size:
        _, height, width, _ = self._frames(camera, np.empty(0, np.int64), None, None).shape
        return height, width

    @property
    def _span(self) -> tuple[int, int]:
        start, stop = self.dataset._edges[self.index : self.index + 2].tolist()
        return start, stop

    def _rows(self, name: str, steps: NDArray[np.int64]) -> NDArray[Any]:
        array, (start, stop) = self.dataset._arrays[name], self._span
        if stop > array.shape[0]:
            raise DatasetError(
                f"{array} has {array.shape[0]} rows, but episode {self.index} ends at {stop}; {RESTORE}"
            )
        return array.rows(start + steps)
