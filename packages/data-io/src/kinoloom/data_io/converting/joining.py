"""Joins converted parts into one dataset: rows are numbered and written, and videos are only linked."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset
from ..formats.carried import CARRIED_FILE, carried_facts
from ..formats.lerobot.reader import LeRobotDataset
from ..formats.lerobot.recordings import write_recordings
from ..formats.lerobot.splits import write_scattered_splits
from ..identity import recording_keys
from ..stats.pooling import MOST_VALUES
from ..storage.reading import read_json
from ..writers.lerobot.assembly import Assembly
from ..writers.lerobot.content import Numbering
from ..writers.lerobot.rolling import OWN_COLUMNS, VIDEO_PATH, prepare_path
from .embedded import with_embedded
from .inheriting import copy_metadata, declared_features, describes, lerobot_source
from .plan import ConversionPlan
from .stored import read_part, video_path

_TIME_TOLERANCE_S = 1e-4
"""Within this, LeRobot takes two times for the same."""


def join(
    root: Path, parts: Sequence[Path], dataset: Dataset, kept: NDArray[np.int64], plan: ConversionPlan
) -> list[str]:
    """Write the dataset under `root`, from the source's episodes `kept`, and return notes."""
    own = {plan.columns[name]: name for name in OWN_COLUMNS if name in plan.columns}
    source, lengths = lerobot_source(dataset), list[int]()
    repeated = _repeated(parts, own, plan.fps, is_lerobot=source is not None)
    flattened = _to_flatten(source, plan)
    files = dict.fromkeys(plan.cameras.values(), 0)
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
                columns = {name: values for name, values in episode.columns.items() if name not in repeated}
                columns |= {name: columns[name].reshape(episode.length, -1) for name in flattened}
                content = replace(episode, columns=columns, videos=videos)
                if plan.embedded:
                    original = dataset[kept[len(lengths)]]
                    content = with_embedded(content, original, plan.embedded, plan.steps_of(original)[0])
                assembly.add(content)
                lengths.append(episode.length)
        labels, declared = _labels(dataset, plan), _still_true(source, dataset, plan) if source else {}
        no_tasks = list(assembly.numbering.tasks) == [""] and not dataset.expects_instructions()
        ranges = _write_splits(root, dataset, kept)
        renamed = plan.columns | plan.cameras | {name: name for name in (*OWN_COLUMNS, *plan.embedded)}
        assembly.finish(
            dataset.robot,
            labels,
            ranges,
            no_tasks=no_tasks,
            declared=declared,
            axes=flattened,
            embedded=_embedded(source, plan) if source else {},
            camera_order=[renamed[camera] for camera in dataset.cameras if camera in renamed],
        )
    facts = carried_facts(dataset, kept.tolist(), renamed) | {"lengths": lengths}
    (root / CARRIED_FILE).write_text(json.dumps(facts), encoding="utf-8")
    recordings = None if dataset.recordings is None else dataset.recordings[kept]
    write_recordings(root, recordings, recording_keys(dataset)[kept])
    notes = [
        f"LeRobot needs its own {own[name]!r}, so the source's is kept as {name!r}"
        for name in own.keys() - repeated
    ]
    ranked = [plan.columns[name] for name, (_, shape) in plan.kinds.items() if len(shape) > 1]
    if kept_whole := [name for name in (*ranked, *plan.depths.values()) if name not in flattened]:
        notes.append(
            f"LeRobot 0.7 cannot {'add or ' * any('image' in name for name in kept_whole)}delete episodes, "
            f"because of the columns with several axes: {', '.join(kept_whole)}"
        )
    if failures := facts["facts"].get("failed"):
        notes.append(
            f"failures among the episodes: {len(failures)}. They stay marked, but LeRobot trains on all; "
            "an edit list can drop them"
        )
    if source:
        notes += (*copy_metadata(source, root, renamed), *_obstacles_to_merging(source, root))
    return sorted(notes)


def _repeated(parts: Sequence[Path], own: dict[str, str], fps: float, *, is_lerobot: bool) -> set[str]:
    """Those of the source's index columns that say nothing more than the new ones, and so need no copy."""
    same, numbering = set(own), Numbering(fps)
    for part in parts:
        if not same:
            break
        for episode in read_part(part, set(same)):
            numbered = numbering.advance(episode)
            for _, text in chain.from_iterable(episode.annotations.values()):
                numbering.number_of(text)
            for name, old in episode.columns.items():
                new = numbered[own[name]]
                if is_lerobot and own[name] == "timestamp":
                    is_same = np.abs(old.ravel() - old.flat[0] - new).max() <= _TIME_TOLERANCE_S
                else:
                    is_same = old.tobytes() == new.tobytes()
                if old.dtype != new.dtype or not is_same:
                    same.discard(name)
    return same


def _to_flatten(source: LeRobotDataset | None, plan: ConversionPlan) -> dict[str, tuple[int, ...]]:
    """The columns that are stored with one axis in place of these, since LeRobot's tools edit no others.

    Large ones keep their axes, as their statistics would be as large, and so do those of a LeRobot source.
    """
    declared = source.files.info.shapes if source else {}
    return {
        plan.columns[name]: shape
        for name, (_, shape) in plan.kinds.items()
        if len(shape) > 1 and math.prod(shape) <= MOST_VALUES and len(declared.get(name, ())) <= 1
    }


def _labels(dataset: Dataset, plan: ConversionPlan) -> dict[str, list[str]]:
    """The names of each column's dimensions, where the source has one for every dimension."""
    given = {name: list(dataset.labels.get(name, ())) for name in plan.columns}
    known = {name: labels for name, labels in given.items() if plan.kinds[name][1] == (len(labels),)}
    labels_of = {plan.columns[name]: labels for name, labels in known.items()}
    for name, sources in plan.joined.items():
        if all(source in known for source in sources):
            labels_of[name] = [label for source in sources for label in known[source]]
    return labels_of


def _still_true(source: LeRobotDataset, dataset: Dataset, plan: ConversionPlan) -> dict[str, Any]:
    """The source's declarations of those features whose rate, labels and encoding have stayed."""
    declared = declared_features(source) if plan.fps == source.fps else {}
    return {
        name: feature
        for name, feature in declared.items()
        if name not in plan.joined
        and list(dataset.labels.get(name, ())) == list(source.labels[name])
        and (name not in plan.encodings or describes(feature, plan.encodings[name]))
    }


def _embedded(source: LeRobotDataset, plan: ConversionPlan) -> dict[str, Any]:
    declared, rate = declared_features(source), {} if plan.fps == source.fps else {"fps": plan.fps}
    return {name: declared[name] | rate for name in plan.embedded}


def _obstacles_to_merging(source: LeRobotDataset, root: Path) -> Iterator[str]:
    theirs, ours = declared_features(source), read_json(root / "meta/info.json")["features"]
    if source.files.info.shares_files and (
        names := [n for n in theirs | ours if theirs.get(n) != ours.get(n)]
    ):
        yield f"LeRobot will not merge it with its source, as these features differ: {', '.join(names)}"


def _write_splits(root: Path, dataset: Dataset, kept: NDArray[np.int64]) -> dict[str, range] | None:
    """The splits that are ranges, as info.json holds no others. If any is not, a file lists them all."""
    positions = {name: np.flatnonzero(np.isin(kept, members)) for name, members in dataset.splits.items()}
    splits = {name: members for name, members in positions.items() if members.size}
    spans = {name: range(members[0], members[-1] + 1) for name, members in splits.items()}
    ranges = {name: span for name, span in spans.items() if len(span) == len(splits[name])}
    if len(ranges) < len(splits):
        write_scattered_splits(root, splits, len(kept))
    return ranges if dataset.splits else None


def _link(source: Path, target: Path) -> None:
    """Link or copy a video. The part keeps its file, so that a kill from here on loses nothing."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
