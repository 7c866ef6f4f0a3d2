"""The public names. `__init__.py` reads this file, and imports each when it is first used."""

from . import catalogue
from .checking.whole import check_dataset
from .converting.job import convert_to_lerobot
from .curating.proposals import curate
from .editing.actions import executed_steps
from .editing.filtering import filter_episodes
from .editing.view import EditedDataset
from .episode import Crop, Dataset, Episode, Size
from .errors import DatasetError, StorageError
from .keyframes import episode_keyframes, find_keyframes
from .meaning import Fact
from .measuring.scoring import score_dataset
from .media.encoding import write_video
from .media.pictures import decode_frames, fit_frames
from .opening import open_dataset
from .sampling.cameras import RandomCrop
from .sampling.clips import Clip, Clips
from .sampling.frame_cache import FrameCache
from .sampling.mixture import Mixture
from .sampling.splitting import split_dataset, split_episodes
from .sampling.windows import Window, Windows
from .stats.passes import compute_statistics
from .writers.lerobot.writer import LeRobotWriter

__all__ = [
    "Clip",
    "Clips",
    "Crop",
    "Dataset",
    "DatasetError",
    "EditedDataset",
    "Episode",
    "Fact",
    "FrameCache",
    "LeRobotWriter",
    "Mixture",
    "RandomCrop",
    "Size",
    "StorageError",
    "Window",
    "Windows",
    "catalogue",
    "check_dataset",
    "compute_statistics",
    "convert_to_lerobot",
    "curate",
    "decode_frames",
    "episode_keyframes",
    "executed_steps",
    "filter_episodes",
    "find_keyframes",
    "fit_frames",
    "open_dataset",
    "score_dataset",
    "split_dataset",
    "split_episodes",
    "write_video",
]
