"""Converts one shard of episodes into a part: a folder that outlives a kill.

A part appears whole or not at all. It is used again if it, the plan and the source's episodes are unchanged.
"""

import json
import os
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import xxhash

from fastdecode import DecodeError
from kinoloom.runtime.files import atomic_write, remove

from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..stats.surveying import rate_of
from ..storage.lru import sweep_caches
from ..writers.lerobot.content import EpisodeContent
from .embedded import verify_embedded
from .numbers import read_numbers
from .plan import ConversionPlan
from .reusing import checksum, decoded_digest, is_whole, source_digest
from .stored import read_index, video_path
from .video import CameraWriter

VERSION = 1


@dataclass
class PartOutcome:
    """What a part holds, and what there is to tell about it."""

    name: str
    episodes: list[int]
    treated: dict[str, list[int]]
    """The episodes that were "copied", "resized" and so on."""
    skipped: list[str]
    reused: bool


def make_part(
    plan: ConversionPlan, skip_bad: bool, parts: Path, dataset: Dataset, shard: list[int]
) -> PartOutcome:
    folder = parts / f"{shard[0]:09d}-{shard[-1]:09d}"
    if not (reused := _is_current(folder, plan, skip_bad, dataset)):
        remove(folder)
        with atomic_write(folder) as partial_folder:
            partial_folder.mkdir()
            skipped: dict[int, str] = {}
            while not _write(partial_folder, plan, skip_bad, skipped, dataset, shard):
                for video in list(partial_folder.iterdir()):
                    video.unlink()
    index = read_index(folder)
    return PartOutcome(
        folder.name, [row["episode"] for row in index["rows"]], index["treated"], index["skipped"], reused
    )


def _write(
    folder: Path,
    plan: ConversionPlan,
    skip_bad: bool,
    skipped: dict[int, str],
    dataset: Dataset,
    shard: list[int],
) -> bool:
    """Write the episodes but those `skipped`, to which it adds. False if one of those left frames behind."""
    converted: dict[int, EpisodeContent] = {}
    treated: dict[str, list[int]] = defaultdict(list)
    digests = {}
    with ExitStack() as stack:
        writers = {
            camera: stack.enter_context(
                closing(CameraWriter(plan, camera, partial(video_path, folder, number), verifies=skip_bad))
            )
            for number, camera in enumerate(plan.cameras)
        }
        for index in [index for index in shard if index not in skipped]:
            sweep_caches()
            if not dataset.lengths[index]:
                treated["empty"].append(index)
                continue
            episode = None
            try:
                episode = dataset[index]
                episode.verify()
                recorded, treatments = _convert(episode, plan, writers)
                digests[index] = source_digest(episode, plan, recorded)
            except DatasetError as error:
                name = f" ({episode.name})" if episode is not None and episode.name else ""
                if not skip_bad:
                    raise DatasetError(
                        f"episode {index}{name} cannot be converted: {error}. `episodes check` lists all "
                        "such episodes, and --skip-bad leaves them out"
                    ) from error
                skipped[index] = f"episode {index}{name} was left out: {error}"
                continue
            converted[index] = recorded
            for treatment in treatments:
                treated[treatment].append(index)
    if any(writer.begun > len(converted) for writer in writers.values()):
        return False

    episodes = list(converted.values())
    names = list(episodes[0].columns) if episodes else []
    histograms = np.array([[one.counts for one in each.histograms.values()] for each in episodes], np.uint32)
    columns = [np.concatenate([each.columns[name] for each in episodes]) for name in names]
    np.savez(folder / "numbers.npz", *columns, histograms=histograms)
    rows = [_row(index, each) | {"digest": digests[index]} for index, each in converted.items()]
    contents = {
        "key": _key(plan, dataset),
        "columns": names,
        "rows": rows,
        "treated": treated,
        "verified": skip_bad,
        "skipped": [skipped[index] for index in sorted(skipped)],
    }
    contents["checksum"] = checksum(folder, contents, plan)
    (folder / "part.json").write_text(json.dumps(contents), encoding="utf-8")
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return True


def _convert(
    episode: Episode, plan: ConversionPlan, writers: dict[str, CameraWriter]
) -> tuple[EpisodeContent, set[str]]:
    steps, retimed = plan.steps_of(episode)
    numbers = read_numbers(episode, plan, steps)
    verify_embedded(episode, plan.embedded, steps)
    videos, histograms = {}, {}
    treatments = {retimed} if retimed else set()
    for camera, name in plan.cameras.items():
        videos[name], histograms[name], how = writers[camera].add(episode, steps)
        treatments.add(how)
    if len(episode) > 1 and not (plan.options.fps or rate_of(episode)):  # Last, as damage hides a rate too.
        raise DatasetError(f"it does not say its rate; --fps {plan.fps:g} gives it that of the others")
    if not any(text.strip() for _, text in numbers.instructions):
        treatments.add("wordless")
    return replace(numbers, videos=videos, histograms=histograms), treatments


def _row(index: int, episode: EpisodeContent) -> dict[str, Any]:
    return {
        "episode": index,
        "length": episode.length,
        "instructions": episode.instructions,
        "footage": {camera: astuple(video) for camera, video in episode.videos.items()},
        "counted": {camera: each.frames for camera, each in episode.histograms.items()},
        "annotations": episode.annotations,
    }


def _is_current(folder: Path, plan: ConversionPlan, skip_bad: bool, dataset: Dataset) -> bool:
    """Whether a part can be used again. One that left episodes out cannot, as they may be repaired by now."""
    with suppress(OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile, DecodeError):
        index = read_index(folder)
        if (
            index["key"] != _key(plan, dataset)
            or index["skipped"]
            or not is_whole(folder, index, plan, dataset)
        ):
            return False
        for row in index["rows"]:
            sweep_caches()
            episode = dataset[row["episode"]]
            numbers = read_numbers(episode, plan, plan.steps_of(episode)[0])
            if source_digest(episode, plan, numbers) != row["digest"]:
                return False
            if (
                skip_bad
                and not index.get("verified")
                and row["episode"] in index["treated"].get("copied", ())
            ):
                for camera in plan.cameras:
                    decoded_digest(episode, camera)
        return not dataset.lengths[index["treated"].get("empty", [])].any()
    return False


def _key(plan: ConversionPlan, dataset: Dataset) -> str:
    """Parts of version 1 hash this text, in which the classes stand under their stored names."""
    text = ascii((VERSION, str(dataset.path), plan))
    text = text.replace("ConversionPlan(options=ConversionOptions(", "Plan(options=Options(")
    return xxhash.xxh3_128_hexdigest(text.encode())
