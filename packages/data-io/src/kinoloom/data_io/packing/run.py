"""Chooses the episodes, packs them side by side, and keeps count."""

import difflib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from ..episode import Dataset
from ..errors import DatasetError
from ..formats.packages.package import Package
from ..formats.packages.writer import remove_partials, write_package
from ..formats.rlbench import LOOKS_LIKE
from ..formats.rlbench.demo import Demo
from ..formats.rlbench.listing import Place, find_places, holds_episodes
from ..formats.rlbench.reader import RLBenchDataset
from ..shards import Keep, Runner, Slurm, split
from ..storage import as_path, is_remote, local_path
from .plan import Plan, Settings

_EPISODES_WORTH_PROCESSES = 32
"""Fewer are packed in threads, which start at once but take turns at reading the pickles."""
_MOST_SHARDS = 2000
"""A shard is one episode, unless there are more than this. An executor sends the list of all with each."""


@dataclass
class Report:
    packed: int = 0
    skipped: int = 0
    """Those that were finished before."""
    left_out: int = 0
    """Those of other variations."""
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Outcome:
    episode: int
    kind: Literal["packed", "skipped", "failed"]
    message: str = ""


def pack(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    settings: Settings = Settings(),  # noqa: B008 - it is frozen
    *,
    tasks: Sequence[str] | None = None,
    variations: range | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    slurm: Slurm | None = None,
    show_progress: bool = False,
    tell: Callable[[str], None] = lambda message: None,
) -> Report:
    """Write each raw RLBench episode under `source` as `output`/TASK+VARIATION/epNUMBER.dat.

    Finished packages are skipped. An episode that fails is told and counted, and the others go on. The
    packages do not depend on `workers` or `executor`.

    Args:
        tasks: The names of their folders; by default all.
        overwrite: Pack finished episodes again.
        workers: By default one per core, up to 8. They are processes from 32 episodes on, so a script needs
            its `__main__` guard.
        executor: Run the shards here instead, such as on a cluster that shares both folders.
        slurm: What the command made of `--slurm`.
        tell: Gets each failure, and each damaged package that was replaced.
    """
    if not is_remote(source := as_path(source)):
        source = Path(os.path.abspath(source))  # noqa: PTH100 - links keep their names
    output, report = local_path(output).absolute(), Report()  # Workers may have another working directory.

    def fail(place: Place, cause: object) -> None:
        report.failures.append(f"{place.name} failed: {cause}")
        tell(report.failures[-1])

    places = _choose_tasks(source, tasks)
    _check_output(source, output, places)
    jobs: dict[Path, Place] = {}
    for place in places:
        try:
            variation = Demo(place).variation
        except DatasetError as error:
            fail(place, error)
            continue
        if variations is not None and variation not in variations:
            report.left_out += 1
        else:
            path = _package_path(output, place, variation)
            if (first := jobs.setdefault(path, place)) is not place:
                fail(place, f"{first.name} is {path} already; pack one of their folders to another --output")
    if not jobs and not report.failures:
        raise DatasetError(
            f"{source} has no episode in the chosen variations; change --offset or --max_variations"
        )
    dataset = RLBenchDataset(source, list(jobs.values()))

    def merge(outcomes: list[_Outcome]) -> None:
        for outcome in outcomes:
            report.packed += outcome.kind == "packed"
            report.skipped += outcome.kind == "skipped"
            if outcome.kind == "failed":
                fail(dataset.places[outcome.episode], outcome.message)
            elif outcome.message:
                tell(outcome.message)

    shards = split(np.arange(len(jobs)), np.ones(len(jobs), np.int64), 1 + len(jobs) // _MOST_SHARDS)
    work = partial(_pack_shard, output, settings, overwrite)
    processes = len(jobs) >= _EPISODES_WORTH_PROCESSES
    runner = Runner(dataset, workers, executor, show_progress, processes, slurm)
    output.mkdir(parents=True, exist_ok=True)
    try:
        with runner:
            runner.map("packing", work, shards, merge, Keep(output, (_Outcome,)))
    except BaseException:
        for path in jobs:
            remove_partials(path)
        raise
    return report


def _package_path(output: Path, place: Place, variation: int) -> Path:
    return output / f"{place.task_folder.name}+{variation}" / f"ep{place.number}.dat"


def _pack_shard(
    output: Path, settings: Settings, overwrite: bool, dataset: Dataset, shard: list[int]
) -> list[_Outcome]:
    assert isinstance(dataset, RLBenchDataset)
    return [_pack_one(index, Demo(dataset.places[index]), output, settings, overwrite) for index in shard]


def _pack_one(index: int, demo: Demo, output: Path, settings: Settings, overwrite: bool) -> _Outcome:
    """A fault of the output ends the whole run."""
    path = _package_path(output, demo.place, demo.variation)
    remove_partials(path)
    finished, message = None, ""
    if not overwrite and path.exists():
        try:
            finished = Package(path)
        except DatasetError as error:
            message = f"packed again, since {str(error).rpartition(';')[0] or error}"
    try:
        plan = Plan(demo, settings)
        if finished is not None:
            if difference := plan.difference(finished):
                remedy = "use --overwrite or another --output"
                return _Outcome(index, "failed", f"{path} exists with {difference}; {remedy}")
            return _Outcome(index, "skipped")
        arms = plan.arms()
    except DatasetError as error:
        return _Outcome(index, "failed", str(error))
    except OSError as error:
        cause = f"{error.filename} cannot be read ({error.strerror}); check its permissions"
        return _Outcome(index, "failed", cause)
    write_package(path, arms)
    return _Outcome(index, "packed", message)


def _choose_tasks(source: Path, tasks: Sequence[str] | None) -> list[Place]:
    if not source.exists():
        raise DatasetError(f"{source} does not exist; give the folder of the raw demonstrations")
    places = find_places(source)
    if not places:
        deeper = [str(folder) for folder in sorted(source.glob("*/"))[:20] if holds_episodes(folder)]
        advice = f"did you mean {' or '.join(deeper)}?" if deeper else f"expected {LOOKS_LIKE}"
        raise DatasetError(f"{source} has no episodes to pack; {advice}")
    known = list(dict.fromkeys(place.task_folder.name for place in places))
    for task in tasks or ():
        if task not in known:
            near = difflib.get_close_matches(task, known, 1)
            advice = f"did you mean {near[0]}?" if near else f"use any of: {', '.join(known)}"
            raise DatasetError(f"{source} has no task {task!r}; {advice}")
    return [place for place in places if not tasks or place.task_folder.name in tasks]


def _check_output(source: Path, output: Path, places: list[Place]) -> None:
    if is_remote(source):
        return
    target = output.resolve()
    # Where the source is one bare episode, the folder around it may be anything.
    held = {p.task_folder if p.task_folder.is_relative_to(source) else source for p in places}
    if target == source.resolve() or any(target.is_relative_to(folder.resolve()) for folder in held):
        raise DatasetError(f"{output} lies among the raw demonstrations; choose an --output beside them")
