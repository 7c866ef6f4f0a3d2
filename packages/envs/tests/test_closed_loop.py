"""The closed loop, against a plain loop over one environment at a time."""

import os
import signal
from contextlib import closing

import gymnasium
import numpy as np
import pytest

from kinoloom.envs import make_vector, mean_interval, require_distinct_scenes, roll_out, wilson_interval
from kinoloom.runtime.errors import KinoloomError, UsageError


def chunk_for(observation):
    return np.sin(np.arange(3)[:, None] + observation[:1]).astype(np.float32) * 3


def alone(name, seed, execute, max_steps):
    env = gymnasium.make(name)
    observation, _ = env.reset(seed=seed)
    total, steps = 0.0, 0
    while True:
        for action in chunk_for(observation)[:execute]:
            observation, reward, terminated, truncated, _ = env.step(action)
            total, steps = total + float(reward), steps + 1
            if terminated or truncated or steps == max_steps:
                return steps, total


class Countdown(gymnasium.Env):
    """Its episodes differ in length, and those of even seeds succeed."""

    observation_space = gymnasium.spaces.Box(0, 100, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        seed = 50 if seed is None else seed  # Gymnasium's vectors reset a finished episode.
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
@pytest.mark.parametrize("make", [make_vector, gymnasium.make_vec])
def test_episodes_in_a_batch_are_those_run_alone(name, count, execute, make):
    def act(running):
        return [chunk_for(each.observation) for each in running]

    rollouts = roll_out(
        make(name, count, **({} if make is make_vector else {"vectorization_mode": "sync"})),
        act,
        range(2, 9),
        execute=execute,
        max_steps=7,
    )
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
    assert mean_interval([1, 2, 3, 6]) == pytest.approx(
        3 + np.array([-1, 1]) * 1.96 * (14 / 12) ** 0.5, abs=1e-3
    )


def still(running):
    return [np.zeros((4, 1))] * len(running)


class Scripted(gymnasium.Env):
    """It gives the `infos` in turn, with a reward of 1, and counts its pictures."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, infos=({},) * 11, render_mode=None):
        self.infos, self.render_mode = infos, render_mode

    def reset(self, *, seed=None, options=None):
        self.steps, self.drawn = 0, 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([0]), 1.0, self.steps == len(self.infos), False, dict(self.infos[self.steps - 1])

    def render(self):
        self.drawn += 1
        return np.full((2, 2, 3), self.drawn, np.uint8)


@pytest.fixture
def scripted(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Scripted-v0", Scripted, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return lambda **options: make_vector(spec.id, 1, options)


@pytest.mark.parametrize(
    ("flag", "rule", "expected"),
    [
        ("is_success", None, False),
        ("is_success", "any", True),
        ("success", None, True),
        ("success", "last", False),
        ("other", None, None),
    ],
)
def test_success_needs_a_flag_and_follows_its_rule(scripted, flag, rule, expected):
    envs = scripted(infos=[{flag: False}, {flag: True}, {flag: False}])
    assert roll_out(envs, still, [0], success=rule)[0].success is expected


@pytest.mark.parametrize("wrap", [lambda envs: envs, gymnasium.vector.VectorWrapper])
@pytest.mark.parametrize(("lags", "steps"), [([0], [0, 4, 8, 11]), ([0, 6], [0, 2, 4, 6, 8, 10, 11])])
def test_it_renders_only_when_the_policy_looks(scripted, wrap, lags, steps):
    drawn = {}

    def watch(rollout):
        if rollout.picture is not None:
            drawn[rollout.steps] = rollout.picture[0, 0, 0]

    roll_out(wrap(scripted()), still, [0], watch=watch, needs_picture=lambda _: True, picture_lags=lags)
    assert drawn == {step: count for count, step in enumerate(steps, 1)}


def test_actions_outside_the_declared_bounds_arrive_unchanged():
    (rollout,) = roll_out(make_vector("Countdown-v0", 1), lambda _: [np.full((1, 1), 1.25)], [1])
    assert (rollout.total_reward, rollout.best_reward) == (2.5, 1.25)


def test_an_episode_that_ends_gives_its_place_to_the_next():
    batches = []

    def act(running):
        batches.append(sorted(each.seed for each in running))
        return still(running)

    roll_out(make_vector("Countdown-v0", 2), act, [11, 1, 2, 3])
    assert batches == [[1, 11], [2, 11], [3, 11]]


def test_seeds_that_give_one_scene_are_noticed(scripted):
    require_distinct_scenes(roll_out(make_vector("Countdown-v0", 2), still, [1, 2, 3]))
    with pytest.raises(ValueError, match="seeds 4 and 5 give the same first observation"):
        require_distinct_scenes(roll_out(scripted(), still, [4, 5]))


def test_processes_give_the_same_episodes_and_their_errors_and_end():
    def act(running):
        return [chunk_for(each.observation) for each in running]

    with closing(make_vector("Pendulum-v1", 3, workers=2)) as envs:
        rollouts = roll_out(envs, act, range(5), execute=2, max_steps=7)
        assert [(each.steps, each.total_reward) for each in rollouts] == [
            alone("Pendulum-v1", seed, 2, 7) for seed in range(5)
        ]
        with pytest.raises(gymnasium.error.Error, match="Seed must be"):
            envs.reset(seed=-5)
        processes = [process for _, process in envs._all._workers]
        os.kill(processes[0].pid, signal.SIGKILL)
        with pytest.raises(KinoloomError, match="process died"):
            envs.reset(seed=0)
    assert [each.returncode for each in processes] == [-signal.SIGKILL, 0]
