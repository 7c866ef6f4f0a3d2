"""The dataset of an edit list: the episodes of its sources, one after the other."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..meaning import SETTINGS, as_toml
from .columns import width_of
from .forwarding import SameEpisode, View
from .reordering import in_order_of

SAME_RATE = 0.02
"""Rates that differ by at most this share, as 29.97 and 30 do, count as one."""


class JoinedDataset(View):
    """It has the columns that all `sources` have. They must agree on all that a model would meet."""

    def __init__(self, path: Path, sources: Sequence[Dataset]) -> None:
        super().__init__(first := sources[0])
        sources = [first, *(in_order_of(first, other) for other in sources[1:])]
        for other in sources[1:]:
            _require_alike(path, first, other)
        self.path, self.sources = path, sources
        self.source_paths = tuple(root for each in sources for root in each.source_paths or [each.path])
        self.lengths = np.concatenate([each.lengths for each in sources])
        self._starts: list[int] = np.cumsum([0, *map(len, sources)]).tolist()
        self.notes = tuple(dict.fromkeys(note for each in sources for note in each.notes))
        if len(sources) > 1:
            self._join_names()
            self._join_episodes()

    def _join_names(self) -> None:
        sources = self.sources
        self.format = " + ".join(dict.fromkeys(each.format for each in sources))
        for attribute in ("version", "robot", "entry"):
            if any(getattr(it, attribute) != getattr(self, attribute) for it in sources):
                setattr(self, attribute, None)
        self.fps = self.fps if all(_is_same_rate(self.fps, each.fps) for each in sources) else None
        for attribute in ("columns", "depth_cameras"):
            names = dict.fromkeys(name for each in sources for name in getattr(each, attribute))
            common = tuple(n for n in names if all(n in getattr(each, attribute) for each in sources))
            setattr(self, attribute, common)
            if rest := [name for name in names if name not in common]:
                self.notes += (f"left out, as some sources lack them: {', '.join(rest)}",)
        self.labels = {n: v for each in sources for n, v in each.labels.items() if n in self.columns}
        self.reads_outside = any(each.reads_outside for each in sources)
        self.needs_files = any(each.needs_files for each in sources)
        self.reads_in_bulk = all(each.reads_in_bulk for each in sources)
        self.has_fixed_tasks = all(each.has_fixed_tasks for each in sources)
        self.has_wordings = any(each.has_wordings for each in sources)
        # Each source has corrected its own pictures, so a fact in which they differ describes none of these.
        self.meaning = {
            place: fact for place, fact in self.meaning.items() if not SETTINGS[place[0]].per_camera
        }
        for key, camera in product(("channels", "way_up", "depth"), (*self.cameras, *self.depth_cameras)):
            if len({each.fact(key, camera).value for each in sources}) == 1:
                self.meaning = self.meaning | {(key, camera): self.source.fact(key, camera)}
        if filled := [fact for each in sources if (fact := each.fact("filler")).value]:
            self.know("filler", sorted({step for f in filled for step in f.value}), origin=filled[0].origin)

    def _join_episodes(self) -> None:
        parts = list(zip(self.sources, self._starts, strict=False))
        if any(each.failed is not None for each in self.sources):
            flags = [np.zeros(len(it), bool) if it.failed is None else it.failed for it in self.sources]
            self.failed = np.concatenate(flags)
        if any(each.recordings is not None for each in self.sources):
            self.recordings = np.concatenate([start + _recordings(each) for each, start in parts])
        splits: dict[str, list[NDArray[np.int64]]] = {}
        for each, start in parts if any(each.splits for each in self.sources) else ():
            for name, episodes in (each.splits or {"train": np.arange(len(each))}).items():
                splits.setdefault(name, []).append(start + episodes)
        self.splits = {name: np.concatenate(episodes) for name, episodes in splits.items()}

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        for part, run in groupby(indices, self._part_of):
            start = self._starts[part]
            for index, read in self.sources[part].read_columns([each - start for each in run], names):
                yield start + index, read

    def origins(self) -> list[tuple[Dataset, NDArray[np.int64]]]:
        return [(each, np.arange(len(each))) for each in self.sources]

    def expects_instructions(self) -> bool:
        return any(each.expects_instructions() for each in self.sources)

    def rates(self) -> NDArray[np.float64]:
        return np.concatenate([each.rates() for each in self.sources])

    def problems(self) -> Iterator[str]:
        for each in self.sources:
            yield from each.problems()

    def _episode(self, index: int) -> Episode:
        part = self._part_of(index)
        return JoinedEpisode(self, index, self.sources[part]._episode(index - self._starts[part]))

    def _part_of(self, index: int) -> int:
        return bisect_right(self._starts, index) - 1


class JoinedEpisode(SameEpisode):
    dataset: JoinedDataset

    @property
    def cameras(self) -> list[str]:
        own = self.source.cameras
        return [camera for camera in self.dataset.cameras if camera in own]

    @property
    def depth_cameras(self) -> list[str]:
        own = self.source.depth_cameras
        return [n for n in own if n in self.dataset.depth_cameras] if self.dataset.sources[1:] else own

    @property
    def columns(self) -> list[str]:
        return list(self.dataset.columns) if self.dataset.sources[1:] else self.source.columns


def _recordings(dataset: Dataset) -> NDArray[np.int64]:
    """The number of each episode's recording, below the number of episodes."""
    given = dataset.recordings
    return np.arange(len(dataset)) if given is None else np.unique(given, return_inverse=True)[1]


def _require_alike(path: Path, first: Dataset, other: Dataset) -> None:
    for what, values, remedy in _comparisons((first, other)):
        if values[0] != values[1]:
            raise DatasetError(
                f"{path}: the sources disagree on {what}: {as_toml(values[0])} in {first.path}, and "
                f"{as_toml(values[1])} in {other.path}; {remedy}, or train on them as members of data.mix"
            )


def _comparisons(pair: tuple[Dataset, Dataset]) -> Iterator[tuple[str, list[Any], str]]:
    """Each thing that two sources must share, its value in both, and the remedy."""
    first, other = pair
    yield "the cameras", [sorted(it.cameras) for it in pair], "`rename` one, list the shared `cameras`"
    yield "the action", [it.action_columns for it in pair], "`rename` its columns, set `action`"
    yield "the state", [it.state_columns for it in pair], "`rename` its columns, set `state`"
    for name in (*first.action_columns, *first.state_columns):
        if all(it.lengths.any() for it in pair):
            yield f"the width of {name}", [width_of(it, name) for it in pair], "choose a slice of it"
        if all(name in it.labels for it in pair):
            yield (
                f"the numbers of {name}",
                [list(it.labels[name]) for it in pair],
                "give them the same names, choose slices that have",
            )
    if first.action_columns:
        if not _is_same_rate(first.fps, other.fps):
            yield "the rate", [it.fps or "none" for it in pair], "set `fps` above the first source"
        for key in ("observation", "executed"):
            yield f"`{key}`", [it.fact(key).value for it in pair], "correct it in a source's table"
    mirrored = [sorted(c for c in it.cameras if it.fact("way_up", c).value == "mirrored") for it in pair]
    yield "the mirrored cameras", mirrored, "correct `way_up` in a source's table"


def _is_same_rate(first: float | None, other: float | None) -> bool:
    return bool(first and other and abs(first / other - 1) <= SAME_RATE)
