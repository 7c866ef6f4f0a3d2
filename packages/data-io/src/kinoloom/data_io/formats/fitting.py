"""The last step of reading: gives a dataset what its catalogue entry knows and its files do not."""

import re
from collections.abc import Sequence

from ..catalogue import Entry, entries
from ..episode import Dataset
from ..errors import DatasetError
from ..meaning import Fact, Origin
from .carried import know_carried

_OWN_LAYOUTS = ("something_something", "epic_kitchens", "panda", "ego4d", "droid", "agibot")
"""Formats that only one dataset has."""
_RGB_COPY_SIZE = (256, 256)


def fit(dataset: Dataset, asked: Entry | None) -> None:
    """Apply the entry that was asked for, or else the one that the files say they are."""
    if dataset.format == "lerobot":
        know_carried(dataset)
    own = _own_entry(dataset)
    if asked is None:
        if own is not None:
            _know_facts(own, dataset)  # They hold even for a copy with other columns.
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
        _know_facts(asked, dataset)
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
        for key, value in (("action", action), ("state", state), ("fps", not dataset.fps and entry.fps)):
            if value:
                dataset.know(key, value, origin=_origin(entry, key))
    dataset.entry = entry


def _know_facts(entry: Entry, dataset: Dataset) -> None:
    """A copy in another format keeps the way up, but its maker may have corrected colours and steps."""
    is_original = entry.format == dataset.format
    if entry.mirrored:
        dataset.know("way_up", "mirrored", origin="catalogue")
    if dataset.fact("channels").origin == "unknown":
        if is_original and "channels" in entry.references:
            dataset.know("channels", "rgb", origin=_origin(entry, "channels"))
        named = filter(None, (_find(name, dataset.cameras) for name in entry.bgr))
        # Where the publisher swapped every camera, their names in this copy do not matter.
        for camera in dataset.cameras if entry.bgr and entry.bgr == entry.cameras else named:
            order = _order_of(entry, dataset, camera) if is_original else None
            dataset.know("channels", order, camera, "catalogue" if order else "unknown")
    if not is_original:
        return
    for camera in dataset.depth_cameras if entry.raw_depth else ():
        dataset.know("depth", None, camera, "unknown")
    if entry.filler is not None:
        lacks_last = dataset.fact("filler") == Fact((), "file")  # As in a copy that was cut short.
        filler = tuple(step for step in entry.filler if step >= 0 or not lacks_last)
        dataset.know("filler", filler, origin="catalogue")


def _order_of(entry: Entry, dataset: Dataset, camera: str) -> str | None:
    """The order of a camera that the publisher stored as BGR and PNG. None for a copy of unknown making."""
    from .rlds.reader import RldsDataset

    if not entry.has_rgb_copies or not isinstance(dataset, RldsDataset):
        return "bgr"
    return {None: "bgr", _RGB_COPY_SIZE: "rgb"}.get(dataset.jpeg_size(camera))


def _origin(entry: Entry, key: str) -> Origin:
    # That the columns are the action is plain from their names, even where their meaning is not.
    return "unknown" if key != "action" and entry.references.get(key) == "unknown" else "catalogue"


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
