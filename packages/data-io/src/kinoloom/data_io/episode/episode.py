"""One recording, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_128

from ..errors import DatasetError
from ..storage import open_video
from .dataset import Dataset

Size = tuple[int, int]
"""The (height, width) of a picture, in pixels."""

Crop = tuple[int, int, int, int]
"""A part of a picture: (top, left, height, width) in source pixels."""

_HASHED_FRAMES = 16
"""How many pictures a digest decodes at a time."""


@dataclass(frozen=True)
class VideoSpan:
    """Consecutive frames of a video file, one for each step of an episode."""

    path: Path
    first_frame: int


class Episode(ABC):
    """One recording: an instruction, and for each of its steps numbers and a picture per camera."""

    def __init__(self, dataset: Dataset, index: int) -> None:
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


def _digest_of(arrays: Iterable[NDArray[Any]]) -> str:
    digest = xxh3_128()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
