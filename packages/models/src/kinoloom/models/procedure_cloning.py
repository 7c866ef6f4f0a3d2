"""Procedure cloning (Yang et al., 2022): a network that carries out breadth-first search on a maze.

An observation is [B, H, W, 3] of 0 and 1: walls, goal and position. An action map is [B, H, W], with each
cell's move towards the goal (0 to 3), or 4 where the search has not come yet.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOVES = _NO_ACTION = 4
_WIDTHS = (32, 32, 32, 32)


def _convolutions(channels: Sequence[int], dilation: Callable[[int], int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for number, (before, after) in enumerate(pairwise(channels)):
        spacing = dilation(number)
        layers += [nn.Conv2d(before, after, 3, padding=spacing, dilation=spacing), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _at_position(cells: Tensor, observations: Tensor) -> Tensor:
    """Of [B, H, W, ...], the entry of each agent's cell."""
    positions = observations[..., 2].flatten(1).argmax(1)
    return cells.flatten(1, 2)[torch.arange(len(cells), device=cells.device), positions]


class SearchNetwork(nn.Module):
    """From an observation and an action map to the logits of the next map, [B, H, W, 5], at any size."""

    def __init__(self, widths: Sequence[int] = _WIDTHS) -> None:
        super().__init__()
        self.layers = _convolutions((3 + _MOVES + 1, *widths, _MOVES + 1), lambda number: 1)

    def forward(self, observations: Tensor, maps: Tensor) -> Tensor:
        planes = torch.cat([observations, F.one_hot(maps.long(), _MOVES + 1)], dim=-1).float()
        logits: Tensor = self.layers(planes.movedim(-1, 1))
        return logits.movedim(1, -1).contiguous()


class BehaviourCloning(nn.Module):
    """The baseline: the same convolutions give the logits of the move at once, [B, 4].

    They are dilated, so that five of them see all of a 16x16 maze from the agent's cell.
    """

    def __init__(self, widths: Sequence[int] = _WIDTHS) -> None:
        super().__init__()
        self.layers = _convolutions((3, *widths, _MOVES), lambda number: 2 ** (number % 4))

    def forward(self, observations: Tensor) -> Tensor:
        return _at_position(self.layers(observations.float().movedim(-1, 1)).movedim(1, -1), observations)


class SearchPolicy:
    """Acts in a batch of mazes: from an empty map it searches until the agent's cell has an action.

    After `max_bfs_steps` passes it moves at random instead, and counts that in `fallbacks`. With `keep_map`,
    the next move goes on from the map so far, so call `reset` for other mazes.
    """

    def __init__(
        self,
        network: Callable[[Tensor, Tensor], Tensor],
        *,
        max_bfs_steps: int = 100,
        keep_map: bool = False,
        seed: int = 0,
    ) -> None:
        self._network, self._max_bfs_steps, self._keep_map = network, max_bfs_steps, keep_map
        self._generator = torch.Generator().manual_seed(seed)
        self.fallbacks = 0
        self.maps: Tensor | None = None

    def reset(self) -> None:
        self.maps = None

    @torch.no_grad()
    def act(self, observations: Tensor, active: Tensor | None = None) -> Tensor:
        """The move in each maze, [B]. Mazes that are not `active` cost nothing, and get 0."""
        if self.maps is None or not self._keep_map:
            self.maps = torch.full(observations.shape[:3], _NO_ACTION, device=observations.device)
        maps = self.maps
        active = (torch.ones(len(maps), dtype=torch.bool) if active is None else active).to(maps.device)
        searching = active.clone()
        for _ in range(self._max_bfs_steps):
            searching &= _at_position(maps, observations) == _NO_ACTION
            if not len(chosen := searching.nonzero()[:, 0]):
                break
            following = self._network(observations[chosen], maps[chosen]).argmax(-1)
            searching[chosen] = (following != maps[chosen]).flatten(1).any(1)  # A map at rest stays so.
            maps[chosen] = following
        moves = _at_position(maps, observations) * active
        lost = moves == _NO_ACTION
        self.fallbacks += int(lost.sum())
        moves[lost] = torch.randint(_MOVES, (int(lost.sum()),), generator=self._generator).to(moves.device)
        return moves
