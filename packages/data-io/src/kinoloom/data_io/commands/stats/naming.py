"""The keys under which other tools look for a dataset's columns, and the entries that they hold."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kinoloom.norm_stats import NormStats
from kinoloom.runtime.errors import UsageError

from ...episode import Dataset
from ...stats.passes import ColumnStats
from ...stats.pictures import evenly_spaced
from .report import by_step

Keys = dict[str, tuple[str, ...]]
"""Each key of a file, with the columns that make its entry side by side."""

_ROLE_KEYS = {"openpi": ("state", "actions"), "octo": ("proprio", "action"), "openvla": ("proprio", "action")}
"""The layouts whose tools know only one state and one action, and what they call them."""
_ALIASES = (("observation.state", "state", "proprio"), ("action", "actions"))


def written_keys(
    dataset: Dataset, names: Sequence[str], layout: str | None, renames: Mapping[str, str]
) -> Keys:
    """The keys of a file: each column's name, but the tool's own for the state and the actions."""
    for name in renames:
        if name not in names:
            raise UsageError(f"cannot rename {name!r}, which is not counted; use any of: {', '.join(names)}")
    prefix = f"{_name_of(dataset)}/" if layout == "openvla" else ""
    entries, used = [], set[str]()
    if layout in _ROLE_KEYS:
        dataset.require_known_state()
        dataset.require_known_action()
        for role, columns in zip(_ROLE_KEYS[layout], _roles(dataset), strict=True):
            is_renamed = prefix + role in renames.values() or set(columns) <= set(renames)
            if set(columns) <= set(names) and not is_renamed:
                entries.append((prefix + role, columns))
                used.update(columns)
    for name in names:
        if name in renames or name not in used:
            entries.append((renames.get(name, prefix + name.replace("/", ".") if prefix else name), (name,)))
    keys = [key for key, _ in entries]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise UsageError(
            f"two columns would get the same key {repeated[0]!r}; give each its own with --rename"
        )
    if layout == "gr00t_checkpoint" and any(key.count("/") < 2 for key in keys):
        raise UsageError("a GR00T checkpoint needs keys; add --rename COLUMN=EMBODIMENT/state/GROUP for each")
    return dict(entries)


def entries_of(keys: Keys, measured: Mapping[str, ColumnStats], layout: str | None) -> dict[str, ColumnStats]:
    """What each key holds. Columns of no numbers were not measured, and add nothing."""
    entries = {}
    for key, names in keys.items():
        if parts := [measured[name] for name in names if name in measured]:
            is_role = key.rpartition("/")[2] in _ROLE_KEYS.get(layout or "", ())
            entries[key] = side_by_side(parts) if is_role or len(parts) > 1 else parts[0]
    return entries


def with_proprio(stats: Mapping[str, NormStats]) -> dict[str, NormStats]:
    """OpenVLA looks up "proprio" even for a robot with no state, for which it stores zeros."""
    added = {}
    for key, action in stats.items():
        if key.rpartition("/")[2] == "action":
            zeros: Any = dict.fromkeys(("mean", "std", "min", "max", "q01", "q99"), 0 * action.std)
            added[key.removesuffix("action") + "proprio"] = replace(action, mask=None, quantiles={}, **zeros)
    return dict(stats) | {key: zeros for key, zeros in added.items() if key not in stats}


def hints(dataset: Dataset, keys: Keys, layout: str | None) -> Iterator[str]:
    """What the layout's tool would miss in a file with these keys."""
    if layout is None and dataset.action_columns and "actions" not in keys:
        roles = zip(_roles(dataset), _ROLE_KEYS["openpi"], strict=True)
        pairs = [f"{columns[0]}={role}" for columns, role in roles if len(columns) == 1]
        other_way = f", or --rename {shlex.join(pairs)}" if len(pairs) == len(keys) else ""
        yield f"openpi looks up the keys state and actions; for it, add --layout openpi{other_way}"
    if layout == "lerobot" and {*dataset.columns, *dataset.cameras} - keys.keys():
        yield "meta/stats.json covers every feature; to replace it, leave out --columns and --rename"
    if layout in _ROLE_KEYS:
        action = _ROLE_KEYS[layout][1]
        if not any(key.rpartition("/")[2] == action for key in keys):
            yield f"{layout} looks up the key {action}; choose its column with --rename"


def stored_keys(
    dataset: Dataset, names: Sequence[str], stored: Mapping[str, NormStats], renames: Mapping[str, str]
) -> Keys:
    """The keys in a file that stand for columns: as renamed, as they are, or as other tools call them."""
    keys: Keys = {}
    for name in names:
        if key := next((key for key in (renames.get(name), name) if key in stored), None):
            keys[key] = (name,)
    for columns, aliases in zip(_roles(dataset), _ALIASES, strict=True):
        found = [key for key in stored if key.rpartition("/")[2] in aliases and key not in dataset.columns]
        if len(found) == 1 and columns and set(columns) <= set(names) and columns not in keys.values():
            keys.setdefault(found[0], columns)
    return keys


def _roles(dataset: Dataset) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return dataset.state_columns, dataset.action_columns


def _name_of(dataset: Dataset) -> str:
    """The name of the dataset's folder or file. A TFDS folder is NAME/VERSION."""
    path = dataset.path.resolve() if dataset.path.name in ("", "..") else dataset.path
    return (path.parent if path.name.replace(".", "").isdigit() else path).name


def side_by_side(parts: Sequence[ColumnStats]) -> ColumnStats:
    """The statistics of columns that are flattened and joined, as in `Episode.actions`."""
    first, steps = parts[0], [by_step(part) for part in parts]
    arrays = {name: np.hstack([each[name] for each in steps]) for name in steps[0]}
    if not first.per_step:
        arrays = {name: values[0] for name, values in arrays.items()}
    moments: Any = {name: arrays.pop(name) for name in ("mean", "std", "min", "max")}
    stats = NormStats(
        count=min(part.stats.count or 0 for part in parts),
        episodes=first.stats.episodes,
        quantiles=dict(zip(first.stats.quantiles, arrays.values(), strict=True)),
        **moments,
    )
    drawn = min(part.distribution.shape[1] for part in parts)
    distribution = np.vstack(
        [part.distribution[:, evenly_spaced(part.distribution.shape[1], drawn)] for part in parts]
    )
    return ColumnStats(stats, first.per_step, max(part.skipped for part in parts), distribution)
