import gymnasium
import numpy as np
import pytest

from kinoloom.data_io import DatasetError, environments, open_dataset, tabletop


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


def demonstration(name, seed):
    """The expert's observations and actions, up to its last action, from a plain gymnasium loop."""
    env, observations, actions, over = gymnasium.make(name, size=32), [], [], False
    observation, _ = env.reset(seed=seed)
    while not over:
        observations.append(observation)
        actions.append(env.unwrapped.scene.expert_action(len(actions)).clip(0, 1).astype(np.float32))
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        over = terminated or truncated
    return observations, np.stack(actions)


@pytest.mark.parametrize("chunk", [1, 4])
@pytest.mark.parametrize("name", ["kinoloom/TabletopReach-v0", "kinoloom/TabletopPlace-v0"])
def test_a_recording_holds_exactly_what_the_environment_gave(tmp_path, name, chunk):
    seeds = [7, 2, 3]
    expected = [demonstration(name, seed) for seed in seeds]
    chunks = (actions[at : at + chunk] for _, actions in expected for at in range(0, len(actions), chunk))
    rollouts = environments.record(
        tmp_path / "data", name, lambda _: next(chunks), seeds, options={"size": 32}
    )
    assert [(each.seed, each.success) for each in rollouts] == [(seed, True) for seed in seeds]

    dataset = open_dataset(tmp_path / "data")
    assert dataset.fps == gymnasium.make(name).metadata["render_fps"]
    for episode, (observations, actions) in zip(dataset, expected, strict=True):
        frames = episode.frames("observation.images.image", range(len(episode)))
        assert np.array_equal(frames, [each["image"] for each in observations])
        assert np.array_equal(episode.state, [each["state"] for each in observations])
        assert np.array_equal(episode.actions, actions)
        assert episode.task == observations[0]["instruction"]


def test_observations_without_an_image_are_refused_and_nothing_is_written(tmp_path):
    with pytest.raises(DatasetError, match="lack an image or a state"):
        environments.record(tmp_path / "data", "MountainCarContinuous-v0", lambda _: np.zeros((1, 1)), [0])
    assert list(tmp_path.iterdir()) == []
