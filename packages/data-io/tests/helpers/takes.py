"""Small episodes that are told apart by a number, in the formats that tests of identity need."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from kinoloom.data_io import write_video

STEPS = 6


def pictures(take):
    return np.random.default_rng([1, take]).integers(256, size=(STEPS, 16, 16, 3), dtype=np.uint8)


def arrays(take):
    """The first action begins with the take's number."""
    actions, state = np.random.default_rng([2, take]).random((2, STEPS, 2))
    actions[0, 0] = take
    return {"actions": actions, "obs/state": state, "obs/top": pictures(take)}


def write_demos(path, takes, masks=None):
    """A robomimic file. A take is a number, or else its arrays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(partial := path.with_suffix(".partial"), "w") as file:
        for number, take in enumerate(takes):
            for name, values in (take if isinstance(take, dict) else arrays(take)).items():
                file[f"data/demo_{number}/{name}"] = values
        for name, numbers in (masks or {}).items():
            file[f"mask/{name}"] = [f"demo_{number}".encode() for number in numbers]
    return partial.replace(path)


def write_videos(folder, takes):
    """A new folder with a video for each take, or for each entry of {name: take}."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, take in (takes if isinstance(takes, dict) else {f"{t:03}": t for t in takes}).items():
        (folder / f"{name}.mp4").write_bytes(video(take))
    return folder


@cache
def video(take):
    with tempfile.TemporaryDirectory() as folder:
        write_video(path := Path(folder) / "take.mp4", pictures(take), 10)
        return path.read_bytes()
