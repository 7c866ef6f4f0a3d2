"""What every storage format yields: a `Dataset` of `Episode`s."""

from .episode import Crop, Dataset, Episode, Size, VideoSpan

__all__ = ["Crop", "Dataset", "Episode", "Size", "VideoSpan"]
