"""One group of an HDF5 file, as an episode."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Dataset, Episode, Size
from ...errors import DatasetError
from ...meaning import FIRST_RELEASE, unstated
from ...media.pictures import decode_frames, fit_frames
from ...media.timeline import period_in_seconds
from ...storage import as_path
from ...storage.reading import RESTORE
from ..common.arrays import read_rgb
from ..common.depth import UNITS_M, in_metres
from ..common.files import part_fingerprint
from .contents import Contents
from .files import ContiguousArray, OpenFiles, contiguous_array, opened, rows_of, unwritten_row
from .probing import Array
from .simulators import ROBOTWIN_JOINTS, robotwin_instruction

_CONTIGUOUS: dict[str, ContiguousArray] = {}
"""Where arrays lie, by the fingerprint of the file and the name of the array."""
_MAX_CONTIGUOUS = 100_000


class IndexedFiles(Dataset):
    """What an `Hdf5Episode` needs of its dataset."""

    _root: Path
    _allow_outside: bool
    _files: dict[str, Contents]
    _places: list[tuple[str, str, int, str]]
    _pieces: dict[int, tuple[int, int]]
    _arrays: dict[str, Array]
    _is_mixed: bool

    def _open(self, path: str, what: str) -> AbstractContextManager[tuple[OpenFiles, Any]]:
        return opened(path, what, self._root, allow_outside=self._allow_outside)


class Hdf5Episode(Episode):
    """Where its file stores pictures otherwise than the dataset's facts say, they are made to fit those."""

    dataset: IndexedFiles

    def __init__(self, dataset: IndexedFiles, index: int) -> None:
        super().__init__(dataset, index)
        self._path, self._group, _, self._task = dataset._places[index]
        self._contents = dataset._files[self._path]
        self._piece = dataset._pieces.get(index)

    @property
    def name(self) -> str:
        demo = self._group.strip("/") if self.dataset.version == "own" else self._group.rpartition("/")[2]
        demo += f"[{self._piece[0]}:{self._piece[0] + len(self)}]" if self._piece else ""
        if demo and len(self.dataset._files) == 1:
            return demo
        return str(as_path(self._path).relative_to(self.dataset._root).with_suffix("") / demo)

    @property
    def task(self) -> str:
        return (
            robotwin_instruction(as_path(self._path)) if self._contents.layout == "robotwin" else self._task
        )

    @property
    def fps(self) -> float | None:
        return self.dataset.fps or self._contents.fps

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        """HDF5 has no convention for these, so they are taken only where they plainly count seconds."""
        for name in self.dataset.columns:
            if name.rpartition("/")[2] in ("timestamp", "timestamps"):
                times = self._seconds_in(name)
                if times is not None and len(times) == len(self) and period_in_seconds(times):
                    return times
        return None

    def column(self, name: str) -> NDArray[Any]:
        """Also one that is not among `columns`, since only some of the episodes have it."""
        is_extra = name in self.dataset._arrays and self.dataset._arrays[name].role == "column"
        return self._column(name) if is_extra else super().column(name)

    def fingerprint(self, camera: str) -> str | None:
        is_encoded = camera in self.dataset._arrays and self._is_encoded(camera)
        part = f"{camera} {self._contents.channels(camera)}" if is_encoded else camera
        return self._key(f"{part} {self._piece[0]} {len(self)}" if self._piece else part)

    def problems(self) -> Iterator[str]:
        dataset = self.dataset
        try:
            with self._open("the group") as (open_files, file):
                for name in (*dataset.cameras, *dataset.depth_cameras, *dataset.columns) if len(self) else ():
                    try:
                        self._array(open_files, file, name)
                    except DatasetError as error:
                        yield str(error)
                group = open_files.get(file, self._group)
                stated = len(self) if group is None else group.attrs.get("num_samples", len(self))
                if not self._piece and not np.array_equal(stated, len(self)):
                    yield f"{self._where('num_samples')} is {stated} for {len(self)} steps; correct it"
        except DatasetError as error:
            yield str(error)

    def _column(self, name: str) -> NDArray[Any]:
        if name in self.dataset.action_columns and self._differs("observation", self._contents.observation):
            cause = f"{self._path} observes {self._contents.observation} each action, unlike most files here"
            raise unstated(self.dataset.path, cause, "observation")
        values = self._rows(name, np.arange(len(self)))
        if values.dtype.kind not in "biuf":
            raise DatasetError(f"{self._where(name)} holds no numbers; {RESTORE}")
        return values

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        where, turns = self._where(camera), self._differs("way_up", self._contents.way_up, camera)
        if not self._is_encoded(camera):
            is_first = self.dataset.fact("release").value == FIRST_RELEASE
            frames = read_rgb(
                lambda rows: self._rows(camera, rows), steps, len(self), where, any_colours=is_first
            )
            frames = fit_frames(frames[:, ::-1] if turns else frames, size, crop)
        elif turns:
            frames = fit_frames(
                decode_frames(self._files(camera, steps), None, None, where)[:, ::-1], size, crop
            )
        else:
            frames = decode_frames(self._files(camera, steps), size, crop, where)
        swaps = self._differs("channels", self._contents.channels(camera), camera)
        frames = frames if steps.size else frames[:0]
        return np.ascontiguousarray(frames[..., ::-1]) if swaps else frames

    def _frame_size(self, camera: str) -> Size:
        _, height, width, _ = self._frames(camera, np.empty(0, np.int64), None, None).shape
        return height, width

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        unit_m, where = self.dataset.depth_unit_m(camera), self._where(camera)
        if self.dataset.fact("depth", camera).origin != "user":
            if (kind := self._contents.depths.get(camera)) and kind not in UNITS_M:
                raise unstated(self.dataset.path, f"{self._path} has {camera} in another unit", "depth")
            unit_m = UNITS_M[kind] if kind else unit_m
        if not self._is_encoded(camera):
            maps = self._rows(camera, steps)
        else:
            try:
                maps = fastdecode.decode_images(self._files(camera, steps), threads=1)[: len(steps)]
            except fastdecode.DecodeError as error:
                raise DatasetError(f"{where}: {error}") from error
            if maps.dtype != np.uint16:
                raise DatasetError(f"{where} has 8 bits, where others have 16; export it again")
        turns = self._differs("way_up", self._contents.way_up, camera)
        return in_metres(maps[:, ::-1] if turns else maps, unit_m, where)

    def _differs(self, key: str, own: str, camera: str = "") -> bool:
        """Whether this file is unlike most in a fact that nobody has stated for all of them."""
        if not self.dataset._is_mixed or not self._contents.layout:
            return False
        fact = self.dataset.fact(key, camera)
        return fact.origin in ("file", "unknown") and bool(fact.value != own)

    def _key(self, part: str) -> str | None:
        return None if self._contents.linked else part_fingerprint(self._path, f"{self._group}/{part}")

    def _is_encoded(self, name: str) -> bool:
        return not (self._contents.arrays.get(name) or self.dataset._arrays[name]).dtype

    def _files(self, name: str, steps: NDArray[np.int64]) -> list[bytes]:
        """The encoded picture of each step, or with no steps the first, which tells their size."""
        return [bytes(row) for row in self._rows(name, steps if steps.size else np.array([0]))]

    def _rows(self, name: str, steps: NDArray[np.int64]) -> NDArray[Any]:
        dataset = self.dataset
        if not len(self):
            if self._is_encoded(name):
                raise DatasetError(f"{self._where(name)} has no pictures, as the episode has no steps")
            return np.empty((0, *dataset._arrays[name].shape), dataset._arrays[name].dtype)
        if self._piece:
            steps = steps + self._piece[0]
        elif self._stored(name) != name:
            steps = steps + 1
        key = self._key(name)
        if key and (contiguous := _CONTIGUOUS.get(key)) and self._fits(contiguous.shape[0]):
            return contiguous.rows(steps)
        with self._open(name) as (open_files, file):
            array = self._array(open_files, file, name)
            if key and (contiguous := contiguous_array(array, self._path)):
                if len(_CONTIGUOUS) >= _MAX_CONTIGUOUS:
                    _CONTIGUOUS.clear()
                _CONTIGUOUS[key] = contiguous
            values = rows_of(array, steps)
            is_dense = name not in dataset.columns or name in (
                *dataset.action_columns,
                *dataset.state_columns,
            )
            if is_dense and (row := unwritten_row(array, steps, values)) is not None:
                raise DatasetError(f"{self._where(name)} was never written at step {row}; {RESTORE}")
            return values

    def _array(self, open_files: OpenFiles, file: Any, name: str) -> Any:
        array = open_files.get(file, f"{self._group}/{self._stored(name)}")
        if not isinstance(array, h5py.Dataset) or not array.shape:
            raise DatasetError(f"{self._where(name)} is missing; {RESTORE}")
        if not self._fits(len(array)):
            raise DatasetError(f"{self._where(name)} has {len(array)} rows for {len(self)} steps; {RESTORE}")
        return array

    def _stored(self, name: str) -> str:
        """RoboTwin stores no action. Its policies learn the joints' next row."""
        return ROBOTWIN_JOINTS if name == "action" and self._contents.layout == "robotwin" else name

    def _fits(self, rows: int) -> bool:
        return 0 <= rows - (self._piece[1] if self._piece else len(self)) <= self._contents.spare_rows

    def _open(self, what: str) -> AbstractContextManager[tuple[OpenFiles, Any]]:
        if fault := self._contents.fault or self._contents.faults.get(self._group):
            raise DatasetError(fault)
        return self.dataset._open(self._path, self._where(what))

    def _where(self, what: str) -> str:
        return f"{self._path}: {what} of episode {self.index} ({self.name})"
