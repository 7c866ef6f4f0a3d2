"""Joins the episodes of one or many HDF5 files into a dataset."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.terminal import progress

from ...episode import Crop, Dataset, Episode, Size
from ...errors import DatasetError
from ...media.pictures import decode_frames, fit_frames
from ...storage import as_path
from ...storage.fingerprints import fingerprint_or_absent
from ...storage.indexes import Arrays, cached_index
from ...storage.reading import RESTORE
from ..common.arrays import names_by_role, natural, read_rgb, state_of, to_metres
from ..common.files import part_fingerprint
from .contents import ENCODED, Contents, contents_of
from .files import ContiguousArray, OpenFiles, contiguous_array, opened, rows_of

_STATES = (
    ["observations/qpos"],
    ["obs/ee_states", "obs/gripper_states"],
    [f"obs/robot{arm}_{part}" for arm in (0, 1) for part in ("eef_pos", "eef_quat", "gripper_qpos")],
    [f"obs/robot0_{part}" for part in ("eef_pos", "eef_quat", "gripper_qpos")],
    ["obs/state"],
)
_SILENT_FILES = 200

_CONTIGUOUS: dict[str, ContiguousArray] = {}
"""Where arrays lie, by the fingerprint of the file and the name of the array."""
_MAX_CONTIGUOUS = 100_000


class Hdf5Dataset(Dataset):
    format = "hdf5"
    needs_files = has_fixed_tasks = True

    def __init__(self, path: Path, files: Sequence[Path], allow_outside: bool = False) -> None:
        self.path, self._allow_outside = path, allow_outside
        self._root = path if path.is_dir() else path.parent
        contents = self._index([str(file) for file in files])
        self._files = {file: found for file, found in contents.items() if found.layout or found.fault}
        sound = {file: found for file, found in contents.items() if found.layout}
        if not sound:
            raise DatasetError(
                next((found.fault for found in self._files.values()), None)
                or f"{path} holds no episodes; expected HDF5 groups data/demo_<n>, as robomimic and LIBERO "
                'write them, or "observations", as ALOHA does'
            )
        self._require_alike(sound)
        self.reads_outside = any(found.linked for found in sound.values())
        self._places = [(file, *episode) for file, found in self._files.items() for episode in found.episodes]
        self.lengths = np.array([place[2] for place in self._places], np.int64)
        first = next(iter(sound.values()))
        self.version, self.robot = first.layout, first.robot
        self.fps = first.fps if len({found.fps for found in sound.values()}) == 1 else None
        self._find_splits()
        self._assign_roles(list(sound.values()))

        unread = sorted({name for found in sound.values() for name in found.unread} - set(self._roles))
        self.notes += tuple(f"{name} is not read, as it has no numbers for each step" for name in unread)
        self.notes += tuple(f"{file} holds no episodes" for file in contents if file not in self._files)
        if first.fps_is_assumed:
            self.notes += (f"no rate is stored, so the usual {first.fps:g} Hz is assumed",)
        if first.upside_down:
            self.notes += ("pictures are stored upside down, and are turned upright",)
        if lost := len(self._files) - len(sound):
            self.notes += (f"{lost} files cannot be read, and count as one episode of one frame each",)

    def _index(self, files: list[str]) -> dict[str, Contents]:
        def build() -> Arrays:
            found = []
            with progress(f"Indexing {self.path}", len(files), show=len(files) > _SILENT_FILES) as advance:
                for file in files:
                    found.append(asdict(self._look_into(file)))
                    advance(len(found), "")
            return {"surveys": np.frombuffer(json.dumps(found).encode(), np.uint8)}

        fingerprints = [str(self._allow_outside), *map(fingerprint_or_absent, files)]
        kept = json.loads(cached_index("hdf5-1", self.path, fingerprints, build)["surveys"].tobytes())
        # A fault may lie outside the file, as a lock or a missing link does, and be gone by now.
        return {
            f: self._look_into(f) if one["fault"] else Contents(**one)
            for f, one in zip(files, kept, strict=True)
        }

    def _look_into(self, path: str) -> Contents:
        try:
            with self._open(path, path) as (open_files, file):
                return contents_of(open_files, file)
        except DatasetError as error:
            return Contents(fault=str(error), episodes=[("/", 1, "")])

    def _open(self, path: str, what: str) -> AbstractContextManager[tuple[OpenFiles, Any]]:
        return opened(path, what, self._root, allow_outside=self._allow_outside)

    def _require_alike(self, contents: dict[str, Contents]) -> None:
        """Refuse unlike files: robomimic keeps the same demos side by side, with and without pictures."""
        (first, model), *others = contents.items()
        for file, found in others:
            if found.layout != model.layout or (
                found.layout == "robomimic" and {*found.arrays} != {*model.arrays}
            ):
                raise DatasetError(
                    f"{first} and {file} hold different arrays, so they are not one dataset; give one of them"
                )

    def _find_splits(self) -> None:
        numbers = {place[:2]: index for index, place in enumerate(self._places)}
        splits: dict[str, set[int]] = {}
        for file, found in self._files.items():
            for split, groups in found.splits.items():
                listed = (numbers[file, group] for group in groups if (file, group) in numbers)
                splits.setdefault(split, set()).update(listed)
        self.splits = {split: np.array(sorted(indices), np.int64) for split, indices in splits.items()}

    def _assign_roles(self, contents: list[Contents]) -> None:
        counts = Counter(name for found in contents for name in found.arrays)
        arrays = {name: entry for found in contents for name, entry in found.arrays.items()}
        self._roles: dict[str, str] = {}
        for name in sorted(arrays, key=natural):
            role = arrays[name][0]
            if 2 * counts[name] < len(contents):
                self.notes += (f"{name} is not read, as only {counts[name]} of the files have it",)
            elif role == "column" or not name.startswith("next_obs/"):  # The same pictures, a step later.
                # LIBERO's depth is the renderer's buffer, not a distance.
                self._roles[name] = "column" if role == "depth" and self.version == "libero" else role
        self.cameras, self.depth_cameras, self.columns = names_by_role(self._roles)
        whole = [name for name in ("actions", "action") if name in self.columns]
        parts = [name for name in self.columns if name.startswith(("action/", "actions/"))]
        self.action_columns = tuple(whole[:1] or parts)
        self.action_columns += ("base_action",) if "base_action" in self.columns else ()
        observed = {n: arrays[n][1] for n in self.columns if n.startswith(("obs/", "observations/"))}
        self.state_columns = state_of(observed, *_STATES)

    def _episode(self, index: int) -> Episode:
        return Hdf5Episode(self, index)

    def rates(self) -> NDArray[np.float64]:
        return np.array([self._files[place[0]].fps or self.fps or np.nan for place in self._places])

    def problems(self) -> Iterator[str]:
        for found in self._files.values():
            yield from found.problems


class Hdf5Episode(Episode):
    dataset: Hdf5Dataset

    def __init__(self, dataset: Hdf5Dataset, index: int) -> None:
        super().__init__(dataset, index)
        self._path, self._group, _, self._task = dataset._places[index]
        self._contents = dataset._files[self._path]

    @property
    def name(self) -> str:
        file, demo = as_path(self._path), self._group.rpartition("/")[2]
        if demo and len(self.dataset._files) == 1:
            return demo
        return str(file.relative_to(self.dataset._root).with_suffix("") / demo)

    @property
    def task(self) -> str:
        return self._task

    @property
    def fps(self) -> float | None:
        return self._contents.fps or self.dataset.fps

    def fingerprint(self, camera: str) -> str | None:
        return None if self._contents.linked else part_fingerprint(self._path, f"{self._group}/{camera}")

    def problems(self) -> Iterator[str]:
        try:
            with self._open("the group") as (open_files, file):
                for name in self.dataset._roles:
                    try:
                        self._array(open_files, file, name)
                    except DatasetError as error:
                        yield str(error)
                group = open_files.get(file, self._group)
                stated = len(self) if group is None else group.attrs.get("num_samples", len(self))
                if not np.array_equal(stated, len(self)):
                    yield f"{self._where('num_samples')} is {stated} for {len(self)} steps; correct it"
        except DatasetError as error:
            yield str(error)

    def _column(self, name: str) -> NDArray[Any]:
        return self._rows(name, np.arange(len(self)))

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        where, upside_down = self._where(camera), self._contents.upside_down
        if self._contents.arrays.get(camera) != ENCODED:
            frames = read_rgb(lambda rows: self._rows(camera, rows), steps, len(self), where)
            return fit_frames(frames[:, ::-1] if upside_down else frames, size, crop)
        files = [bytes(row) for row in self._rows(camera, steps if steps.size else np.array([0]))]
        if upside_down:
            return fit_frames(decode_frames(files, None, None, where)[: len(steps), ::-1], size, crop)
        frames = decode_frames(files, size, crop, where)[: len(steps)]
        # ALOHA hands RGB to OpenCV's encoder, which takes it for BGR.
        return np.ascontiguousarray(frames[..., ::-1]) if self._contents.layout == "aloha" else frames

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        return to_metres(self._rows(camera, steps))

    def _rows(self, name: str, steps: NDArray[np.int64]) -> NDArray[Any]:
        key = self.fingerprint(name)
        if key and (contiguous := _CONTIGUOUS.get(key)) and contiguous.shape[0] == len(self):
            return contiguous.rows(steps)
        with self._open(name) as (open_files, file):
            array = self._array(open_files, file, name)
            if key and (contiguous := contiguous_array(array, self._path)):
                if len(_CONTIGUOUS) >= _MAX_CONTIGUOUS:
                    _CONTIGUOUS.clear()
                _CONTIGUOUS[key] = contiguous
            return rows_of(array, steps)

    def _array(self, open_files: OpenFiles, file: Any, name: str) -> Any:
        array = open_files.get(file, f"{self._group}/{name}")
        if not isinstance(array, h5py.Dataset) or not array.shape:
            raise DatasetError(f"{self._where(name)} is missing; {RESTORE}")
        if len(array) != len(self):
            raise DatasetError(f"{self._where(name)} has {len(array)} rows for {len(self)} steps; {RESTORE}")
        return array

    def _open(self, what: str) -> AbstractContextManager[tuple[OpenFiles, Any]]:
        if self._contents.fault:
            raise DatasetError(self._contents.fault)
        return self.dataset._open(self._path, self._where(what))

    def _where(self, what: str) -> str:
        return f"{self._path}: {what} of episode {self.index} ({self.name})"
