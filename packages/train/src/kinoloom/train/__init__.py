"""Trains recipes on robot episodes. The `train` command is the way in."""

from .config import load_config
from .errors import TrainError

__all__ = ["TrainError", "load_config"]
