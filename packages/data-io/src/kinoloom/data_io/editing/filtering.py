"""Chooses episodes by their columns: a manifest's own, a table of scores, and those that all have."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.errors import suggest

from ..episode import Dataset
from ..errors import DatasetError
from ..formats.videos.table_row import key
from ..storage import as_path
from .conditions import OR, Cells, Condition
from .cuts import Cut, CutDataset
from .scores import read_scores

_SUMMARIES: dict[str, Callable[[NDArray[Any]], Any]] = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "first": lambda values: values[0].mean(),
    "last": lambda values: values[-1].mean(),
}
_SUMMARY = re.compile(rf"({'|'.join(_SUMMARIES)})\s*\((.+)\)", re.IGNORECASE)
_SCORED = ("motion", "cuts", "brightness")


def filter_episodes(dataset: Dataset, where: Sequence[str], scores: str | Path | None = None) -> Dataset:
    """A view with the episodes that meet all conditions in `where`, such as "motion > 0.5".

    A condition may name any column of the dataset's manifest, or of the table at `scores`.
    """
    if not where:
        return dataset
    kept, note = passing(
        dataset, [where] if isinstance(where, str) else where, as_path(scores) if scores else None
    )
    view = CutDataset(dataset, [Cut(int(i), range(dataset.lengths[i])) for i in np.flatnonzero(kept)])
    view.notes += (note,)
    return view


def passing(dataset: Dataset, where: Sequence[str], scores: Path | None) -> tuple[NDArray[np.bool_], str]:
    """Whether each episode meets all conditions, and a sentence about those that do not."""
    conditions = [Condition.parse(text) for text in where]
    wanted = {key(each.column) for each in conditions}
    tables = [read_scores(scores, dataset, wanted)] if scores else []
    if not wanted <= {key(name) for table in tables for name in table}:
        tables.append(dataset.annotations(wanted))
    kept, counts = np.ones(len(dataset), bool), []
    for condition in conditions:
        passed = condition.holds(_column(dataset, condition.column, tables))
        counts.append(f"{np.count_nonzero(~passed):,} fail {condition.text}")
        kept &= passed
    failing = "; ".join(counts)
    if not kept.any():
        raise DatasetError(
            f"none of the {len(kept):,} episodes of {dataset.path} passes ({failing}); loosen `where`"
        )
    return kept, f"episodes filtered out: {np.count_nonzero(~kept):,} of {len(kept):,} ({failing})"


def _column(dataset: Dataset, name: str, tables: Sequence[dict[str, list[str] | None]]) -> Cells:
    if name.lower() not in _AS_READ:
        for table in tables:
            alike = [each for each in table if key(each) == key(name)]
            if alike and (found := table[name if name in alike else alike[0]]) is not None:
                return found
    if common := (_AS_READ | _COMMON).get(name.lower()):
        return common(dataset)
    if (summary := _SUMMARY.fullmatch(name)) and (column := summary[2].strip()) in dataset.columns:
        return _summarized(dataset, column, _SUMMARIES[summary[1].lower()])
    if name in dataset.columns:
        raise DatasetError(
            f"{name} has a value at each step; compare one for the episode, such as max({name})"
        )
    known = [*(each for table in tables for each in table), *_AS_READ, *_COMMON]
    remedy = suggest(name, [*dict.fromkeys(known), *(f"max({each})" for each in dataset.columns)])
    if name.lower() in _SCORED:
        remedy = "run `episodes score`, and give its table as `scores`"
    raise DatasetError(f"{dataset.path} has no column {name!r} to filter by; {remedy}")


def _summarized(dataset: Dataset, column: str, summary: Callable[[NDArray[Any]], Any]) -> Cells:
    values = np.full(len(dataset), np.nan)
    for index, read in dataset.read_columns(np.flatnonzero(dataset.lengths).tolist(), [column]):
        values[index] = float(str(summary(read[column] + 0)))  # As text, a float32's 0.1 is 0.1.
    return values


def _sides(dataset: Dataset, axis: int) -> Cells:
    sides = np.full(len(dataset), np.nan)
    for episode in dataset if dataset.cameras else ():
        try:
            sides[episode.index] = episode.frame_size(dataset.cameras[0])[axis]
        except DatasetError:
            continue
    return sides


def _splits(dataset: Dataset) -> Cells:
    names = np.full(len(dataset), "", object)
    for name, episodes in dataset.splits.items():
        names[episodes] = name
    return list(names)


_AS_READ: dict[str, Callable[[Dataset], Cells]] = {
    "episode": lambda dataset: np.arange(len(dataset), dtype=float),
    "task": lambda dataset: [OR.join(episode.wordings) for episode in dataset],
    "steps": lambda dataset: dataset.lengths.astype(float),
}
"""They mean the same in every dataset."""
_COMMON: dict[str, Callable[[Dataset], Cells]] = {
    "name": lambda dataset: [episode.name or "" for episode in dataset],
    "caption": _AS_READ["task"],
    "split": _splits,
    "fps": lambda dataset: dataset.rates(),
    "seconds": lambda dataset: dataset.lengths / dataset.rates(),
    "height": lambda dataset: _sides(dataset, 0),
    "width": lambda dataset: _sides(dataset, 1),
    "failed": lambda it: np.zeros(len(it)) if it.failed is None else it.failed.astype(float),
}
"""A table's column of the same name comes first."""
