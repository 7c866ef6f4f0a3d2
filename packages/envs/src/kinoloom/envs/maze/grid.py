from collections import deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Cell = tuple[int, int]
"""(row, column)."""

MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))
"""What actions 0 to 3 do: down, right, up and left."""

NO_ACTION = len(MOVES)

_PITCH = 3
_LOOP_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Maze:
    walls: NDArray[np.bool_]
    """[size, size], with a wall all round."""
    goal: Cell
    start: Cell

    @classmethod
    def random(cls, rng: np.random.Generator, size: int = 16) -> "Maze":
        """Rooms of 2x2 cells, joined by a depth-first walk and a few loops. Sizes of 3k + 1 fill the grid."""
        if size < 4:
            raise ValueError(f"a maze needs a size of at least 4, not {size}")
        rooms, walls = (size - 1) // _PITCH, np.ones((size, size), bool)

        def join(one: Cell, other: Cell) -> None:
            (top, bottom), (left, right) = (sorted(pair) for pair in zip(one, other, strict=True))
            walls[_PITCH * top + 1 : _PITCH * bottom + 3, _PITCH * left + 1 : _PITCH * right + 3] = False

        join((0, 0), (0, 0))
        seen, path = {(0, 0)}, [((0, 0), rng.permutation(4).tolist())]
        while path:
            room, untried = path[-1]
            if not untried:
                path.pop()
            elif min(beside := _moved(room, untried.pop())) >= 0 and max(beside) < rooms:
                if beside not in seen or rng.random() < _LOOP_SHARE:
                    join(room, beside)
                if beside not in seen:
                    seen.add(beside)
                    path.append((beside, rng.permutation(4).tolist()))
        return cls.within(walls, rng)

    @classmethod
    def within(cls, walls: NDArray[np.bool_], rng: np.random.Generator) -> "Maze":
        """A goal and a start among the free cells."""
        goal, start = rng.choice(np.argwhere(~walls), 2, replace=False).tolist()
        return cls(walls, (goal[0], goal[1]), (start[0], start[1]))

    def move(self, cell: Cell, action: int) -> Cell:
        return cell if self.walls[beside := _moved(cell, action)] else beside

    def observe(self, cell: Cell) -> NDArray[np.uint8]:
        """[size, size, 3] of 0 and 1: the walls, the goal and this cell."""
        planes = np.zeros((*self.walls.shape, 3), np.uint8)
        planes[..., 0], planes[(*self.goal, 1)], planes[(*cell, 2)] = self.walls, 1, 1
        return planes

    @cached_property
    def distances(self) -> NDArray[np.int64]:
        """The moves from each cell to the goal; -1 where there is no way."""
        width, closed = self.walls.shape[1], self.walls.ravel().tolist()
        goal, steps = self.goal[0] * width + self.goal[1], [-1] * len(closed)
        steps[goal], queue = 0, deque([goal])
        while queue:
            here = queue.popleft()
            for there in (here + width, here + 1, here - width, here - 1):
                if not closed[there] and steps[there] < 0:
                    steps[there] = steps[here] + 1
                    queue.append(there)
        return np.array(steps, np.int64).reshape(self.walls.shape)

    def action_map(self, layers: int) -> NDArray[np.uint8]:
        """Each cell's move towards the goal, once the search has spread that far; elsewhere `NO_ACTION`.

        Of two equally good moves a cell has the lower, so a layer follows from the cells around it alone.
        """
        return np.where(self.distances <= layers, self._actions, np.uint8(NO_ACTION))

    def trace(self) -> NDArray[np.uint8]:
        """[L + 1, size, size]: the maps from the empty one to the first that has an action for the start."""
        return np.stack([self.action_map(layers) for layers in range(self.distances[self.start] + 1)])

    @cached_property
    def _actions(self) -> NDArray[np.uint8]:
        actions, steps = np.full(self.walls.shape, NO_ACTION, np.uint8), self.distances
        for action, (rows, columns) in reversed(list(enumerate(MOVES))):
            actions[(steps > 0) & (np.roll(steps, (-rows, -columns), (0, 1)) == steps - 1)] = action
        return actions


def _moved(cell: Cell, action: int) -> Cell:
    return cell[0] + MOVES[action][0], cell[1] + MOVES[action][1]
