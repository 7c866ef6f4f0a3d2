"""Normalization statistics: accumulate them, read and write other tools' files, and apply them."""

from kinoloom.norm_stats.loading import load, loads
from kinoloom.norm_stats.mixture import mix
from kinoloom.norm_stats.normalizer import Normalizer
from kinoloom.norm_stats.running import RunningStats
from kinoloom.norm_stats.saving import LAYOUTS, dumps, save
from kinoloom.norm_stats.stats import NormStats

__all__ = ["LAYOUTS", "NormStats", "Normalizer", "RunningStats", "dumps", "load", "loads", "mix", "save"]
