"""Gives a dataset the facts that its user states."""

from collections.abc import Iterable, Mapping
from typing import Any

from kinoloom.runtime.errors import suggest

from ..episode import Dataset
from ..errors import DatasetError
from ..meaning import SETTINGS, Stated
from .corrections import RetimedDataset, corrected
from .view import EditedDataset


def as_stated(dataset: Dataset, stated: Stated) -> Dataset:
    """A reader's dataset, in which the user's facts take the place of all others, and all are applied."""
    for key, value in stated.items():
        if SETTINGS[key].format not in ("", dataset.format):
            raise DatasetError(
                f"{dataset.path} is {dataset.format}, and only {SETTINGS[key].format} takes {key}; "
                + ("give it for each episode, as episodes.0.task" if key == "task" else "leave it out")
            )
        if SETTINGS[key].per_camera and isinstance(value, Mapping):
            for camera, each in value.items():
                _require(dataset, key, camera, _cameras_for(dataset, key))
                dataset.know(key, each, camera, "user")
        elif key not in ("state", "action", "fps"):
            if key == "failed":
                require_episodes(dataset, key, value)
            elif key == "executed" and value:
                _require(dataset, key, value, dataset.columns)
            dataset.know(key, value, origin="user")
    dataset = corrected(dataset)
    if "fps" in stated:
        dataset = RetimedDataset(dataset, stated["fps"])
    if "state" in stated or "action" in stated:
        return EditedDataset(dataset, state=stated.get("state"), action=stated.get("action"))
    return dataset


def stated_facts(dataset: Dataset) -> dict[str, Any]:
    """The `stated` with which `open_dataset` gives the same pictures and steps, whatever it may learn later.

    It is empty for an edit list, which is itself such a record. JSON can hold it.
    """
    if dataset.source_paths:
        return {}
    facts = {key: dataset.fact(key).value for key in ("filler", "executed", "observation")}
    for key in ("channels", "way_up"):
        values = {camera: dataset.fact(key, camera).value for camera in dataset.cameras}
        facts[key] = {camera: value for camera, value in values.items() if value}
    for key in ("hdf5", "manifest", "wordings", "pictures", "release"):
        if (fact := dataset.fact(key)).origin == "user":
            facts[key] = fact.value
    return facts | {"filler": list(facts["filler"])}


def require_episodes(dataset: Dataset, key: str, numbers: Iterable[int]) -> None:
    for number in numbers:
        if not 0 <= number < len(dataset):
            raise DatasetError(
                f"{key} names episode {number}, but {dataset.path} has {len(dataset)} episodes; "
                f"use numbers from 0 to {len(dataset) - 1}"
            )


def _cameras_for(dataset: Dataset, key: str) -> tuple[str, ...]:
    if key == "depth":
        return dataset.depth_cameras
    return dataset.cameras if key == "channels" else (*dataset.cameras, *dataset.depth_cameras)


def _require(dataset: Dataset, key: str, name: str, known: tuple[str, ...]) -> None:
    if name not in known:
        remedy = suggest(name, known) if known else "leave it out"
        raise DatasetError(f"{dataset.path} has no {name!r} that {key} could be about; {remedy}")
