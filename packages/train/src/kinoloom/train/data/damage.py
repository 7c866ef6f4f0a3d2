"""Episodes that cannot be read: why, and how many of them each side of a split may have."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from kinoloom.data_io import DatasetError
from kinoloom.data_io.identity import picture_digests
from kinoloom.data_io.sampling import Rows
from kinoloom.runtime.errors import UsageError

from ..checkpoint.metadata import CheckpointMetadata
from ..checkpoint.run_folder import RunFolder
from ..config import Config
from ..errors import TrainError
from .members import SplitDataset

OR_SKIP = "(to train without such episodes, set data.skip_bad)"

_CAUSE = re.compile(r"episode (\d+)(?: \((.*?)\))? of ")
_DECODED_AT_ONCE, _DECODED_SIZE = 256, (8, 8)


def fault_of(source: SplitDataset, index: int, *, numbers: bool) -> DatasetError | None:
    """What goes wrong in reading all that the run uses of an episode, with or without its `numbers`."""
    episode = source.view[index]
    try:
        for camera in source.cameras:
            episode.frame_size(camera)
            for start in range(0, len(episode), _DECODED_AT_ONCE):
                episode.frames(
                    camera, range(start, min(start + _DECODED_AT_ONCE, len(episode))), _DECODED_SIZE
                )
        if numbers:
            Rows(source.view, finite=True).of(index)
        episode.tasks_by_step()
    except DatasetError as error:
        return error
    return None


def without_pictures(source: SplitDataset, episodes: NDArray[np.int64]) -> Iterator[tuple[int, DatasetError]]:
    """Those of the episodes in which the file of a camera is missing, cut off or too short."""
    for index in episodes[picture_digests(source.view, source.cameras)[episodes] == 0].tolist():
        if error := fault_of(source, index, numbers=False):
            yield index, error


def blamed(cause: str) -> tuple[int, str | None, str]:
    """The number and name of the episode that a skipped sample names, and the text from its dataset on."""
    match = _CAUSE.match(cause)
    return (int(match[1]), match[2], cause[match.end() :]) if match else (-1, None, cause)


def skipped_so_far(config: Config) -> set[str]:
    """The causes for which the run in `run.dir` has replaced samples."""
    for folder in reversed(RunFolder(config.run.dir).checkpoint_folders()):
        with suppress(UsageError):
            return set(CheckpointMetadata.read(folder).skipped)
    return set()


def is_over_share(source: SplitDataset, side: str, bad: Collection[str], share: float) -> bool:
    """Whether more of a side's episodes are absent or `bad` than that share."""
    absent = len(source.absent.get(side, ()))
    return len(bad) + absent > share * (
        len(source.training if side == "training" else source.held_out) + absent
    )


def require_share(source: SplitDataset, side: str, bad: Collection[str], share: float) -> None:
    """`bad` has one cause for each unreadable episode of the side, which is "training" or "held-out"."""
    if is_over_share(source, side, bad, share):
        absent = source.absent.get(side, [])
        count = len(source.training if side == "training" else source.held_out) + len(absent)
        raise TrainError(
            f"{len(bad) + len(absent)} of the {count} {side} episodes of {source.view.path} cannot be read, "
            f"more than data.skip_bad = {share} allows; list them with `episodes check`, and repair them or "
            f"raise the share. The last: {[*absent, *bad][-1]}"
        )
