"""The facts that a conversion keeps beside LeRobot's metadata, which has no place for them.

They have a file of their own, since LeRobot warns of a key that it does not know in info.json, and drops it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..episode import Dataset
from ..errors import DatasetError
from ..meaning import checked, is_list_of
from ..storage.reading import read_json

CARRIED_FILE = "meta/kinoloom.json"

_VERSION = 1


def carried_facts(dataset: Dataset, episodes: Sequence[int], renamed: Mapping[str, str]) -> dict[str, Any]:
    """What `CARRIED_FILE` holds in a conversion of those episodes, with the new names of what was renamed."""
    facts: dict[str, Any] = {"channels": "rgb"}  # Whatever the source held, reading has corrected it.
    for key in ("filler", "executed", "observation"):
        if (fact := dataset.fact(key)).origin != "unknown":
            facts[key] = renamed.get(fact.value, fact.value) if key == "executed" else fact.value
    if mirrored := [name for name in dataset.cameras if dataset.fact("way_up", name).value == "mirrored"]:
        facts["way_up"] = {renamed.get(name, name): "mirrored" for name in mirrored}
    if dataset.failed is not None:
        facts["failed"] = [number for number, index in enumerate(episodes) if dataset.failed[index]]
    carried = {"version": _VERSION, "lengths": dataset.lengths[list(episodes)].tolist(), "facts": facts}
    if dataset.has_wordings:
        wordings = enumerate(dataset[index].wordings for index in episodes)
        carried["wordings"] = {str(number): each for number, each in wordings if len(each) > 1}
    return carried


def know_carried(dataset: Dataset) -> None:
    """Give a LeRobot dataset the facts that its conversion kept, if it is one of ours."""
    if not (path := dataset.path / CARRIED_FILE).exists():
        return
    stored = read_json(path)
    shape = {"version": int, "lengths": list, "facts": dict}
    if not isinstance(stored, dict) or not all(isinstance(stored.get(k), kind) for k, kind in shape.items()):
        raise DatasetError(f"{path} is not as `episodes convert` writes it; convert again, or delete it")
    if stored["version"] > _VERSION:
        raise DatasetError(f"{path} was written by a newer kinoloom; upgrade")
    facts = checked(stored["facts"], path)
    # Episodes may have been added since, and a download may hold only the first ones.
    pairs = zip(stored["lengths"], dataset.lengths.tolist(), strict=False)
    if facts.get("failed") and any(then != now != 1 for then, now in pairs):
        raise DatasetError(
            f"{path} names failures by numbers that other episodes have by now; delete it, and list the "
            "failures under `failed` in an edit list"
        )
    if isinstance(wordings := stored.get("wordings"), dict):
        dataset.carried_wordings = {number: it for number, it in wordings.items() if is_list_of(str)(it)}
        dataset.has_wordings = bool(dataset.carried_wordings)
    for key, value in facts.items():
        for camera, each in value.items() if isinstance(value, dict) else [("", value)]:
            if key != "executed" or each in dataset.columns:
                dataset.know(key, each, camera)
