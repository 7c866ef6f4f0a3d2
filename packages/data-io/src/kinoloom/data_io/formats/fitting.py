"""The last step of reading: gives a dataset what its catalogue entry knows and its files do not."""

import re
from collections.abc import Sequence

from ..catalogue import Entry, entries
from ..episode import Dataset
from ..errors import DatasetError
from .carried import know_carried

_OWN_LAYOUTS = ("something_something", "epic_kitchens", "panda", "ego4d", "droid", "agibot")
"""Formats that only one dataset has."""


def fit(dataset: Dataset, asked: Entry | None) -> None:
    """Apply the entry that was asked for, or else the one that the files say they are."""
    if dataset.format == "lerobot":
        know_carried(dataset)
    own = _own_entry(dataset)
    if asked is None:
        if own is not None:
            try:
                _apply(own, dataset)
            except DatasetError as error:
                dataset.notes += (f"the catalogue entry {own.name} is not applied: {error}",)
        return
    if own is not None and own.release_of == asked.name:
        asked = own
    try:
        if own is not None and own.name != asked.name and (asked.tfds or asked.format != own.format):
            raise DatasetError(f"its files say that it is {own.name}")
        _apply(asked, dataset)
    except DatasetError as error:
        raise DatasetError(
            f"{dataset.path} ({dataset.format}) does not fit the catalogue entry {asked.name} "
            f"({asked.format}): {error}; check the path and the name, or leave the name out"
        ) from None


def _own_entry(dataset: Dataset) -> Entry | None:
    if dataset.format == "rlds":
        return next((entry for entry in entries() if getattr(dataset, "name", None) in entry.tfds), None)
    if dataset.format in _OWN_LAYOUTS:
        return next(entry for entry in entries() if entry.format == dataset.format)
    return None


def _apply(entry: Entry, dataset: Dataset) -> None:
    # A plain folder of videos may be clips cut from any dataset, and has no names to compare. The reader of
    # a publisher's own layout has already chosen among the files that were downloaded.
    is_publishers_layout = entry.format == dataset.format and dataset.format in _OWN_LAYOUTS
    if dataset.format != "videos" and not is_publishers_layout:
        main = _find_all("camera", entry.cameras[:1], dataset.cameras)
        others = [found for name in entry.cameras[1:] if (found := _find(name, dataset.cameras))]
        action = _find_all("column", entry.action, dataset.columns)
        state = _find_all("column", entry.state, dataset.columns)
        dataset.cameras = tuple(dict.fromkeys((*main, *others, *dataset.cameras)))
        dataset.action_columns = action or dataset.action_columns
        dataset.state_columns = state or dataset.state_columns
        dataset.fps = dataset.fps or (float(entry.fps) if entry.fps else None)
    dataset.entry = entry


def _find_all(kind: str, wanted: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    found = []
    for each in wanted:
        if (name := _find(each, names)) is None:
            raise DatasetError(f"it has no {kind} {each!r}, but {', '.join(names) or 'none at all'}")
        found.append(name)
    return tuple(found)


def _find(wanted: str, names: Sequence[str]) -> str | None:
    """The shortest name that ends in the wanted one, whether dots or slashes part its words."""
    words = re.split("[./]", wanted)
    return min((n for n in names if re.split("[./]", n)[-len(words) :] == words), key=len, default=None)
