"""Which episodes were cut from one recording. LeRobot has no place for that, and passes over this file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage.reading import read_json

RECORDINGS_FILE = "meta/recordings.json"
RECORDINGS_VERSION = 1


def read_recordings(root: Path, episode_ids: NDArray[np.int64]) -> NDArray[np.int64] | None:
    """The recording of each episode, where they are stored. One that was added later has its own."""
    if not (path := root / RECORDINGS_FILE).exists():
        return None
    match read_json(path):
        case {"version": version, "recordings": list(numbers)} if version == RECORDINGS_VERSION and all(
            type(number) is int and 0 <= number < len(numbers) for number in numbers
        ):
            recordings, listed = episode_ids.copy(), episode_ids < len(numbers)
            recordings[listed] = np.array(numbers, np.int64)[episode_ids[listed]]
            return recordings
    raise DatasetError(
        f"{path} is no list of recordings in version {RECORDINGS_VERSION}; convert again, or remove it"
    )
