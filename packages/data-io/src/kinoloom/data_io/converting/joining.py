"""Joins converted parts into one dataset: rows are numbered and written, and videos are only linked."""

import os
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset
from ..writers.lerobot.assembly import Assembly, Numbering, write_recordings
from ..writers.lerobot.rolling import OWN_COLUMNS, VIDEO_PATH, prepare_path
from .parts import read_part, video_path
from .plan import ConversionPlan


def join(
    root: Path, parts: Sequence[Path], dataset: Dataset, kept: NDArray[np.int64], plan: ConversionPlan
) -> list[str]:
    """Write the dataset under `root`, from the source's episodes `kept`, and return notes."""
    own = {plan.columns[name]: name for name in OWN_COLUMNS if name in plan.columns}
    repeated = _repeated(parts, own, plan.fps)
    files = dict.fromkeys(plan.cameras.values(), 0)
    codecs: dict[str, set[str]] = {camera: set() for camera in files}
    with closing(Assembly(root, plan.fps)) as assembly:
        for part in parts:
            placed: dict[tuple[str, int], int] = {}
            for episode in read_part(part):
                videos = {}
                for number, (camera, local) in enumerate(episode.videos.items()):
                    if (camera, local.file) not in placed:
                        target = prepare_path(root, VIDEO_PATH, files[camera], camera)
                        _link(video_path(part, number, local.file), target)
                        placed[camera, local.file] = files[camera]
                        files[camera] += 1
                    videos[camera] = replace(local, file=placed[camera, local.file])
                    codecs[camera].add(local.codec)
                columns = {name: values for name, values in episode.columns.items() if name not in repeated}
                assembly.add(replace(episode, columns=columns, videos=videos))
        splits, notes = _splits(dataset, kept)
        no_tasks = list(assembly.numbering.tasks) == [""] and not dataset.expects_instructions()
        assembly.finish(dataset.robot, _labels(dataset, plan), splits, no_tasks=no_tasks)
    if dataset.recordings is not None:
        write_recordings(root, dataset.recordings[kept])
    for name in own.keys() - repeated:
        notes.append(f"LeRobot needs its own {own[name]!r}, so the source's is kept as {name!r}")
    for camera, used in codecs.items():
        if len(used) > 1:
            notes.append(f"{camera} mixes {' and '.join(sorted(used))}; --reencode would make it all h264")
    return sorted(notes)


def _repeated(parts: Sequence[Path], own: dict[str, str], fps: float) -> set[str]:
    """Those of the source's index columns that equal the new ones bit for bit, and so need no copy."""
    same, numbering = set(own), Numbering(fps)
    for part in parts:
        if not same:
            break
        for episode in read_part(part, set(same)):
            numbered = numbering.advance(episode)
            for name, old in episode.columns.items():
                if old.dtype != (new := numbered[own[name]]).dtype or old.tobytes() != new.tobytes():
                    same.discard(name)
    return same


def _labels(dataset: Dataset, plan: ConversionPlan) -> dict[str, list[str]]:
    """The names of each column's dimensions, where the source has one for every dimension."""
    given = {name: list(dataset.labels.get(name, ())) for name in plan.columns}
    known = {name: labels for name, labels in given.items() if plan.kinds[name][1] == (len(labels),)}
    labels_of = {plan.columns[name]: labels for name, labels in known.items()}
    for name, sources in plan.joined.items():
        if all(source in known for source in sources):
            labels_of[name] = [label for source in sources for label in known[source]]
    return labels_of


def _splits(dataset: Dataset, kept: NDArray[np.int64]) -> tuple[dict[str, range], list[str]]:
    splits, notes = {}, []
    for name, members in dataset.splits.items():
        positions = np.flatnonzero(np.isin(kept, members))
        if positions.size and positions[-1] - positions[0] + 1 == positions.size:
            splits[name] = range(positions[0], positions[-1] + 1)
        elif positions.size:
            notes.append(f"the split {name!r} is not recorded, as LeRobot's splits are runs of episodes")
    return splits, notes


def _link(source: Path, target: Path) -> None:
    """Link or copy a video. The part keeps its file, so that a kill from here on loses nothing."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
