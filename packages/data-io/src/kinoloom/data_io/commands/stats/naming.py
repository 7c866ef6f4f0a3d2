"""The keys under which other tools look for a dataset's columns."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from kinoloom.norm_stats import NormStats
from kinoloom.runtime.errors import UsageError

from ...episode import Dataset

_ACTION_KEYS = ("action", "actions")
_STATE_KEYS = ("observation.state", "state", "proprio")


def written_keys(
    dataset: Dataset, names: Sequence[str], layout: str, renames: Mapping[str, str]
) -> dict[str, str]:
    """Each column's key in a file: its name, except in the layouts that know only "action" and "proprio"."""
    for name in renames:
        if name not in names:
            raise UsageError(f"cannot rename {name!r}, which is not counted; use any of: {', '.join(names)}")
    keys = {name: name for name in names}
    if layout in ("octo", "openvla"):
        # A TFDS folder is NAME/VERSION.
        folder = dataset.path.parent if dataset.path.name.replace(".", "").isdigit() else dataset.path
        prefix = f"{folder.name}/" if layout == "openvla" else ""
        roles = _roles(dataset, "proprio", "action")
        keys = {name: prefix + roles.get(name, name) for name in names}
    keys |= renames
    if len(set(keys.values())) < len(keys):
        raise UsageError(f"two columns would get the same key in {keys}; give each its own with --rename")
    if layout == "gr00t_checkpoint" and any(key.count("/") < 2 for key in keys.values()):
        raise UsageError("a GR00T checkpoint needs keys; add --rename COLUMN=EMBODIMENT/state/GROUP for each")
    return keys


def hints(dataset: Dataset, keys: Mapping[str, str], layout: str) -> Iterator[str]:
    """What the layout's tool would miss in a file with these keys."""
    if layout == "openpi":
        roles = _roles(dataset, "state", "actions")
        if pairs := [
            f"{name}={role}" for name, role in roles.items() if keys.get(name) == name and name != role
        ]:
            yield f"openpi looks up the keys state and actions; for it, add --rename {shlex.join(pairs)}"
    if layout == "lerobot" and {*dataset.columns, *dataset.cameras} - keys.keys():
        yield "to replace meta/stats.json, which covers every feature, add --all-columns --images"
    if layout in ("octo", "openvla") and not any(key.rpartition("/")[2] == "action" for key in keys.values()):
        yield f"{layout} looks up the key action; choose its column with --rename"


def stored_keys(
    dataset: Dataset, names: Sequence[str], stored: Mapping[str, NormStats], renames: Mapping[str, str]
) -> dict[str, str]:
    """For each name that a file holds, its key: as renamed, as it is, or as other tools call the column."""
    usual = _roles(dataset, "state", "action")
    keys = {}
    for name in names:
        aliases = {"state": _STATE_KEYS, "action": _ACTION_KEYS}.get(usual.get(name, ""), ())
        found = [key for key in stored if key.rpartition("/")[2] in aliases and key not in dataset.columns]
        for key in (renames.get(name), name, found[0] if len(found) == 1 else None):
            if key is not None and key in stored:
                keys[name] = key
                break
    return keys


def _roles(dataset: Dataset, state: str, action: str) -> dict[str, str]:
    """Names for the state and the actions, where each is a single column."""
    pairs = ((dataset.state_columns, state), (dataset.action_columns, action))
    return {columns[0]: role for columns, role in pairs if len(columns) == 1}
