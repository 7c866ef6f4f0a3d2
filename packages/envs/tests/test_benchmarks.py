"""Push-T and Meta-World, against their libraries as they come."""

import importlib.util
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from kinoloom.envs import BENCHMARKS, demonstrate, make_vector, roll_out
from kinoloom.envs.benchmarks.metaworld_tasks import INSTRUCTIONS, MT10
from kinoloom.runtime.errors import UsageError


def started(name, count, workers=0, **options):
    try:
        return closing(make_vector(name, count, options, workers=workers))
    except UsageError as error:
        if "install" not in str(error):
            raise
        pytest.skip(str(error))


def test_push_t_has_the_stock_pictures_and_rewards():
    def chase(running):
        """It circles the block's first position, and so pushes it about."""
        turns = [(each.steps + np.arange(4))[:, None] / 3 + [0, np.pi / 2] for each in running]
        return [
            each.first_info["scene"][2:4] + 60 * np.sin(turn)
            for each, turn in zip(running, turns, strict=True)
        ]

    seen = {}

    def watch(rollout):
        seen.setdefault(rollout.seed, []).append((rollout.action, rollout.observation, rollout.total_reward))

    with started("pusht", 2) as envs:
        rollouts = roll_out(envs, chase, [2, 3, 7], max_steps=30, watch=watch, picture_lags=[0])
        (whole,) = roll_out(envs, lambda _: [np.zeros((100, 2))], [0], picture_lags=[0])
    stock = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")
    assert (whole.steps, whole.success) == (stock.spec.max_episode_steps, False)
    for rollout in rollouts:
        rewards = []
        for step, (action, observation, total) in enumerate(seen[rollout.seed]):
            if action is None:
                true, _ = stock.reset(seed=rollout.seed)
            else:
                true, reward, *_ = stock.step(action)
                rewards.append(reward)
            assert total == pytest.approx(sum(rewards), abs=1e-9)
            assert set(observation) == ({"state"} if step % 4 and step < 30 else {"image", "state"})
            assert np.array_equal(observation["state"], true["agent_pos"].astype(np.float32))
            assert np.array_equal(observation.get("image", true["pixels"]), true["pixels"])
        assert rollout.best_reward == pytest.approx(max(rewards), abs=1e-9)
    assert any(0 < each.total_reward < 29 * each.best_reward for each in rollouts)


STOCK_META_WORLD = """
import os, sys, warnings
os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")
warnings.simplefilter("ignore")
import numpy as np
from metaworld import env_dict, policies

env = env_dict.ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE["pick-place-v3-goal-observable"](0, "rgb_array")
env._freeze_rand_vec, env.seeded_rand_vec = False, True
env.model.cam_pos[2], env.mujoco_renderer.camera_id = [0.75, 0.075, 0.7], 2
env.seed(102)
numbers, info = env.reset()
expert, actions, total = policies.SawyerPickPlaceV3Policy(), [], 0
while not info.get("success"):
    actions.append(expert.get_action(numbers))
    numbers, reward, _, _, info = env.step(actions[-1])
    total += reward
np.savez(
    sys.argv[1], actions=actions, total=total, hand=numbers[:4], picture=env.render()[::-1, ::-1],
    mt10=list(env_dict.MT10_V3), mt50=list(env_dict.MT50_V3),
)
os._exit(0)
"""


def test_meta_world_is_the_stock_one_whatever_ran_before(tmp_path):
    # In other processes, so that this one's later tests do not meet OpenGL's threads.
    with started("metaworld-mt10", 1, workers=1, size=96, first_seed=100) as envs:
        subprocess.run([sys.executable, "-c", STOCK_META_WORLD, tmp_path / "stock.npz"], check=True)
        stock = np.load(tmp_path / "stock.npz")
        padded = np.pad(stock["actions"], ((0, 500), (0, 0)))
        other, ours = roll_out(envs, lambda _: [padded], [112, 102], picture_lags=[0])
    assert [f"{name}-v3" for name in MT10] == list(stock["mt10"])
    assert sorted(f"{name}-v3" for name in INSTRUCTIONS) == sorted(stock["mt50"])
    assert len(set(INSTRUCTIONS.values())) == 50
    assert (other.success, other.steps, other.first_info["task_name"]) == (False, 500, "pick-place")
    assert (ours.success, ours.steps) == (True, len(stock["actions"]))
    assert ours.total_reward == pytest.approx(stock["total"]) and ours.scene != other.scene
    assert set(ours.observation) == {"image", "state", "instruction"}
    assert ours.observation["state"] == pytest.approx(stock["hand"])
    shrunk = stock["picture"].reshape(96, 5, 96, 5, 3).mean((1, 3))
    ours_off, other_off, mirror_off = (
        np.abs(image - shrunk).mean()
        for image in (ours.observation["image"], other.observation["image"], shrunk[:, ::-1])
    )
    assert ours_off < min(10, other_off, mirror_off / 3)  # The stock picture has shadows and reflections.


def test_what_is_missing_or_unknown_is_named():
    with pytest.raises(UsageError, match=r"install kinoloom-envs\[pusht\], or .* --extra pusht"):
        replace(BENCHMARKS["pusht"], library="no_such_simulator").make()
    lacking = BENCHMARKS["metaworld-mt10"].cannot_start(ImportError("libEGL.so.1: no such file\nmore"))
    assert str(lacking).endswith("libegl1 libegl-mesa0 libgl1-mesa-dri`") and "\n" not in str(lacking)
    with pytest.raises(UsageError, match="did you mean metaworld-mt10"):
        make_vector("metaworld-mt1", 1)
    with pytest.raises(UsageError, match="no benchmark with scripted experts; use one of: metaworld-mt10"):
        next(demonstrate("pusht", 1, 16))


def test_triton_can_be_imported_after_a_simulator_has_drawn():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("this PyTorch has no Triton")
    with started("metaworld-mt10", 1, size=16):
        code = "from kinoloom.envs import BENCHMARKS as B; B['metaworld-mt10'].make(size=16); import triton"
        subprocess.run([sys.executable, "-c", code], check=True)
