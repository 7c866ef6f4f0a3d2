import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from ..errors import DatasetError, StorageError

_LISTED_RANGES = 8
_LINES_OF_A_KIND = 3
_EPISODE = re.compile(r"\bepisode \d+\b( \([^()]*\)(?= of))?")
_PARTICULARS = re.compile(r"((?<!\w)'[^']*')|/.*?\.\w{1,8}(?![^\s,:;)])|\d(?:[\d.,\- ]*\d)?|(?<=step)s")
"""Paths and numbers, but for those in quoted names."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault or note."""

    episode: int | None
    """The episode's position in the dataset; None for the dataset as a whole."""
    kind: str
    """What was checked: metadata, column, nonfinite, timestamps, instruction, pictures, duplicate."""
    message: str


@dataclass
class Findings:
    """All that a check found, in the order of the episodes."""

    faults: list[Finding] = field(default_factory=list)
    """What would stop or spoil a run."""
    notes: list[Finding] = field(default_factory=list)
    """What is unusual, but is read correctly."""


class Recorder:
    """Adds the findings of one episode, each once, though one missing file fails many reads."""

    def __init__(self, findings: Findings, episode: int | None) -> None:
        self._findings, self._episode = findings, episode
        self._seen: set[str] = set()

    def fault(self, kind: str, message: str) -> None:
        self._add(self._findings.faults, kind, message)

    def note(self, kind: str, message: str) -> None:
        self._add(self._findings.notes, kind, message)

    @contextmanager
    def reading(self, kind: str, what: str) -> Iterator[None]:
        """Record whatever the block raises as a fault, since it would stop a run, and go on."""
        try:
            yield
        except DatasetError as error:
            self.fault(kind, str(error))
        except StorageError:
            raise
        except Exception as error:
            self.fault(kind, f"{what} cannot be read ({type(error).__name__}: {error})")

    def _add(self, findings: list[Finding], kind: str, message: str) -> None:
        if message not in self._seen:
            self._seen.add(message)
            findings.append(Finding(self._episode, kind, message))


def by_cause(findings: Iterable[Finding]) -> Iterator[tuple[str, list[int]]]:
    """Each cause once, with its episodes. Of many that differ only in files and numbers, one is told."""
    kinds: dict[tuple[bool, str], dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in findings:
        cause = _EPISODE.sub("the episode", finding.message).removeprefix("the episode: ")
        cause = finding.message if finding.episode is None else cause
        kind = _PARTICULARS.sub(lambda found: found[1] or "", cause)
        kinds[finding.episode is None, kind][cause].append(finding)
    for causes in kinds.values():
        if len(causes) > _LINES_OF_A_KIND:
            alike = [finding for some in causes.values() for finding in some]
            causes = {f"{alike[0].message} (and {len(causes) - 1} more like it, which --json lists)": alike}
        for cause, some in causes.items():
            episodes = sorted({finding.episode for finding in some if finding.episode is not None})
            yield cause if some[1:] else some[0].message, episodes


def listed(noun: str, numbers: Iterable[int], *, whole: bool = False) -> str:
    """Ascending numbers as "step 4" or "steps 0-3, 7". Unless `whole`, a long list ends in a count."""
    values = np.unique(np.fromiter(numbers, np.int64))
    runs = np.split(values, np.flatnonzero(np.diff(values) > 1) + 1)
    shown = runs if whole else runs[:_LISTED_RANGES]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in shown)
    rest = len(values) - sum(map(len, shown))
    return f"{noun}{'s' if len(values) > 1 else ''} {text}" + (f" and {rest} more" if rest else "")
