"""Whether an episode failed, by the flag or the file path that its record holds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from .info import Feature
from .values import EpisodeRecord

UNKNOWN, SUCCEEDED, FAILED = -1, 0, 1

_FLAGS = ("success", "is_success", "successful", "episode_success")
_FOLDER = re.compile(r"(?:^|/)(success|failure)(?=/)")
"""DROID sorts its recordings into such folders."""


@dataclass(frozen=True)
class OutcomeMarks:
    """The features that tell an episode's outcome."""

    flag: Feature | None
    rated: Feature | None
    """RT-1's flag means something only in the episodes that were rated."""
    path: Feature | None

    @classmethod
    def among(cls, steps: Mapping[str, Feature], once: Mapping[str, Feature]) -> "OutcomeMarks":
        # A step's own `success` is about that step. BC-Z repeats the episode's at each one.
        candidates = [*once.values(), *(f for name, f in steps.items() if name.endswith("episode_success"))]
        flags = {f.key: f for f in candidates if f.encoding == "none" and f.shape in ((), (1,))}
        flag = next((f for key, f in flags.items() if key.rpartition("/")[2] in _FLAGS), None)
        path = once.get("episode_metadata/file_path")
        return cls(flag, flags.get("aspects/has_aspects"), path if path and path.encoding == "text" else None)

    def features(self) -> list[Feature]:
        return [feature for feature in (self.flag, self.rated, self.path) if feature]

    def of(self, record: EpisodeRecord) -> int:
        try:
            if self.flag and (not self.rated or _holds(record, self.rated)):
                return SUCCEEDED if _holds(record, self.flag) else FAILED
            folders = _FOLDER.findall(record.whole_text(self.path)) if self.path else []
        except ValueError:  # Reading the episode tells of its damage.
            return UNKNOWN
        return (FAILED if folders[-1] == "failure" else SUCCEEDED) if folders else UNKNOWN


def _holds(record: EpisodeRecord, flag: Feature) -> bool:
    whole = record if flag.key.startswith("steps/") else replace(record, length=1)
    return bool((whole.numbers(flag) >= 0.5).any())
