"""Windows over trajectories, with the names and arguments of DynaMo's slicers."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .trajectories import TrajectorySubset, as_trajectories, split_traj_datasets, stretches_in

Transform = Callable[[list[Tensor]], Sequence[Tensor]]


class _Slicer(Dataset[tuple[Tensor, ...]]):
    def __init__(
        self,
        dataset: Any,
        transform: Transform | None,
        *,
        shortest: int,
        num_partial: int,
        span: int,
        after: int = 0,
        failures: bool = True,
    ) -> None:
        """Each trajectory of `shortest` steps or more gives `num_partial` ranges that grow from its start,
        and then every range of `span` steps that `after` more steps follow. Gaps in time part one."""
        self.dataset, self.transform = as_trajectories(dataset), transform
        self._stretches = stretches_in(self.dataset, failures=failures)
        lengths = np.array([stop - start for _, start, stop in self._stretches], np.int64)
        counts = np.where(lengths < shortest, 0, num_partial + np.maximum(lengths - span - after + 1, 0))
        if left_out := np.flatnonzero(counts == 0).tolist():
            warnings.warn(
                f"{len(left_out)} of {len(lengths)} trajectories are too short and are left out, "
                f"such as number {self._stretches[left_out[0]][0]}, of {lengths[left_out[0]]} steps",
                stacklevel=3,
            )
        self._starts = np.cumsum([0, *counts])
        self._num_partial, self._span = num_partial, span

    def __len__(self) -> int:
        return int(self._starts[-1])

    def locate(self, idx: int) -> tuple[int, int, int]:
        """The trajectory of an item, its first step, and the step after its last."""
        return self._locate(idx)[:3]

    def _locate(self, idx: int) -> tuple[int, int, int, int]:
        """Likewise, and then the step at which the trajectory ends or has its next gap."""
        idx = range(len(self))[operator.index(idx)]
        stretch = int(self._starts.searchsorted(idx, "right")) - 1
        (trajectory, first, stop), number = self._stretches[stretch], idx - int(self._starts[stretch])
        if number < self._num_partial:
            return trajectory, first, first + number + 1, stop
        start = first + number - self._num_partial
        return trajectory, start, start + self._span, stop

    @property
    def slices(self) -> list[tuple[int, int, int]]:
        return [self.locate(idx) for idx in range(len(self))]

    def get_all_actions(self) -> Tensor:
        return TrajectorySubset(self.dataset, range(len(self.dataset))).get_all_actions()

    def _finish(self, values: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.transform(values) if self.transform else values)

    def _goal(self, trajectory: int, others: Sequence[Tensor], rows: int) -> Tensor:
        """The dataset's own goal, or else the trajectory's last observation."""
        if others and others[-1].ndim > 1:
            return others[-1][:rows]
        last = self.dataset.get_frames(trajectory, [self.dataset.get_seq_length(trajectory) - 1])[0]
        return last.expand(rows, *last.shape[1:])


class TrajectorySlicerDataset(_Slicer):
    """Every window of every trajectory: (observations, actions, mask), then a future and a goal if asked for.

    Observations have `window` steps, `frame_step` apart. Actions and the mask go on for
    `num_extra_predicted_actions` more. `repeat_first_frame` adds the windows that reach back before the
    start, where the first step stands in.

    The future is `future_seq_len` observations that start `min_future_sep` or more after the window: at a
    step drawn by numpy's global generator, or at the end with `only_sample_tail`. It is zeros where the
    trajectory has no room for it. The goal has a row for each observation.
    """

    def __init__(
        self,
        dataset: Any,
        window: int,
        future_conditional: bool = False,
        min_future_sep: int = 0,
        future_seq_len: int | None = None,
        only_sample_tail: bool = False,
        transform: Transform | None = None,
        num_extra_predicted_actions: int | None = None,
        frame_step: int = 1,
        repeat_first_frame: bool = False,
        *,
        goal_conditional: bool = False,
    ) -> None:
        extra = num_extra_predicted_actions or 0
        _at_least(1, window=window, frame_step=frame_step)
        _at_least(0, min_future_sep=min_future_sep, num_extra_predicted_actions=extra)
        if future_conditional:
            _at_least(1, future_seq_len=future_seq_len)
        self.window, self.frame_step, self.goal_conditional = window, frame_step, goal_conditional
        self.min_future_sep, self.only_sample_tail = min_future_sep, only_sample_tail
        self._future = future_seq_len if future_conditional and future_seq_len else 0
        self._rows = rows = window + extra
        num_partial = rows - 1 if repeat_first_frame else 0
        super().__init__(
            dataset, transform, shortest=rows, num_partial=num_partial, span=(rows - 1) * frame_step + 1
        )

    def get_seq_length(self, idx: int) -> int:
        return self.window + self._future

    def __getitem__(self, idx: int) -> tuple[Tensor, ...]:
        trajectory, start, end = self.locate(idx)
        steps = _padded(range(start, end, self.frame_step), self._rows)
        observations, actions, *others = self.dataset.get_frames(trajectory, steps)
        masked = others and others[0].ndim == 1
        mask = others[0].bool() if masked else torch.ones(len(steps), dtype=torch.bool)
        values = [observations[: self.window], actions, mask]
        if self._future:
            values.append(self._future_of(trajectory, end, observations))
        if self.goal_conditional:
            values.append(self._goal(trajectory, others, self.window))
        return self._finish(values)

    def _future_of(self, trajectory: int, end: int, like: Tensor) -> Tensor:
        low, high = end + self.min_future_sep, self.dataset.get_seq_length(trajectory) - self._future
        if low >= high:
            return like.new_zeros(self._future, *like.shape[1:])
        start = high if self.only_sample_tail else int(np.random.randint(low, high))
        return self.dataset.get_frames(trajectory, range(start, start + self._future))[0]


class PolicySlicerDataset(_Slicer):
    """Windows for VQ-BeT: `window` observations, `window + action_window - 1` actions, and a goal.

    The goal has a row for each observation with `use_libero_goal`, and is otherwise ones [1, 1, 1]. Windows
    that reach back before the start repeat the first step. Without `vqbet_get_future_action_chunk`, windows
    go on to the end of the trajectory, and repeat its last action beyond it. Failures have no windows.
    """

    def __init__(
        self,
        dataset: Any,
        window: int,
        action_window: int,
        vqbet_get_future_action_chunk: bool = True,
        *,
        transform: Transform | None = None,
        use_libero_goal: bool = False,
    ) -> None:
        _at_least(1, window=window, action_window=action_window)
        self.window, self.action_window, self.use_libero_goal = window, action_window, use_libero_goal
        after = action_window - 1 if vqbet_get_future_action_chunk else 0
        shortest = max(window + after, action_window)
        super().__init__(
            dataset,
            transform,
            shortest=shortest,
            num_partial=window - 1,
            span=window,
            after=after,
            failures=False,
        )

    def get_seq_length(self, idx: int) -> int:
        return self.window

    def __getitem__(self, idx: int) -> tuple[Tensor, ...]:
        trajectory, start, end, stop = self._locate(idx)
        last, extra = stop - 1, self.action_window - 1
        steps = [min(step, last) for step in _padded(range(start, end + extra), self.window + extra)]
        observations, actions, *others = self.dataset.get_frames(trajectory, steps)
        goal = self._goal(trajectory, others, self.window) if self.use_libero_goal else torch.ones(1, 1, 1)
        return self._finish([observations[: self.window], actions, goal])


def get_train_val_sliced(
    traj_dataset: Any,
    train_fraction: float = 0.9,
    random_seed: int = 42,
    window_size: int = 10,
    **options: Any,
) -> tuple[TrajectorySlicerDataset, TrajectorySlicerDataset]:
    """Split by trajectory, and slice both parts with the `options` of `TrajectorySlicerDataset`."""
    parts = split_traj_datasets(traj_dataset, train_fraction, random_seed)
    training, validation = (TrajectorySlicerDataset(part, window_size, **options) for part in parts)
    return training, validation


def _padded(steps: range, length: int) -> list[int]:
    return [steps[0]] * (length - len(steps)) + list(steps)


def _at_least(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is None or value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
