"""The tabletop as a gymnasium environment."""

import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from .rendering import render
from .simulator import FPS
from .tasks import TASKS


class TabletopEnv(gymnasium.Env[dict[str, Any], NDArray[np.float32]]):
    """An observation has `image`, `state` and `instruction`. State and action are (x, y, grip).

    "reach" ends when the gripper closes on a block, and "place" when a block is let go in a tray. The reward
    is 1, and `info["is_success"]` true, if they are the named ones.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012 - gymnasium's convention

    def __init__(self, task: str = "reach", size: int = 64, render_mode: str | None = None) -> None:
        if task not in ("reach", "place"):
            raise ValueError(f'there is no task {task!r} to succeed at; use "reach" or "place"')
        self._task, self._size, self.render_mode = TASKS[task], size, render_mode
        self.action_space = spaces.Box(0, 1, (3,))
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (size, size, 3), np.uint8),
            state=spaces.Box(0, 1, (3,)),
            instruction=spaces.Text(64, charset=string.ascii_lowercase + " "),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.scene = self._task.random(self.np_random)
        return self._observation(), {}

    def step(self, action: NDArray[np.float32]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        wanted = np.asarray(action, np.float64)
        if wanted.shape != (3,) or not np.isfinite(wanted).all():
            raise ValueError(f"an action is three finite numbers (x, y, grip), not {action!r}")
        self.scene.step(wanted)
        outcome = self.scene.outcome()
        success, terminated = bool(outcome), outcome is not None
        return self._observation(), float(success), terminated, False, {"is_success": success}

    def render(self) -> Any:
        scene = self.scene
        return render(scene.blocks, scene.state[None], self._size, scene.trays, [scene.held])[0]

    def _observation(self) -> dict[str, Any]:
        state = self.scene.state.astype(np.float32)
        return {"image": self.render(), "state": state, "instruction": self.scene.instruction}
