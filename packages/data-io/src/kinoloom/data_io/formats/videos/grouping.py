"""What the paths of plain videos say: the split of each, and which are scenes of one take."""

import re
from functools import cache

import numpy as np

from ..common.folders import split_of_folder
from .listing import first_of_each
from .spans import SpanDataset

_SCENE = re.compile(
    r"(?<=[^/])(?:[-_ .](?:scene|segment|seg|part|chunk)[-_ ]?\d+|-[\d.]{8,}-[\d.]{8,}(?:-seg\d+)?)\.\w+$",
    re.IGNORECASE,
)
"""How PySceneDetect, Open-Sora, LosslessCut and people name the pieces of a video."""
_NO_TAKE = re.compile(
    r"(clip|video|data|dataset|sample|train|val|test|output)s?[-_ .](seg|part|chunk)", re.IGNORECASE
)


def group(dataset: SpanDataset) -> SpanDataset:
    """Give the dataset the splits and recordings that its rows leave to the paths."""
    listing = dataset.listing
    rows, folder_of = listing.rows, cache(_folder)
    sides, takes = [], dict[int, str]()
    for number, path in enumerate(listing.videos):
        folder, _, name = path.rpartition("/")
        side, place = folder_of(folder)
        sides.append(side)
        if (scene := _SCENE.search(name)) and not _NO_TAKE.match(name):
            takes[number] = place + name[: scene.start()]

    if any(sides):
        own = np.array([*listing.splits])[rows["split"]]
        names = np.where(own != "", own, np.array(sides)[rows["video"]])
        if (loose := np.flatnonzero(names == "")).size and "train" in names:
            names = np.where(names == "", "train", names)
            first = listing.videos[rows["video"][loose[0]]]
            dataset.notes += (
                f"episodes in no split, which count as train: {len(loose)}, starting with {first}",
            )
        dataset.splits = {
            name: np.flatnonzero(names == name) for name in dict.fromkeys(names.tolist()) if name
        }

    if takes and not len(listing.takes.data):
        numbers, owners = dict[str, int](), np.arange(len(listing.videos))
        owners[list(takes)] = [numbers.setdefault(take, video) for video, take in takes.items()]
        joined = first_of_each(rows["recording"], owners[rows["video"]])
        dataset.recordings = np.unique(joined, return_inverse=True)[1].astype(np.int64)
        dataset.takes = {video: take.rpartition("/")[2] for video, take in takes.items()}
    return dataset


def _folder(path: str) -> tuple[str, str]:
    """The split that a folder lies in, and its path without the folders that name splits."""
    sides = {part: split_of_folder(part) for part in path.split("/") if part}
    return next(filter(None, sides.values()), ""), "".join(f"{p}/" for p, side in sides.items() if not side)
