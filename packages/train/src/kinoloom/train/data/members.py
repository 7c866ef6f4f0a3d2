"""One dataset of a run: how it is opened, and what the run decided about it."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from kinoloom.data_io import Dataset, DatasetError, EditedDataset, catalogue, filter_episodes, open_dataset
from kinoloom.data_io.editing import executed_steps, stated_facts
from kinoloom.data_io.storage import is_remote

from ..config import Config
from ..config.data import Member
from .first_release import first_facts, restore_first_rate
from .generated import generated_dataset

_LAYOUT = ("cameras", "state_columns", "action_columns")


@dataclass(frozen=True)
class SplitDataset:
    view: EditedDataset
    """The chosen cameras and columns, with all stored steps."""
    dataset: Dataset
    """What samples are taken from. For a recipe that uses actions, it has only the steps that have one."""
    settings: Member
    catalogue_rules: dict[str, Any]
    """The arguments of `Clips` that its entry in the catalogue gives."""
    is_generated: bool
    """Whether the run makes it, and so may make it again with another build of the encoder."""
    training: list[int] = field(default_factory=list)
    held_out: list[int] = field(default_factory=list)
    absent: Mapping[str, list[str]] = field(default_factory=dict)
    """For "training" and "held-out", a sentence about each episode of the run that the files have lost."""

    @property
    def cameras(self) -> tuple[str, ...]:
        """Those that the run looks at."""
        return self.view.cameras if self.settings.camera else self.view.cameras[:1]

    def decisions(self) -> dict[str, Any]:
        """All that a later release, or a later catalogue, might derive in another way."""
        unused = np.ones(len(self.view), bool)
        unused[self.training] = unused[self.held_out] = False
        return {name: list(getattr(self.view, name)) for name in _LAYOUT} | {
            "fps": self.view.fps,
            "facts": stated_facts(self.view),
            "held_out": self.held_out,
            "unused": np.flatnonzero(unused).tolist(),
            "rules": self.catalogue_rules,
        }

    def as_decided(self, decisions: Mapping[str, Any], config: Config, *, acting: bool) -> "SplitDataset":
        """A copy that is read by those `decisions`, or this one if they cannot be about its dataset."""
        view, facts = self.view, stated_facts(self.view)
        stored = (decisions.get("facts") or facts) if facts else {}
        same_layout = all(list(getattr(view, name)) == decisions[name] for name in _LAYOUT)
        if same_layout and (view.fps, facts) == (decisions["fps"], stored):
            return replace(self, catalogue_rules=decisions["rules"])
        try:
            source = copy(view.source)
            if stored != facts:
                name, allow_outside = self.settings.name, config.data.allow_outside
                source = open_dataset(view.path, name=name, allow_outside=allow_outside, stated=stored)
                source = filter_episodes(source, self.settings.where or (), self.settings.scores)
            if source.entry is not None and source.fps == source.entry.fps:
                source.fps = decisions["fps"]
            view = EditedDataset(
                source,
                state=decisions["state_columns"],
                action=decisions["action_columns"],
                cameras=[*(name for name in decisions["cameras"] if name in view.cameras), *view.cameras],
            )
        except DatasetError:
            return self
        dataset = executed_steps(view) if acting else view
        return replace(self, view=view, dataset=dataset, catalogue_rules=decisions["rules"])


def open_member(key: str, member: Member, config: Config, *, acting: bool) -> SplitDataset:
    """The dataset of `data.mix.KEY`, or for the key "" the only one, with no episode on either side yet."""
    data, path = config.data, member.path
    is_ours = catalogue.lookup(member.name).source == "generated" if member.name else not key
    if generated := path is None and (is_ours or bool(data.demonstrations.benchmark)):
        path = generated_dataset(config)
    elif path is None:
        path = data.root / key if key and data.root else None
        if path is None or not (is_remote(path) or path.exists()):  # Opening a URL tells what is amiss.
            setting = f"data.root or data.mix.{key}.path" if key else "data.path"
            fetch = f"; `episodes download {member.name}` gets it" if member.name else ""
            fault = f"{path} does not exist" if path else "the dataset has no path"
            raise DatasetError(f"{fault}; set {setting}{fetch}")
    opened = partial(open_dataset, path, name=member.name, allow_outside=data.allow_outside)
    dataset = opened(stated=(stated := member.stated(config.version)))
    if member.caption and "videos" not in dataset.format.split(" + "):
        raise DatasetError(
            f"{path} has no manifest, and so no column {member.caption!r}; remove data.caption"
        )
    if config.version == 1:
        if facts := first_facts(dataset):
            dataset = opened(stated=stated | facts)
        restore_first_rate(dataset)
    dataset = filter_episodes(dataset, member.where or (), member.scores)
    view = EditedDataset(dataset, state=member.state, action=member.action, cameras=member.camera or None)
    steps = executed_steps(view) if acting else view
    return SplitDataset(view, steps, member, catalogue_rules(member), generated)


def catalogue_rules(member: Member) -> dict[str, Any]:
    if not member.name:
        return {}
    entry = catalogue.lookup(member.name)
    rules = {key: getattr(entry, key) for key in ("long", "crop", "min_frames", "max_frames")}
    return rules | {"source_fps": entry.task_fps}
