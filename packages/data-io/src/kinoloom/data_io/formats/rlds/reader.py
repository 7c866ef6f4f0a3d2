"""Joins the metadata, the index and the records of an RLDS dataset into episodes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...episode import Crop, Dataset, Episode, Size
from ...errors import DatasetError
from ...meaning import Stated, unstated
from ...media.pictures import decode_frames, fit_frames
from ...storage import as_path, is_remote, listdir, open_ranges
from ...storage.fingerprints import file_fingerprint
from ...storage.reading import RESTORE
from ..common.arrays import natural, read_rgb
from ..common.depth import UNITS_M, in_metres, kind_of_depth
from ..common.files import part_fingerprint
from . import records
from .index import LOST, choose_step_counter, load_index
from .info import read_features, read_shards
from .outcomes import FAILED, UNKNOWN, OutcomeMarks
from .roles import assign_roles, instructions_among
from .values import EpisodeRecord

_NAMES = ("episode_metadata/file_path", "episode_id", "episode_metadata/episode_id")
_PROBED_EPISODES = 8


class RldsDataset(Dataset):
    format = "rlds"
    needs_files = True

    name: str
    """What tensorflow-datasets calls it, such as "bridge_dataset"."""

    def __init__(self, path: Path, allow_outside: bool, stated: Stated) -> None:
        self.path, self.reads_outside = path, allow_outside
        self.name, self.version, listed = read_shards(path, allow_outside=allow_outside)
        features, once = read_features(path)
        self._features = {
            n: features[n] for n in sorted(features, key=natural) if features[n].encoding != "unknown"
        }
        if not self._features:
            raise DatasetError(
                f"{path / 'features.json'} lists nothing for a step that can be read; {RESTORE}"
            )
        texts = {name: feature for name, feature in once.items() if feature.encoding == "text"}
        self._instructions = instructions_among([*self._features.values(), *texts.values()])
        self._name = next((texts[name] for name in _NAMES if name in texts), None)
        marks = OutcomeMarks.among(self._features, once)
        read = (*self._features.values(), *texts.values(), *marks.features())
        keys = {key for feature in read for key in (feature.value_key, feature.shape_key) if key}
        self._slots = {key: slot for slot, key in enumerate(sorted(keys))}

        self._shards = [shard for shard in listed if as_path(shard.path).exists()]
        self._missing = sorted({shard.path for shard in listed} - {shard.path for shard in self._shards})
        if not self._shards:
            example = f", such as {as_path(listed[0].path).name}" if listed else ""
            raise DatasetError(f"{path} has none of the shards that it should have{example}; {RESTORE}")
        counter = choose_step_counter(list(self._features.values()))
        self._index = load_index(path, self._shards, self._slots, counter, marks)
        self.lengths = self._index["length"]
        splits = np.array([shard.split for shard in self._shards])
        self.splits = {
            split: np.flatnonzero((splits == split)[self._index["shard"]])
            for split in dict.fromkeys(splits.tolist())
        }
        assign_roles(self, self._features, stated)
        if (self._index["outcome"] != UNKNOWN).any():
            self.failed = self._index["outcome"] == FAILED
        self._find_filler()
        self.notes = tuple(
            f"{name} is not read, as its type is not supported"
            for name in features
            if name not in self._features
        )
        if not self._instructions and (unread := [n for n, f in features.items() if f.encoding == "text"]):
            self.notes += (f"no instruction is read, as none has a name that we know: {', '.join(unread)}",)
        names = [] if is_remote(path) else listdir(path)  # A server may deny a listing.
        self._unlisted = sorted({n for n in names if ".tfrecord-" in n} - {Path(s.path).name for s in listed})
        self._unlisted = [name for name in self._unlisted if name[-1].isdigit() and name[0] != "."]
        if self._unlisted:
            self.notes += (f"{len(self._unlisted)} shards are not read, as dataset_info.json lacks them",)
        if self._missing:
            self.notes += (
                f"only {len(self._shards)} of {len(listed)} shards are here, and only they are read",
            )
        if (expected := sum(shard.episodes for shard in self._shards)) != len(self):
            self.notes += (f"the shards hold {len(self)} episodes, where dataset_info.json says {expected}",)
        if lost := np.count_nonzero(self._index["start"] == LOST):
            self.notes += (f"{lost} episodes lie in damaged or cut-off shards, and count as one frame each",)

    def jpeg_size(self, camera: str) -> Size | None:
        """The size of a camera's first picture that can be read, if that is stored as JPEG."""
        if (feature := self._features[camera]).encoding == "image":
            for episode in self._probed():
                with suppress(DatasetError), episode._reading(camera) as record:
                    size = episode.frame_size(camera)
                    return size if record.buffers(feature, np.array([0]))[0][:2] == b"\xff\xd8" else None
        return None

    def _find_filler(self) -> None:
        """By the format's rule, the action of a step marked `is_last` is invalid. A cut copy marks none."""
        marked = []
        for episode in self._probed() if "is_last" in self.columns else ():
            with suppress(DatasetError):
                marked.append(episode._numbers("is_last", np.array([len(episode) - 1])).any())
            if any(marked):
                break
        if marked:
            self.know("filler", (-1,) if any(marked) else ())

    def _probed(self) -> Iterator["RldsEpisode"]:
        sound = np.flatnonzero((self._index["start"] != LOST) & (self.lengths > 0))
        return (RldsEpisode(self, int(index)) for index in sound[:: len(sound) // _PROBED_EPISODES or 1])

    def _episode(self, index: int) -> Episode:
        return RldsEpisode(self, index)

    def problems(self) -> Iterator[str]:
        if self._missing:
            others = f", as are {len(self._missing) - 1} more shards" if self._missing[1:] else ""
            yield f"{self._missing[0]} is missing{others}; download them, unless you want only a subset"
        for name in self._unlisted:
            yield f"{self.path / name} is not read, as dataset_info.json lacks it; move it away, or {RESTORE}"
        for shard, found, fault in zip(self._shards, self._index["found"], self._index["fault"], strict=True):
            if fault or found != shard.episodes:
                yield (
                    f"{shard.path} has {found} episodes, and dataset_info.json says {shard.episodes}"
                    f"{f': {fault}' if fault else ''}; {RESTORE}"
                )


class RldsEpisode(Episode):
    dataset: RldsDataset

    @property
    def name(self) -> str | None:
        if feature := self.dataset._name:
            with suppress(DatasetError), self._reading(feature.key) as record:
                return record.text(feature, 0) or None
        return None

    @property
    def task(self) -> str:
        return self.task_at(0)

    def task_at(self, step: int) -> str:
        if not len(self):
            return ""
        for feature in self.dataset._instructions:
            with self._reading(feature.key) as record:
                if (text := record.text(feature, range(len(self))[step])).strip():
                    return text
        return ""

    def fingerprint(self, camera: str) -> str | None:
        return part_fingerprint(self._path, f"{self.dataset._index['start'][self.index]}:{camera}")

    def verify(self) -> None:
        with self._reading("the record") as record:
            if not records.is_intact(record.file, record.start):
                raise ValueError("it fails its checksum")

    def problems(self) -> Iterator[str]:
        try:
            self.verify()
        except DatasetError as error:
            yield str(error)
            return
        for name, feature in self.dataset._features.items():
            try:
                with self._reading(name) as record:
                    if (count := record.count(feature)) != len(self):
                        raise ValueError(f"it has {count} steps, not {len(self)}")
            except DatasetError as error:
                yield str(error)

    def _column(self, name: str) -> NDArray[Any]:
        return self._numbers(name, None)

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        feature = self.dataset._features[camera]
        if not len(self):
            raise DatasetError(f"{self._where(camera)} has no frames; leave the episode out")
        if feature.encoding != "image":
            pixels = read_rgb(lambda rows: self._numbers(camera, rows), steps, len(self), self._where(camera))
            return fit_frames(pixels, size, crop)
        with self._reading(camera) as record:
            buffers = record.buffers(feature, steps if steps.size else np.array([0]))
        return decode_frames(buffers, size, crop, self._where(camera))[: len(steps)]

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        unit, stored = self.dataset.depth_unit_m(camera), self._numbers(camera, steps)
        if (
            self.dataset.fact("depth", camera).origin == "unknown"
            and kind_of_depth(abs(stored)) not in UNITS_M
        ):
            cause = f"{camera} does not look like metres, and nothing says its unit"
            raise unstated(self.dataset.path, cause, "depth", {camera: 0.001})
        return in_metres(stored, unit, self._where(camera))

    def _numbers(self, name: str, steps: NDArray[np.int64] | None) -> NDArray[Any]:
        feature = self.dataset._features[name]
        with self._reading(name) as record:
            if feature.encoding != "image":
                return record.numbers(feature, steps)
            steps = np.arange(len(self)) if steps is None else steps
            if not steps.size:
                return np.empty((0, *(max(side, 0) for side in feature.shape)), feature.dtype)
            pixels = fastdecode.decode_images(record.buffers(feature, steps), threads=1)
            # A float is stored as the four bytes of an RGBA pixel.
            return pixels.view(feature.dtype) if feature.dtype.kind == "f" else pixels

    @property
    def _path(self) -> str:
        path: str = self.dataset._shards[self.dataset._index["shard"][self.index]].path
        return path

    def _where(self, what: str) -> str:
        return f"{self._path}: {what} of episode {self.index}"

    @contextmanager
    def _reading(self, what: str) -> Iterator[EpisodeRecord]:
        """Open the record for one read, which costs microseconds and leaves forks nothing to share."""
        index, path, slots = self.dataset._index, self._path, self.dataset._slots
        try:
            if (start := int(index["start"][self.index])) == LOST:
                fault = str(index["fault"][index["shard"][self.index]])
                raise ValueError(fault or "its record is damaged or absent")
            file, close = open_ranges(path)
            try:
                lists = index["lists"][self.index]
                yield EpisodeRecord(file, file_fingerprint(path), start, len(self), slots, lists)
            finally:
                close()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DatasetError(f"{self._where(what)} cannot be read ({cause}); {RESTORE}") from None
