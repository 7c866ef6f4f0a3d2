"""Policies in mazes that they never saw."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from kinoloom.envs.maze import Maze, MazeEnv, render
from kinoloom.models import SearchPolicy

from ..base import Comparison

Act = Callable[[Tensor, Tensor], Tensor]
"""From observations, and which of their episodes still run, to moves."""

_TRIES = 1000


def unseen_seeds(size: int, trained_on: Sequence[Maze]) -> Iterator[int]:
    """Seeds of `MazeEnv` whose walls no training maze has, until a size proves to have no others."""
    known, env, last = {maze.walls.tobytes() for maze in trained_on}, MazeEnv(size), 0
    for seed in count():
        env.reset(seed=seed)
        if env.maze.walls.tobytes() not in known:
            yield (last := seed)
        elif seed > last + _TRIES:
            return


def solve(act: Act, size: int, seeds: Sequence[int], device: torch.device) -> list[bool]:
    """Whether each maze is solved in no more moves than its shortest path has."""
    envs = [MazeEnv(size) for _ in seeds]
    firsts = [env.reset(seed=seed) for env, seed in zip(envs, seeds, strict=True)]
    observations = np.stack([observation for observation, _ in firsts])
    active, solved = np.ones(len(envs), bool), [False] * len(envs)
    while active.any():
        moves = act(torch.from_numpy(observations).to(device), torch.from_numpy(active)).tolist()
        for number in np.flatnonzero(active):
            env = envs[number]
            observations[number], _, solved[number], _, _ = env.step(moves[number])
            on_course = env.maze.distances[env.position] == firsts[number][1]["distance"] - env.moves
            active[number] = on_course and not solved[number]
    return solved


def animation(network: Act, size: int, seed: int, device: torch.device) -> Comparison:
    """The learned search beside the true one, for as many passes as the true one takes."""
    env = MazeEnv(size)
    observation = torch.from_numpy(env.reset(seed=seed)[0])[None].to(device)
    true, stepwise = env.maze.trace(), SearchPolicy(network, max_bfs_steps=1, keep_map=True)
    learned = [true[0]]
    for _ in true[1:]:
        stepwise.act(observation)
        assert stepwise.maps is not None
        learned.append(stepwise.maps[0].byte().cpu().numpy())
    ours, theirs = (render(env.maze, env.maze.start, maps) for maps in (np.stack(learned), true))
    note = f"{len(true) - 1} passes, after which {(learned[-1] != true[-1]).sum()} cells differ"
    return Comparison(
        f"A {size}x{size} maze", note, ours, theirs, fps=max(len(true) / 5, 4), labels=("learned", "true")
    )
