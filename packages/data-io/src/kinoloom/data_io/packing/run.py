"""Packs the episodes side by side, and keeps count."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from ..episode import Dataset
from ..errors import DatasetError
from ..formats.rlbench.demo import Demo
from ..formats.rlbench.listing import DemoFolder
from ..formats.rlbench.packages.package import Package
from ..formats.rlbench.packages.stamps import verified_source
from ..formats.rlbench.reader import RLBenchDataset
from ..parallel import ResultSpec, Runner, split
from ..writers.keyframes import is_ours, remove_partials, write_package
from .job import PackJob, package_path
from .plan import PackagePlan, Settings

_EPISODES_WORTH_PROCESSES = 32
"""Fewer episodes than this are packed in threads, which start at once but take turns at the pickles."""
_MOST_SHARDS = 2000
"""A shard is one episode, unless there are more than this. An executor sends the list of all with each."""

_Outcome = tuple[Literal["packed", "skipped", "failed"], str]
"""What became of an episode, and a line for the log that may be empty."""


@dataclass
class PackReport:
    """How many episodes `pack` wrote, and what became of the others."""

    packed: int = 0
    skipped: int = 0
    """The episodes whose packages were finished before."""
    left_out: int = 0
    """The episodes of variations that were not chosen."""
    failures: list[str] = field(default_factory=list)


def pack_all(
    runner: Runner, job: PackJob, settings: Settings, overwrite: bool, log: Callable[[str], None]
) -> PackReport:
    report, count = PackReport(left_out=job.left_out), len(job.paths)

    def merge(outcomes: list[_Outcome]) -> None:
        for kind, message in outcomes:
            report.packed += kind == "packed"
            report.skipped += kind == "skipped"
            if kind == "failed":
                report.failures.append(message)
            if message:
                log(message)

    merge([("failed", cause) for cause in job.dataset.unlisted])
    merge([_failed(place, cause) for place, cause in job.refused])
    shards = split(np.arange(count), np.ones(count, np.int64), 1 + count // _MOST_SHARDS)
    settings = replace(settings, cameras=settings.cameras or job.cameras)
    work = partial(_pack_shard, job.output, settings, overwrite, job.trims)
    job.output.mkdir(parents=True, exist_ok=True)
    try:
        with replace(runner, processes=count >= _EPISODES_WORTH_PROCESSES) as runner:
            runner.map("packing", work, shards, merge, ResultSpec(job.output))
    except BaseException:
        for path in job.paths:
            remove_partials(path)
        raise
    return report


def _failed(place: DemoFolder, cause: str) -> _Outcome:
    return "failed", f"{place.name} failed: {cause}"


def _pack_shard(
    output: Path,
    settings: Settings,
    overwrite: bool,
    trims: dict[int, range],
    dataset: Dataset,
    shard: list[int],
) -> list[_Outcome]:
    assert isinstance(dataset, RLBenchDataset)
    return [
        _pack_one(Demo(dataset.places[index], keep_files=True), trims.get(index), output, settings, overwrite)
        for index in shard
    ]


def _pack_one(demo: Demo, trim: range | None, output: Path, settings: Settings, overwrite: bool) -> _Outcome:
    """Pack one episode. A fault of the episode is its outcome; a fault of the output ends the whole run."""
    path = package_path(output, demo.place, demo.variation)
    remove_partials(path)
    try:
        plan = PackagePlan(demo, settings, trim)
        source, message = plan.digest(), ""
        if not overwrite and path.exists():
            if not (cause := _why_again(path, plan, source)):
                return "skipped", ""
            message = f"packed again, since {cause}"
        arms = plan.arms()
    except DatasetError as error:
        return _failed(demo.place, str(error))
    except OSError as error:
        cause = f"{error.filename} cannot be read ({error.strerror}); check its permissions"
        return _failed(demo.place, cause)
    write_package(path, arms, source)
    return "packed", message


def _why_again(path: Path, plan: PackagePlan, source: str) -> str:
    """Why an existing file must be replaced, or "" if it is finished. Raises if it is not ours to replace."""
    remedy = "use --overwrite or another --output"
    if not is_ours(path):
        raise DatasetError(f"{path} exists, and `episodes pack` did not write it; {remedy}")
    try:
        package, is_current = Package(path), verified_source(path) == source
    except DatasetError as error:
        return str(error).rpartition(";")[0] or str(error)
    if difference := plan.difference(package):
        raise DatasetError(f"{path} exists with {difference}; {remedy}")
    return "" if is_current else f"{path} was not made from the episode's present pictures and matrices"
