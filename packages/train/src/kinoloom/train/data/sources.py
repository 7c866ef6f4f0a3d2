"""The datasets of a run: opened, split, stored with its checkpoints, and recognized again."""

import json
import math
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from kinoloom.data_io import DatasetError
from kinoloom.data_io.identity import episode_names, marks_of
from kinoloom.data_io.sampling import History, split_together
from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from ..config import Config
from ..errors import require_version
from .contents import PICTURES, Contents, packed, unpacked
from .first_release import episodes_with, first_sides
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
        if "marks" not in then and self._config.eval.unseen and not resuming:
            self._take_unseen(self._first_history(then), set())
            return True
        if "marks" not in then:
            self._take_first_sides(then, resuming=resuming)
            then = self._record() | {"held_out": then["held_out"]}
        elif not self._take_over(then, resuming=resuming, skipped=skipped):
            self.named = derived
            self._take_unseen(_history_of(then), {each["fps"] for each in then["members"].values()})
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
        history = _history_of(then) if "marks" in then else self._first_history(then)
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

    def _take_unseen(self, history: History, trained_rates: set[float | None]) -> None:
        self.named = hold_out_unseen(
            self.named, history, by_files=self._by_files, keep_failed=self.keeps_failed
        )
        self.other, self.trained_rates = name_of(self.named), trained_rates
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
        if members.keys() != derived.keys() or (self._config.eval.unseen and not resuming):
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
            then["marks"] = _stored(_history_with(history, self.named.values()))
        then |= {"place": self._place(), "members": {key: it.stored for key, it in found.items()}}
        return True

    def _take_first_sides(self, then: _Record, *, resuming: bool) -> None:
        """Split as a run did that stored only a digest of each dataset."""
        self._by_files = then.get("split") == "files"
        pairs = list(zip(sorted(self.named), digests := then["digest"].split("+"), strict=False))
        found = {key: _with_first_sides(self.named[key], it, then, exactly=resuming) for key, it in pairs}
        named = {key: each for key, each in found.items() if each}
        if not len(named) == len(digests) == len(self.named):
            remedy = "choose another run.dir for a new run"
            remedy = remedy if resuming else "if the run never trained on these, set eval.unseen = true"
            raise UsageError(
                f"{self._paths()} does not hold the episodes that the run in {self._config.run.dir} "
                f"began with; restore data.path, or {remedy}"
            )
        self.named = self.named | named

    def _first_history(self, then: _Record) -> History:
        """That of a run that stored only digests, as far as these datasets hold its episodes."""
        first, history = self._config.model_copy(update={"version": 1}), History()
        for (key, each), digest in product(self.named.items(), then["digest"].split("+")):
            with suppress(DatasetError):
                old = open_member(key, each.settings, first, acting=False)
                if found := _with_first_sides(old, digest, then, exactly=False):
                    # Where the episodes are the same, today's colours or state give them other marks.
                    is_same = np.array_equal(old.view.lengths, each.view.lengths)
                    is_same = is_same and episode_names(old.view) == episode_names(each.view)
                    history = _history_with(history, [found, *[replace(found, view=each.view)] * is_same])
        return history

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

    def _record(self) -> _Record:
        members = {}
        for key, each in self.named.items():
            contents = Contents.of(each, by_files=self._by_files, keep_failed=self.keeps_failed)
            contents.table[list(self.unreadable[key]), PICTURES] = 0
            members[key] = each.decisions() | contents.stored()
        return {
            "version": _VERSION,
            "held_out": self._config.data.held_out,
            "split": "files" if self._by_files else "share",
            "place": self._place(),
            "members": members,
            "marks": _stored(_history_with(self._history, self.named.values())),
        }


def statistics_asset(key: str) -> str:
    return f"norm_stats.{key}.json" if key else "norm_stats.json"


def _differs(one: SplitDataset, other: SplitDataset) -> bool:
    parts = ("training", "held_out", "catalogue_rules")
    same = one.view is other.view and all(getattr(one, name) == getattr(other, name) for name in parts)
    return not same or any(one.absent.values())


def _with_first_sides(
    source: SplitDataset, digest: str, then: _Record, *, exactly: bool
) -> SplitDataset | None:
    """With the sides that it had when it had that `digest`, unless it has changed or, if `exactly`, grown."""
    dataset = source.view.source
    if (own := episodes_with(dataset, digest)) is None or (exactly and len(own) < len(dataset)):
        return None
    training, held_out = first_sides(dataset, own, then["held_out"], by_files=then.get("split") == "files")
    return replace(source, training=training, held_out=held_out)


def _history_with(earlier: History, sources: Iterable[SplitDataset]) -> History:
    trained, held_out = [earlier.trained], [earlier.held_out]
    for each in sources:
        marks = marks_of(each.view)
        trained.append(marks[each.training].ravel())
        held_out.append(marks[each.held_out].ravel())
    return History.of(np.concatenate(trained), np.concatenate(held_out))


def _history_of(record: _Record) -> History:
    return History(*(unpacked(record["marks"][side], np.uint64) for side in ("trained", "held_out")))


def _stored(history: History) -> dict[str, str]:
    return {"trained": packed(history.trained), "held_out": packed(history.held_out)}
