"""Push-T from pixels and the pusher's position, as Diffusion Policy and LeRobot evaluate it."""

import sys
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from gym_pusht.envs.pusht import PushTEnv, pymunk_to_shapely
from numpy.typing import NDArray

from .base import Benchmark, BenchmarkEnv, Pictures


class _Simulator(PushTEnv):  # type: ignore[misc]
    """The stock simulator, less the work that does not change its results."""

    _measured: tuple[Any, float] = (None, 0.0)

    @cached_property
    def _goal(self) -> Any:
        return pymunk_to_shapely(self.get_goal_pose_body(self.goal_pose), self._block_shapes)

    def _get_coverage(self) -> float:
        """The stock one takes the shapes from a set, so that its last digit varies from run to run."""
        if (pose := (self.block.position, self.block.angle)) != self._measured[0]:
            block = pymunk_to_shapely(self.block, self._block_shapes)
            self._measured = pose, self._goal.intersection(block).area / self._goal.area
        return self._measured[1]

    def _handle_collision(self, *_: object) -> None:
        """The stock one counts contacts, for an `info` that is not used."""

    def _get_info(self) -> dict[str, Any]:
        return {}

    def picture(self, size: int) -> NDArray[np.uint8]:
        """The stock picture, shrunk where it lies, without the two copies that take most of the time."""
        screen = self._draw()
        pixels = np.frombuffer(screen.get_buffer(), np.uint8).reshape(screen.get_height(), -1, 4)
        places = [
            shift // 8 if sys.byteorder == "little" else 3 - shift // 8 for shift in screen.get_shifts()
        ]
        return np.ascontiguousarray(cv2.resize(pixels, (size, size))[..., places[:3]])


class Env(BenchmarkEnv):
    """The state is the pusher's position, and an action its target, from 0 to 512."""

    def __init__(self, benchmark: Benchmark, size: int = 96, first_seed: int = 0) -> None:
        super().__init__(benchmark, size, first_seed)
        self._simulator = _Simulator(obs_type="state")
        self.action_space = self._simulator.action_space
        self._describe(("image",), 2, self._simulator.metadata["render_fps"], told=False)

    def _start(self, task: int, repeat: int, seed: int) -> tuple[str, NDArray[np.float64]]:
        self._numbers, _ = self._simulator.reset(seed=seed)
        return "pusht", self._numbers

    def _move(self, action: NDArray[np.float32]) -> tuple[float, bool]:
        self._numbers, reward, _, _, info = self._simulator.step(action)
        return float(reward), bool(info["is_success"])

    def _state(self) -> NDArray[np.float32]:
        position: NDArray[np.float32] = self._numbers[:2].astype(np.float32)
        return position

    def _pictures(self) -> Pictures:
        return {"image": self._simulator.picture(self.size)}
