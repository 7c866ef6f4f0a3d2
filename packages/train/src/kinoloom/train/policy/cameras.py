"""Holds a robot's pictures against the cameras that the policy was trained on."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io.sampling import fit_frames

from ..data.embodiments import ASPECT_TOLERANCE

_ANY_CAMERA = frozenset(("observation", "obs", "image", "images", "img", "rgb", "pixels", "cam", "camera"))
"""Words that tell no camera from another."""
_BLACK = 2
"""The brightest that a bar of padding is on average, after lossy compression."""


@lru_cache(256)
def words_of(key: str) -> tuple[str, ...]:
    return tuple(re.split("[./]", key.lower()))


@lru_cache(256)
def other_camera(key: str, used: tuple[str, ...], unused: tuple[str, ...]) -> str | None:
    """The `unused` camera of the dataset that a key names better than any `used` one, if there is one."""

    def likeness(camera: str) -> tuple[int, int]:
        ours, theirs = words_of(key), words_of(camera)
        last = sum(ours[-count:] == theirs[-count:] for count in range(1, len(theirs) + 1))
        return len(_telling(key) & _telling(camera)), last

    best = max((*used, *unused), key=likeness, default=None)
    return None if best in used else best


def as_camera(key: str, picture: NDArray[np.uint8], size: Sequence[int] | None, fit: str) -> NDArray[Any]:
    """A picture in the shape of its camera, where that camera's `size` is known. `fit` is `inputs.fit`."""
    height, width = picture.shape[:2]
    if size is None or fit == "crop":
        return picture
    scale = min(height / size[0], width / size[1])
    rows, columns = (max(int(side * scale + 1e-6), 1) for side in size)
    spare = max(height - rows, width - columns)
    if spare and fit == "stretch":
        return np.asarray(fit_frames(picture[None], (rows, columns), None)[0])
    along, length = (picture, rows) if height > rows else (picture.swapaxes(0, 1), columns)
    if spare <= max(1, ASPECT_TOLERANCE * len(along)):
        return picture
    for start in (spare // 2, spare, 0):  # openpi pads both sides, and LeRobot the first.
        # Others round the other way, so the line next to the picture may be either.
        bars = along[: max(start - 1, 0)], along[start + length + 1 :]
        if all(not bar.size or bar.mean() <= _BLACK for bar in bars):
            inner = along[start : start + length]
            return inner if along is picture else inner.swapaxes(0, 1)
    raise ValueError(
        f"the picture {key!r} is {height} x {width}, which is not the shape of its camera's {size[0]} x "
        f'{size[1]}; give it in that shape or padded with black, or set inputs.fit to "crop" or "stretch"'
    )


def _telling(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower())) - _ANY_CAMERA
