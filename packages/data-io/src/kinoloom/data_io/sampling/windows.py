"""What a policy learns from: the pictures and state up to a step, and the chunk of actions from it on."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..editing import executed_steps
from ..episode import Dataset, Episode, Size
from ..errors import DatasetError
from ..identity import frame_sizes
from .batch_view import BatchView
from .buckets import Use
from .cameras import RandomCrop
from .clocks import Clocks
from .frame_cache import FrameCache
from .rows import Rows
from .samples import MAX_OFFSETS, EpisodeSamples, Sample, chosen_episodes, stacked
from .shapes import Fit


@dataclass(frozen=True)
class Window(Sample):
    """The observations around one step of an episode, and the chunk of actions from it on."""

    frames: dict[str, NDArray[np.uint8]]
    """The pictures of each camera, [N, H, W, 3] RGB."""
    state: NDArray[np.float32] | None
    """The robot's state, [N, D] float32, or None where the dataset has none."""
    actions: NDArray[np.float32] | None
    """The actions, [N, D] float32, or None where the dataset has none."""
    padded: dict[str, NDArray[np.bool_]]
    """For "frames", "state" and "actions", [N]: true where a row lies outside the episode or past a gap."""
    task: str
    episode: int
    step: int


@dataclass(frozen=True)
class WindowBatch:
    """Windows of one dataset as arrays: each field of `Window`, with a first axis for the windows."""

    frames: dict[str, NDArray[np.uint8]]
    state: NDArray[np.float32] | None
    actions: NDArray[np.float32] | None
    padded: dict[str, NDArray[np.bool_]]
    task: list[str]
    episode: NDArray[np.int64]
    step: NDArray[np.int64]
    skipped: list[str]
    source: str = ""

    @classmethod
    def of(cls, windows: Sequence[Window]) -> WindowBatch:
        """One or more windows of the same source, together."""
        first = windows[0]
        state, actions = (
            None if getattr(first, name) is None else stacked([getattr(it, name) for it in windows], name)
            for name in ("state", "actions")
        )
        return cls(
            {name: stacked([each.frames[name] for each in windows], "pictures") for name in first.frames},
            state,
            actions,
            {name: np.stack([each.padded[name] for each in windows]) for name in first.padded},
            [each.task for each in windows],
            np.array([each.episode for each in windows]),
            np.array([each.step for each in windows]),
            [each.skipped for each in windows],
            first.source,
        )

    def __len__(self) -> int:
        return len(self.task)

    def __getitem__(self, row: int) -> Window:
        return Window(
            {name: each[row] for name, each in self.frames.items()},
            None if self.state is None else self.state[row],
            None if self.actions is None else self.actions[row],
            {name: each[row] for name, each in self.padded.items()},
            self.task[row],
            int(self.episode[row]),
            int(self.step[row]),
            source=self.source,
            skipped=self.skipped[row],
        )


class Windows(EpisodeSamples[Window]):
    """A window about every step of the chosen episodes.

    `frames`, `state` and `actions` are offsets from that step, as in `frames=[-1, 0], actions=range(50)`.
    They count steps, or with `fps`, intervals of `1 / fps` seconds by the timestamps. Rows outside the
    episode, or across a gap in its timestamps, repeat the nearest step within, and `Window.padded` marks
    them. Fractional offsets that mostly fall on the same steps are refused, unless `repeat_steps` is set.
    `cameras` is by default all of them, and `tiled` makes them one picture of that name. The other options
    are those of `Clips`.

    With `actions`, steps are those of `executed_steps`: none is filler, and each action follows its frame.
    Episodes that are failures are then left out too, even if `episodes` lists them, unless `keep_failed`.

    A random `crop` is cut from the centred picture, which the cache keeps, and `windows[index]` shows the
    centre at the crops' mean area. With `crop_source`, crops are cut as for `Clips`.
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        frames: Sequence[float] = (0,),
        state: Sequence[float] = (0,),
        actions: Sequence[float] = (0,),
        cameras: Sequence[str] | None = None,
        tiled: bool = False,
        size: Size | None = None,
        fps: float | None = None,
        episodes: Sequence[int] | None = None,
        cache: FrameCache | None = None,
        crop: RandomCrop | None = None,
        crop_source: bool = False,
        skip_bad: bool = False,
        by_time: bool = True,
        repeat_steps: bool = False,
        keep_failed: bool = False,
    ) -> None:
        if fps is not None and not fps > 0:
            raise ValueError(f"fps must be positive, not {fps}")
        if len(state):
            dataset.require_known_state()
        if len(actions):
            dataset.require_known_action()
        dataset = executed_steps(dataset) if len(actions) else dataset
        if cameras is None:
            cameras = dataset.cameras
        names = [cameras] if isinstance(cameras, str) else cameras
        self.cameras = tuple(names) if len(frames) else ()
        shown = {"tiled": self.cameras} if tiled and len(frames) else {name: (name,) for name in self.cameras}
        self._shown, self._size = list(shown.values()), size
        self._views = {
            name: BatchView(dataset, each, size, cache, crop, crop_source) for name, each in shown.items()
        }
        offsets = {"frames": frames, "state": state, "actions": actions}
        self._clocks, self._rows = Clocks(dataset, fps, None, by_time), Rows(dataset, finite=True)
        self._strides = self._clocks.strides
        stride = None if repeat_steps else float(self._strides.max(initial=0))
        self._offsets = {name: _checked(name, each, fps, stride) for name, each in offsets.items()}
        self._tasks: dict[int, tuple[tuple[int, ...], tuple[str, ...]]] = {}
        chosen = chosen_episodes(dataset, episodes)
        if len(actions) and not keep_failed and dataset.failed is not None and len(chosen):
            chosen = chosen[~dataset.failed[chosen]]
            if not len(chosen):
                raise DatasetError(f"{dataset.path}: every chosen episode is a failure; set keep_failed=True")
        super().__init__(dataset, chosen, dataset.lengths[chosen], skip_bad)

    def arrays(self, positions: Sequence[int], seed: int = 0) -> WindowBatch:
        """What `at` gives for each of one or more positions, made as whole arrays."""
        with suppress(DatasetError):  # Read one by one, the culprit is named or skipped.
            return self._at_once(positions, seed)
        return WindowBatch.of(super().batch(positions, seed))

    def batch(self, positions: Sequence[int], seed: int = 0, *, threads: int = 1) -> list[Window]:
        if len(positions) > 1:
            with suppress(DatasetError):
                windows = self._at_once(positions, seed)
                return [windows[row] for row in range(len(windows))]
        return super().batch(positions, seed)

    def uses(self) -> Iterator[Use]:
        """What becomes of each chosen episode. The camera that is cropped or enlarged most counts."""
        episodes, counts = self.episodes, self.counts
        sizes = {camera: frame_sizes(self.dataset, camera)[episodes] for camera in self.cameras}
        cropped, enlarged = np.zeros(len(episodes)), np.ones(len(episodes))
        for cameras in self._shown:
            if self._size:
                of_view = np.stack([sizes[camera] for camera in cameras], axis=1)
                fit = Fit.of([(1, *self._size)], counts, np.ones(len(counts)), of_view, "every_start")
                cropped, enlarged = np.maximum(cropped, fit.cropped[0]), np.maximum(enlarged, fit.enlarged[0])
        first = sizes[self.cameras[0]] if sizes else np.zeros((len(episodes), 2), np.int64)
        rows = zip(*(each.tolist() for each in (episodes, counts, first, cropped, enlarged)), strict=True)
        for episode, count, (height, width), cut, zoom in rows:
            share, reason = count / len(self), "" if count else "empty"
            yield Use("", episode, share, count, count, None, (height, width), 1, cut, zoom, reason)

    def _read(self, episode: Episode, number: int, rng_key: str | None) -> Window:
        return self._gather(np.array([episode.index]), np.array([number]), [rng_key])[0]

    def _at_once(self, positions: Sequence[int], seed: int) -> WindowBatch:
        indices = self._order.at_each(np.asarray(positions, np.int64), seed)
        slots = self._starts.searchsorted(indices, "right") - 1
        rng_keys = [f"{seed}:{position}" for position in positions]
        return self._gather(self.episodes[slots], indices - self._starts[slots], rng_keys)

    def _gather(
        self, episodes: NDArray[np.int64], numbers: NDArray[np.int64], rng_keys: Sequence[str | None]
    ) -> WindowBatch:
        steps, padded, indices = {}, {}, episodes.tolist()
        stride, last = self._strides[episodes, None], self.dataset.lengths[episodes, None] - 1
        for name, offsets in self._offsets.items():
            wanted = numbers[:, None] + np.rint(offsets * stride).astype(np.int64)
            steps[name] = np.minimum(np.maximum(wanted, 0), last)
            padded[name] = steps[name] != wanted
        for row, clock in self._clocks.among(episodes):
            for name, offsets in self._offsets.items():
                steps[name][row], padded[name][row] = clock.steps(numbers[row], offsets)
        rows = self._rows.take(episodes, steps)
        frames = {name: view.batch(indices, steps["frames"], rng_keys) for name, view in self._views.items()}
        tasks = list(map(self._task_at, indices, numbers.tolist()))
        state, actions = rows.get("state"), rows.get("actions")
        return WindowBatch(frames, state, actions, padded, tasks, episodes, numbers, [""] * len(tasks))

    def _task_at(self, index: int, step: int) -> str:
        if (known := self._tasks.get(index)) is None:
            starts, tasks = zip(*self.dataset[index].tasks_by_step(), strict=True)
            known = self._tasks[index] = starts, tasks
        return known[1][bisect_right(known[0], step) - 1]


def _checked(
    name: str, given: Sequence[float], fps: float | None, stride: float | None
) -> NDArray[np.float64]:
    """The offsets as an array. Given a `stride`, those that look like seconds are refused."""
    if len(given) > MAX_OFFSETS or not (abs(offsets := np.asarray(given, np.float64)) < 2**40).all():
        raise ValueError(f"{name} must be at most {MAX_OFFSETS} offsets, each a number of steps below 2**40")
    if stride is None or not len(fractions := offsets[abs(offsets - np.rint(offsets)) > 1e-6]):
        return offsets
    if fps is None or 2 * len(np.unique(np.rint(offsets * stride))) <= len(np.unique(offsets)):
        unit = "steps" if fps is None else f"intervals of 1 / {fps:g} s"
        raise ValueError(
            f"{name} has the offset {fractions[0]:g}, but offsets count {unit}, not seconds; give whole "
            "numbers, such as range(16), and set their rate with fps"
        )
    return offsets
