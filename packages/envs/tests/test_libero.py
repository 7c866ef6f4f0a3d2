"""LIBERO's protocol, on a double that has the interface of hf-libero 0.1.6 and robosuite 1.4.0."""

import sys
from contextlib import closing
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from kinoloom.envs import BENCHMARKS, make_vector, roll_out
from kinoloom.runtime.errors import UsageError

OPEN = [0, 0, 0, 0, 0, 0, -1]


class Suite:
    def get_task(self, i):
        return SimpleNamespace(name=f"SCENE_task_{i}", language=f"do task {i}")

    def get_task_bddl_file_path(self, i):
        return f"{i}.bddl"

    def get_task_init_states(self, i):
        return np.stack([np.full(50, i), np.arange(50)], 1).astype(float)


class OffScreenRenderEnv:
    """It succeeds when the gripper closes, and has turned by 200 degrees about x. It notes every call."""

    made, current = [], None

    def __init__(self, *, bddl_file_name, use_camera_obs=True):
        assert not use_camera_obs
        self.file, self.calls, self.drawn = bddl_file_name, [], 0
        context = SimpleNamespace(gl_ctx=SimpleNamespace(make_current=self._make_current))
        self.sim = SimpleNamespace(render=self._render, _render_context_offscreen=context)
        self.made.append(self)
        self._make_current()

    def _make_current(self):
        OffScreenRenderEnv.current = self

    def _render(self, width, height, *, camera_name):
        assert self.current is self
        self.drawn += 1
        picture = np.zeros((height, width, 3), np.uint8)
        picture[0, 0] = {"agentview": 1, "robot0_eye_in_hand": 2}[camera_name]
        return picture

    def seed(self, seed):
        self.calls.append(("seed", seed))

    def reset(self):
        assert self.current is self
        self.calls.append("reset")

    def set_init_state(self, state):
        self.calls.append(("state", *state))

    def step(self, action):
        self.calls.append(action)
        half = np.radians(100)
        sensed = {
            "robot0_eef_pos": np.array([0.1, 0.2, 0.3]),
            "robot0_eef_quat": np.array([np.sin(half), 0, 0, np.cos(half)]),
            "robot0_gripper_qpos": np.array([0.04, -0.04]),
            "object-state": np.ones(9),
        }
        return sensed, float(action[6] > 0), action[6] > 0, {}

    def close(self):
        assert self.current is self
        self.calls.append("close")


@pytest.fixture(autouse=True)
def made(monkeypatch):
    suites = {f"libero_{name}": Suite for name in ("spatial", "object", "goal", "10", "90")}
    for name in ("libero", "libero.libero", "libero.libero.benchmark", "libero.libero.envs"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["libero.libero.benchmark"].get_benchmark_dict = lambda: suites
    sys.modules["libero.libero.envs"].OffScreenRenderEnv = OffScreenRenderEnv
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.setattr(OffScreenRenderEnv, "made", [])
    yield OffScreenRenderEnv.made
    sys.modules.pop("kinoloom.envs.benchmarks.libero", None)


def test_an_episode_starts_from_its_stored_state_and_ends_on_success(made):
    def act(running):
        return [np.array([OPEN, [0.5] * 6 + [1 if each.steps else -1]]) for each in running]

    with closing(make_vector("libero-goal", 2, {"first_seed": 7})) as envs:
        first, later, _ = roll_out(envs, act, [7, 30, 17], picture_lags=[0])
    assert made[1].file == "3.bddl"
    assert made[1].calls == [
        *[("seed", 30), "reset", ("state", 3, 2)],
        *[OPEN] * 10,
        *[OPEN, [0.5] * 6 + [-1], OPEN, [0.5] * 6 + [1], "close"],
    ]
    assert made[1].drawn == 2 * 3
    assert len(made) == 2 and ("state", 0, 1) in made[0].calls
    assert (first.success, later.success, later.steps) == (True, True, 4)
    seen = later.observation
    assert (
        list(seen) == ["image", "wrist_image", "state", "instruction"] and seen["instruction"] == "do task 3"
    )
    assert seen["image"].shape == (256, 256, 3)
    assert (seen["image"][-1, -1, 0], seen["wrist_image"][-1, -1, 0]) == (1, 2)
    assert seen["state"] == pytest.approx([0.1, 0.2, 0.3, np.radians(200), 0, 0, 0.04, -0.04])


@pytest.mark.parametrize(("mirrored", "column"), [(True, -1), (False, 0), ("False", 0)])
def test_pictures_are_upright_and_mirrored_as_asked(mirrored, column):
    with closing(BENCHMARKS["libero-goal"].make(mirrored=mirrored)) as env:
        seen, _ = env.reset(seed=0)
    assert (seen["image"][-1, column, 0], seen["wrist_image"][-1, column, 0]) == (1, 2)


@pytest.mark.parametrize(
    ("suite", "steps"), [("spatial", 220), ("object", 280), ("goal", 300), ("10", 520), ("90", 400)]
)
def test_each_suite_has_its_step_limit(suite, steps):
    with closing(make_vector(f"libero-{suite}", 1)) as envs:
        (rollout,) = roll_out(envs, lambda _: [np.tile(OPEN, (600, 1))], [0], picture_lags=[0])
    assert (rollout.steps, rollout.success) == (steps, False)


def test_more_episodes_than_stored_states_are_refused():
    BENCHMARKS["libero-10"].require(500)
    with pytest.raises(UsageError, match="scenes for 500 episodes, not 501"):
        BENCHMARKS["libero-10"].require(501)
