"""Chooses the episodes to pack, and the place of each one's package."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kinoloom.runtime.errors import suggest

from ..errors import DatasetError
from ..formats.rlbench import LOOKS_LIKE
from ..formats.rlbench.demo import Demo
from ..formats.rlbench.listing import DemoFolder, find_places, holds_episodes
from ..formats.rlbench.reader import RLBenchDataset
from ..storage import dataset_path, is_remote, local_path


@dataclass(frozen=True)
class PackJob:
    dataset: RLBenchDataset
    """The chosen episodes."""
    output: Path
    paths: list[Path]
    left_out: int
    refused: list[tuple[DemoFolder, str]]
    """The episodes that have no place, each with the cause."""


def make_job(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    tasks: Sequence[str] | None,
    variations: range | None,
) -> PackJob:
    if not is_remote(source := dataset_path(source)):
        source = Path(os.path.abspath(source))  # noqa: PTH100 - links keep their names
    output = local_path(output).expanduser().absolute()  # Workers may have another working directory.
    unlisted: list[str] = []
    places = _choose_tasks(source, tasks, unlisted)
    _check_output(source, output, places)
    chosen: dict[Path, DemoFolder] = {}
    left_out, refused = 0, []
    for place in places:
        try:
            variation = Demo(place).variation
        except DatasetError as error:
            refused.append((place, str(error)))
            continue
        path = package_path(output, place, variation)
        if variations is not None and variation not in variations:
            left_out += 1
        elif (first := chosen.setdefault(path, place)) is not place:
            remedy = "pack one of their folders to another --output"
            refused.append((place, f"{first.name} is {path} already; {remedy}"))
    if not chosen and not refused:
        raise DatasetError(
            f"{source} has no episode in the chosen variations; change --offset or --max_variations"
        )
    dataset = RLBenchDataset(source, list(chosen.values()), unlisted)
    return PackJob(dataset, output, list(chosen), left_out, refused)


def package_path(output: Path, place: DemoFolder, variation: int) -> Path:
    return output / f"{place.task_folder.name}+{variation}" / f"ep{place.number}.dat"


def _choose_tasks(source: Path, tasks: Sequence[str] | None, unlisted: list[str]) -> list[DemoFolder]:
    if not source.exists():
        raise DatasetError(f"{source} does not exist; give the folder of the raw demonstrations")
    places = find_places(source, unlisted) if holds_episodes(source) else []
    if not places:
        deeper = [str(folder) for folder in sorted(source.glob("*/"))[:20] if holds_episodes(folder)]
        advice = f"did you mean {' or '.join(deeper)}?" if deeper else f"expected {LOOKS_LIKE}"
        raise DatasetError(f"{source} has no episodes to pack; {advice}")
    known = list(dict.fromkeys(place.task_folder.name for place in places))
    for task in tasks or ():
        if task not in known:
            raise DatasetError(f"{source} has no task {task!r}; {suggest(task, known)}")
    return [place for place in places if not tasks or place.task_folder.name in tasks]


def _check_output(source: Path, output: Path, places: list[DemoFolder]) -> None:
    if is_remote(source):
        return
    target = output.resolve()
    # Where the source is one bare episode, the folder around it may be anything.
    held = {p.task_folder if p.task_folder.is_relative_to(source) else source for p in places}
    if target == source.resolve() or any(target.is_relative_to(folder.resolve()) for folder in held):
        raise DatasetError(f"{output} lies among the raw demonstrations; choose an --output beside them")
