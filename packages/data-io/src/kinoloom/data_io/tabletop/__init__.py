"""A small simulator whose expert writes the dataset of the default run."""

from .dataset import ROBOT, VERSION, generate
from .judge import named_block, reached_block

__all__ = ["ROBOT", "VERSION", "generate", "named_block", "reached_block"]
