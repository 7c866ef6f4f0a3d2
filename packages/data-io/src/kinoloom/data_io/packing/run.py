"""Chooses the episodes, packs them side by side, and keeps count."""

import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..episode import Dataset
from ..errors import DatasetError
from ..formats.packages.package import Package
from ..formats.packages.writer import remove_partials, write_package
from ..formats.rlbench import LOOKS_LIKE
from ..formats.rlbench.demo import Demo
from ..formats.rlbench.listing import Place, find_places, holds_episodes
from ..formats.rlbench.reader import RLBenchDataset
from ..shards import Runner
from .plan import Plan, Settings

_EPISODES_WORTH_PROCESSES = 32
"""Fewer are packed in threads, which start at once but take turns at reading the pickles."""


@dataclass
class Report:
    packed: int = 0
    skipped: int = 0
    """Those that were finished before."""
    left_out: int = 0
    """Those of other variations."""
    failures: list[str] = field(default_factory=list)


def pack(
    source: Path,
    output: Path,
    settings: Settings,
    *,
    tasks: Sequence[str] | None = None,
    variations: range | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    show_progress: bool = False,
    tell: Callable[[str], None] = lambda message: None,
) -> Report:
    """An episode that fails is told and counted, and the others go on."""
    source, report = Path(os.path.abspath(source)), Report()  # noqa: PTH100 - links keep their names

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
            path = output / f"{place.task_folder.name}+{variation}" / f"ep{place.number}.dat"
            if (first := jobs.setdefault(path, place)) is not place:
                fail(place, f"{first.name} is {path} already; pack one of their folders to another --output")
    if not jobs and not report.failures:
        raise DatasetError(
            f"{source} has no episode in the chosen variations; change --offset or --max_variations"
        )
    paths, dataset = list(jobs), RLBenchDataset(source, list(jobs.values()))

    def merge(result: tuple[int, str, str | None]) -> None:
        index, outcome, message = result
        if outcome == "failed":
            return fail(dataset.places[index], message)
        report.packed += outcome == "packed"
        report.skipped += outcome == "skipped"
        if message:
            tell(message)

    output.mkdir(parents=True, exist_ok=True)
    runner = Runner(
        dataset, workers, show_progress=show_progress, processes=len(jobs) >= _EPISODES_WORTH_PROCESSES
    )
    try:
        runner.map(
            "packing", partial(_pack_one, paths, settings, overwrite), [[i] for i in range(len(jobs))], merge
        )
    except BaseException:
        for path in paths:
            remove_partials(path)
        raise
    return report


def _pack_one(
    paths: list[Path], settings: Settings, overwrite: bool, dataset: Dataset, shard: list[int]
) -> tuple[int, str, str | None]:
    """The episode, its outcome, and what there is to say. A fault of the output ends the whole run."""
    assert isinstance(dataset, RLBenchDataset)
    (index,), message = shard, None
    path = paths[index]
    remove_partials(path)
    finished = None
    if not overwrite and path.exists():
        try:
            finished = Package(path)
        except DatasetError as error:
            message = f"packed again, since {str(error).rpartition(';')[0] or error}"
    try:
        plan = Plan(Demo(dataset.places[index]), settings)
        if finished is not None:
            if difference := plan.difference(finished):
                return (
                    index,
                    "failed",
                    f"{path} exists with {difference}; use --overwrite or another --output",
                )
            return index, "skipped", None
        arms = plan.arms()
    except DatasetError as error:
        return index, "failed", str(error)
    except OSError as error:
        return index, "failed", f"{error.filename} cannot be read ({error.strerror}); check its permissions"
    write_package(path, arms)
    return index, "packed", message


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
    target = output.resolve()
    # Where the source is one bare episode, the folder around it may be anything.
    held = {p.task_folder if p.task_folder.is_relative_to(source) else source for p in places}
    if target == source.resolve() or any(target.is_relative_to(folder.resolve()) for folder in held):
        raise DatasetError(f"{output} lies among the raw demonstrations; choose an --output beside them")
