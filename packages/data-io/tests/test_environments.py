import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from kinoloom.data_io import environments, open_dataset, tabletop  # noqa: F401 - registers them
from kinoloom.data_io.maze import MOVES, NO_ACTION, Maze


@pytest.mark.parametrize("name", ["TabletopReach", "TabletopPlace", "Maze"])
def test_gymnasium_accepts_them(name):
    check_env(gymnasium.make(f"kinoloom/{name}-v0").unwrapped)


def play(name, seed, meddle=lambda scene: None, grip=True):
    """Whether the expert succeeds, when it goes by a scene that has been meddled with."""
    env = gymnasium.make(f"kinoloom/Tabletop{name}-v0", size=16)
    env.reset(seed=seed)
    for step in range(100):
        scene = env.unwrapped.scene
        believed = type(scene)(**vars(scene))
        meddle(believed)
        _, reward, ended, cut_off, info = env.step(believed.expert_action(step) * (1, 1, grip))
        if ended or cut_off:
            assert reward == info["is_success"]
            return info["is_success"]
    raise AssertionError("the episode never ended")


@pytest.mark.parametrize("name", ["Reach", "Place"])
def test_success_takes_the_named_block_and_the_gripper(name):
    for seed in range(8):
        assert play(name, seed)
        assert not play(name, seed, lambda scene: setattr(scene, "target", (scene.target + 1) % 3))
        assert not play(name, seed, grip=False)


def test_placing_takes_the_named_tray():
    assert not any(play("Place", n, lambda scene: setattr(scene, "tray", 1 - scene.tray)) for n in range(8))


def test_the_environment_looks_like_its_dataset(tmp_path):
    tabletop.generate(tmp_path / "data", 1, task="place", seed=5)
    episode, env = open_dataset(tmp_path / "data")[0], gymnasium.make("kinoloom/TabletopPlace-v0").unwrapped
    env.np_random = np.random.default_rng([5, 0])
    observation, _ = env.reset()
    assert observation["instruction"] == episode.task
    assert np.array_equal(observation["state"], episode.state[0])
    assert np.abs(observation["image"].astype(int) - episode.frames(episode.cameras[0], [0])[0]).mean() < 5


def test_in_play_the_actions_explain_the_motion(tmp_path):
    tabletop.generate(tmp_path / "data", 5, task="play", size=16)
    for episode in open_dataset(tmp_path / "data"):
        np.testing.assert_allclose(episode.state[1:], episode.actions[:-1], atol=1e-6)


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
