"""The public names. `__init__.py` reads this file, and imports each when it is first used."""

from . import config
from .config import load_config
from .errors import TrainError
from .policy.loading import load_policy
from .prompts.api import sample_prompts

__all__ = ["TrainError", "config", "load_config", "load_policy", "sample_prompts"]
