"""Chooses the episodes to pack, and the place of each one's package."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kinoloom.runtime.errors import suggest

from ..editing.lists import is_edit_list
from ..errors import DatasetError
from ..formats.rlbench import LOOKS_LIKE
from ..formats.rlbench.demo import Demo
from ..formats.rlbench.listing import DemoFolder, find_places, holds_episodes
from ..formats.rlbench.reader import RLBenchDataset
from ..storage import dataset_path, is_remote, local_path
from .listed import Listed, listed_in


@dataclass(frozen=True)
class PackJob:
    dataset: RLBenchDataset
    """The chosen episodes."""
    output: Path
    paths: list[Path]
    left_out: int
    refused: list[tuple[DemoFolder, str]]
    """The episodes that have no place, each with the cause."""
    trims: dict[int, range]
    """The steps to pack of those episodes that an edit list trims."""
    cameras: Sequence[str] | None
    """Those that an edit list chooses."""


def make_job(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    tasks: Sequence[str] | None,
    variations: range | None,
) -> PackJob:
    if not is_remote(source := dataset_path(source)):
        source = Path(os.path.abspath(source))  # noqa: PTH100 - links keep their names
    output = local_path(output).expanduser().absolute()  # Workers may have another working directory.
    listed = listed_in(source) if is_edit_list(source) else _all_in(source)
    places = _choose_tasks(source, tasks, listed.places)
    for root in listed.roots:
        _check_output(root, output, [place for place, _ in places])
    chosen: dict[Path, DemoFolder] = {}
    left_out, refused, trims = 0, [], dict[int, range]()
    for place, steps in places:
        try:
            variation = Demo(place).variation
        except DatasetError as error:
            refused.append((place, str(error)))
            continue
        path = package_path(output, place, variation)
        if variations is not None and variation not in variations:
            left_out += 1
        elif (first := chosen.get(path)) is None:
            trims |= {len(chosen): steps} if steps else {}
            chosen[path] = place
        elif first is place:
            raise DatasetError(f"{source} splits {place.name}, which can be only one package; keep one part")
        else:
            remedy = "pack one of their folders to another --output"
            refused.append((place, f"{first.name} is {path} already; {remedy}"))
    if not chosen and not refused:
        raise DatasetError(
            f"{source} has no episode in the chosen variations; change --offset or --max_variations"
        )
    dataset = RLBenchDataset(source, list(chosen.values()), listed.unlisted)
    return PackJob(dataset, output, list(chosen), left_out, refused, trims, listed.cameras)


def package_path(output: Path, place: DemoFolder, variation: int) -> Path:
    return output / f"{place.task_folder.name}+{variation}" / f"ep{place.number}.dat"


def _all_in(source: Path) -> Listed:
    unlisted: list[str] = []
    if not source.exists():
        raise DatasetError(f"{source} does not exist; give the folder of the raw demonstrations")
    places = find_places(source, unlisted) if holds_episodes(source) else []
    if not places:
        deeper = [str(folder) for folder in sorted(source.glob("*/"))[:20] if holds_episodes(folder)]
        advice = f"did you mean {' or '.join(deeper)}?" if deeper else f"expected {LOOKS_LIKE}"
        raise DatasetError(f"{source} has no episodes to pack; {advice}")
    return Listed([(place, None) for place in places], None, (source,), unlisted)


def _choose_tasks(
    source: Path, tasks: Sequence[str] | None, places: list[tuple[DemoFolder, range | None]]
) -> list[tuple[DemoFolder, range | None]]:
    known = list(dict.fromkeys(place.task_folder.name for place, _ in places))
    for task in tasks or ():
        if task not in known:
            raise DatasetError(f"{source} has no task {task!r}; {suggest(task, known)}")
    return [(place, steps) for place, steps in places if not tasks or place.task_folder.name in tasks]


def _check_output(source: Path, output: Path, places: list[DemoFolder]) -> None:
    if is_remote(source):
        return
    target = output.resolve()
    # Where the source is one bare episode, the folder around it may be anything.
    held = {p.task_folder if p.task_folder.is_relative_to(source) else source for p in places}
    if target == source.resolve() or any(target.is_relative_to(folder.resolve()) for folder in held):
        raise DatasetError(f"{output} lies among the raw demonstrations; choose an --output beside them")
