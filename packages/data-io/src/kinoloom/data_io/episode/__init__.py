"""What every storage format yields: a `Dataset` of `Episode`s."""

from .dataset import Dataset
from .episode import Crop, Episode, Size, VideoSpan

__all__ = ["Crop", "Dataset", "Episode", "Size", "VideoSpan"]
