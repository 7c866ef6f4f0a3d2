"""Trains recipes on robot episodes. The `train` command is the way in, and `load_policy` the way out."""

from .config import load_config
from .errors import TrainError
from .policy.loading import load_policy

__all__ = ["TrainError", "load_config", "load_policy"]
