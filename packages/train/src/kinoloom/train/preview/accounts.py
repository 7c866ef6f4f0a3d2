"""What becomes of each episode of a run's datasets: its share of the samples, and what is done to it."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kinoloom.data_io.identity import episode_names
from kinoloom.data_io.sampling import Use

from ..data.damage import blamed
from ..data.members import SplitDataset
from ..data.run_data import RunData

_LARGEST, _WORST = 20, 10
"""How many episodes the page names: of those with the largest shares, and for each kind of remark."""
_NOTICEABLE = 0.005

_HELD_OUT = "Held out for evaluation"
_CAPPED = "Held back by data.max_share, as it is far longer than most"
_STRETCHED = "Slowed down, as it is shorter than a clip"
_CROPPED = "Cropped, as data.size and data.buckets have another aspect"
_ENLARGED = "Enlarged, as its pictures are smaller than the samples"


@dataclass(slots=True)
class Account:
    """One episode."""

    source: str
    episode: int
    name: str | None
    is_training: bool = False
    share: float = 0.0
    samples: int = 0
    """How many it gives to a pass over its dataset."""
    remarks: dict[str, tuple[float, str]] = field(default_factory=dict)
    """For each thing that is done to it, how much, as a number to sort by and in words."""

    @property
    def row(self) -> dict[str, Any]:
        return {"source": self.source, "episode": self.episode, "name": self.name}


@dataclass(frozen=True)
class MemberAccount:
    key: str
    source: SplitDataset
    share: float
    used: int
    samples: int
    notes: list[str]


@dataclass(frozen=True)
class Remark:
    """A thing that is done to some episodes, with those that it is done to most."""

    title: str
    count: int
    share: float
    worst: list[Account]


class Accounts:
    def __init__(self, data: RunData[Any]) -> None:
        named = data.sources.named
        self._episodes = {key: _by_side(key, each, data.sources.keeps_failed) for key, each in named.items()}
        uses = list(data.uses())
        kept = Counter[str]()
        for use in uses:
            kept[use.source] += use.clips * (use.episode not in data.damaged[use.source])
        shapes: dict[Any, float] = defaultdict(float)
        for use in uses:
            account = self.episode(use.source, use.episode)
            if cause := data.damaged[use.source].get(use.episode):
                account.remarks = {"Left out by data.skip_bad, as it cannot be read": (0, blamed(cause)[2])}
                continue
            account.remarks, account.samples = dict(_remarks(use)), use.clips
            if use.clips:  # The samples of damaged episodes are replaced by others of their member.
                account.share = data.training.shares[use.source] * use.clips / kept[use.source]
                shapes[use.bucket] += account.share
        self.shapes = {shape: share for shape, share in shapes.items() if shape}
        self.members = [
            MemberAccount(
                key,
                source,
                data.training.shares[key],
                sum(each.samples > 0 for each in self._episodes[key]),
                kept[key],
                list(_notes(source)),
            )
            for key, source in named.items()
        ]

    def episode(self, source: str, number: int) -> Account:
        return self._episodes[source][number]

    def largest(self) -> list[Account]:
        return heapq.nlargest(_LARGEST, (it for it in self._all() if it.share), key=lambda it: it.share)

    def remarks(self) -> Iterator[Remark]:
        """First why episodes are left out, then what is done to the others."""
        grouped: dict[str, list[Account]] = defaultdict(list)
        for account in self._all():
            for title in account.remarks:
                grouped[title].append(account)
        for title in sorted(grouped, key=lambda title: (not title.startswith("Left out"), title)):
            some = grouped[title]
            worst = heapq.nlargest(_WORST, some, key=lambda each: each.remarks[title][0])
            yield Remark(title, len(some), sum(each.share for each in some), worst)

    def share_rows(self) -> Iterator[dict[str, Any]]:
        return (each.row | {"share": each.share} for each in self._all() if each.is_training)

    def remark_rows(self) -> Iterator[dict[str, Any]]:
        alike: dict[tuple[str, str, str], list[int]] = defaultdict(list)
        for each in self._all():
            for title, (_, words) in each.remarks.items():
                alike[title, words, each.source].append(each.episode)
        for (title, words, source), episodes in sorted(alike.items()):
            yield {"remark": title, "detail": words, "source": source, "episodes": episodes}

    def _all(self) -> Iterator[Account]:
        return (each for accounts in self._episodes.values() for each in accounts)


def _by_side(key: str, source: SplitDataset, keeps_failed: bool) -> list[Account]:
    """The dataset's episodes, and for those that are not on the training side, why."""
    training, held_out, failed = set(source.training), set(source.held_out), source.dataset.failed
    accounts = []
    for number, name in enumerate(episode_names(source.view)):
        if number in training:
            accounts.append(Account(key, number, name, is_training=True))
            continue
        if number in held_out:
            title = _HELD_OUT
        elif not keeps_failed and failed is not None and failed[number]:
            title = "Left out, as it is a failure, which a policy imitates only with data.keep_failed"
        else:
            title = "Left out, as it is in neither the training nor the held-out split"
        accounts.append(Account(key, number, name, remarks={title: (0, "")}))
    return accounts


def _remarks(use: Use) -> Iterator[tuple[str, tuple[float, str]]]:
    size = f"{use.size[0]} x {use.size[1]}"
    if use.left_out:
        yield f"Left out, as it is {use.left_out}", (0, size if use.cropped else "")
        return
    if use.starts > use.clips:
        yield _CAPPED, (use.starts, f"{use.clips:,} of its {use.starts:,} clips in a pass")
    if use.stretch > 1 + _NOTICEABLE:
        yield _STRETCHED, (use.stretch, f"{use.stretch:.3g} times slower")
    if use.cropped > _NOTICEABLE:
        yield _CROPPED, (use.cropped, f"{use.cropped:.0%} of {size} is cut off")
    if use.enlarged > 1 + _NOTICEABLE:
        yield _ENLARGED, (use.enlarged, f"{size} is enlarged {use.enlarged:.3g} times")


def _notes(source: SplitDataset) -> Iterator[str]:
    yield from source.dataset.notes
    if steps := int(source.view.lengths.sum() - source.dataset.lengths.sum()):
        yield f"{steps:,} steps are left out, as no executed action follows their frames"
    if (source.settings.crop or source.catalogue_rules.get("crop")) == "random":
        yield 'crop = "random" cuts a further part off each sample'
    for side, absent in source.absent.items():
        if absent:
            yield f"{side} episodes lost: {len(absent):,}; {absent[0]}"
