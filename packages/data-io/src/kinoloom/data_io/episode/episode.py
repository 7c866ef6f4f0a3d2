"""One recording, whatever its format, and a sequence of them. Each needs the other."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_128

from kinoloom.runtime.files import user_cache

from ..catalogue import Entry
from ..errors import DatasetError
from ..meaning import SETTINGS, Fact, Origin, unstated
from ..storage import open_video
from ..storage.fingerprints import folder_fingerprints

Size = tuple[int, int]
"""The (height, width) of a picture, in pixels."""

Crop = tuple[int, int, int, int]
"""A part of a picture: (top, left, height, width) in source pixels."""

_HASHED_FRAMES = 16
"""How many pictures a digest decodes at a time."""

_HELD_IN = {"fps": "fps", "state": "state_columns", "action": "action_columns", "failed": "failed"}
"""The facts whose values are attributes of a dataset."""


@dataclass(frozen=True)
class VideoSpan:
    """Consecutive frames of a video file, one for each step of an episode."""

    path: Path
    first_frame: int


class Episode(ABC):
    """One recording: an instruction, and for each of its steps numbers and a picture per camera."""

    def __init__(self, dataset: "Dataset", index: int) -> None:
        self.dataset = dataset
        self.index = index

    def __len__(self) -> int:
        return int(self.dataset.lengths[self.index])

    @property
    def unedited(self) -> "Episode":
        """The episode as its format reads it, before any view of it."""
        return self

    @property
    def unedited_steps(self) -> NDArray[np.int64]:
        """The number that each step has in `unedited`."""
        return np.arange(len(self))

    @property
    def name(self) -> str | None:
        """What the files call the episode, such as "demo_7", where that is more than its index."""
        return None

    @property
    @abstractmethod
    def task(self) -> str:
        """The instruction, or "" where there is none."""

    @property
    def wordings(self) -> list[str]:
        """Every way in which the files word the instruction, starting with `task`."""
        carried = (self.dataset.carried_wordings or {}).get(str(self.index), [])
        return list(carried) if carried[:1] == [self.task] else [self.task]

    def task_at(self, step: int) -> str:
        """The instruction at one step, for episodes in which it changes."""
        return self.task

    def tasks_by_step(self) -> list[tuple[int, str]]:
        """Each instruction in turn, with the step at which it takes over."""
        tasks = [(0, self.task_at(0) if len(self) else self.task)]
        for step in self._possible_task_changes():
            if (task := self.task_at(step)) != tasks[-1][1]:
                tasks.append((step, task))
        return tasks

    @property
    def fps(self) -> float | None:
        return self.dataset.fps

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        """When each step was recorded, [T] in seconds, where the files say."""
        return None

    @property
    def keyframes(self) -> list[int] | None:
        """The steps that a keyframe policy predicts, in formats that have the notion."""
        return None

    @property
    def depth_cameras(self) -> list[str]:
        """The cameras that `depth` takes."""
        return list(self.dataset.depth_cameras)

    @property
    def cameras(self) -> list[str]:
        return list(self.dataset.cameras)

    @property
    def columns(self) -> list[str]:
        return list(self.dataset.columns)

    def column(self, name: str) -> NDArray[Any]:
        """One numeric column, [T, ...], in the dtype of the files."""
        self._require("column", name, self.columns)
        return self._column(name)

    @property
    def actions(self) -> NDArray[Any] | None:
        """The action of each step, [T, D], or None where the dataset has no actions."""
        self.dataset.require_known_action()
        return self._side_by_side(self.dataset.action_columns)

    @property
    def state(self) -> NDArray[Any] | None:
        """The robot's state at each step, [T, D], or None where the dataset has no state."""
        self.dataset.require_known_state()
        return self._side_by_side(self.dataset.state_columns)

    def frames(
        self, camera: str, indices: ArrayLike, size: Size | None = None, *, crop: Crop | None = None
    ) -> NDArray[np.uint8]:
        """The pictures of the given steps, [N, H, W, 3] uint8 RGB, cropped and then resized.

        Steps may come in any order, repeat, and count from the end.
        """
        self._require("camera", camera, self.cameras)
        return self._frames(camera, self._steps(indices), size, crop)

    def depth(self, camera: str, indices: ArrayLike) -> NDArray[np.float32]:
        """The depth of the given steps, [N, H, W] in metres."""
        self._require("depth camera", camera, self.depth_cameras)
        return self._depth(camera, self._steps(indices))

    def frame_size(self, camera: str) -> Size:
        """(height, width) of a camera. Raises if its file is missing, cut off or too short."""
        self._require("camera", camera, self.cameras)
        return self._frame_size(camera)

    def digest(self, name: str, indices: ArrayLike | None = None) -> str:
        """A hash of what a camera or a column holds at the given steps, by default all.

        It is the same in any copy of the files. Frames of a video are hashed as coded, and not decoded.
        """
        from fastdecode import DecodeError

        steps = np.arange(len(self)) if indices is None else self._steps(indices)
        if name not in self.cameras:
            return _digest_of([self.column(name)[steps]])
        if (span := self.video(name)) is None:
            starts = range(0, len(steps), _HASHED_FRAMES)
            return _digest_of(self.frames(name, steps[start : start + _HASHED_FRAMES]) for start in starts)
        try:
            return open_video(span.path).digest(steps + span.first_frame)
        except DecodeError as error:
            raise DatasetError(f"{self}: {error}") from error

    def fingerprint(self, camera: str) -> str | None:
        """Text that changes whenever this camera's pictures may have, or their files move. It is quicker
        than a `digest`. None rules out caching the frames."""
        return None

    def video(self, camera: str) -> VideoSpan | None:
        """Where this camera's pictures lie, if they are the frames of a video file just as they stand."""
        return None

    def problems(self) -> Iterator[str]:
        """Faults that only the format can see, since reading works around them or never meets them."""
        return iter(())

    def verify(self) -> None:
        """Raise `DatasetError` if the files hold a checksum that fails, and that reading does not test."""
        return

    @abstractmethod
    def _column(self, name: str) -> NDArray[Any]: ...

    @abstractmethod
    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]: ...

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        raise NotImplementedError

    def _possible_task_changes(self) -> Sequence[int]:
        return () if self.dataset.has_fixed_tasks else range(1, len(self))

    def _steps(self, indices: ArrayLike) -> NDArray[np.int64]:
        if isinstance(indices, range):  # One step too many is enough to refuse it, however long it is.
            indices = indices[: 2 * len(self) + 1]
        steps = np.asarray(indices)
        if steps.ndim != 1 or (steps.size and steps.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a sequence of integers, not {indices!r}")
        steps, length = steps.astype(np.int64), len(self)
        outside = steps[(steps < -length) | (steps >= length)]
        if outside.size:
            raise IndexError(f"{self} has {length} frames, so there is no frame {outside[0]}")
        return np.where(steps < 0, steps + length, steps)

    def _frame_size(self, camera: str) -> Size:
        _, height, width, _ = self.frames(camera, [0]).shape
        return height, width

    def _seconds_in(self, name: str) -> NDArray[np.float64] | None:
        """A column as `timestamps_s`, where the dataset has it."""
        return self._column(name).reshape(-1).astype(np.float64) if name in self.dataset.columns else None

    def _side_by_side(self, names: Sequence[str]) -> NDArray[Any] | None:
        if not names:
            return None
        parts = [self.column(name) for name in names]
        return np.concatenate([p.reshape(len(p), int(np.prod(p.shape[1:]))) for p in parts], axis=1)

    def _require(self, kind: str, name: str, known: Sequence[str]) -> None:
        if name not in known:
            choice = f"use one of: {', '.join(known)}" if known else f"it has no {kind}s"
            raise DatasetError(f"{self.dataset.path} has no {kind} {name!r}; {choice}")

    def __repr__(self) -> str:
        name = f" ({self.name})" if self.name else ""
        return f"episode {self.index}{name} of {self.dataset.path}"


class Dataset(Sequence[Episode]):
    """A sequence of episodes, each opened when it is asked for. Datasets pickle."""

    path: Path
    format: str
    version: str | None = None
    """The version of the storage format, where it has one."""
    robot: str | None = None
    fps: float | None = None
    cameras: tuple[str, ...] = ()
    depth_cameras: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    """The names of the numeric columns."""
    labels: Mapping[str, Sequence[str]] = MappingProxyType({})
    """The names of a column's dimensions, where the files give them."""
    action_columns: tuple[str, ...] = ()
    """The columns that, side by side, make `Episode.actions`."""
    state_columns: tuple[str, ...] = ()
    """The columns that, side by side, make `Episode.state`."""
    state_candidates: tuple[str, ...] = ()
    """Where no column is known to be the state, those that may be."""
    action_candidates: tuple[str, ...] = ()
    """Likewise for the action."""
    source_table: tuple[str, ...] = ()
    """Lines of a `[[source]]` table that fix how the files are read, and propose what they leave open."""
    notes: tuple[str, ...] = ()
    """Oddities of the files that the reader works around."""
    lengths: NDArray[np.int64]
    """The number of frames of each episode. It is 1 for one too damaged to tell, whose reading raises."""
    recordings: NDArray[np.int64] | None = None
    """Where several episodes are cut from one recording, the number of each episode's recording."""
    inherited_keys: NDArray[np.uint64] | None = None
    """In a reader's dataset that is a conversion, the key that each episode's recording had, or 0."""
    splits: Mapping[str, NDArray[np.int64]] = MappingProxyType({})
    """The episodes of each part that the files name, such as "train" and "val"."""
    first_reading: Mapping[str, Any] = MappingProxyType({})
    """What release 0.2 read otherwise, which its runs keep: "splits", and keys of `stated`."""
    failed: NDArray[np.bool_] | None = None
    """Whether each episode is a failure, where anybody says."""
    meaning: Mapping[tuple[str, str], Fact] = MappingProxyType({})
    """What `know` was told, by setting and camera. `fact` looks it up."""
    source_paths: tuple[Path, ...] = ()
    """Where the files lie, if `path` is an edit list."""
    entry: Entry | None = None
    """The dataset's entry in the catalogue, where it was opened by name or its files say which it is."""
    reads_outside: bool = False
    """Whether numbers may come from files that are not under `path`, where a change would go unnoticed."""
    needs_files: bool = False
    """Whether a pickled copy still reads from `path`, so that a worker without that path cannot use it."""
    reads_in_bulk: bool = False
    """Whether `read_columns` takes many episodes at once and seldom holds the GIL, so threads suit it."""
    has_fixed_tasks: bool = False
    """Whether each episode keeps one instruction throughout, so that nobody need ask at every step."""
    has_wordings: bool = False
    """Whether any episode has several `wordings`."""
    carried_wordings: Mapping[str, list[str]] | None = None
    """In a reader's dataset that is a conversion, the `wordings` that episodes had, by their numbers."""

    @abstractmethod
    def _episode(self, index: int) -> Episode: ...

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> Episode: ...

    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...

    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self._episode(i) for i in range(len(self))[index]]
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self.path} has {len(self)} episodes, so there is no episode {index}")
        return self._episode(index % len(self))

    def fact(self, key: str, camera: str = "") -> Fact:
        """What holds for a setting of a `[[source]]` table, such as "channels", and who said so."""
        known = self.meaning.get((key, camera)) or self.meaning.get((key, ""))
        if key not in _HELD_IN:
            return known or Fact(SETTINGS[key].usual, "unknown")
        value = getattr(self, _HELD_IN[key])
        if value is None or (isinstance(value, tuple) and not value and not known):
            return Fact(value, "unknown")
        return Fact(
            np.flatnonzero(value).tolist() if key == "failed" else value, known.origin if known else "file"
        )

    def know(self, key: str, value: Any, camera: str = "", origin: Origin = "file") -> None:
        """Record a fact about one camera, or about the whole dataset in place of all earlier ones."""
        kept = {place: fact for place, fact in self.meaning.items() if camera or place[0] != key}
        self.meaning = kept | {(key, camera): Fact(None if key in _HELD_IN else value, origin)}
        if key == "failed":
            self.failed = np.isin(np.arange(len(self)), value)
        elif key in _HELD_IN:
            setattr(self, _HELD_IN[key], (value and float(value)) if key == "fps" else tuple(value))

    def require_known_state(self) -> None:
        """Raise if some columns may be the state, and nobody says whether they are."""
        if self.state_candidates and self.fact("state").origin == "unknown":
            cause = "nothing says which columns are the robot's own readings"
            raise unstated(self.path, cause, "state", list(self.state_candidates))

    def require_known_action(self) -> None:
        """Raise if some columns may be the action, and nobody says whether they are."""
        if self.action_candidates and self.fact("action").origin == "unknown":
            cause = "nothing says which columns are the robot's commands"
            raise unstated(self.path, cause, "action", list(self.action_candidates))

    def depth_unit_m(self, camera: str) -> float:
        """The metres in one stored unit of a depth camera. Raises if nobody says."""
        if (unit := self.fact("depth", camera).value) is None:
            raise unstated(self.path, f"nothing says in which unit {camera} is", "depth", {camera: 0.001})
        return float(unit)

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        """Yield (index, {name: [T, ...] array}) for each episode, without touching any picture."""
        for index in indices:
            episode = self[index]
            yield index, {name: episode.column(name) for name in names}

    def expects_instructions(self) -> bool:
        """Whether it is a fault if no episode has an instruction. Many formats have no place for one."""
        return False

    def rates(self) -> NDArray[np.float64]:
        """The `fps` of each episode, NaN where there is none."""
        if self.fps:
            return np.full(len(self), float(self.fps))
        return np.array([episode.fps or np.nan for episode in self], np.float64)

    def annotations(self, wanted: Collection[str]) -> dict[str, list[str] | None]:
        """The columns of the tables that list the episodes. The `wanted` ones have a cell for each episode.

        Those are named in lower case, with only their letters and digits. A view has those of its origins.
        """
        columns: dict[str, list[str] | None] = {}
        done = 0
        for origin, kept in self.origins():
            for name, cells in origin.annotations(wanted).items():
                own = columns.setdefault(name, None if cells is None else [""] * len(self))
                if own is not None and cells is not None:
                    own[done : done + len(kept)] = [cells[number] for number in kept.tolist()]
            done += len(kept)
        return columns

    def origins(self) -> list[tuple["Dataset", NDArray[np.int64]]]:
        """For a view, the datasets that its episodes come from in turn, each with their numbers there."""
        return []

    def cut_from(self, index: int) -> str | Path | None:
        """The name of the take that an episode is a part of, or else the video file, if it is either.

        The episodes of one recording then keep their side of a split when some of them are dropped.
        """
        return None

    def fingerprints(self) -> Iterable[str] | None:
        """Texts that change with any file that episodes are read from. None rules out caching the digests."""
        is_told = self.needs_files and not self.reads_outside
        return folder_fingerprints(self.path, user_cache(), pictures=True) if is_told else None

    def caption_fingerprints(self) -> Iterable[str]:
        """Texts that change with any instruction that `fingerprints` leave out. It may raise `OSError`."""
        return (text for origin, _ in self.origins() for text in origin.caption_fingerprints())

    def problems(self) -> Iterator[str]:
        """Where the metadata disagrees with the data, as a whole: each with its file, cause and remedy."""
        return iter(())

    def __repr__(self) -> str:
        return f"<{self.format} dataset of {len(self)} episodes at {self.path}>"


def _digest_of(arrays: Iterable[NDArray[Any]]) -> str:
    digest = xxh3_128()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
