"""Datasets of the simulated tabletop, which its scripted expert writes."""

from kinoloom.envs.tabletop import ROBOT, named_block, reached_block

from .dataset import VERSION, generate

__all__ = ["ROBOT", "VERSION", "generate", "named_block", "reached_block"]
