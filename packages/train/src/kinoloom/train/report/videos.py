"""A folder of videos, with a `videos.json` that says which clip each one is."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kinoloom.data_io import write_video
from kinoloom.runtime.files import write_text

if TYPE_CHECKING:
    from ..recipes.base import Comparison

SHOWN_HEIGHT = 192
"""Smaller pictures are enlarged before encoding, so that 4:2:0 colour does not smear them."""

_INDEX, _VERSION = "videos.json", 1


@dataclass(frozen=True)
class Video:
    path: Path
    key: str
    """The same for the same clip, at any step and in any run."""
    title: str
    note: str

    @property
    def url(self) -> str:
        return data_url("video/mp4", self.path.read_bytes())


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def write_comparison(path: Path, each: Comparison) -> None:
    """One video with the sample left of any truth, so the two stay in step."""
    pair = np.concatenate([video for video in (each.sampled, each.true) if video is not None], axis=2)
    zoom = math.ceil(SHOWN_HEIGHT / pair.shape[1])
    write_video(path, pair.repeat(zoom, axis=1).repeat(zoom, axis=2), each.fps)


def write_videos(folder: Path, comparisons: Sequence[Comparison]) -> list[Video]:
    """Write a video for each comparison, and their index."""
    videos = []
    for number, each in enumerate(comparisons):
        name = each.name or f"held-out-{number:02d}"
        videos.append(
            Video(folder / f"{name}.mp4", each.key or f"{number}: {each.title}", each.title, each.note)
        )
        write_comparison(videos[-1].path, each)
    for stale in set(folder.glob("held-out-*.mp4")) - {video.path for video in videos}:
        stale.unlink()
    if videos or (folder / _INDEX).exists():
        listed = [asdict(video) | {"path": video.path.name} for video in videos]
        write_text(folder / _INDEX, json.dumps({"version": _VERSION, "videos": listed}, indent=1))
    return videos


def read_videos(folder: Path) -> list[Video]:
    """A folder's videos. Where no index says which clips they are, each is a clip of its own."""
    files = {path.name: path for path in sorted(folder.glob("*.mp4")) if not path.name.startswith(".")}
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((folder / _INDEX).read_bytes())["videos"]
        return [Video(**each | {"path": files[each["path"]]}) for each in listed if each["path"] in files]
    return [Video(path, str(path), name, "") for name, path in files.items()]


def step_folder(run: Path, step: int) -> Path:
    return run / "samples" / f"step-{step:08d}"


def steps_with_videos(run: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in run.glob("samples/step-*"))
    return sorted(int(match[1]) for match in names if match)


def side_by_side(columns: Sequence[Sequence[Video]]) -> list[tuple[str, list[Video | None]]]:
    """A row for each clip: its title, and its video in each column."""
    titles = {video.key: video.title for column in columns for video in column}
    keyed = [{video.key: video for video in column} for column in columns]
    return [(title, [column.get(key) for column in keyed]) for key, title in titles.items()]
