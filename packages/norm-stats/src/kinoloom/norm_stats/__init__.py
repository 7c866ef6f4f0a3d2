"""Normalization statistics: accumulate them, read and write other tools' files, and apply them."""

from kinoloom.norm_stats.loading import load
from kinoloom.norm_stats.mixture import mix
from kinoloom.norm_stats.normalizer import Normalizer
from kinoloom.norm_stats.running import RunningStats
from kinoloom.norm_stats.saving import LAYOUTS, save
from kinoloom.norm_stats.stats import NormStats

__all__ = ["LAYOUTS", "NormStats", "Normalizer", "RunningStats", "load", "mix", "save"]
