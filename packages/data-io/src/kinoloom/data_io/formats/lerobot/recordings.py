"""The file that says which recordings a conversion's episodes are of. LeRobot ignores it.

Both of its entries go by `episode_index`. `recordings` numbers the recordings, where several episodes are
cut from one. `keys`, which version 2 adds, has 16 hexadecimal digits for each episode: its source's key.
"""

import json
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from ...storage.reading import read_json

_FILE, _VERSION = "meta/recordings.json", 2
_KEY = np.dtype(">u8")


def write_recordings(root: Path, recordings: NDArray[np.int64] | None, keys: NDArray[np.uint64]) -> None:
    stored: dict[str, object] = {"version": _VERSION, "keys": keys.astype(_KEY).tobytes().hex()}
    if recordings is not None:
        distinct, numbers = np.unique(recordings, return_inverse=True)
        stored |= {"recordings": numbers.tolist()} if len(distinct) < len(numbers) else {}
    (root / _FILE).write_text(json.dumps(stored), encoding="utf-8")


def read_recordings(
    root: Path, episode_ids: NDArray[np.int64]
) -> tuple[NDArray[np.int64] | None, NDArray[np.uint64] | None]:
    """Each episode's recording and key, where they are stored. One that was added later is on its own."""
    if not (path := root / _FILE).exists():
        return None, None
    stored = read_json(path)
    if isinstance(stored, dict) and stored.get("version") in (1, _VERSION):
        numbers, keys = stored.get("recordings", []), stored.get("keys", "")
        if (
            isinstance(numbers, list)
            and all(type(number) is int and 0 <= number < len(numbers) for number in numbers)
            and isinstance(keys, str)
            and re.fullmatch("[0-9a-f]*", keys)
            and not len(keys) % (2 * _KEY.itemsize)
            and (numbers or keys)
        ):
            recordings, inherited = episode_ids.copy(), np.zeros(len(episode_ids), np.uint64)
            for filled, values in (
                (recordings, numbers),
                (inherited, np.frombuffer(bytes.fromhex(keys), _KEY)),
            ):
                listed = (episode_ids >= 0) & (episode_ids < len(values))
                filled[listed] = np.asarray(values)[episode_ids[listed]]
            return recordings if numbers else None, inherited if keys else None
    raise DatasetError(
        f"{path} is no list of recordings in version 1 or {_VERSION}; convert again, or remove it"
    )
