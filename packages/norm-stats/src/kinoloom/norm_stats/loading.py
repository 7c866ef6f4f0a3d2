"""Reads the statistics files of openpi, lingbot-vla, LeRobot, GR00T, Octo and OpenVLA.

They are all trees of JSON objects whose leaves hold a mean and a std, so one walk reads them all.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .mixture import mix
from .stats import Array, NormStats, require_finite

_USUAL_NAMES = (
    "norm_stats.json",
    "meta/stats.json",
    "meta/episodes_stats.jsonl",
    "stats.json",
    "episodes_stats.jsonl",
    "dataset_statistics.json",
    "statistics.json",
)
_MOMENTS = ("mean", "std", "min", "max")
_PERCENTILE = re.compile(r"[qp](\d\d(?:\.\d+)?)|(\d\d?)(?:st|nd|rd|th)_percentile")
_SPACE = re.compile(r"\s*")
_NOT_STATISTICS = "expected the statistics JSON of openpi, lingbot-vla, LeRobot, GR00T, Octo or OpenVLA"


def load(path: str | os.PathLike[str]) -> dict[str, NormStats]:
    """Read a statistics file, or the usual one in a dataset's or a checkpoint's folder.

    Nested keys are joined with "/", as in "libero_goal/action". LeRobot's statistics per episode are combined
    into those of the dataset, which leaves no quantiles.

    Raises:
        OSError: The file cannot be opened.
        ValueError: It holds no statistics, or damaged ones.
    """
    file = _locate(Path(path))
    try:
        return loads(_read_text(file))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def loads(text: str) -> dict[str, NormStats]:
    """Read statistics from the text of a file that `load` would take."""
    found: dict[str, list[NormStats]] = {}
    try:
        for number, document in enumerate(_documents(text.removeprefix("\ufeff"))):
            per_episode = isinstance(document, dict) and {"episode_index", "stats"} <= document.keys()
            if number and not per_episode:
                raise ValueError(f"holds several JSON values that are not episodes; {_NOT_STATISTICS}")
            for key, stats in _walk(_unwrap(document), (), None, None):
                found.setdefault(key, []).append(stats)
    except RecursionError:
        raise ValueError(f"is nested too deeply; {_NOT_STATISTICS}") from None
    if not found:
        raise ValueError(f"holds no entry with a mean and a std; {_NOT_STATISTICS}")
    return {key: _combine(key, parts) for key, parts in found.items()}


def _locate(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _USUAL_NAMES:
        if (path / name).is_file():
            return path / name
    raise FileNotFoundError(
        f"{path} holds none of {', '.join(_USUAL_NAMES)}; name the statistics file itself"
    )


def _read_text(file: Path) -> str:
    with file.open("rb") as stream:
        # Look at the start first, in case this is a checkpoint of many gigabytes.
        start = stream.read(4096)
        encoding = json.detect_encoding(start)
        opening = start.decode(encoding, errors="replace").lstrip()
        if opening.startswith("version https://git-lfs"):
            raise ValueError("is a Git LFS pointer; fetch the file itself with `git lfs pull`")
        if opening and not opening.startswith("{"):
            raise ValueError(f"does not start with a JSON object; {_NOT_STATISTICS}")
        try:
            return (start + stream.read()).decode(encoding)
        except UnicodeDecodeError as error:
            raise ValueError(f"is not valid {encoding} at byte {error.start}; save it as UTF-8") from None


def _documents(text: str) -> Iterator[Any]:
    """The one value of a JSON file, or each line of a JSON Lines file."""
    decoder = json.JSONDecoder()
    text = text.rstrip()
    position = 0
    while position < len(text):
        space = _SPACE.match(text, position)
        try:
            document, position = decoder.raw_decode(text, space.end() if space else position)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
                "repair it, or write it again"
            ) from None
        yield document


def _unwrap(document: Any) -> Any:
    """The tree without the wrapper of openpi and lingbot-vla, or that of a LeRobot episode."""
    for wrapper in ("norm_stats", "stats"):
        inner = document.get(wrapper) if isinstance(document, dict) else None
        if isinstance(inner, dict) and not _is_entry(inner):
            return {"count": document.get("count")} | inner
    return document


def _is_entry(node: dict[str, Any]) -> bool:
    return any(isinstance(node.get(name), list | int | float | str) for name in ("mean", "std")) or any(
        isinstance(node.get(name), list) for name in ("min", "max", "q01", "q99")
    )


def _walk(node: Any, keys: tuple[str, ...], count: Any, episodes: Any) -> Iterator[tuple[str, NormStats]]:
    """The entries under `node`. A count applies to everything below the object that holds it."""
    if not isinstance(node, dict):
        return
    for name in ("num_transitions", "count"):
        if isinstance(node.get(name), list | int | float | str):
            count = node[name]
    episodes = node.get("num_trajectories", episodes)
    if not keys or not _is_entry(node):
        for key, child in node.items():
            yield from _walk(child, (*keys, key), count, episodes)
    elif node.get("mean") != []:  # Features of no dimensions, such as text, have nothing to offer.
        key = "/".join(keys)
        try:
            yield key, _entry(node, count, episodes)
        except ValueError as error:
            raise ValueError(f"{key!r}: {error}; compute the statistics again from the data") from None


def _entry(node: dict[str, Any], count: Any, episodes: Any) -> NormStats:
    present = {name: value for name, value in node.items() if value is not None}
    for name in ("mean", "std"):
        if name not in present:
            raise ValueError(f"{name} is missing")
    moments: dict[str, Any] = {name: _numbers(name, present[name]) for name in _MOMENTS if name in present}
    if (moments["std"] < 0).any():
        raise ValueError("std is negative")
    quantiles = {
        round(float(match[1] or match[2]) / 100, 12): _numbers(name, value)
        for name, value in present.items()
        if (match := _PERCENTILE.fullmatch(name))
    }
    return NormStats(
        count=_total("count", count),
        episodes=_total("num_trajectories", episodes),
        quantiles=quantiles,
        mask=node.get("mask"),
        **moments,
    )


def _numbers(name: str, value: Any) -> Array:
    try:
        values = np.array(value, ndmin=1)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length") from None
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold only numbers, but is {json.dumps(value)[:60]}")
    require_finite(name, values)
    return values.astype(np.float64)


def _total(name: str, value: Any) -> int | None:
    """A count, which LeRobot wraps in a list, and Octo lists per dataset in a mixture."""
    if value is None:
        return None
    counts = _numbers(name, value)
    if (counts < 0).any() or (counts % 1).any():
        raise ValueError(f"{name} must be a whole number, but is {json.dumps(value)[:60]}")
    return int(counts.sum())


def _combine(key: str, episodes: list[NormStats]) -> NormStats:
    if len(episodes) == 1:
        return episodes[0]
    try:
        if any(episode.count is None for episode in episodes):
            raise ValueError("an episode has no count")
        return mix(episodes)
    except ValueError as error:
        raise ValueError(f"{key!r}: {error}; compute the statistics again from the data") from None
