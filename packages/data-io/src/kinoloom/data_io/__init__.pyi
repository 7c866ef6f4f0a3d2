"""The public names. `__init__.py` reads this file, and imports each when it is first used."""

from . import catalogue
from .checking import check_dataset
from .clips import Clip, Clips
from .converting import convert_to_lerobot
from .encoding import write_video
from .episode import Crop, Dataset, Episode, Size
from .errors import DatasetError, StorageError
from .formats import open_dataset
from .formats.lerobot.writer import LeRobotWriter
from .frame_cache import FrameCache
from .keyframes import episode_keyframes, find_keyframes
from .mixture import Mixture
from .pictures import decode_frames, fit_frames
from .splitting import split_dataset, split_episodes
from .stats import compute_statistics
from .views import RandomCrop
from .windows import Window, Windows

__all__ = [
    "Clip",
    "Clips",
    "Crop",
    "Dataset",
    "DatasetError",
    "Episode",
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
    "decode_frames",
    "episode_keyframes",
    "find_keyframes",
    "fit_frames",
    "open_dataset",
    "split_dataset",
    "split_episodes",
    "write_video",
]
