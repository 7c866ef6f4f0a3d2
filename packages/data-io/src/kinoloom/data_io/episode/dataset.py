"""A sequence of episodes, and what is known of them all."""

import operator
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.files import user_cache

from ..catalogue import Entry
from ..meaning import SETTINGS, Fact, Origin, unstated
from ..storage.fingerprints import folder_fingerprints

if TYPE_CHECKING:
    from .episode import Episode

_HELD_IN = {"fps": "fps", "state": "state_columns", "action": "action_columns", "failed": "failed"}
"""The facts whose values are attributes of a dataset."""


class Dataset(Sequence["Episode"]):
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
    def _episode(self, index: int) -> "Episode": ...

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> "Episode": ...

    @overload
    def __getitem__(self, index: slice) -> list["Episode"]: ...

    def __getitem__(self, index: int | slice) -> "Episode | list[Episode]":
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
