"""What the dimensions of a dataset's actions mean, judged from its names and some of its episodes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from kinoloom.norm_stats import ActionLayout, Dimensions, infer_layout

from ..editing import executed_steps
from ..episode import Dataset
from ..errors import DatasetError
from ..sampling import evenly

_PROBED_EPISODES, _PROBED_STEPS = 100, 2000


def action_layout(
    dataset: Dataset,
    episodes: Iterable[int] | None = None,
    *,
    relative: Dimensions = "auto",
    angles: Dimensions = "auto",
    quaternions: Dimensions = "auto",
) -> ActionLayout:
    """How a dataset's actions pair with its state, which are relative, and which are rotations.

    It reads up to 100 of the `episodes`, evenly spread, and passes over those that cannot be read. The
    options are those of `norm_stats.infer_layout`, and names are those of `Dataset.labels`.
    """
    dataset = executed_steps(dataset)
    chosen = np.arange(len(dataset)) if episodes is None else np.fromiter(episodes, np.int64)
    pairs, fault = [], DatasetError(f"{dataset.path} has no frames in the chosen episodes; choose others")
    parts = dataset.state_columns, dataset.action_columns
    for index in evenly(chosen[dataset.lengths[chosen] > 0].tolist(), _PROBED_EPISODES):
        try:
            [(_, columns)] = dataset.read_columns([index], list(dict.fromkeys(chain(*parts))))
        except DatasetError as error:
            fault = error
            continue
        if all(len(rows) == dataset.lengths[index] for rows in columns.values()):
            first = {name: rows.reshape(len(rows), -1)[:_PROBED_STEPS] for name, rows in columns.items()}
            state, actions = (
                np.hstack([first[name] for name in names]) if names else None for names in parts
            )
            pairs.append((state, actions))
    if not pairs:
        raise fault
    [(usual, _)] = Counter(map(_widths, pairs)).most_common(1)
    try:
        return infer_layout(
            [pair for pair in pairs if _widths(pair) == usual],
            state_names=_names(dataset, dataset.state_columns),
            action_names=_names(dataset, dataset.action_columns),
            relative=relative,
            angles=angles,
            quaternions=quaternions,
        )
    except ValueError as error:
        raise DatasetError(f"{dataset.path}: {error}") from None


def _widths(pair: Sequence[Any]) -> tuple[int, ...]:
    return tuple(0 if rows is None else rows.shape[1] for rows in pair)


def _names(dataset: Dataset, columns: Sequence[str]) -> list[str]:
    """Where a column has no labels there are too few, and they count for nothing."""
    return [label for column in columns for label in dataset.labels.get(column, ())]
