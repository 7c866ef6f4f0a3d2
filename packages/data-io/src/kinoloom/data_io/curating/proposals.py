"""Compares the episodes with each other, and decides what to propose for each."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..checking.findings import listed
from ..episode import Dataset
from ..identity import number_digests, picture_digests
from ..measuring.scoring import shards_for
from ..parallel import ResultSpec, Runner
from ..stats.surveying import Survey, survey
from .cameras import Outage
from .movement import Scale
from .takes import Take, judge, judge_shard

_SCALE_EPISODES = 100
_GLANCED_PIXELS, _GLANCED_EPISODES = 1 << 23, (3, 32)
_SHORT_SHARE, _SHORT_DEVIATIONS, _FEWEST_ALIKE = 0.2, 5, 3
_COMMON_SHARE, _FEWEST_COMMON = 0.2, 4
"""What this share of the episodes has, and at least this many, is the camera's fault and not theirs."""
_SAME_LOOK = 1.0


@dataclass(frozen=True, slots=True)
class Proposal:
    episode: int
    reason: str
    keep: range | None = None
    """The steps to keep, or None to drop the episode."""


@dataclass
class Curation:
    proposals: list[Proposal] = field(default_factory=list)
    """At most one for each episode, in their order."""
    dead_cameras: dict[str, str] = field(default_factory=dict)
    """The cameras to leave out, each with the reason."""
    notes: list[str] = field(default_factory=list)
    """What is amiss, but is not mended by leaving something out."""


def curate(
    dataset: Dataset,
    *,
    workers: int = 1,
    executor: Executor | None = None,
    show_progress: bool = False,
    resume: bool = False,
) -> Curation:
    """The `proposals` to drop or trim episodes, each with its reason, and the `dead_cameras`.

    The arguments are those of `check_dataset`.
    """
    with Runner(dataset, workers, executor, show_progress, processes=True, resume=resume) as runner:
        return propose(runner)


def propose(runner: Runner) -> Curation:
    dataset, takes = runner.dataset, list[Take]()
    scale = Scale.of(dataset, _spread(dataset, _SCALE_EPISODES))
    shards = shards_for(dataset.lengths, survey(dataset).sizes.values())
    keep = ResultSpec(None, (Take, Outage), "pictures")
    runner.map("curating", partial(judge_shard, scale), shards, takes.extend, keep)
    return _decide(dataset, takes, scale)


def glance(dataset: Dataset, usual: Survey) -> tuple[Curation, list[Take]]:
    """What a few pictures of a few episodes would lead to, and what was seen in those episodes."""
    pixels = sum(height * width for height, width in usual.sizes.values())
    episodes = _spread(dataset, int(np.clip(_GLANCED_PIXELS // max(pixels, 1), *_GLANCED_EPISODES)))
    scale = Scale.of(dataset, episodes)
    shortest = np.argsort(dataset.lengths)[:1].tolist()
    takes = [judge(dataset, index, scale, sampled=True) for index in sorted({*episodes, *shortest})]
    return _decide(dataset, takes, scale), takes


def _spread(dataset: Dataset, count: int) -> list[int]:
    return list(map(int, np.linspace(0, len(dataset) - 1, min(len(dataset), count)).round()))


def _decide(dataset: Dataset, takes: Sequence[Take], scale: Scale | None) -> Curation:
    curation, flaws = Curation(), defaultdict[int, list[str]](list)
    found = [(take.episode, take.fault) for take in takes if take.fault]
    read = [take for take in takes if not take.fault]
    short = dict(_too_short(dataset, read))
    found += short.items()
    if scale and not scale.range.any():
        curation.notes.append("in most episodes the state and the action never change; check the recorder")
    else:
        found += [(it.episode, it.standstill) for it in read if it.standstill and it.episode not in short]
    found += [(take.episode, take.spike) for take in read if take.spike]
    found += _camera_flaws(dataset, read, curation)
    for episode, reason in found:
        flaws[episode].append(reason)
    copies = dict(_copies(dataset, [take for take in read if take.episode not in flaws]))
    for name, members in dataset.splits.items():
        if len(members) > 1 and all(index in copies for index in members.tolist()):
            curation.notes.append(
                f"the split {name} only repeats other episodes, so it is no test of a model"
            )
            for index in members.tolist():
                del copies[index]
    flaws |= {episode: [reason] for episode, reason in copies.items()}
    if takes and len(flaws) == len(takes):
        first = f"episode {takes[0].episode}: {flaws[takes[0].episode][0]}"
        curation.notes.append(f"every episode has a flaw, so none is dropped ({first})")
        flaws.clear()
    for take in takes:
        if reasons := flaws.get(take.episode):
            curation.proposals.append(Proposal(take.episode, "; ".join(reasons)))
        elif trimmed := _trimmed(take, int(dataset.lengths[take.episode]), curation):
            curation.proposals.append(trimmed)
    return curation


def _trimmed(take: Take, length: int, curation: Curation) -> Proposal | None:
    (start, rest), reasons = take.idle, []
    lit = {camera: step for camera, step in take.lit_from.items() if camera not in curation.dead_cameras}
    if lit and start < lit[camera := max(lit, key=lit.__getitem__)] < length - rest:
        reasons.append(f"camera {camera} is black until step {(start := lit[camera])}")
    elif start:
        reasons.append(f"the robot is idle for the first {start} steps")
    if rest:
        reasons.append(f"the robot is idle for the last {rest} steps")
    return Proposal(take.episode, "; ".join(reasons), range(start, length - rest)) if reasons else None


def _too_short(dataset: Dataset, takes: Sequence[Take]) -> Iterator[tuple[int, str]]:
    """Episodes far shorter than lengths vary, unless their task is always so. A still picture is no take."""
    lengths, by_task = dataset.lengths[dataset.lengths > 1], defaultdict(list)
    if not lengths.size:
        return
    usual = float(np.quantile(lengths, 0.5, method="higher"))
    limit = usual * min(_SHORT_SHARE, np.exp(-_SHORT_DEVIATIONS * np.median(abs(np.log(lengths / usual)))))
    for take in takes:
        by_task[take.task].append(dataset.lengths[take.episode])
    own = {task: np.median(alike) for task, alike in by_task.items() if len(alike) >= _FEWEST_ALIKE}
    for take in takes:
        length = int(dataset.lengths[take.episode])
        if length < min(limit, _SHORT_SHARE * own.get(take.task, usual)) and (length > 1 or dataset.columns):
            yield take.episode, f"too short: {length} step{'s' * (length > 1)}, where {usual:g} are usual"


def _camera_flaws(dataset: Dataset, takes: Sequence[Take], curation: Curation) -> Iterator[tuple[int, str]]:
    """The episodes in which a camera fails. One that often does is itself left out, or noted."""

    def is_common(count: int) -> bool:
        return count >= max(_COMMON_SHARE * len(takes), min(_FEWEST_COMMON, len(takes)), 1)

    dead, habits = {}, set()
    for camera in dataset.cameras:
        outages = [outage for take in takes if (outage := take.outages.get(camera))]
        kinds = Counter(outage.kind for outage in outages if outage.is_whole)
        kinds["missing"] = sum(camera in take.unreadable for take in takes)
        # The camera on an arm that is not used may rightly show one picture.
        if (
            is_common(kinds["black"] + kinds["missing"])
            or kinds.total() >= (1 - _COMMON_SHARE) * len(takes) > 0
        ):
            dead[camera] = f"{' or '.join(+kinds)} in {kinds.total()} of {len(takes)} episodes"
        elif is_common(sum(outage.kind == "frozen" for outage in outages)):
            habits.add(camera)
    if len(dead) < len(dataset.cameras):
        curation.dead_cameras = dead
    for camera in (camera for camera in dataset.cameras if camera not in curation.dead_cameras):
        if takes and all(camera in take.outages and take.outages[camera].is_whole for take in takes):
            curation.notes.append(
                f"camera {camera} is {dead[camera]}, and none is better; check the recorder"
            )
            continue
        spared = []
        for take in takes:
            if (outage := take.outages.get(camera)) and outage.kind == "frozen" and camera in habits:
                spared.append(take.episode)
            elif outage:
                yield take.episode, f"camera {camera} is {outage}"
            elif camera in take.unreadable:
                yield take.episode, take.unreadable[camera]
        if spared:
            where = listed("episode", spared)
            curation.notes.append(f"camera {camera} stands still so often that it may be right; see {where}")


def _copies(dataset: Dataset, takes: Sequence[Take]) -> Iterator[tuple[int, str]]:
    """Episodes with the instruction, the numbers and the look of an earlier one, or else its pictures."""
    alike = defaultdict(list)
    for take in takes:
        alike[take.task, dataset.lengths[take.episode], len(take.look)].append(take)
    if all(len(some) == 1 for some in alike.values()):
        return
    numbers = number_digests(dataset)
    keys = numbers.values
    if not numbers.varies.all():
        pictures = picture_digests(dataset, dataset.cameras) if dataset.cameras else 0
        keys = np.where(numbers.varies, keys, keys * pictures)
    sides = {int(index): name for name, episodes in dataset.splits.items() for index in episodes}
    for some in alike.values():
        originals = defaultdict[int, list[Take]](list)
        for take in (take for take in some if keys[take.episode]):
            earlier = originals[int(keys[take.episode])]
            same = (it for it in earlier if np.allclose(it.look, take.look, 0, _SAME_LOOK))
            if (original := next(same, None)) is None:
                earlier[_SCALE_EPISODES:] = [take]
                continue
            side = sides.get(original.episode)
            where = f", which is in the split {side}" if side not in (None, sides.get(take.episode)) else ""
            yield take.episode, f"a copy of episode {original.episode}{where}"
