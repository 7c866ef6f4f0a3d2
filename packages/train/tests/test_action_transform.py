"""A run's action transform, and what a policy makes of its observations."""

import json

import numpy as np
import pytest
import torch

from kinoloom.data_io import LeRobotWriter, open_dataset
from kinoloom.runtime.errors import UsageError
from kinoloom.train import load_config
from kinoloom.train.policy import Policy, WindowLayout

CONFIG = """
recipe = "visuomotor"
cache = { dir = "cache", frames_gb = 0.01 }
data = { size = [16, 16], held_out = 0.25, crop = "random" }
actions.chunk = 4
"""


def write_arm(path, joints, odd_episode=1):
    """Its state has the joints in reverse. The last one is still but for one action, and the first wraps."""
    names = {"action": list(joints), "observation.state": list(joints[::-1])}
    with LeRobotWriter(path, 10, names=names) as writer:
        for number in range(8):
            rng = np.random.default_rng(number)
            way = np.sin(np.linspace(0, 3, 25)[:, None] + rng.uniform(0, 6, len(joints))) + 9 * np.arange(
                len(joints)
            )
            way[:, 0], way[:, -1] = 0.2 * way[:, 0] % (2 * np.pi) - np.pi, 1.569 + 1e-4 * rng.normal(size=25)
            columns = {"action": way[1:].astype("f4"), "observation.state": way[:-1, ::-1].astype("f4")}
            if number == odd_episode:
                columns["action"][20, -1] = 0
            writer.add_episode(
                "go", columns, {"top": rng.integers(255, size=(24, 24, 32, 3), dtype=np.uint8)}
            )
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arms")
    (folder / "run.toml").write_text(CONFIG)
    write_arm(folder / "short", "abc")
    write_arm(folder / "long", "abcd")
    return folder


def opened(folder, *settings):
    recipe = load_config(folder / "run.toml", settings).build()
    recipe.layout = WindowLayout(frames=(-2, 0), state=(-1, 0))
    recipe.open_data(slice(0, 0))
    return recipe


@pytest.fixture(scope="module")
def recipe(folder):
    members = [f"data.mix.{key}.path={folder / key}" for key in ("short", "long")]
    recipe = opened(folder, *members, "actions.mix.long.relative=['c', 0]")
    recipe.load_assets(recipe.prepare(), torch.device("cpu"))
    return recipe


def test_targets_are_bounded_and_mean_the_datasets_actions(recipe):
    named = recipe.embodiments.named
    assert (named["short"].layout.relative, named["long"].layout.relative) == ((0, 1), (0, 2))
    batch, windows = recipe.samples().batch(range(288)), recipe.data.training.batch(range(288))
    assert 4.9 < batch["actions"][batch["action_mask"]].abs().max() < 5.001
    assert any((window.actions[:, -1] == 0).any() for window in windows)
    for chunk, window in zip(batch["actions"].numpy(), windows, strict=True):
        back = named[window.source].unnormalize_actions(chunk, window.state)
        assert back == pytest.approx(window.actions, abs=1e-5)


def test_a_joint_that_moves_only_in_held_out_episodes_does_not_swamp_their_loss(folder, tmp_path):
    (episode, *_) = opened(folder, f"data.path={folder / 'short'}").data.sources.named[""].held_out
    recipe = opened(folder, f"data.path={write_arm(tmp_path / 'arm', 'abc', episode)}", "eval.clips=48")
    recipe.load_assets(recipe.prepare(), torch.device("cpu"))
    assert min(recipe._held_out_sample(number)["actions"].min() for number in range(48)) == -10


def test_noise_on_the_state_leaves_the_actions_as_they_were(recipe):
    batch, windows = recipe.samples().batch(range(6)), recipe.data.training.batch(range(6))
    normal = torch.randn(6, 3, (1 + 2) * 4, generator=torch.Generator().manual_seed(0))
    states, chunks = recipe.with_state_noise(batch, normal, 0.2)
    assert chunks.shape == (6, 3, 4, 4) and not torch.allclose(chunks[:, 0], batch["actions"], atol=0.1)
    for state, chunk, window in zip(states.numpy(), chunks.numpy(), windows, strict=True):
        robot = recipe.embodiments.named[window.source]
        assert not state[..., robot.state_size :].any()
        noised = state[..., : robot.state_size] * robot.transform.state_scale + robot.transform.state_centre
        assert np.abs(robot.unnormalize_actions(chunk, noised) - window.actions).max() < 1e-4


def test_a_policy_sees_the_held_out_sample_and_needs_only_its_pictures(recipe, folder):
    given = []

    def predict(batch, generators):
        given.append(batch)
        return torch.zeros(len(generators), 4, 4)

    number, window = next((n, w) for n, w in enumerate(recipe.data.held_out_without_frames()) if w.step > 3)
    policy = Policy(predict, recipe.config, recipe.layout, recipe.embodiments, window.source, recipe.device)
    episode = open_dataset(folder / window.source)[window.episode]
    picture = np.empty((24, 32, 3), np.uint8)

    def seen(lag):
        picture[:] = episode.frames(episode.cameras[0], [window.step - lag])[0]
        return {"state": episode.state[window.step - lag]} | ({"image": picture} if lag % 2 == 0 else {})

    assert policy.picture_lags == {0, 2}
    for lag in (3, 2, 1):
        policy.observe(seen(lag))
    policy.act(seen(0))
    sample = recipe._held_out_sample(number)
    assert np.array_equal(given[0]["state"][0], sample["state"])
    assert np.abs(given[0]["frames"][0].numpy().astype(int) - sample["frames"]).mean() < 8
    with pytest.raises(ValueError, match="no picture 'top'"):
        policy.act(seen(1))
    for _ in range(2):
        policy.observe(seen(1))
    with pytest.raises(ValueError, match=r"had no picture.*\[0, 2\]"):
        policy.act(seen(0))


def test_a_later_stage_keeps_the_transform_and_needs_the_same_robot(folder):
    earlier = opened(folder, f"data.path={folder / 'short'}").prepare()
    later = opened(folder, f"data.path={folder / 'short'}", "data.held_out=0.5").prepare_from(earlier)
    assert json.loads(later["robots.json"]) == json.loads(earlier["robots.json"])
    assert later["data.json"] != earlier["data.json"]
    untold = earlier | {"robots.json": earlier["robots.json"].replace(b'"go"', b'""')}
    later = opened(folder, f"data.path={folder / 'short'}").prepare_from(untold)
    assert json.loads(later["robots.json"])["instructions"] == {"": ["go"]}
    with pytest.raises(UsageError, match=r"train\.from takes \(1, 3, 3\).* has \(1, 4, 4\)"):
        opened(folder, f"data.path={folder / 'long'}").prepare_from(earlier)
    with pytest.raises(UsageError, match=r"not trained on data\.mix\.arm"):
        opened(folder, f"data.mix.arm.path={folder / 'short'}").prepare_from(earlier)


@pytest.mark.parametrize("value", ["[-1]", "[true]", "3", "all"])
def test_dimensions_are_auto_numbers_or_names(folder, value):
    with pytest.raises(UsageError, match=r'actions\.relative.*"auto", or a list'):
        load_config(folder / "run.toml", [f"actions.relative={value}"])
