"""A view that holds chosen steps of chosen episodes: what dropping, trimming and splitting make."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_hexdigest

from ..episode import Crop, Dataset, Episode, Size, VideoSpan
from ..errors import DatasetError
from .forwarding import SameEpisode, View, ViewEpisode


@dataclass(frozen=True)
class Cut:
    """One episode of a `CutDataset`."""

    episode: int
    steps: range | NDArray[np.int64]
    """The source's steps, rising."""
    task: str | None = None
    """The instruction, where it is not the source's."""


class CutDataset(View):
    """The actions of each step are those that the source has `lead` steps later.

    `fps` is the rate of the steps that are kept, where it is not the source's.
    """

    def __init__(
        self, source: Dataset, cuts: Sequence[Cut], *, lead: int = 0, fps: float | None = None
    ) -> None:
        super().__init__(source)
        self._own_fps = fps
        if fps:
            self.know("fps", fps, origin="user")
        self.cuts, self._lead = cuts, lead
        self._origins = origins = np.array([cut.episode for cut in cuts], np.int64)
        self.lengths = np.array([len(cut.steps) for cut in cuts], np.int64)
        is_whole = (self.lengths == source.lengths[origins]) & (not lead and not fps)
        self._is_whole: list[bool] = (is_whole & np.array([cut.task is None for cut in cuts], bool)).tolist()
        self.splits = {name: np.flatnonzero(np.isin(origins, kept)) for name, kept in source.splits.items()}
        self.failed = None if source.failed is None else source.failed[origins]
        if source.recordings is not None:
            self.recordings = source.recordings[origins]
        elif len(np.unique(origins)) < len(origins):
            self.recordings = origins

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        wanted: dict[int, list[int]] = {}
        for index in indices:
            wanted.setdefault(self.cuts[index].episode, []).append(index)
        for origin, read in self.source.read_columns(list(wanted), names):
            for index in wanted[origin]:
                yield index, {name: self._rows(index, name, read[name]) for name in names}

    def origins(self) -> list[tuple[Dataset, NDArray[np.int64]]]:
        return [(self.source, self._origins)]

    def rates(self) -> NDArray[np.float64]:
        return (
            np.full(len(self), self._own_fps, float) if self._own_fps else self.source.rates()[self._origins]
        )

    def _episode(self, index: int) -> Episode:
        kind = SameEpisode if self._is_whole[index] else CutEpisode
        return kind(self, index, self.source._episode(self.cuts[index].episode))

    def _rows(self, index: int, name: str, values: NDArray[Any]) -> NDArray[Any]:
        """What one episode keeps of a column of its source."""
        cut, lead = self.cuts[index], self._lead if name in self.action_columns else 0
        if len(values) != (length := self.source.lengths[cut.episode]):
            raise DatasetError(
                f"{self.source[cut.episode]} has {len(values)} rows of {name!r} for {length} steps; "
                "repair that episode, or leave it out"
            )
        steps = cut.steps
        return values[lead:][
            slice(steps.start, steps.stop, steps.step) if isinstance(steps, range) else steps
        ]


class CutEpisode(ViewEpisode):
    dataset: CutDataset

    def __init__(self, dataset: CutDataset, index: int, source: Episode) -> None:
        super().__init__(dataset, index, source)
        self._cut = dataset.cuts[index]

    @property
    def unedited_steps(self) -> NDArray[np.int64]:
        return self.source.unedited_steps[self._kept()]

    @property
    def task(self) -> str:
        if self._cut.task is not None:
            return self._cut.task
        return self.task_at(0) if len(self) and self._cut.steps[0] else self.source.task

    @property
    def wordings(self) -> list[str]:
        wordings = self.source.wordings if self._cut.task is None else []
        return wordings if len(wordings) > 1 else [self.task]

    def task_at(self, step: int) -> str:
        return self.source.task_at(int(self._cut.steps[step])) if self._cut.task is None else self._cut.task

    def tasks_by_step(self) -> list[tuple[int, str]]:
        if self._cut.task is not None or not len(self):
            return [(0, self.task)]
        kept = self._kept()
        starts = {int(np.searchsorted(kept, step)): task for step, task in self.source.tasks_by_step()}
        tasks: list[tuple[int, str]] = []
        for step, task in starts.items():
            if step < len(self) and not (tasks and tasks[-1][1] == task):
                tasks.append((step, task))
        return tasks

    @property
    def fps(self) -> float | None:
        return self.dataset._own_fps or self.source.fps

    @property
    def timestamps_s(self) -> NDArray[np.float64] | None:
        """They begin where the source's do."""
        if (times := self.source.timestamps_s) is None:
            return None
        kept = self.dataset._rows(self.index, "timestamps", times)
        return kept - (kept[0] - times[0]) if len(kept) and np.isfinite(kept[0] - times[0]) else kept

    @property
    def keyframes(self) -> list[int] | None:
        if (keyframes := self.source.keyframes) is None:
            return None
        return [int(step) for step in np.flatnonzero(np.isin(self._kept(), keyframes))]

    def digest(self, name: str, indices: ArrayLike | None = None) -> str:
        if name not in self.cameras:
            return super().digest(name, indices)
        return self.source.digest(name, self._kept(None if indices is None else self._steps(indices)))

    def fingerprint(self, camera: str) -> str | None:
        if (fingerprint := self.source.fingerprint(camera)) is None or len(self) == len(self.source):
            return fingerprint
        steps = self._cut.steps
        return f"{fingerprint} {steps if isinstance(steps, range) else xxh3_64_hexdigest(steps.tobytes())}"

    def video(self, camera: str) -> VideoSpan | None:
        steps = self._cut.steps
        if not len(steps) or steps[-1] - steps[0] >= len(steps) or not (span := self.source.video(camera)):
            return None
        return VideoSpan(span.path, span.first_frame + int(steps[0]))

    def _column(self, name: str) -> NDArray[Any]:
        return self.dataset._rows(self.index, name, self.source.column(name))

    def _frames(
        self, camera: str, steps: NDArray[np.int64], size: Size | None, crop: Crop | None
    ) -> NDArray[np.uint8]:
        return self.source._frames(camera, self._kept(steps), size, crop)

    def _depth(self, camera: str, steps: NDArray[np.int64]) -> NDArray[np.float32]:
        return self.source._depth(camera, self._kept(steps))

    def _kept(self, steps: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        """The source's numbers of some steps, or of all."""
        kept, steps = self._cut.steps, np.arange(len(self)) if steps is None else steps
        return kept.start + kept.step * steps if isinstance(kept, range) else kept[steps]
