"""Opens the video file of an episode."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fastdecode

from ...errors import DatasetError
from ...storage import open_video
from ...storage.reading import RESTORE


@contextmanager
def episode_video(path: str | Path, index: int) -> Iterator[fastdecode.VideoReader]:
    """Failures within the block become `DatasetError`s that name the episode or the file."""
    try:
        yield open_video(path)
    except FileNotFoundError:
        raise DatasetError(f"{path}, the video of episode {index}, is missing; {RESTORE}") from None
    except OSError as error:
        raise DatasetError(f"{path} cannot be read ({error.strerror or error}); {RESTORE}") from None
    except fastdecode.DecodeError as error:
        raise DatasetError(f"episode {index}: {error}") from error
