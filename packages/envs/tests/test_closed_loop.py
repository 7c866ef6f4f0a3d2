"""The closed loop, against a plain loop over one environment at a time."""

import gymnasium
import numpy as np
import pytest

from kinoloom.envs import make_vector, roll_out, wilson_interval
from kinoloom.runtime.errors import UsageError


def chunk_for(observation):
    return np.sin(np.arange(3)[:, None] + observation[:1]).astype(np.float32) * 3


def alone(name, seed, execute, max_steps):
    env = gymnasium.make(name)
    observation, _ = env.reset(seed=seed)
    total, steps = 0.0, 0
    while True:
        for action in chunk_for(observation)[:execute]:
            observation, reward, terminated, truncated, _ = env.step(
                action.clip(env.action_space.low, env.action_space.high)
            )
            total, steps = total + float(reward), steps + 1
            if terminated or truncated or steps == max_steps:
                return steps, total


class Countdown(gymnasium.Env):
    """Its episodes differ in length, and those of even seeds succeed."""

    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.left, self.good = seed + 1, seed % 2 == 0
        return np.float32([self.left]), {"seed": seed}

    def step(self, action):
        self.left -= 1
        assert self.left >= 0
        info = {"is_success": self.good and not self.left}
        return np.float32([self.left]), float(action[0]), not self.left, False, info


@pytest.fixture(autouse=True)
def countdown(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Countdown-v0", Countdown)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)


@pytest.mark.parametrize("name", ["Pendulum-v1", "Countdown-v0"])
@pytest.mark.parametrize(("count", "execute"), [(1, None), (3, 2), (8, 1)])
def test_episodes_in_a_batch_are_those_run_alone(name, count, execute):
    def act(running):
        return [chunk_for(each.observation) for each in running]

    rollouts = roll_out(make_vector(name, count), act, range(2, 9), execute=execute, max_steps=7)
    assert [each.seed for each in rollouts] == list(range(2, 9))
    for each in rollouts:
        assert (each.steps, each.total_reward) == pytest.approx(alone(name, each.seed, execute, 7))


def test_each_step_is_watched_and_success_is_the_environments():
    seen = []
    rollouts = roll_out(
        make_vector("Countdown-v0", 2),
        lambda running: [np.zeros((2, 1))] * len(running),
        [0, 3, 2],
        watch=lambda rollout: seen.append((rollout.seed, int(rollout.observation[0]))),
    )
    assert [(each.first_info["seed"], each.success) for each in rollouts] == [
        (0, True),
        (3, False),
        (2, True),
    ]
    assert [left for seed, left in seen if seed == 3] == [4, 3, 2, 1, 0]


def test_what_does_not_fit_is_named():
    with pytest.raises(ValueError, match="actions of 1 numbers, and the policy gives 2"):
        roll_out(make_vector("Countdown-v0", 1), lambda running: [np.zeros((1, 2))], [1])
    with pytest.raises(UsageError, match="takes a Box"):
        make_vector("CartPole-v1", 1)


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe (1998), table I.
