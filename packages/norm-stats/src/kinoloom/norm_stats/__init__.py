"""Normalization statistics: accumulate them, read and write other tools' files, and apply them."""

from .loading import load, loads
from .mixture import mix
from .moments import Moments
from .normalizer import Normalizer
from .running import RunningStats
from .saving import LAYOUTS, dumps, save
from .stats import NormStats

__all__ = [
    "LAYOUTS",
    "Moments",
    "NormStats",
    "Normalizer",
    "RunningStats",
    "dumps",
    "load",
    "loads",
    "mix",
    "save",
]
