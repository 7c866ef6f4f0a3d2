"""Datasets with no metadata but their episodes: each is opened once, and its facts are kept in an index."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from kinoloom.runtime.terminal import progress

from ...episode import Dataset, Episode
from ...errors import DatasetError
from ...storage import map_concurrently
from ...storage.fingerprints import fingerprint_or_absent
from ...storage.indexes import Arrays, cached_index
from .folders import splits_by_folder

_QUIET_EPISODES = 200


@dataclass(frozen=True)
class Facts:
    """What opening one episode reveals."""

    length: int = 0
    cameras: list[str] = field(default_factory=list)
    columns: dict[str, list[int]] = field(default_factory=dict)
    """The shape of one row of each column."""
    depth_cameras: list[str] = field(default_factory=list)
    fault: str | None = None
    """Why the episode cannot be read. The others stay usable."""


class FactsDataset(Dataset):
    needs_files = has_fixed_tasks = True
    facts: list[Facts]
    unlisted: Sequence[str] = ()
    """Why some folders could not be looked through."""
    _state_names: Sequence[str]
    """The columns that make the state, where the dataset has them."""
    _action_names: Sequence[str]
    """The columns that make the actions, where the dataset has them."""

    @abstractmethod
    def _places(self) -> Sequence[Path]:
        """The file or folder of each episode."""

    def _parts(self, place: Path) -> Sequence[Path]:
        """The files and folders that the facts of the episode at a place come from."""
        return [place]

    @abstractmethod
    def _facts(self, index: int) -> Facts: ...

    def gather(self) -> Self:
        """Find the lengths, and the cameras and columns that are usual among the episodes."""
        fingerprints = list(map_concurrently(self._fingerprint, self._places(), self.path))
        count = len(fingerprints)
        index = cached_index(f"{self.format}-3", self.path, fingerprints, lambda: self._build(count))
        # A fault may have lain outside the files, as a lack of permission does, and be gone by now.
        self.facts = [
            self._facts_or_fault(number) if each["fault"] else Facts(**each)
            for number, each in enumerate(json.loads(index["facts"].tobytes()))
        ]
        self.splits = splits_by_folder(self.path, self._places())
        self.lengths = np.array([1 if each.fault else each.length for each in self.facts], np.int64)
        sound = [each for each in self.facts if each.fault is None]
        if faults := [each.fault for each in self.facts if each.fault]:
            if not sound:
                raise DatasetError(faults[0])
            self.notes += (f"{len(faults)} of the episodes cannot be read, the first as {faults[0]}",)
        self.notes += tuple(self.unlisted)
        self.cameras = self._usual([each.cameras for each in sound], "cameras")
        self.depth_cameras = self._usual([each.depth_cameras for each in sound], "depth cameras")
        shapes = Counter((name, tuple(shape)) for each in sound for name, shape in each.columns.items())
        needed = {*self._state_names, *self._action_names}  # An episode that differs in these is at fault.
        self.columns = tuple(
            name
            for (name, _), episodes in shapes.items()
            if episodes == len(sound) or (name in needed and 2 * episodes > len(sound))
        )
        self.state_columns = tuple(name for name in self._state_names if name in self.columns)
        self.action_columns = tuple(name for name in self._action_names if name in self.columns)
        if uneven := dict.fromkeys(name for name, _ in shapes if name not in self.columns):
            self.notes += (
                f"only single episodes offer the columns that differ among them: {', '.join(uneven)}",
            )
        return self

    def problems(self) -> Iterator[str]:
        return iter(self.unlisted)

    def _usual(self, listed: list[list[str]], kind: str) -> tuple[str, ...]:
        """The names that at least half of the episodes list."""
        counts = Counter(name for names in listed for name in names)
        if rare := [name for name, count in counts.items() if 2 * count < len(listed)]:
            self.notes += (
                f"most episodes lack the {kind} {', '.join(rare)}; open those that have them alone",
            )
        return tuple(name for name in counts if name not in rare)

    def _fingerprint(self, place: Path) -> str:
        try:
            return " ".join(map(fingerprint_or_absent, self._parts(place)))
        except OSError:
            return f"{place}:unlisted"

    def _facts_or_fault(self, index: int) -> Facts:
        try:
            return self._facts(index)
        except DatasetError as error:
            return Facts(fault=str(error))
        except OSError as error:
            place = error.filename or self._places()[index]
            return Facts(fault=f"{place} cannot be read ({error.strerror or error}); check its permissions")

    def _build(self, count: int) -> Arrays:
        facts = []
        with progress("indexing", count, show=count > _QUIET_EPISODES) as advance:
            for found in map_concurrently(self._facts_or_fault, range(count), self.path):
                facts.append(found)
                advance(len(facts), "episodes")
        return {"facts": np.frombuffer(json.dumps([asdict(each) for each in facts]).encode(), np.uint8)}


class FactsEpisode(Episode):
    dataset: FactsDataset

    @property
    def columns(self) -> list[str]:
        return list(self.dataset.facts[self.index].columns or self.dataset.columns)

    def problems(self) -> Iterator[str]:
        if self._fault:
            yield self._fault

    @property
    def _fault(self) -> str | None:
        return self.dataset.facts[self.index].fault

    def _require(self, kind: str, name: str, known: Sequence[str]) -> None:
        """Refuse even the sound parts of a faulty episode, since its length is unknown."""
        if self._fault:
            raise DatasetError(self._fault)
        super()._require(kind, name, known)
