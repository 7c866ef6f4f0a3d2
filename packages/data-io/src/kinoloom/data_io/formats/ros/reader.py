"""A folder of bags as a dataset."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from ...episode import Crop, Dataset, Episode, Size
from ...errors import DatasetError
from ...meaning import Stated, unstated
from ...storage.indexes import cached_index
from ...storage.lru import LruCache
from ..common.depth import in_metres
from ..common.folders import splits_by_folder
from .cameras import Footage
from .contents import VERSION, as_arrays, contents_of, from_arrays, storage_of
from .finding import find_bags
from .listing import listing_of, name_of, source_table
from .pictures import UNITS_M, UNORDERED, VIDEO_CODECS, Picture, frames_of, stacked
from .steps import Steps, steps_of
from .topics import unpacked

_FETCHED = 16
"""How many messages are held at a time, before they are made smaller."""


@dataclass(frozen=True)
class _Loaded:
    steps: Steps
    nbytes: int


_STEPS = LruCache[_Loaded](512 << 20)


class BagDataset(Dataset):
    format = "ros2"
    needs_files = True

    def __init__(self, path: Path, stated: Stated) -> None:
        self.path, self._definitions = path, stated.get("definitions", {})
        self._unlisted: list[str] = []
        unread: list[Path] = []
        self._bags = find_bags(path, self._unlisted, unread)
        self._listing = listing = listing_of(path, self._bags, stated)
        plan = listing.plan
        self._plan_key = xxh3_64_hexdigest(json.dumps([vars(plan), self._definitions]).encode())
        suffixes = {file.suffix.lower() for bag in self._bags for file in bag.files}
        self.version = " + ".join(n for s, n in ((".mcap", "mcap"), (".db3", "sqlite3")) if s in suffixes)
        self.lengths, self.fps = np.array(listing.lengths, np.int64), plan.fps
        self.cameras, self.depth_cameras = tuple(plan.cameras), tuple(plan.depth_cameras)
        self.columns = tuple(listing.columns)
        self.labels = {name: labels for name, labels in listing.labels.items() if name in self.columns}
        self.has_fixed_tasks = not plan.task_topic
        self.splits = splits_by_folder(path, [bag.path for bag in self._bags])
        self.source_table = tuple(source_table(listing))
        self.notes = (*listing.notes, *self._unlisted)
        self.notes += tuple(f"{file} is not read, as it is no .mcap or .db3 of ROS 2" for file in unread)
        state, action = listing.roles["state"], listing.roles["action"]
        self.state_columns = tuple(state.proposed if state.is_certain else ())
        self.action_columns = tuple(action.proposed if action.is_certain else ())
        self.state_candidates = tuple(() if state.is_certain else state.proposed)
        self.action_candidates = tuple(() if action.is_certain else action.proposed)
        for name, encoding in listing.encodings.items():
            if name in self.depth_cameras:
                self.know("depth", unit := UNITS_M.get(encoding), name, "file" if unit else "unknown")
            elif encoding in UNORDERED:
                self.know("channels", None, name, "unknown")
            else:
                self.know("channels", "rgb", name)

    def _episode(self, index: int) -> Episode:
        return BagEpisode(self, index)

    def problems(self) -> Iterator[str]:
        return iter(self._unlisted)


class BagEpisode(Episode):
    dataset: BagDataset

    def __init__(self, dataset: BagDataset, index: int) -> None:
        super().__init__(dataset, index)
        self._bag, self._listing = dataset._bags[index], dataset._listing

    @property
    def name(self) -> str:
        return name_of(self._bag, self.dataset.path)

    @property
    def task(self) -> str:
        return self.task_at(0)

    def task_at(self, step: int) -> str:
        tasks = self._held.tasks
        return tasks[bisect_right(tasks, step % len(self), key=lambda each: each[0]) - 1][1]

    @property
    def timestamps_s(self) -> NDArray[np.float64]:
        return self._held.times_s.copy()

    @property
    def columns(self) -> list[str]:
        lacks, needed = self._listing.lacks[self.index], self._listing.plan.needed
        return [name for name in self.dataset.columns if name in needed or name not in lacks]

    def fingerprint(self, camera: str) -> str:
        return f"{self._key}:{camera}"

    def problems(self) -> Iterator[str]:
        return filter(None, [self._listing.faults[self.index]])

    def _possible_task_changes(self) -> list[int]:
        return [step for step, _ in self._held.tasks[1:]]

    def _column(self, name: str) -> NDArray[Any]:
        return self._having(name).columns[name].copy()

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        footage = self._having(camera).cameras[camera]
        if footage.encoding in UNORDERED and self.dataset.fact("channels", camera).origin != "user":
            cause = f"{camera} is {footage.encoding.upper()}, which does not say the order of its colours"
            raise unstated(self.dataset.path, cause, "channels", {camera: "bgr"})
        wanted, order = np.unique(footage.numbers[steps if len(steps) else [0]], return_inverse=True)
        with self._reading(camera):
            parts = [
                self._colours(camera, wanted[start : start + _FETCHED], size, crop)
                for start in range(0, len(wanted), _FETCHED)
            ]
            frames = (
                stacked([frame for part in parts for frame in part], None, None) if parts[1:] else parts[0]
            )
        return frames if np.array_equal(order, range(len(steps))) else frames[order[: len(steps)]]

    def _colours(
        self, camera: str, wanted: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        footage = self._held.cameras[camera]
        if footage.encoding not in VIDEO_CODECS:
            return frames_of(self._pictures(footage, wanted), size, crop)
        from .video import decode

        edges = np.array([*footage.keyframes, len(footage.places)])

        def packets(group: int) -> Iterator[bytes]:
            first, stop = edges[group : group + 2]
            settings = bytes.fromhex([text for start, text in footage.settings if start <= first][-1])
            for start in range(first, stop, _FETCHED):
                for picture in self._pictures(footage, np.arange(start, min(start + _FETCHED, stop))):
                    yield settings + picture.data.tobytes()
                    settings = b""

        pictures = decode(self.fingerprint(camera), footage.encoding, wanted.tolist(), edges, packets)
        return stacked(pictures, size, crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        footage, unit_m = self._having(camera).cameras[camera], self.dataset.depth_unit_m(camera)
        if self.dataset.fact("depth", camera).origin != "user":
            unit_m = UNITS_M.get(footage.encoding, unit_m)  # This bag's may not be the usual one.
        with self._reading(camera):
            pictures = self._pictures(footage, footage.numbers[steps if len(steps) else [0]])
            maps = np.stack([picture.depth() for picture in pictures])
        return in_metres(maps, unit_m, f"{camera} of {self._bag.path}")[: len(steps)]

    def _pictures(self, footage: Footage, numbers: NDArray[np.int64]) -> list[Picture]:
        folder, pictures = self._bag.path if self._bag.is_folder else self._bag.path.parent, []
        for number, places in groupby(footage.places[numbers].tolist(), lambda place: place[0]):
            file = folder / self._held.files[number]
            messages = storage_of(file).fetch(file, [place[1:] for place in places])
            pictures += [Picture.of(unpacked(message), footage.types) for message in messages]
        return pictures

    @contextmanager
    def _reading(self, camera: str) -> Iterator[None]:
        try:
            yield
        except DatasetError:
            raise
        except (ValueError, OSError) as error:
            raise DatasetError(
                f"{self._bag.path}: {camera} cannot be read ({error}); leave the bag out"
            ) from error

    def _having(self, name: str) -> Steps:
        if lack := self._held.lacks.get(name):
            raise DatasetError(f"{self._bag.path} {lack}; leave the bag out, or choose `topics` and `joints`")
        return self._held

    @cached_property
    def _key(self) -> str:
        return ":".join([self.dataset._plan_key, *self._bag.fingerprints()])

    @cached_property
    def _held(self) -> Steps:
        if fault := self._listing.faults[self.index]:
            raise DatasetError(fault)
        steps = _STEPS.get(self._key, self._load).steps
        if len(steps.times_s) != len(self):
            raise DatasetError(f"{self._bag.path} has changed since it was opened; run the command again")
        return steps

    def _load(self) -> _Loaded:
        def build() -> Any:
            found = contents_of(self._bag, self.dataset._definitions)
            return as_arrays(steps_of(found, self._listing.plan, self._bag.path))

        kind = f"ros-steps-{VERSION}-{self.dataset._plan_key}"
        table = from_arrays(arrays := cached_index(kind, self._bag.path, [self._key], build))
        cameras = {name: Footage(**each) for name, each in table["cameras"].items()}
        return _Loaded(Steps(**table | {"cameras": cameras}), sum(each.nbytes for each in arrays.values()))
