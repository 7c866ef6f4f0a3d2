"""Where the metadata disagrees with the files, in ways that reading works around and other tools may not."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ...episode import Dataset, Episode
from ...errors import DatasetError
from ...storage.reading import RESTORE
from .files import LeRobotFiles
from .listing import UNKNOWN, read_tasks


def dataset_problems(files: LeRobotFiles, dataset: Dataset) -> Iterator[str]:
    yield from files.listing.faults
    actual = {"total_episodes": len(dataset), "total_frames": int(dataset.lengths.sum())}
    for key, value in actual.items():
        if (stated := files.info.stated.get(key, value)) != value:
            yield f'{files.path}/meta/info.json: "{key}" is {stated}, but {value} are listed; correct it'
    try:
        if not read_tasks(files.path) and "task_index" in dataset.columns:
            yield f"{files.path}/meta has no list of tasks, or an empty one; {RESTORE}"
    except DatasetError as error:
        yield str(error)
    yield from _unlisted_rows(files)
    for camera in files.info.videos:
        yield from _overlaps(files, camera)


def episode_problems(files: LeRobotFiles, episode: Episode) -> Iterator[str]:
    """The problems of one episode. What cannot be read at all is left to whoever reads it."""
    if not len(episode):
        return
    for check in (_placement, _numbering, _tasks, _shapes):
        with suppress(DatasetError):
            yield from check(files, episode)
    for camera in episode.cameras:
        with suppress(DatasetError):
            yield from _pictures(files, episode, camera)


def _unlisted_rows(files: LeRobotFiles) -> Iterator[str]:
    paths = [str(path) for path in files.info.data.existing()]
    if not files.info.shares_files:
        if stray := sorted(set(paths) - {files.rows(index).path for index in range(len(files.lengths))}):
            others = f", nor are {len(stray) - 1} more files" if stray[1:] else ""
            yield f"{stray[0]} is not listed in meta/episodes.jsonl{others}; list it or remove it"
        return
    found_in = dict.fromkeys(files.listing.numbers["episode_index"].tolist(), "")
    for path in paths:
        try:
            held = files.tables.episodes_in(path)
        except DatasetError as error:
            yield str(error)
            continue
        # A subset keeps whole files, so unlisted episodes beside listed ones are in order.
        if held and not any(number in found_in for number in held):
            yield f"{path} holds only unlisted episodes, such as {min(held)}; list them or remove it"
        if twice := sorted(number for number in held if found_in.get(number)):
            yield f"{path} and {found_in[twice[0]]} both have rows of episode {twice[0]}; {RESTORE}"
        found_in |= {number: path for number in held if number in found_in}


def _overlaps(files: LeRobotFiles, camera: str) -> Iterator[str]:
    numbers = files.listing.numbers
    if (starts := numbers.get(f"videos/{camera}/from_timestamp")) is None or not files.info.video:
        return
    if "{episode_index" in files.info.video.pattern:
        return
    zeros, fps = np.zeros(len(files.lengths)), files.info.fps
    chunks, videos = (numbers.get(f"videos/{camera}/{name}", zeros) for name in ("chunk_index", "file_index"))
    order = np.lexsort((starts, videos, chunks))
    order = order[(files.lengths[order] > 0) & (starts[order] != UNKNOWN) & (videos[order] != UNKNOWN)]
    earlier, later = order[:-1], order[1:]
    is_same_file = (chunks[earlier] == chunks[later]) & (videos[earlier] == videos[later])
    is_early = starts[later] < starts[earlier] + (files.lengths[earlier] - 0.5) / fps
    for first, second in zip(earlier[is_same_file & is_early], later[is_same_file & is_early], strict=True):
        path = files.video_path(first, camera)
        yield f"{path}: meta/ gives episodes {first} and {second} the same frames; {RESTORE}"


def _placement(files: LeRobotFiles, episode: Episode) -> Iterator[str]:
    place = files.rows(episode.index)
    if (actual := files.tables.actual_path(place)) != place.path:
        yield f'meta/episodes names {place.path}, but the rows are in {actual}; correct "data/file_index"'
    stated = [files.listing.numbers.get(f"dataset_{end}_index") for end in ("from", "to")]
    if stated[0] is None or stated[1] is None:
        return
    start, stop = stated[0][episode.index], stated[1][episode.index]
    first = episode.column("index").flat[0] if "index" in episode.columns else start
    if (start, stop) != (first, first + len(episode)):
        yield (
            f"{files.path}/meta/episodes gives it rows {start:.0f} to {stop:.0f}, but they are "
            f'{first:.0f} to {first + len(episode):.0f}; correct "dataset_from_index" and "dataset_to_index"'
        )


def _numbering(files: LeRobotFiles, episode: Episode) -> Iterator[str]:
    place = files.rows(episode.index)
    if "episode_index" in episode.columns and (episode.column("episode_index") != place.episode_id).any():
        yield f'{place.path} has rows whose "episode_index" is not {place.episode_id}; {RESTORE}'
    for name in (name for name in episode.columns if name in ("frame_index", "index")):
        if (jumps := np.flatnonzero(np.diff(episode.column(name).ravel()) != 1) + 1).size:
            yield f'{place.path}: "{name}" jumps at step {jumps[0]}, so rows are lost or shuffled; {RESTORE}'


def _tasks(files: LeRobotFiles, episode: Episode) -> Iterator[str]:
    listed = files.listing.tasks_of(episode.index)
    if not files.tasks:
        return
    used = np.unique(episode.column("task_index")).tolist() if "task_index" in episode.columns else []
    # Renaming a task changes only the list of tasks, and leaves the old text here.
    if (unknown := [task for task in listed if task not in files.task_texts]) and not used:
        yield f"{files.path}/meta: its task {unknown[0]!r} is not in the list of tasks; add it"
    for number in used:
        if (text := files.tasks.get(number)) is None:
            yield f'{files.path}/meta: its "task_index" {number} is not in the list of tasks; add it'
        elif listed and not unknown and text not in listed:
            yield f"{files.path}/meta lists the task {listed[0]!r}, but its rows say {text!r}; correct one"


def _shapes(files: LeRobotFiles, episode: Episode) -> Iterator[str]:
    dataset = episode.dataset
    for name in (*dataset.action_columns, *dataset.state_columns):
        stored = episode.column(name).shape[1:]
        if math.prod(declared := files.info.shapes.get(name, stored)) != math.prod(stored):
            yield (
                f"{files.path}/meta/info.json gives {name} the shape {[*declared]}, but its rows have "
                f"{[*stored]}; correct it"
            )


def _pictures(files: LeRobotFiles, episode: Episode, camera: str) -> Iterator[str]:
    size, declared = episode.frame_size(camera), files.info.shapes.get(camera, ())
    sizes = {size}
    if camera in files.info.videos:
        with files.video(episode.index, camera) as video:
            first, stop = files.frame_range(video, episode.index, camera)
            sizes.add(video.stored_size)
    if len(declared) == 3 and sizes.isdisjoint((declared[:2], declared[1:])):
        yield (
            f"{files.path}/meta/info.json gives {camera} the shape {[*declared]}, but its pictures are "
            f"{size[0]} high and {size[1]} wide; correct it"
        )
    if camera in files.info.videos and stop - first != len(episode):
        yield (
            f"{files.video_path(episode.index, camera)} has {stop - first} frames for {len(episode)} "
            f"rows, so they are matched by time and may be misaligned; {RESTORE}"
        )
