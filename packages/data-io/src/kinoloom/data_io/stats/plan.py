"""What is to be counted, checked against the dataset before the work starts."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import ActionLayout

from ..episode import Dataset
from ..errors import DatasetError
from .layouts import action_layout

DEFAULT_CHUNK_STEPS = 50
EPISODE_ENDS = ("cut", "pad", "drop")

Lane = tuple[str, int | None]
"""One stream of rows with statistics of its own: a column, and a chunk step where steps are kept apart."""


@dataclass(frozen=True)
class ActionChunks:
    """How actions are counted in chunks that start at every frame."""

    steps: int
    relative: tuple[int, ...]
    per_step: bool
    episode_end: str

    @classmethod
    def from_options(
        cls, steps: int | None, relative: Iterable[int], per_step: bool, episode_end: str
    ) -> ActionChunks | None:
        """The chunks that the options describe, or None where no option asks for any."""
        dimensions = tuple(sorted(set(map(operator.index, relative))))
        if episode_end not in EPISODE_ENDS:
            raise DatasetError(f"episode_end cannot be {episode_end!r}; use one of {', '.join(EPISODE_ENDS)}")
        if steps is not None and steps < 1:
            raise DatasetError(f"a chunk needs at least 1 step, not {steps}")
        if steps is None and not (dimensions or per_step or episode_end != "cut"):
            return None
        return cls(steps or DEFAULT_CHUNK_STEPS, dimensions, per_step, episode_end)

    def rows_at(self, step: int, lengths: NDArray[np.int64]) -> int:
        """How many chunks count this step."""
        lost = {"cut": step, "pad": 0, "drop": self.steps - 1}[self.episode_end]
        return int(np.maximum(lengths - lost, 0).sum())


@dataclass(frozen=True)
class RowSpec:
    """Which columns are read, and how their frames become rows. It is small, and travels with every shard."""

    columns: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    """The shape of one frame, for every column to be read; relative actions need more than `columns`."""
    chunks: ActionChunks | None
    chunked: tuple[str, ...]
    skip_nonfinite: bool
    layout: ActionLayout | None = None

    def width(self, name: str) -> int:
        return math.prod(self.shapes[name])


@dataclass(frozen=True)
class StatsPlan:
    spec: RowSpec
    episodes: NDArray[np.int64]
    lanes: dict[Lane, int]
    """The rows of each lane, before any is skipped or lost at a gap."""


def make_plan(
    dataset: Dataset,
    columns: Sequence[str] | None,
    episodes: Iterable[int] | None,
    chunks: ActionChunks | None,
    skip_nonfinite: bool,
    layout: ActionLayout | None = None,
) -> StatsPlan:
    names = _choose_columns(dataset, columns)
    if not names:
        return StatsPlan(RowSpec((), {}, None, (), skip_nonfinite), np.empty(0, np.int64), {})
    chosen = choose_episodes(dataset, episodes)
    if chunks and chunks.relative and layout:
        raise DatasetError("a layout says which dimensions are relative; leave out `relative`")
    transformed = layout or (chunks and chunks.relative)
    helpers = (*dataset.action_columns, *dataset.state_columns) if transformed else ()
    [(_, first)] = dataset.read_columns([int(chosen[0])], list(dict.fromkeys((*names, *helpers))))
    shapes = {name: values.shape[1:] or (1,) for name, values in first.items()}
    names = tuple(name for name in names if 0 not in shapes[name])
    chunked = tuple(name for name in names if chunks and name in dataset.action_columns)
    spec = RowSpec(names, shapes, chunks, chunked, skip_nonfinite, layout)

    lengths = dataset.lengths[chosen]
    if chunks:
        _check_chunks(dataset, spec, chunks, int(lengths.max()))
        if chunks.relative:
            spec = replace(spec, layout=_only_relative(dataset, chosen, chunks.relative))
    lanes: dict[Lane, int] = {}
    for name in names:
        if chunks and name in chunked:
            rows = [chunks.rows_at(step, lengths) for step in range(chunks.steps)]
            lanes |= (
                {(name, i): n for i, n in enumerate(rows)} if chunks.per_step else {(name, None): sum(rows)}
            )
        else:
            lanes[name, None] = int(lengths.sum())
    return StatsPlan(spec, chosen, lanes)


def choose_episodes(dataset: Dataset, episodes: Iterable[int] | None) -> NDArray[np.int64]:
    """The chosen episodes that have frames, each once, in the files' order. None is all but failures."""
    if episodes is None:
        chosen = without_failures(dataset, np.arange(len(dataset)))
    else:
        chosen = np.array(sorted(set(map(operator.index, episodes))), dtype=np.int64)
    if (outside := chosen[(chosen < 0) | (chosen >= len(dataset))]).size:
        raise DatasetError(f"{dataset.path} has no episode {outside[0]}; choose from 0 to {len(dataset) - 1}")
    chosen = chosen[dataset.lengths[chosen] > 0]
    if not chosen.size:
        raise DatasetError(f"{dataset.path}: there are no frames to count; choose episodes that have some")
    return chosen


def without_failures(dataset: Dataset, episodes: NDArray[np.int64]) -> NDArray[np.int64]:
    if dataset.failed is None or not len(episodes):
        return episodes
    if dataset.failed[episodes].all():
        raise DatasetError(
            f"{dataset.path}: every chosen episode is a failure, and those are not counted unasked; "
            "add --with-failed, or in Python list them in `episodes`"
        )
    return episodes[~dataset.failed[episodes]]


def default_columns(dataset: Dataset) -> tuple[str, ...]:
    return (*dataset.state_columns, *dataset.action_columns)


def _choose_columns(dataset: Dataset, columns: Sequence[str] | None) -> tuple[str, ...]:
    if columns is None:
        columns = default_columns(dataset)
    names = (columns,) if isinstance(columns, str) else tuple(dict.fromkeys(columns))
    for name in names:
        if name not in dataset.columns:
            known = f"use any of: {', '.join(dataset.columns)}" if dataset.columns else "it has none"
            raise DatasetError(f"{dataset.path} has no numeric column {name!r}; {known}")
    return names


def _check_chunks(dataset: Dataset, spec: RowSpec, chunks: ActionChunks, longest: int) -> None:
    if not spec.chunked:
        actions = ", ".join(dataset.action_columns)
        remedy = f"add {actions} to the columns" if actions else "it has none, so leave out the chunk options"
        raise DatasetError(f"{dataset.path}: chunks are made of actions; {remedy}")
    leaves_a_lane_empty = chunks.episode_end == "drop" or (chunks.per_step and chunks.episode_end == "cut")
    if chunks.steps > longest and leaves_a_lane_empty:
        raise DatasetError(
            f"{dataset.path}: no episode is as long as a chunk of {chunks.steps} steps; "
            f"use chunks of at most {longest}, or pad them"
        )


def _only_relative(dataset: Dataset, episodes: NDArray[np.int64], relative: Sequence[int]) -> ActionLayout:
    """A layout that leaves the state and all other dimensions as they are, as other tools' loaders do."""
    layout = action_layout(dataset, episodes, relative=relative)
    rotations = tuple(each for each in layout.rotations if each.dimensions[0] in relative)
    return replace(layout, rotations=rotations, state_rotations=())
