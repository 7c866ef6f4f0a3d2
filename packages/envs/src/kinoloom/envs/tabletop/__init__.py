"""A small simulated arm, its tasks and their scripted experts."""

from .judge import named_block, reached_block
from .rendering import render
from .simulator import FPS
from .tasks import TASKS

ROBOT = "kinoloom_tabletop"
"""The `Dataset.robot` of generated datasets of reaching. Other tasks add their name."""

__all__ = ["FPS", "ROBOT", "TASKS", "named_block", "reached_block", "render"]
