"""Decides what several files have in common, so that an odd one is at fault and the others are not."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from ...errors import DatasetError
from .contents import Contents

_T = TypeVar("_T", bound=Hashable)
_FAILED = re.compile(
    r"/fail(ed|ures?)?(_(episodes|demos|data))?/|[/_]fail(ed|ures?)(\.[^./]*)?\Z", re.IGNORECASE
)


def commonest(values: Iterable[_T]) -> _T:
    return Counter(values).most_common(1)[0][0]


def require_one_dataset(files: Mapping[str, Contents]) -> None:
    """Refuse files that hold the same demos, as robomimic's downloads do, and those with no usual kind."""
    owners: dict[str, str] = {}
    for file, found in files.items():
        for motion in found.motions:
            if (first := owners.setdefault(motion, file)) != file:
                raise DatasetError(
                    f"{first} and {file} hold the same demonstrations, which would count twice; "
                    "give one of them"
                )
    if len(controls := {found.control: file for file, found in files.items() if found.control}) > 1:
        (mode, file), (other_mode, other), *_ = controls.items()
        raise DatasetError(f"{file} has {mode} actions, and {other} has {other_mode}; give one of them")
    kinds: dict[Hashable, list[str]] = defaultdict(list)
    for file, found in files.items():
        usual = frozenset(name for name in found.arrays if found.shares[name] > 0.5)
        if found.arrays:
            kinds[found.layout, usual if found.layout in ("robomimic", "maniskill") else None].append(file)
    ranked = sorted(kinds.values(), key=len, reverse=True)
    if len(ranked) > 1 and 2 * len(ranked[0]) <= sum(map(len, ranked)):
        raise DatasetError(
            f"{ranked[0][0]} and {ranked[1][0]} hold different arrays, so they are not one dataset; "
            "give one of them"
        )


def is_named_failed(file: str, root: Path) -> bool:
    """Whether a file's name or folder says that it holds failures, as MimicGen's and RoboMIND's do."""
    return bool(_FAILED.search("/" + file.removeprefix(str(root))))
