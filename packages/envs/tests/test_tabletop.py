import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from kinoloom.envs.tabletop import reached_block, render
from kinoloom.envs.tabletop.simulator import COLOURS, Tabletop


@pytest.mark.parametrize("name", ["TabletopReach", "TabletopPlace"])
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


def scenes(count):
    return [Tabletop.random(np.random.default_rng(seed)) for seed in range(count)]


def test_the_judge_goes_by_where_the_gripper_is():
    for scene in scenes(20):
        for block, colour in zip(scene.blocks, COLOURS, strict=True):
            video = render(scene.blocks, np.array([scene.state, [*block, 1]]), 64)
            assert reached_block(video) == colour


def test_the_judge_refuses_videos_that_reach_nothing():
    for scene in scenes(20):
        first, second, _ = scene.blocks
        start, one, other, short = render(
            scene.blocks, np.array([scene.state, [*first, 1], [*second, 1], [*(first + second) / 2, 1]]), 64
        )
        for end in (start, short, np.maximum(one, other), np.zeros_like(one), np.full_like(one, 255)):
            assert reached_block(np.stack([start, end])) is None
