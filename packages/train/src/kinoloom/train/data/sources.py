"""The datasets of a run: opened, split, stored with its checkpoints, and recognized again."""

import json
import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kinoloom.data_io import DatasetError
from kinoloom.data_io.identity import marks_of
from kinoloom.data_io.sampling import History, split_together
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..config import Config
from ..errors import require_version
from .contents import PICTURES, Contents, packed, sampled_instructions, unpacked
from .first_release import count_of, first_sides
from .members import SplitDataset, open_member
from .recognizing import recognize
from .statistics import statistics_file
from .unseen import hold_out_unseen, name_of

_ASSET, _VERSION = "data.json", 2
"""Version 1 has a digest. Version 2 has `members`, with their episodes and what was decided for each, and
`marks`, which are those of all that this run and the runs that it started from trained on or held out."""

_Record = dict[str, Any]


class Sources:
    """`named` holds the members of `data.mix`, or a lone dataset under "".

    A recipe that is `acting` uses the actions, and one that is `imitating` learns to give them.
    """

    def __init__(self, config: Config, *, acting: bool = False, imitating: bool = False) -> None:
        self._config, self._acting = config, acting
        self._by_files, self.keeps_failed = (
            config.data.split == "files",
            config.data.keep_failed or not imitating,
        )
        self._history = History()
        self.named: dict[str, SplitDataset] = {}
        self.unrecognized: list[SplitDataset] = []
        """Those with held-out episodes and no recording that the weights are known to have met."""
        self.other = ""
        """Names the datasets of an evaluation, where they are not the run's own."""
        self.trained_rates: set[float | None] = set()
        """With `other`, the frame rates of the run's own datasets."""
        faults = []
        for key, member in config.data.members().items():
            try:
                self.named[key] = open_member(key, member, config, acting=acting)
            except DatasetError as error:
                faults.append(f"data.mix.{key}: {error}" if key else str(error))
        if faults:
            raise DatasetError("\n".join(faults))
        self._split(None)
        for each in self.named.values():
            if not each.training and not self.keeps_failed and each.view.failed is not None:
                raise DatasetError(
                    f"{each.view.path} has only failed episodes to train on; add some that succeeded, or to "
                    "imitate these, set data.keep_failed = true"
                )
        self.unreadable: dict[str, dict[int, str]] = {key: {} for key in self.named}
        """By member and number, the causes of the held-out episodes that are left out of the figures."""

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

    def check_against(self, assets: Assets, *, resuming: bool, skipped: Collection[str] = ()) -> bool:
        """Take over the episodes and decisions of a run. Returns whether that changed anything.

        A resume brings `assets` up to date, for its next checkpoints. An evaluation may be on other data.
        """
        then, derived = self._read(assets), self.named
        if "marks" not in then:
            if not self._take_first_sides(then, exactly=resuming):
                raise UsageError(
                    f"{self._paths()} does not hold the episodes that the run in {self._config.run.dir} "
                    "began with; restore data.path, or choose another run.dir for a new run"
                )
            then = self._record() | {"held_out": then["held_out"]}
        elif not self._take_over(then, resuming=resuming, skipped=skipped):
            self.named = derived
            self._take_unseen(then)
            return True
        self._require_unseen(then)
        if resuming:
            assets[_ASSET] = json.dumps(then).encode()
        elif (share := self._config.data.held_out) < then["held_out"]:
            for key, each in self.named.items():
                count = math.ceil(len(each.held_out) * share / then["held_out"])
                self.named = self.named | {key: replace(each, held_out=each.held_out[:count])}
        return any(_differs(each, derived[key]) for key, each in self.named.items())

    def start_from(self, assets: Assets) -> None:
        """Split for a new run that starts from the weights of one with those assets."""
        then, derived = self._read(assets), self.named
        if "marks" in then:
            history = _history_of(then)
        else:
            is_known = self._take_first_sides(then, exactly=False)
            history = self._history_with(History()) if is_known else History()
            self.named, self._by_files = derived, self._config.data.split == "files"
        known = np.concatenate([history.trained, history.held_out])
        used = (marks_of(each.view)[each.training + each.held_out] for each in derived.values())
        if all((np.isin(marks, known).any(1) | ~marks.any(1)).all() for marks in used):
            self._require_unseen(then)
            members = {key: each | {"facts": {}} for key, each in then.get("members", {}).items()}
            self._read_as_decided(members)
            self._require_columns(derived)
        self._follow(history, then["held_out"])

    def left_out(self) -> list[str]:
        """Why each held-out episode that is in no figure is not."""
        causes: list[str] = []
        for key, source in self.named.items():
            causes += [*source.absent.get("held-out", ()), *self.unreadable[key].values()]
        return causes

    def _split(self, history: History | None) -> None:
        sides = split_together(
            [each.dataset for each in self.named.values()],
            self._config.data.held_out,
            by_files=self._by_files,
            keep_failed=self.keeps_failed,
            history=history,
        )
        self.named = {
            key: replace(each, training=training, held_out=held_out)
            for (key, each), (training, held_out) in zip(self.named.items(), sides, strict=True)
        }

    def _follow(self, history: History, share: float) -> None:
        """Hold out nothing that was trained on, and all that was held out, unless the share is now lower."""
        self._history = history
        self._split(History(history.trained) if self._config.data.held_out < share else history)
        self._note_unrecognized(history)

    def _take_unseen(self, then: _Record) -> None:
        history = _history_of(then)
        self.named = hold_out_unseen(
            self.named, history, by_files=self._by_files, keep_failed=self.keeps_failed
        )
        self.other, self.trained_rates = name_of(self.named), {it["fps"] for it in then["members"].values()}
        self._note_unrecognized(history)

    def _note_unrecognized(self, history: History) -> None:
        known = np.concatenate([history.trained, history.held_out])
        self.unrecognized = [
            each
            for each in self.named.values()
            if each.held_out and not np.isin(marks_of(each.view), known).any()
        ]

    def _take_over(self, then: _Record, *, resuming: bool, skipped: Collection[str]) -> bool:
        """Find the run's own episodes. Returns False where an evaluation was given other data."""
        members, derived, history = then["members"], self.named, _history_of(then)
        if members.keys() != derived.keys():
            return False
        self._read_as_decided(members)
        found = {}
        for key, each in self.named.items():
            now = Contents.of(each, by_files=then["split"] == "files", keep_failed=self.keeps_failed)
            found[key] = recognize(
                each, now, members[key], history, skipped, resuming=resuming, acting=self._acting
            )
        is_alike = any(it.is_scored for it in found.values()) and not any(it.changed for it in found.values())
        is_alike &= not any(it.source.absent["held-out"] for it in found.values())
        if not (resuming or is_alike or then["place"] == self._place()):
            return False
        self._require_columns(derived)
        for recognized in found.values():
            recognized.require_same(self._config, resuming=resuming)
        self.named = {key: it.source for key, it in found.items()}
        if any(it.stored != members[key] for key, it in found.items()):
            then["marks"] = _stored(self._history_with(history))
        then |= {"place": self._place(), "members": {key: it.stored for key, it in found.items()}}
        return True

    def _take_first_sides(self, then: _Record, *, exactly: bool) -> bool:
        """Split as a run did that stored only a digest. Returns whether the datasets are that run's."""
        digests, named = then["digest"].split("+"), {}
        self._by_files = then.get("split", "share") == "files"  # One that names no split was split by share.
        if len(digests) != len(self.named):
            return False
        for key, digest in zip(sorted(self.named), digests, strict=True):
            dataset = self.named[key].view.source
            if (count := count_of(dataset, digest)) is None or (exactly and count < len(dataset)):
                return False
            training, held_out = first_sides(dataset, count, then["held_out"], by_files=self._by_files)
            named[key] = replace(self.named[key], training=training, held_out=held_out)
        self.named = self.named | named
        return True

    def _read_as_decided(self, members: Mapping[str, _Record]) -> None:
        self.named = {
            key: each.as_decided(members[key], self._config, acting=self._acting) if key in members else each
            for key, each in self.named.items()
        }

    def _require_columns(self, asked: Mapping[str, SplitDataset]) -> None:
        for key, each in self.named.items():
            for role in ("state", "action"):
                wanted, trained = (getattr(one.view, f"{role}_columns") for one in (asked[key], each))
                if getattr(each.settings, role) is not None and wanted != trained:
                    raise UsageError(
                        f"the run in {self._config.run.dir} was trained with another {role}; set "
                        f"data.{f'mix.{key}.' if key else ''}{role} = {json.dumps(trained)}"
                    )

    def _require_unseen(self, then: _Record) -> None:
        if (share := self._config.data.held_out) > then["held_out"]:
            raise UsageError(
                f"data.held_out = {share} would evaluate on episodes that the run was trained on; "
                f"use at most {then['held_out']}"
            )

    def _read(self, assets: Assets) -> _Record:
        then: _Record = json.loads(assets[_ASSET])
        require_version(f"the {_ASSET} of {self._config.run.dir}", then.get("version", 1), _VERSION)
        return then

    def _paths(self) -> str:
        return ", ".join(str(self.named[key].view.path) for key in sorted(self.named))

    def _place(self) -> int:
        """Tells a dataset that has changed where it lay from another that was asked for."""
        return zlib.crc32(self._paths().encode(errors="replace"))

    def _history_with(self, earlier: History) -> History:
        trained, held_out = [earlier.trained], [earlier.held_out]
        for each in self.named.values():
            marks = marks_of(each.view)
            trained.append(marks[each.training].ravel())
            held_out.append(marks[each.held_out].ravel())
        return History.of(np.concatenate(trained), np.concatenate(held_out))

    def _record(self) -> _Record:
        members = {}
        for key, each in self.named.items():
            contents = Contents.of(each, by_files=self._by_files, keep_failed=self.keeps_failed)
            contents.table[list(self.unreadable[key]), PICTURES] = 0
            members[key] = (
                each.decisions() | contents.stored() | {"instructions": sampled_instructions(each.view)}
            )
        return {
            "version": _VERSION,
            "held_out": self._config.data.held_out,
            "split": "files" if self._by_files else "share",
            "place": self._place(),
            "members": members,
            "marks": _stored(self._history_with(self._history)),
        }


def statistics_asset(key: str) -> str:
    return f"norm_stats.{key}.json" if key else "norm_stats.json"


def _differs(one: SplitDataset, other: SplitDataset) -> bool:
    parts = ("training", "held_out", "catalogue_rules")
    same = one.view is other.view and all(getattr(one, name) == getattr(other, name) for name in parts)
    return not same or any(one.absent.values())


def _history_of(record: _Record) -> History:
    return History(*(unpacked(record["marks"][side], np.uint64) for side in ("trained", "held_out")))


def _stored(history: History) -> dict[str, str]:
    return {"trained": packed(history.trained), "held_out": packed(history.held_out)}
