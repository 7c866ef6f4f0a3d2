"""Reads a converted shard: `part.json`, `numbers.npz`, and videos named `<camera number>-<file>.mp4`."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..writers.lerobot.content import EpisodeContent
from ..writers.lerobot.rolling import VideoPosition
from ..writers.lerobot.summary import PixelHistogram


def video_path(folder: Path, camera_number: int, file: int) -> Path:
    return folder / f"{camera_number}-{file}.mp4"


def read_index(folder: Path) -> Any:
    return json.loads((folder / "part.json").read_text(encoding="utf-8"))


def read_part(folder: Path, only: Collection[str] | None = None) -> Iterator[EpisodeContent]:
    """A part's episodes, with all their columns or `only` some. Video files are numbered within the part."""
    index = read_index(folder)
    if not index["rows"]:
        return
    with np.load(folder / "numbers.npz") as stored:
        columns = {
            name: stored[f"arr_{number}"]
            for number, name in enumerate(index["columns"])
            if only is None or name in only
        }
        histograms = stored["histograms"]
    start = 0
    for row, of_cameras in zip(index["rows"], histograms, strict=True):
        stop = start + row["length"]
        yield EpisodeContent(
            row["length"],
            row["instructions"],
            {name: values[start:stop] for name, values in columns.items()},
            {camera: VideoPosition(*fields) for camera, fields in row["footage"].items()},
            {
                camera: PixelHistogram(counts.astype(np.int64), frames)
                for (camera, frames), counts in zip(row["counted"].items(), of_cameras, strict=True)
            },
            row.get("annotations", {}),
        )
        start = stop
