"""Cuts the arrays of a replay buffer, which join all episodes, at `meta/episode_ends`."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...episode import Episode
from ...errors import DatasetError
from ...meaning import Stated
from ...storage.fingerprints import fingerprint_or_absent
from ...storage.reading import RESTORE
from ..common.arrays import names_by_role, natural, role_of
from ..common.depth import UNITS_M, Kind, kind_of_depth, stated_depths
from ..common.state import choose_state
from .array import UnsupportedArray, ZarrArray, open_array
from .episode import ReplayBuffer, ZarrEpisode
from .stores import ENDS, FolderStore, ZarrStore, ZipStore
from .videos import find_cameras

_PROBED_ROWS = 32
_PROBED_EPISODES = 5
_UMI_POSE = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_SLOWEST_HZ, _FASTEST_HZ = 0.5, 2000
"""Timestamps that give a rate outside these are not seconds."""


class ZarrDataset(ReplayBuffer):
    format = "zarr"
    needs_files = has_fixed_tasks = True

    def __init__(self, path: Path, stated: Stated) -> None:
        self.path = path
        store = ZipStore(path) if path.is_file() else FolderStore(path)
        self._edges = np.array([0, *self._read_ends(store)], np.int64)
        self.lengths = np.diff(self._edges)
        self._arrays = {}
        self._faults: list[str] = []
        self._open_arrays(store)
        roles: dict[str, str] = {n: role_of(n, a.dtype, a.shape[1:]) for n, a in self._arrays.items()}
        self._find_depths(roles, stated)
        is_recorded = "timestamp" in roles or path.name.startswith("replay_buffer")
        videos, notes = find_cameras(path.parent / "videos", len(self)) if is_recorded else ({}, [])
        self._videos = {camera: name for camera, name in videos.items() if camera not in roles}
        """The name of each filmed camera's file within the folder of an episode."""
        self.notes += tuple(notes)
        roles |= dict.fromkeys(self._videos, "camera")
        self.cameras, self.depth_cameras, self.columns = names_by_role(roles)
        self._choose_columns()
        self.fps = self._rate()
        first = ({"fps": None} if self.fps else {}) | dict.fromkeys(self._joined, ())
        self.first_reading = {**self.first_reading, **first}
        if absent := next(self._absent_chunks(), None):
            self.notes += (f"chunks such as {absent} are absent; is the download whole?",)

    def _open_arrays(self, store: ZarrStore) -> None:
        for key in sorted(store.below("data"), key=natural):
            try:
                array = open_array(store, key)
            except UnsupportedArray as error:
                self.notes += (str(error),)
            except DatasetError as error:
                self._faults.append(str(error))
            else:
                if array:
                    self._arrays[key.removeprefix("data/")] = array
        self.notes += tuple(self._faults)
        if not self._arrays:
            raise DatasetError(
                self.notes[0] if self.notes else f"{self.path} has no arrays under data/; {RESTORE}"
            )
        longest = min(max(array.shape[0] for array in self._arrays.values()), self._edges[-1])
        for name, array in list(self._arrays.items()):
            is_column = role_of(name, array.dtype, array.shape[1:]) == "column"
            if (
                is_column
                and 2 * array.shape[0] < longest
                and not name.startswith(("action", "state", "robot"))
            ):
                self.notes += (f"{self._arrays.pop(name)} is not read, as it has no row for each step",)
        if others := sorted({*store.below("meta"), *store.top_level()} - {ENDS, "meta", "data"}):
            self.notes += (f"what lies outside data/ is not read: {', '.join(others)}",)

    def _find_depths(self, roles: dict[str, str], stated: Stated) -> None:
        """Give each depth map its unit. A renderer's buffer stays a column."""
        maps = [name for name, role in roles.items() if role == "depth"]
        for name in maps:
            if (kind := self._kind_of_depth(self._arrays[name])) == "buffer":
                roles[name] = "column"
                self.notes += (f"{name} is a renderer's buffer and not a distance, so it is a column",)
            elif kind in UNITS_M:
                self.know("depth", UNITS_M[kind], name, "unknown")
        roles |= {name: "depth" for name in stated_depths(stated, maps) if name in roles}

    def _kind_of_depth(self, array: ZarrArray) -> Kind:
        for row in self._spread(array, _PROBED_EPISODES):
            with suppress(DatasetError):
                if (maps := array.rows(np.array([row]))).any():
                    return kind_of_depth(maps)
        return kind_of_depth(np.empty(0, array.dtype))

    def _choose_columns(self) -> None:
        robots = ([f"robot{number}_{part}" for part in _UMI_POSE] for number in itertools.count())
        arms = itertools.takewhile(lambda names: names[0] in self.columns, robots)
        poses = [name for names in arms for name in names if name in self.columns]
        whole = [name for name in ("action", "actions") if name in self.columns]
        parts = [name for name in self.columns if name.startswith(("action/", "actions/"))]
        # UMI records no commands. A buffer whose own actions are damaged must not get these instead.
        is_umi = f"robot0_{_UMI_POSE[1]}" in poses and not any("/data/action" in f for f in self._faults)
        self._joined = {"action": poses} if is_umi and not whole and not parts else {}
        """The columns that are others side by side."""
        self.columns += tuple(self._joined)
        self.action_columns = tuple(whole[:1] or parts or self._joined)
        usual = [[name] for name in ("state", "agent_pos", "obs")]
        observed = {
            name: self._arrays[name].shape[1:]
            for name in self.columns
            if name.startswith(("robot", "obs/")) or [name] in usual
        }
        choose_state(self, observed, *([poses] if self._joined else []), *usual)

    def _rate(self) -> float | None:
        """The usual rate of the timestamps in a few episodes, where they are seconds."""
        if "timestamp" not in self.columns or self._arrays["timestamp"].dtype.kind != "f":
            return None
        periods = [np.empty(0)]
        for index in np.unique(np.linspace(0, len(self) - 1, _PROBED_EPISODES, dtype=int)).tolist():
            with suppress(DatasetError):
                periods.append(np.diff(self[index].column("timestamp").reshape(-1)))
        joined = np.concatenate(periods)
        if not joined.size or not 1 / _FASTEST_HZ <= (period := np.median(joined)) <= 1 / _SLOWEST_HZ:
            return None
        return float(f"{1 / joined[np.abs(joined - period) < period / 2].mean():.4g}")

    def _spread(self, array: ZarrArray, count: int) -> list[int]:
        rows = min(array.shape[0], int(self._edges[-1]))
        return [int(row) for row in np.linspace(0, rows - 1, min(rows, count))]

    def _absent_chunks(self) -> Iterator[str]:
        """The keys of missing chunks. Few rows are tried, since a store can have a file for each frame."""
        for name in (*self.cameras, *self.action_columns, *self.state_columns):
            if array := self._arrays.get(name):
                for row in self._spread(array, _PROBED_ROWS):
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

    def fingerprints(self) -> Iterator[str]:
        files = itertools.product(range(len(self)), self._videos.values())
        videos = (fingerprint_or_absent(f"{self.path.parent}/videos/{index}/{name}") for index, name in files)
        return itertools.chain(super().fingerprints() or (), videos)

    def problems(self) -> Iterator[str]:
        yield from self._faults
        for array in self._arrays.values():
            if array.shape[0] != self._edges[-1]:
                yield f"{array} has {array.shape[0]} rows, but {ENDS} ends at {self._edges[-1]}; {RESTORE}"
