"""Maps the checks over a dataset, and judges what can only be judged once every episode has been seen."""

from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..measuring.scoring import shards_for
from ..parallel import ResultSpec, Runner
from ..stats.surveying import Survey, survey
from ..storage.lru import sweep_caches
from ..storage.reading import well_formed
from .episode import check_camera, check_columns, check_depth, check_timestamps
from .findings import Finding, Findings, Recorder, listed


@dataclass
class _ShardFindings:
    findings: Findings = field(default_factory=Findings)
    digests: dict[int, int] = field(default_factory=dict)
    without_task: list[int] = field(default_factory=list)
    with_task: int = 0


def check_dataset(
    dataset: Dataset,
    *,
    quick: bool = False,
    workers: int = 1,
    executor: Executor | None = None,
    show_progress: bool = False,
    resume: bool = False,
) -> Findings:
    """Read every number and picture, and return all `faults` and `notes`, each with its episode and cause.

    Args:
        quick: Decode only the first and last picture of each episode, which misses damage between them.
        workers: How many processes to use. With more than one, a script needs its `__main__` guard.
        executor: Run the shards here instead, such as on a cluster.
        resume: Keep each finished shard's result in the user's cache until the call succeeds, so that the
            same call after an interruption does only the others. The dataset must lie in files.
    """
    with Runner(dataset, workers, executor, show_progress, processes=True, resume=resume) as runner:
        return check(runner, quick)


def check(runner: Runner, quick: bool) -> Findings:
    dataset, total = runner.dataset, _ShardFindings()
    digests = np.zeros(len(dataset), np.uint64)
    found = Recorder(total.findings, None)
    for note in dataset.notes:
        found.note("metadata", note)
    if not len(dataset):
        found.fault("metadata", f"{dataset.path} has no episodes")
    with found.reading("metadata", "the metadata"):
        for problem in dataset.problems():
            found.fault("metadata", problem)

    def merge(seen: _ShardFindings) -> None:
        total.findings.faults += seen.findings.faults
        total.findings.notes += seen.findings.notes
        total.without_task += seen.without_task
        total.with_task += seen.with_task
        digests[list(seen.digests)] = np.array(list(seen.digests.values()), np.uint64)

    usual = survey(dataset)
    frames = np.minimum(dataset.lengths, 8) if quick else dataset.lengths
    shards = shards_for(frames, usual.sizes.values())
    keep = ResultSpec((usual, quick), (_ShardFindings, Findings, Finding), "pictures")
    runner.map("checking", partial(_check_shard, usual, quick), shards, merge, keep)

    expected = total.with_task > 0
    with found.reading("instruction", "the list of instructions"):
        expected = expected or dataset.expects_instructions()
    if expected:
        total.findings.faults += [
            Finding(i, "instruction", "the instruction is empty") for i in total.without_task
        ]
    elif total.without_task:
        found.note("instruction", "no episode has an instruction")
    total.findings.notes += _duplicates(dataset, digests)
    for findings in (total.findings.faults, total.findings.notes):
        findings.sort(key=lambda finding: -1 if finding.episode is None else finding.episode)
    return total.findings


def _check_shard(usual: Survey, quick: bool, dataset: Dataset, shard: list[int]) -> _ShardFindings:
    seen = _ShardFindings()
    for index in shard:
        sweep_caches()
        found = Recorder(seen.findings, index)
        with found.reading("metadata", "the episode"):
            _check_episode(dataset[index], usual, quick, found, seen)
    return seen


def _check_episode(
    episode: Episode, usual: Survey, quick: bool, found: Recorder, seen: _ShardFindings
) -> None:
    with found.reading("metadata", "the metadata"):
        for problem in episode.problems():
            found.fault("metadata", problem)
    if not len(episode):
        found.fault("metadata", "has no steps")
        return
    with found.reading("column", "the columns"):
        seen.digests[episode.index] = check_columns(episode, usual, found)
    with found.reading("timestamps", "the timestamps"):
        check_timestamps(episode, found)
    with found.reading("instruction", "the instruction"):
        instructions = episode.tasks_by_step()
        if any(well_formed(text) != text for _, text in instructions):
            found.fault(
                "instruction", "the instruction has half of a character, so it is no text; correct it"
            )
        blank = [step for step, text in instructions if not text.strip()]
        if len(blank) == len(instructions):
            seen.without_task.append(episode.index)
        else:
            seen.with_task += 1
            if blank:
                found.fault("instruction", f"the instruction turns empty at {listed('step', blank)}")
    for camera in dict.fromkeys((*episode.dataset.cameras, *episode.cameras)):
        with found.reading("pictures", f"camera {camera!r}"):
            check_camera(episode, camera, usual, quick, found)
    for camera in episode.depth_cameras:
        if (unit := episode.dataset.meaning.get(("depth", camera))) and unit.value is None:
            found.note("pictures", f"the depth of {camera!r} is not checked, until `depth` states its unit")
            continue
        with found.reading("pictures", f"the depth of {camera!r}"):
            check_depth(episode, camera, quick, found)


def _duplicates(dataset: Dataset, digests: NDArray[np.uint64]) -> list[Finding]:
    _, firsts, owners = np.unique(digests, return_index=True, return_inverse=True)
    originals = firsts[owners]
    copies = np.flatnonzero((originals != np.arange(len(digests))) & (digests != 0))
    messages = dict.fromkeys(copies.tolist(), "repeats the actions of an earlier episode")
    for name, members in dataset.splits.items():
        for index in copies[np.isin(copies, members) & ~np.isin(originals[copies], members)].tolist():
            messages[index] = f"is in the split {name!r}, but repeats the actions of an episode outside it"
    return [Finding(index, "duplicate", message) for index, message in messages.items()]
