import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from kinoloom.envs.maze import MOVES, NO_ACTION, Maze


def test_gymnasium_accepts_it():
    check_env(gymnasium.make("kinoloom/Maze-v0").unwrapped)


@pytest.mark.parametrize("size", [4, 16, 17, 32])
def test_traces_spread_a_layer_at_a_time_along_shortest_paths(size):
    for seed in range(5):
        maze = Maze.random(np.random.default_rng(seed), size)
        assert maze.walls[[0, -1]].all() and maze.walls[:, [0, -1]].all()
        distances = np.full(maze.walls.shape, np.inf)
        distances[maze.goal] = 0
        for _ in range(size * size // 2):  # Bellman-Ford.
            nearest = np.min([np.roll(distances, move, (0, 1)) for move in MOVES], axis=0)
            distances = np.where(maze.walls, np.inf, np.minimum(distances, nearest + 1))
        assert np.isfinite(distances[~maze.walls]).all()
        trace = maze.trace()
        assert len(trace) == distances[maze.start] + 1
        for layers, actions in enumerate(trace):
            assert np.array_equal(actions != NO_ACTION, (distances > 0) & (distances <= layers))
        for cell in map(tuple, np.argwhere(trace[-1] != NO_ACTION)):
            assert distances[maze.move(cell, trace[-1][cell])] == distances[cell] - 1


def test_a_maze_blocks_moves_and_cuts_off_after_its_limit():
    env = gymnasium.make("kinoloom/Maze-v0", max_moves=40)
    observation, info = env.reset(seed=3)
    maze = env.unwrapped.maze
    for moves_left in reversed(range(info["distance"])):
        cell = tuple(np.argwhere(observation[..., 2])[0])
        observation, reward, ended, _, _ = env.step(maze.trace()[-1][cell])
        assert reward == ended == (moves_left == 0)
    env.reset(seed=3)
    steps = [env.step(0) for _ in range(40)]
    assert [step[3] for step in steps] == [False] * 39 + [True]
    assert np.array_equal(steps[-1][0], steps[-2][0])
