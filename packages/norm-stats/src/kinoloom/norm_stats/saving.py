"""Writes statistics in the layouts that other tools read."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from .stats import NormStats, quantile_name, require_finite

Tree = dict[str, Any]
StatsByKey = Mapping[str, NormStats]


def save(path: str | os.PathLike[str], stats_by_key: StatsByKey, layout: str = "openpi") -> None:
    """Write one JSON file, whole or not at all, creating its folder if need be.

    Keys are written as given, so use those that the tool looks up. "openvla" and "gr00t_checkpoint" nest them
    at "/", as in "DATASET/action" and "EMBODIMENT/state/GROUP". Statistics that are None are left out.
    As in openpi, "openpi" also takes a folder, and writes norm_stats.json there. A file that is replaced
    keeps its mode, and a link to it stays a link.
    """
    text, file = dumps(stats_by_key, layout), file_to_save(path, layout)
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a folder; name the file to write, such as norm_stats.json")
    if file.exists() and not file.is_file():
        raise OSError(f"{file} is a device or a pipe; name a file to write")
    target = Path(os.path.realpath(file))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None
    finally:
        partial.unlink(missing_ok=True)


def file_to_save(path: str | os.PathLike[str], layout: str = "openpi") -> Path:
    """The file that `save` writes. For "openpi", a new name with no ending such as .json is a folder."""
    path = Path(path)
    is_folder = path.is_dir() if path.exists() else not path.suffix[1:].isalpha()
    return path / "norm_stats.json" if layout == "openpi" and is_folder else path


def dumps(stats_by_key: StatsByKey, layout: str = "openpi") -> str:
    """The text that `save` writes."""
    if layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; use one of {', '.join(LAYOUTS)}")
    if not stats_by_key:
        raise ValueError("there are no statistics to write")
    levels, arrange = _WRITERS[layout]
    entries = {key: _entry(key, stats, levels) for key, stats in stats_by_key.items()}
    return json.dumps(arrange(entries, stats_by_key), indent=2) + "\n"


def _entry(key: str, stats: NormStats, levels: tuple[float, ...]) -> Tree:
    names = {"mean", "std", "min", "max", *map(quantile_name, levels)}
    arrays = {name: values for name, values in stats.arrays().items() if name in names}
    for name, values in arrays.items():
        require_finite(f"{name} of {key!r}", values)
    return {name: values.tolist() for name, values in arrays.items()}


def _known(**values: object) -> Tree:
    return {name: value for name, value in values.items() if value is not None}


def _mask(stats: NormStats) -> Tree:
    return {} if stats.mask is None else {"mask": stats.mask.tolist()}


def _openpi(entries: Tree, stats: StatsByKey) -> Tree:
    # openpi and lingbot-vla ignore the fields that they do not know, so nothing need be lost.
    for key, entry in entries.items():
        entry |= {"q01": entry.get("q01"), "q99": entry.get("q99")}
        entry |= _known(count=stats[key].count, num_trajectories=stats[key].episodes) | _mask(stats[key])
    return {"norm_stats": entries}


def _lingbot(entries: Tree, stats: StatsByKey) -> Tree:
    return _openpi(entries, stats) | _known(count=_least([part.count for part in stats.values()]))


def _lerobot(entries: Tree, stats: StatsByKey) -> Tree:
    for key, entry in entries.items():
        if stats[key].count is not None:
            entry["count"] = [stats[key].count]
    return entries


def _gr00t(entries: Tree, stats: StatsByKey) -> Tree:
    # GR00T indexes every field of an entry by dimension, so a count would break it.
    return entries


def _gr00t_checkpoint(entries: Tree, stats: StatsByKey) -> Tree:
    tree: Tree = {}
    for key, entry in entries.items():
        if key.count("/") < 2:
            raise ValueError(f"a GR00T checkpoint needs keys like 'EMBODIMENT/state/GROUP', not {key!r}")
        embodiment, modality, group = key.split("/", 2)
        modalities = tree.setdefault(embodiment, {"state": {}, "action": {}, "relative_action": {}})
        modalities.setdefault(modality, {})[group] = entry
    return tree


def _octo(entries: Tree, stats: StatsByKey) -> Tree:
    renamed = {"q01": "p01", "q99": "p99"}
    for key, entry in entries.items():
        entries[key] = {renamed.get(name, name): values for name, values in entry.items()}
    return _with_totals(entries, stats)


def _openvla(entries: Tree, stats: StatsByKey) -> Tree:
    datasets: dict[str, dict[str, str]] = {}
    for key in entries:
        dataset = key.rpartition("/")[0]
        datasets.setdefault(dataset, {})[key[len(dataset) + 1 :] if dataset else key] = key
    if clash := datasets.keys() & datasets.get("", {}).keys() - {""}:
        raise ValueError(f"{clash.pop()!r} cannot be both a key and the dataset of other keys; rename one")
    tree: Tree = {}
    for dataset, keys in datasets.items():
        group = _with_totals(
            {name: entries[key] for name, key in keys.items()},
            {name: stats[key] for name, key in keys.items()},
        )
        tree |= {dataset: group} if dataset else group
    return tree


def _with_totals(entries: Tree, stats: StatsByKey) -> Tree:
    """One dataset as Octo and OpenVLA hold it, with its sizes beside the entries."""
    transitions = _least([part.count for part in stats.values()])
    for key, entry in entries.items():
        entry |= _mask(stats[key])
        if stats[key].count != transitions:  # Chunked actions outnumber the frames.
            entry |= _known(count=stats[key].count)
    trajectories = _least([part.episodes for part in stats.values()])
    return entries | _known(num_transitions=transitions, num_trajectories=trajectories)


def _least(counts: list[int | None]) -> int | None:
    return None if None in counts else min(count or 0 for count in counts)


_WRITERS: dict[str, tuple[tuple[float, ...], Callable[[Tree, StatsByKey], Tree]]] = {
    "openpi": ((0.01, 0.99), _openpi),
    "lingbot": ((0.01, 0.02, 0.98, 0.99), _lingbot),
    "lerobot": ((0.01, 0.1, 0.5, 0.9, 0.99), _lerobot),
    "gr00t": ((0.01, 0.99), _gr00t),
    "gr00t_checkpoint": ((0.01, 0.99), _gr00t_checkpoint),
    "octo": ((0.01, 0.99), _octo),
    "openvla": ((0.01, 0.99), _openvla),
}

LAYOUTS = MappingProxyType({layout: levels for layout, (levels, _) in _WRITERS.items()})
"""The layouts that `save` writes, and the quantile levels that each of them stores."""
