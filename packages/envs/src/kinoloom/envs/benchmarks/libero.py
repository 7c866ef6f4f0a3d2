"""LIBERO's suites, as OpenVLA and openpi evaluate them: two cameras, and the gripper's pose and fingers."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from libero.libero.benchmark import get_benchmark_dict
from libero.libero.envs import OffScreenRenderEnv
from numpy.typing import NDArray

from kinoloom.runtime.errors import UsageError

from .base import Benchmark, BenchmarkEnv, Pictures

_CAMERAS = {"image": "agentview", "wrist_image": "robot0_eye_in_hand"}
_REST, _SETTLING_STEPS = [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0], 10
"""Objects start in the air, and fall while the arm rests with its gripper open."""
_FPS = 20
_COLUMN_STEPS = {"true": -1, "false": 1}


class Env(BenchmarkEnv):
    """The state is position, axis-angle and two fingers. An action is six deltas, and 1 to close or -1.

    Pictures are `mirrored`, as in OpenVLA's copies of the demonstrations, or else as LIBERO's own are read.
    """

    def __init__(
        self, benchmark: Benchmark, size: int = 256, first_seed: int = 0, mirrored: bool | str = True
    ) -> None:
        super().__init__(benchmark, size, first_seed)
        if (choice := str(mirrored).lower()) not in _COLUMN_STEPS:  # A command line gives it as a word.
            raise ValueError(f"mirrored must be true or false, not {mirrored!r}")
        self._turned = np.s_[::-1, :: _COLUMN_STEPS[choice]]  # OpenGL gives the bottom row first.
        self._suite = get_benchmark_dict()[benchmark.name.replace("-", "_")]()
        self._simulator: Any = None
        self._task: int | None = None
        self.action_space = spaces.Box(-1, 1, (len(_REST),))
        self._describe(tuple(_CAMERAS), 8, _FPS, told=True)

    def close(self) -> None:
        if self._simulator is not None:
            self._own_context().close()
            self._simulator = self._task = None

    def _start(self, task: int, repeat: int, seed: int) -> tuple[str, NDArray[np.float64]]:
        if task != self._task:
            self.close()
            self._simulator, self._task = self._load(task), task
            self._stored_states = self._suite.get_task_init_states(task)
        scene = np.asarray(self._stored_states[repeat % len(self._stored_states)])
        self._simulator.seed(seed % 2**32)  # It places the furniture, which a stored state leaves out.
        self._own_context().reset()
        self._simulator.set_init_state(scene)
        for _ in range(_SETTLING_STEPS):
            self._sensed = self._simulator.step(_REST)[0]
        described = self._suite.get_task(task)
        self.instruction = described.language
        return described.name, scene

    def _load(self, task: int) -> Any:
        """A simulator that renders only when asked."""
        path = self._suite.get_task_bddl_file_path(task)
        try:
            return OffScreenRenderEnv(bddl_file_name=path, use_camera_obs=False)
        except FileNotFoundError as error:
            raise UsageError(
                f"{self.benchmark.name} lacks {error.filename}; run it once on a machine that reaches the "
                "Hugging Face Hub, from which LIBERO fetches its assets"
            ) from None
        except ImportError as error:
            raise self.benchmark.cannot_start(error) from None

    def _own_context(self) -> Any:
        """The simulator. robosuite draws in, and frees from, whichever OpenGL context was made last."""
        self._simulator.sim._render_context_offscreen.gl_ctx.make_current()
        return self._simulator

    def _move(self, action: NDArray[np.float32]) -> tuple[float, bool]:
        self._sensed, reward, done, _ = self._simulator.step(action.tolist())
        return float(reward), bool(done)

    def _state(self) -> NDArray[np.float32]:
        position, quaternion, fingers = (
            self._sensed[f"robot0_{name}"] for name in ("eef_pos", "eef_quat", "gripper_qpos")
        )
        return np.concatenate([position, _axis_angle(quaternion), fingers]).astype(np.float32)

    def _pictures(self) -> Pictures:
        render = self._own_context().sim.render
        return {
            name: np.ascontiguousarray(render(self.size, self.size, camera_name=camera)[self._turned])
            for name, camera in _CAMERAS.items()
        }


def _axis_angle(quaternion: NDArray[np.float64]) -> NDArray[np.float64]:
    """From (x, y, z, w). As in the datasets, a negative w gives an angle above pi, and is not flipped."""
    axis, length = quaternion[:3], float(np.linalg.norm(quaternion[:3]))
    return axis * (2 * math.atan2(length, quaternion[3]) / length if length else 0.0)
