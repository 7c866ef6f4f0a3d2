"""The public names. `__init__.py` reads this file, and imports each when it is first used."""

from .config import PolicyConfig
from .policy import Policy
from .recipe import PolicyRecipe, WindowLayout

__all__ = ["Policy", "PolicyConfig", "PolicyRecipe", "WindowLayout"]
