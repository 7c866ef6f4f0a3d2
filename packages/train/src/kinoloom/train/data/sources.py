"""The datasets of a run: opened, split, recognized on resume, and held to their share of bad episodes."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kinoloom.data_io import DatasetError, EditedDataset, catalogue, open_dataset, split_dataset
from kinoloom.data_io.storage import is_remote
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..config import Config
from ..config.data import Member
from ..errors import TrainError, require_version
from .generated import generated_dataset
from .statistics import statistics_file

_ASSET, _VERSION = "data.json", 2
"""Version 2 adds `members`, with what was decided for each dataset."""

_LAYOUT = ("cameras", "state_columns", "action_columns")


@dataclass(frozen=True)
class SplitDataset:
    dataset: EditedDataset
    settings: Member
    training: list[int]
    held_out: list[int]
    catalogue_rules: dict[str, Any]
    """The arguments of `Clips` that its entry in the catalogue gives."""

    @cached_property
    def digest(self) -> str:
        """Identifies a dataset even after a move, by its lengths and a few episodes' contents."""
        return self.digest_of_first(len(self.dataset))

    def digest_of_first(self, count: int) -> str:
        digest = hashlib.blake2b(self.dataset.lengths[:count].tobytes(), digest_size=16)
        for episode in self.dataset[: count : max(count // 8, 1)]:
            with suppress(DatasetError):  # Clips of video can be had without the numbers.
                digest.update(f"{episode.fps}:{episode.task}".encode(errors="replace"))
                digest.update(b"" if (actions := episode.actions) is None else actions.tobytes())
        return digest.hexdigest()

    def decisions(self) -> dict[str, Any]:
        """All that a later release, or a later catalogue, might derive in another way."""
        unused = set(range(len(self.dataset))).difference(self.training, self.held_out)
        return {name: list(getattr(self.dataset, name)) for name in _LAYOUT} | {
            "fps": self.dataset.fps,
            "episodes": len(self.dataset),
            "held_out": self.held_out,
            "unused": sorted(unused),
            "rules": self.catalogue_rules,
        }

    def as_decided(self, decisions: Mapping[str, Any]) -> "SplitDataset":
        """A copy that follows those `decisions`, or this one if they cannot be about its dataset."""
        source, cameras = copy(self.dataset.source), self.dataset.cameras
        if len(source) != decisions["episodes"]:
            return self
        if source.entry is not None and source.fps == source.entry.fps:
            source.fps = decisions["fps"]
        try:
            dataset = EditedDataset(
                source,
                state=decisions["state_columns"],
                action=decisions["action_columns"],
                cameras=[*(camera for camera in decisions["cameras"] if camera in cameras), *cameras],
            )
        except DatasetError:
            return self
        training = sorted(set(range(len(dataset))).difference(decisions["held_out"], decisions["unused"]))
        return SplitDataset(dataset, self.settings, training, decisions["held_out"], decisions["rules"])


class Sources:
    """`named` holds the members of `data.mix`, or a lone dataset under ""."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.named: dict[str, SplitDataset] = {}
        self.unrecognized: list[SplitDataset] = []
        """After `check_against`: those with held-out episodes that the weights may or may not have seen."""
        members = config.data.members()
        datasets, faults = {}, []
        for key, member in members.items():
            try:
                datasets[key] = _open(key, member, config)
            except DatasetError as error:
                faults.append(f"data.mix.{key}: {error}" if key else str(error))
        if faults:
            raise DatasetError("\n".join(faults))
        self._split(datasets, by_files=config.data.split == "files")

    def _split(self, datasets: dict[str, EditedDataset], *, by_files: bool) -> None:
        data = self._config.data
        for key, member in data.members().items():
            sides = split_dataset(datasets[key], data.held_out, by_files=by_files)
            self.named[key] = SplitDataset(datasets[key], member, *sides, catalogue_rules(member))

    def assets(self, required: Mapping[str, Mapping[str, Any]] | None = None) -> Assets:
        """`required` holds options of `compute_statistics` by member, for a recipe that needs statistics."""
        data, assets = self._config.data, {_ASSET: json.dumps(self._record()).encode()}
        for key, source in self.named.items():
            dataset, options = source.dataset, (required or {}).get(key, {})
            if (data.statistics or required) and (dataset.action_columns or dataset.state_columns):
                assets[statistics_asset(key)] = statistics_file(
                    dataset, self._config.cache.dir, options, skip_bad=data.skip_bad > 0
                )
        return assets

    def check_against(self, assets: Assets, *, resuming: bool) -> bool:
        """Take over what the run decided when it began. Returns whether that changed anything.

        A run that stored no decisions has them added to `assets`, for its next checkpoints.
        """
        then, derived, data = json.loads(assets[_ASSET]), self.named, self._config.data
        require_version(f"the {_ASSET} of {self._config.run.dir}", then.get("version", 1), _VERSION)
        stored = then.get("members", {})
        self.named = {
            key: each.as_decided(stored[key]) if key in stored else each for key, each in derived.items()
        }
        if then["digest"] != self._digest():
            if resuming:
                paths = ", ".join(str(source.dataset.path) for source in derived.values())
                raise UsageError(
                    f"{paths} does not hold the episodes that the run in {self._config.run.dir} "
                    "began with; restore data.path, or choose another run.dir for a new run"
                )
            self.named = derived
            return self._hold_out_only_unseen(then)
        for key, each in self.named.items():
            for role in ("state", "action"):
                asked, trained = (getattr(one.dataset, f"{role}_columns") for one in (derived[key], each))
                if getattr(each.settings, role) is not None and asked != trained:
                    raise UsageError(
                        f"the run in {self._config.run.dir} was trained with another {role}; set "
                        f"data.{f'mix.{key}.' if key else ''}{role} = {json.dumps(trained)}"
                    )
        if data.held_out > then["held_out"]:
            raise UsageError(
                f"data.held_out = {data.held_out} would evaluate on episodes that the run was trained on; "
                f"use at most {then['held_out']}"
            )
        by_files = then.get("split", "share") == "files"  # A record that names no split was split by share.
        if not stored:
            self.named = {}
            self._split({key: each.dataset for key, each in derived.items()}, by_files=by_files)
            if resuming:
                assets[_ASSET] = json.dumps(
                    {"split": "share"} | then | {"version": _VERSION, "members": self._record()["members"]}
                ).encode()
        elif data.held_out < then["held_out"]:
            for key, each in self.named.items():
                _, fewer = split_dataset(each.dataset, data.held_out, by_files=by_files)
                kept = set(fewer) & set(each.held_out)
                training = sorted({*each.training, *each.held_out} - kept)
                self.named[key] = replace(each, training=training, held_out=sorted(kept))
        return any(each.decisions() != derived[key].decisions() for key, each in self.named.items())

    def check_skipped(self, causes: Iterable[str]) -> None:
        share = self._config.data.skip_bad
        for source in self.named.values():
            named = re.compile(rf"episode (\d+)( \(.*?\))? of {re.escape(str(source.dataset.path))}: ")
            bad = {match[1]: cause for cause in causes if (match := named.match(cause))}
            if len(bad) > share * len(source.training):
                raise TrainError(
                    f"{len(bad)} of the {len(source.training)} training episodes of {source.dataset.path} "
                    f"cannot be read, more than data.skip_bad = {share} allows; list them with `episodes "
                    f"check`, and repair them or raise the share. The last: {list(bad.values())[-1]}"
                )

    def _hold_out_only_unseen(self, record: Mapping[str, Any]) -> bool:
        """Where a dataset is that of the `record` with episodes added, hold out none that were trained on."""
        stored, changed = record.get("members", {}), False
        digests = dict(zip(sorted(stored), record["digest"].split("+"), strict=False))
        for key, each in self.named.items():
            then = stored.get(was := key if key in stored else "")
            if then is None or each.digest_of_first(then["episodes"]) != digests[was]:
                self.unrecognized += [each] if each.held_out else []
                continue
            seen = set(range(then["episodes"])).difference(then["held_out"], then["unused"])
            if seen.intersection(each.held_out):
                held_out = sorted(set(each.held_out) - seen) or then["held_out"]
                training = sorted({*each.training, *each.held_out}.difference(held_out))
                self.named[key], changed = replace(each, training=training, held_out=held_out), True
        return changed

    def _digest(self) -> str:
        return "+".join(self.named[key].digest for key in sorted(self.named))

    def _record(self) -> dict[str, Any]:
        data = self._config.data
        return {
            "version": _VERSION,
            "digest": self._digest(),
            "held_out": data.held_out,
            "split": data.split,
            "members": {key: each.decisions() for key, each in self.named.items()},
        }


def catalogue_rules(member: Member) -> dict[str, Any]:
    if not member.name:
        return {}
    entry = catalogue.lookup(member.name)
    rules = {key: getattr(entry, key) for key in ("long", "crop", "min_frames", "max_frames")}
    return rules | {"source_fps": entry.task_fps}


def statistics_asset(key: str) -> str:
    return f"norm_stats.{key}.json" if key else "norm_stats.json"


def _open(key: str, member: Member, config: Config) -> EditedDataset:
    data, path = config.data, member.path
    generated = catalogue.lookup(member.name).source == "generated" if member.name else not key
    if path is None and (generated or data.demonstrations.benchmark):
        path = generated_dataset(config)
    elif path is None:
        path = data.root / key if key and data.root else None
        if path is None or not (is_remote(path) or path.exists()):  # Opening a URL tells what is amiss.
            setting = f"data.root or data.mix.{key}.path" if key else "data.path"
            fetch = f"; `episodes download {member.name}` gets it" if member.name else ""
            fault = f"{path} does not exist" if path else "the dataset has no path"
            raise DatasetError(f"{fault}; set {setting}{fetch}")
    dataset = open_dataset(path, name=member.name, allow_outside=data.allow_outside)
    return EditedDataset(dataset, state=member.state, action=member.action, cameras=member.camera or None)
