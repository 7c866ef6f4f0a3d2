"""The traces of breadth-first search on mazes, as training samples."""

from kinoloom.envs.maze import MOVES, NO_ACTION, Maze

from .traces import Traces, trace_sample

__all__ = ["MOVES", "NO_ACTION", "Maze", "Traces", "trace_sample"]
