"""An edit list: a TOML file that names datasets, says what their files do not, and edits them."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.toml import read_toml

from ..episode import Dataset
from ..errors import DatasetError
from ..meaning import SETTINGS, Setting, Stated, checked, dotted, is_list_of, is_text
from ..storage import as_path, is_remote
from ..storage.reading import inside
from .checksums import require_unchanged
from .corrections import RetimedDataset
from .cuts import Cut, CutDataset
from .joining import SAME_RATE, JoinedDataset
from .renaming import RenamedDataset
from .stating import require_episodes
from .view import EditedDataset

OpenSource = Callable[[Path, str | None, Stated], Dataset]
"""Opens a path, given its name in the catalogue and the stated facts."""

_VERSION = 1
_MOST_SOURCES = 1000


def _is_path(value: Any) -> bool:
    return is_text(value) and bool(value.strip()) and "\0" not in value


def _are_tables(value: Any) -> bool:
    return all(isinstance(each, dict) for each in _listed(value))


def _are_texts(value: Any) -> bool:
    return isinstance(value, dict) and all(is_text(each) and each for each in value.values())


def _are_cuts(value: Any) -> bool:
    return isinstance(value, dict) and all(key.isdecimal() and _are_tables(value[key]) for key in value)


_STEP = Setting(lambda value: type(value) is int and value >= 0, "a step, from 0", 12)
_CUT = {"start": _STEP, "stop": _STEP, "task": Setting(is_text, "text", "fold the cloth")}
_EDITS = {
    "path": Setting(_is_path, "a path", "monday"),
    "name": Setting(is_text, "a name in the catalogue", "bridge"),
    "rename": Setting(_are_texts, "a table of old and new names", {"cam0": "top"}),
    "drop": Setting(is_list_of(int), "a list of episode numbers", [0, 7]),
    "episodes": Setting(_are_cuts, "a table by episode number", {"3": {"start": 12, "stop": 200}}),
    "where": Setting(is_list_of(str), "a list of conditions", ["motion > 0.5", "cuts == 0"]),
    "scores": Setting(_is_path, "a path", "scores.csv"),
    "checksums": Setting(_are_texts, "a table by episode number", {"3": "0a1b2c3d"}),
}
_TOP = {
    "version": Setting(lambda value: value == _VERSION, f"{_VERSION}, which this kinoloom reads", _VERSION),
    "source": Setting(_are_tables, "one or more [[source]] tables", [{"path": "monday"}]),
    "cameras": Setting(is_list_of(str), "a list of cameras", ["top"]),
} | {key: SETTINGS[key] for key in ("state", "action", "fps")}


def is_edit_list(path: Path) -> bool:
    return path.suffix.lower() == ".toml" and not path.is_dir()


def read_edit_list(path: Path, open_source: OpenSource, *, allow_outside: bool) -> Dataset:
    """The dataset that an edit list describes. A list at a URL may name only what lies beside it."""
    top, tables = checked_tables(read_toml(path, DatasetError), path)
    sources = []
    for place, table in tables.items():
        with _within(place):
            facts = {key: value for key, value in table.items() if key in SETTINGS}
            source = open_source(located(table["path"], path, allow_outside), table.get("name"), facts)
            scores = located(table["scores"], path, allow_outside) if "scores" in table else None
            sources.append(_edited(source, table, top, path, scores))
    if not any(map(len, sources)):
        raise DatasetError(f"{path} leaves no episode; drop fewer")
    return JoinedDataset(path, sources)


def checked_tables(tree: Mapping[str, Any], path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The settings above the sources, and each source's table under its name for messages."""
    if misplaced := [key for key in tree if key not in _TOP and key in _EDITS | SETTINGS]:
        raise DatasetError(f"{path}: {misplaced[0]} is about one source; move it below a line [[source]]")
    top = checked(tree, path, _TOP)
    tables = _listed(top.get("source", []))
    if not 0 < len(tables) <= _MOST_SOURCES:
        raise DatasetError(
            f"{path} names {len(tables)} datasets; give it 1 to {_MOST_SOURCES} [[source]] tables, each with "
            'a line such as path = "monday"'
        )
    places = [f"{path}, source {number + 1}" if tables[1:] else f"{path}" for number in range(len(tables))]
    return top, {place: _checked_source(table, place) for table, place in zip(tables, places, strict=True)}


def _checked_source(table: Mapping[str, Any], place: str) -> dict[str, Any]:
    if "cameras" in table:
        raise DatasetError(f"{place}: cameras is about all sources; move it above the first [[source]]")
    if isinstance(table.get("rename"), dict):
        table = {**table, "rename": dotted(table["rename"])}
    table = checked(table, place, _EDITS | SETTINGS)
    if "path" not in table:
        raise DatasetError(f'{place}: a [[source]] has no path; add a line such as path = "monday"')
    cuts: dict[int, list[dict[str, Any]]] = {}
    for key, value in table.get("episodes", {}).items():
        if int(key[:20]) in cuts:
            raise DatasetError(f"{place} names episodes.{int(key[:20])} twice; join the two")
        cuts[int(key[:20])] = [checked(each, f"{place}, episodes.{key}", _CUT) for each in _listed(value)]
    return table | {"episodes": cuts}


def located(text: str, path: Path, allow_outside: bool) -> Path:
    if is_remote(path) and not allow_outside:
        return path.parent / inside("/" + text if is_remote(text) else text, path)
    if is_remote(text):
        return as_path(text)
    text = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 - Path's raises for ~nobody
    return Path(text) if text.startswith("/") else path.parent / text


def require_same_episodes(source: Dataset, table: Mapping[str, Any], path: Path) -> None:
    """Refuse a table whose numbers name episodes that are not there, or no longer the same."""
    for key in ("drop", "episodes", "failed"):
        require_episodes(source, key, table.get(key, ()))
    require_unchanged(source, named_episodes(table), table.get("checksums", {}), path)


def named_episodes(table: Mapping[str, Any]) -> set[int]:
    return {*table.get("drop", ()), *table["episodes"], *table.get("failed", ())}


def as_chosen(source: Dataset, table: Mapping[str, Any], top: Mapping[str, Any]) -> Dataset:
    """All of a source's steps, under the list's names and with its columns and cameras."""
    if table.get("rename"):
        source = RenamedDataset(source, table["rename"])
    choices = {key: top[key] for key in ("state", "action", "cameras") if key in top}
    return EditedDataset(source, **choices) if choices else source


def _edited(
    source: Dataset, table: Mapping[str, Any], top: Mapping[str, Any], path: Path, scores: Path | None
) -> Dataset:
    dropped, parts, fps = set(table.get("drop", ())), table["episodes"], top.get("fps")
    require_same_episodes(source, table, path)
    notes = []
    if table.get("where"):
        from .filtering import passing  # Its readers of tables would slow every command's start.

        kept, note = passing(source, table["where"], scores)
        dropped, notes = dropped.union(np.flatnonzero(~kept).tolist()), [note]
    source = as_chosen(source, table, top)
    strides = np.ones(len(source))
    if fps and source.fps != fps:
        if np.isnan(rates := source.rates()).all():
            source, fps = RetimedDataset(source, fps), None
        else:
            strides = np.nan_to_num(rates / fps, nan=1.0)
    if not (dropped or parts or (fps and source.fps != fps)):
        return source
    cuts = [
        _cut(source, index, part, float(strides[index]))
        for index in range(len(source))
        if index not in dropped
        for part in parts.get(index, ({},))
    ]
    view = CutDataset(source, cuts, fps=fps)
    view.notes += tuple(notes)
    return view


def _cut(source: Dataset, index: int, part: Mapping[str, Any], stride: float) -> Cut:
    length = int(source.lengths[index])
    start, stop = part.get("start", 0), part.get("stop", length)
    if ("start" in part or "stop" in part) and not start < stop <= length:
        if length == 1 and next(source[index].problems(), None):  # Its length is unknown.
            return Cut(index, range(1), part.get("task"))
        raise DatasetError(
            f"episodes.{index} would keep the steps from {start} to before {stop}, but {source[index]} has "
            f"{length}; give a start below the stop, and a stop of at most {length}"
        )
    if stride < 1 - SAME_RATE:
        raise DatasetError(f"{source[index]} runs at {source[index].fps:g} fps; set fps to that or less")
    return Cut(index, _every(start, stop, stride), part.get("task"))


def _every(start: int, stop: int, stride: float) -> range | NDArray[np.int64]:
    """The steps nearest to each multiple of `stride`."""
    stride = min(stride, max(stop, 1))
    if abs(stride / round(stride) - 1) <= SAME_RATE:
        return range(start, stop, round(stride))
    steps: NDArray[np.int64] = np.rint(np.arange(0, stop - start, stride)).astype(np.int64) + start
    return steps[steps < stop]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"{place}: {error}") from error
