"""The traces of breadth-first search on mazes, as training samples."""

from typing import Any

import numpy as np

from kinoloom.envs.maze import MOVES, NO_ACTION, Maze

from ..sampling.shuffling import permute

__all__ = ["MOVES", "NO_ACTION", "Maze", "Traces", "trace_sample"]


class Traces:
    """A sample for each layer of the search from each start, shuffled anew in each pass.

    It also holds a cell of the expert's path and the move there, for the baseline.
    """

    def __init__(self, size: int, count: int, paths: int, seed: int) -> None:
        self._seed, self.mazes = seed, list[Maze]()
        for number in range(count):
            rng = np.random.default_rng([number, 1, seed])
            first = Maze.random(rng, size)
            self.mazes += [first, *(Maze.within(first.walls, rng) for _ in range(paths - 1))]
        self._starts = np.cumsum([0, *(maze.distances[maze.start] for maze in self.mazes)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, position: int) -> dict[str, Any]:
        epoch, offset = divmod(position, len(self))
        index = permute(offset, len(self), f"{self._seed}:{epoch}")
        number = int(self._starts.searchsorted(index, "right")) - 1
        return trace_sample(self.mazes[number], index - int(self._starts[number]))


def trace_sample(maze: Maze, layers: int) -> dict[str, Any]:
    """The action map before and after one more layer of the search, and a move on the path."""
    whole, cell = maze.action_map(maze.walls.size), maze.start
    for _ in range(layers):
        cell = maze.move(cell, whole[cell])
    return {
        "observation": maze.observe(maze.start),
        "before": maze.action_map(layers),
        "after": maze.action_map(layers + 1),
        "on_path": maze.observe(cell),
        "move": int(whole[cell]),
    }
