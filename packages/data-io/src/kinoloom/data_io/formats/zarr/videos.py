"""The videos beside a real robot's buffer, as Diffusion Policy records them: videos/EPISODE/CAMERA.mp4."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import fastdecode

from ...errors import DatasetError
from ...storage.reading import RESTORE
from ..common.arrays import natural
from ..common.folders import walk

_VIDEO = re.compile(r"(0|[1-9]\d*)/([^/]+\.(?:mp4|mov|mkv|webm))", re.IGNORECASE)
_TIE_S = 1e-4


def find_cameras(folder: Path, episodes: int) -> tuple[dict[str, str], list[str]]:
    """The file's name for each camera that at least half of the filmed episodes have, and some notes."""
    notes: list[str] = []
    walked = walk(folder, notes) if folder.is_dir() else ()
    files = [(inner / name).relative_to(folder).as_posix() for inner, _, names in walked for name in names]
    placed = {file: m for file in files if (m := _VIDEO.fullmatch(file)) and int(m[1]) < episodes}
    counts, filmed = Counter(m[2] for m in placed.values()), len({m[1] for m in placed.values()})
    usual = sorted((name for name, count in counts.items() if 2 * count >= filmed), key=natural)
    if others := [file for file in files if file not in placed or placed[file][2] not in usual]:
        more = f" and {len(others) - 3} more" if others[3:] else ""
        notes.append(f"no camera of any episode fits {', '.join(others[:3])}{more} in {folder}")
    stems = (name.rpartition(".")[0] for name in usual)
    return dict(zip((f"camera_{s}" if s.isdecimal() else s for s in stems), usual, strict=True)), notes


def frames_of_steps(
    video: fastdecode.VideoReader, path: Path, times_s: NDArray[np.float64] | None, length: int
) -> NDArray[np.int64]:
    """The frame nearest to each step. The recorder starts the video at the time of the first step."""
    if times_s is None:
        if len(video) != length:
            raise DatasetError(
                f"{path} has {len(video)} frames for {length} steps, and the buffer has no data/timestamp "
                "to place them by; add it, in seconds"
            )
        return np.arange(length)
    shown, wanted = video.timestamps - video.timestamps[0], times_s - times_s[:1]
    if length > 1:
        if not (np.diff(wanted) > 0).all():
            raise DatasetError(f"{path} cannot be placed, as its episode's timestamps do not rise; {RESTORE}")
        if wanted[-1] - shown[-1] > max(wanted[-1] / (length - 1), 1 / video.fps) + _TIE_S:
            raise DatasetError(
                f"{path} ends at {shown[-1]:.2f} s, but its episode's last step is at {wanted[-1]:.2f} s; "
                f"{RESTORE}"
            )
    return np.searchsorted((shown[1:] + shown[:-1]) / 2, wanted + _TIE_S)
