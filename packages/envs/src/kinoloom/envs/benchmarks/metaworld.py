"""Meta-World from pixels, as LeRobot evaluates it: one corner camera, and the hand's four numbers."""

import copy
import warnings
from functools import lru_cache
from typing import Any

import mujoco
import numpy as np
from gymnasium import spaces
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP
from numpy.typing import NDArray

from kinoloom.runtime.errors import KinoloomError

from .base import Benchmark, BenchmarkEnv, Demonstration, Pictures
from .metaworld_tasks import INSTRUCTIONS, MT10
from .mujoco_camera import Camera, shared_context

_CAMERA, _CAMERA_POSITION = "corner2", (0.75, 0.075, 0.7)
_FPS = 80
_STATE_NAMES = ("hand_x", "hand_y", "hand_z", "gripper_opening")
_ACTION_NAMES = ("delta_x", "delta_y", "delta_z", "gripper_effort")
_ATTEMPTS = 100
_JOLT_STEPS, _JOLT_CHANCE = 4, 0.2


class _Task:
    """Makes the simulators of a task from one compiled model, as compiling is slower than an episode."""

    def __init__(self, name: str, size: int) -> None:
        stock = ALL_V3_ENVIRONMENTS[f"{name}-v3"]
        model = mujoco.MjModel.from_xml_path(stock.model_name.fget(None))
        model.cam(_CAMERA).pos = _CAMERA_POSITION

        def from_a_copy(_: object) -> tuple[Any, Any]:
            return (own := copy.copy(model)), mujoco.MjData(own)

        self._class = type(stock.__name__, (stock,), {"_initialize_simulation": from_a_copy})
        self.camera = Camera(model, _CAMERA, size)

    def start(self, rng: np.random.Generator) -> tuple[Any, NDArray[np.float64]]:
        """A new simulator and its 39 numbers. One that had run before would keep parts of its last scene."""
        simulator = self._class()
        simulator._set_task_called, simulator._partially_observable = True, False
        del simulator.sawyer_observation_space  # It was made to hide the goal, which the experts need.
        # The simulator ignores the seed of `reset`, and draws a new scene only so.
        simulator._freeze_rand_vec, simulator.seeded_rand_vec, simulator.np_random = False, True, rng
        numbers, _ = simulator.reset()
        # Until the first step, the goal would be drawn where an earlier scene had it.
        mujoco.mj_kinematics(simulator.model, simulator.data)
        return simulator, numbers


_task = lru_cache(len(MT10))(_Task)


class Env(BenchmarkEnv):
    """The state is the hand's position and opening. An action moves the hand and closes it, from -1 to 1."""

    def __init__(self, benchmark: Benchmark, size: int = 480, first_seed: int = 0) -> None:
        super().__init__(benchmark, size, first_seed)
        self._names = MT10 if benchmark.tasks == len(MT10) else tuple(INSTRUCTIONS)
        self.action_space = spaces.Box(-1, 1, (len(_ACTION_NAMES),))
        self._describe(("image",), len(_STATE_NAMES), _FPS, told=True)
        try:
            shared_context()
        except Exception as error:  # Each of MuJoCo's backends has errors of its own.
            raise benchmark.cannot_start(error) from None

    def demonstrate(self, task: int, repeat: int, seed: int, jolts: float) -> Demonstration:
        name = self._names[task]
        for attempt in range(_ATTEMPTS):
            # A reset's stream of random numbers has no spawn key, so no seed gives one of these.
            stream = np.random.SeedSequence(seed, spawn_key=(list(INSTRUCTIONS).index(name), repeat, attempt))
            self._set_up(name, np.random.default_rng(stream))
            pushes = jolts * self._draw_jolts(np.random.default_rng(stream.spawn(1)[0]))
            if actions := self._expert_actions(name, pushes):
                break
        else:
            raise KinoloomError(
                f"the expert of {name} failed in {_ATTEMPTS} scenes; install kinoloom-envs[metaworld] again"
            )
        self._set_up(name, np.random.default_rng(stream))  # Only a success is worth its pictures.
        seen = []
        for action, push in zip(actions, pushes, strict=False):
            seen.append(self.observe())
            self._move(action + push)
        images, states = (np.stack([each[key] for each in seen]) for key in ("image", "state"))
        return Demonstration(
            INSTRUCTIONS[name], images, states, np.stack(actions), _STATE_NAMES, _ACTION_NAMES, "sawyer", _FPS
        )

    def _draw_jolts(self, rng: np.random.Generator) -> NDArray[np.float32]:
        """[steps, 4]: what is added to the hand's deltas, at the start and then now and again."""
        count = self.benchmark.max_steps // _JOLT_STEPS
        jolts = rng.standard_normal((count, len(_ACTION_NAMES)), np.float32)
        jolts[1:][rng.random(count - 1) > _JOLT_CHANCE] = jolts[:, -1] = 0
        return jolts.repeat(_JOLT_STEPS, 0)

    def _expert_actions(self, name: str, pushes: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """What the expert does until it succeeds, or nothing if it fails."""
        expert, actions = ENV_POLICY_MAP[f"{name}-v3"](), []
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constant.s. may be too high")
            for push in pushes:
                actions.append(expert.get_action(self._numbers.copy()).clip(-1, 1).astype(np.float32))
                if self._move(actions[-1] + push)[1]:
                    return actions
        return []

    def _set_up(self, name: str, rng: np.random.Generator) -> None:
        self._task, self.instruction = _task(name, self.size), INSTRUCTIONS[name]
        self._simulator, self._numbers = self._task.start(rng)

    def _start(self, task: int, repeat: int, seed: int) -> tuple[str, NDArray[np.float64]]:
        self._set_up(self._names[task], np.random.default_rng(seed))
        return self._names[task], self._numbers.copy()

    def _move(self, action: NDArray[np.float32]) -> tuple[float, bool]:
        self._numbers, reward, _, _, info = self._simulator.step(action)
        return float(reward), bool(info["success"])

    def _state(self) -> NDArray[np.float32]:
        return self._numbers[: len(_STATE_NAMES)].astype(np.float32)

    def _pictures(self) -> Pictures:
        upside_down = self._task.camera.picture(self._simulator.model, self._simulator.data)
        return {"image": np.ascontiguousarray(upside_down[::-1, ::-1])}
