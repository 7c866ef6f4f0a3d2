"""Joins the episodes of one or many HDF5 files into a dataset."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.terminal import progress

from ...episode import Episode
from ...errors import DatasetError
from ...meaning import FIRST_RELEASE, Stated
from ...storage import as_path
from ...storage.fingerprints import fingerprint_or_absent
from ...storage.indexes import Arrays, cached_index
from ..common.folders import splits_by_folder
from .contents import Contents
from .episode import Hdf5Episode, IndexedFiles
from .joining import commonest, is_named_failed, require_one_dataset
from .layouts import contents_of
from .own import checked_layout
from .roles import assign_roles
from .simulators import add_maniskill_settings

_SILENT_FILES = 200
_NAMED_IN_A_NOTE = 5


class NoEpisodesError(DatasetError):
    """The files can be read, but are of no known layout."""


class Hdf5Dataset(IndexedFiles):
    """`unlisted` says which folders could not be looked through, and `unread` has the files passed over."""

    format = "hdf5"
    needs_files = has_fixed_tasks = True

    def __init__(
        self,
        path: Path,
        files: Sequence[Path],
        *,
        allow_outside: bool,
        stated: Stated,
        unlisted: Sequence[str],
        unread: Sequence[Path],
    ) -> None:
        self.path, self._allow_outside, self._unlisted = path, allow_outside, unlisted
        self._root = path if path.is_dir() else path.parent
        self._has_several_files = len(files) > 1
        self._own = checked_layout(stated["hdf5"]) if "hdf5" in stated else None
        contents = self._index([str(file) for file in files])
        self._files = {file: found for file, found in contents.items() if found.layout or found.fault}
        sound = {file: found for file, found in contents.items() if found.layout}
        if not sound:
            if self._files and 2 * len(self._files) > len(contents):
                raise DatasetError(next(iter(self._files.values())).fault)
            raise NoEpisodesError(
                f"{path} holds no episodes in a known layout; say where they lie with `hdf5` in an edit list"
                if self._own is None
                else f"{path} has no group like {self._own['episodes']!r}; correct hdf5.episodes"
            )
        for file, found in sound.items():
            if found.layout == "maniskill":
                add_maniskill_settings(as_path(file), found)
        if stated.get("release") != FIRST_RELEASE:
            require_one_dataset(sound)
        self.reads_outside = any(found.linked for found in sound.values())
        self._places = [(file, *episode) for file, found in self._files.items() for episode in found.episodes]
        self._pieces = self._find_pieces()
        if self._own and self._own.get("instruction") and not any(place[3] for place in self._places):
            raise DatasetError(
                f"{path} has no text called {self._own['instruction']!r}; correct hdf5.instruction"
            )
        self.lengths = np.array([place[2] for place in self._places], np.int64)
        self.version = commonest(found.layout for found in sound.values())
        usual = [found for found in sound.values() if found.layout == self.version]
        self._arrays = assign_roles(self, list(sound.values()), stated)
        self._find_facts(usual)
        ways = {(f.way_up, f.observation, *map(f.channels, self.cameras)) for f in sound.values()}
        self._is_mixed = len(ways) > 1
        self._keep_first_reading()
        self.splits = {}
        self._find_splits()
        self._find_failures()

        self._note([file for file in contents if file not in self._files], "holds no episodes")
        self._note(unread, "is not read, as its name does not end in .hdf5 or .h5")
        others = dict.fromkeys(name for found in sound.values() for name in found.others)
        self._note(list(others), "is not read, as it belongs to no episode")
        self.notes += tuple(unlisted)
        if lost := len(self._files) - len(sound):
            self.notes += (f"{lost} files cannot be read, and count as one episode of one frame each",)

    def _index(self, files: list[str]) -> dict[str, Contents]:
        def build() -> Arrays:
            found = []
            with progress(f"Indexing {self.path}", len(files), show=len(files) > _SILENT_FILES) as advance:
                for file in files:
                    found.append({key: value for key, value in vars(self._look_into(file)).items() if value})
                    advance(len(found), "")
            return {"surveys": np.frombuffer(json.dumps(found).encode(), np.uint8)}

        fingerprints = [str(self._allow_outside), ascii(self._own), *map(fingerprint_or_absent, files)]
        kept = json.loads(cached_index("hdf5-5", self.path, fingerprints, build)["surveys"].tobytes())
        # A fault may lie outside the file, as a lock or a missing link does, and be gone by now.
        return {
            f: self._look_into(f) if "fault" in one or "faults" in one else Contents(**one)
            for f, one in zip(files, kept, strict=True)
        }

    def _look_into(self, path: str) -> Contents:
        try:
            with self._open(path, path) as (open_files, file):
                return contents_of(open_files, file, path, self._own, compared=self._has_several_files)
        except DatasetError as error:
            return Contents(fault=str(error), episodes=[("/", 1, "")])

    def _find_pieces(self) -> dict[int, tuple[int, int]]:
        pieces, first = dict[int, tuple[int, int]](), 0
        for found in self._files.values():
            pieces.update(enumerate(found.pieces, first))
            first += len(found.episodes)
        return pieces

    def _find_facts(self, files: list[Contents]) -> None:
        self.robot = commonest(found.robot for found in files)
        rates = {found.fps for found in files if found.fps}
        if len(rates) == 1 and commonest(found.fps for found in files):
            is_assumed = all(found.fps_is_assumed for found in files)
            self.know("fps", rates.pop(), origin="catalogue" if is_assumed else "file")
            if is_assumed:
                self.notes += (f"no rate is stored, so the usual {self.fps:g} Hz is assumed",)
        if self.version == "libero":
            self.know("way_up", way_up := commonest(found.way_up for found in files))
            self.know("observation", commonest(found.observation for found in files))
            if way_up != "upright":
                self.notes += ("pictures are stored upside down, and are turned upright",)
        for camera in self.cameras:
            if commonest(found.channels(camera) for found in files) == "bgr":
                self.know("channels", "bgr", camera)

    def _keep_first_reading(self) -> None:
        """Release 0.2 took any file with "observations" for Mobile ALOHA's, and knew no `sim_args`."""
        encoded = [camera for camera in self.cameras if not self._arrays[camera].dtype]
        first: dict[str, Any] = {}
        if encoded and self.version in ("aloha", "robomind"):
            first["channels"] = dict.fromkeys(encoded, "bgr")
        if any(name.startswith("master/") for name in self.action_columns):
            first["action"] = ()
        if self.version == "robomind" and self.fact("fps").origin == "catalogue":
            first["fps"] = 50.0
        if any(found.fps_is_derived for found in self._files.values()):
            first["fps"] = None
        self.first_reading = {**self.first_reading, **first}

    def _find_splits(self) -> None:
        """A file's masks hold, or else its folder's name. One that has neither is trained on."""
        samples = {file.rpartition("/")[0]: file for file in self._files}  # One file of each folder.
        folders, by_folder = list(samples), splits_by_folder(self._root, list(map(as_path, samples.values())))
        sides = {folders[number]: side for side, numbers in by_folder.items() for number in numbers.tolist()}
        if not by_folder and not any(found.splits for found in self._files.values()):
            return
        names_sides = by_folder or any("train" in found.splits for found in self._files.values())
        splits: dict[str, set[int]] = defaultdict(set)
        first = 0
        for file, found in self._files.items():
            indices = {episode[0]: index for index, episode in enumerate(found.episodes, first)}
            own, first = range(first, first + len(found.episodes)), first + len(found.episodes)
            for split, groups in found.splits.items():
                splits[split].update(indices[group] for group in groups if group in indices)
            if names_sides and "train" not in found.splits:
                splits[sides.get(file.rpartition("/")[0], "train")].update(own)
        self.splits = {split: np.array(sorted(indices), np.int64) for split, indices in splits.items()}

    def _find_failures(self) -> None:
        named = {file for file in self._files if is_named_failed(file, self._root)}
        if named or any(found.successes for found in self._files.values()):
            flags = (
                self._files[file].successes.get(group, file not in named) for file, group, *_ in self._places
            )
            self.failed = ~np.fromiter(flags, bool)
            if self.version == "maniskill" and self.failed.all() and not named:  # Its task may have no test.
                self.failed = None
                self.notes += ("`success` is false in every episode, so it is not taken to mark failures",)

    def _note(self, names: Sequence[object], what: str) -> None:
        self.notes += tuple(f"{name} {what}" for name in names[:_NAMED_IN_A_NOTE])
        if rest := names[_NAMED_IN_A_NOTE:]:
            self.notes += (f"each of {len(rest)} more, up to {rest[-1]}, {what}",)

    def _episode(self, index: int) -> Episode:
        return Hdf5Episode(self, index)

    def rates(self) -> NDArray[np.float64]:
        if self.fps:
            return super().rates()
        return np.array([self._files[place[0]].fps or np.nan for place in self._places])

    def problems(self) -> Iterator[str]:
        yield from self._unlisted
        for found in self._files.values():
            yield from found.problems
