"""Normalization statistics: accumulate them, read and write other tools' files, and apply them."""

from .inference import Dimensions, infer_layout
from .layout import ActionLayout
from .loading import load, loads
from .mixture import mix
from .moments import Moments
from .normalizer import Normalizer
from .rotations import Angle, Quaternion
from .running import RunningStats
from .saving import LAYOUTS, dumps, file_to_save, save
from .stats import NormStats
from .transform import ActionTransform

__all__ = [
    "LAYOUTS",
    "ActionLayout",
    "ActionTransform",
    "Angle",
    "Dimensions",
    "Moments",
    "NormStats",
    "Normalizer",
    "Quaternion",
    "RunningStats",
    "dumps",
    "file_to_save",
    "infer_layout",
    "load",
    "loads",
    "mix",
    "save",
]
