"""What a benchmark is: its tasks, scenes, observation and rule of success."""

import importlib
import importlib.util
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from kinoloom.runtime.errors import UsageError

Pictures = dict[str, NDArray[np.uint8]]

_OPENCV, _EGL = "libgl1 libglib2.0-0", "libegl1 libegl-mesa0 libgl1-mesa-dri"
_SYSTEM_PACKAGES = {"pusht": _OPENCV, "metaworld": f"libgl1 {_EGL}", "libero": f"{_OPENCV} {_EGL}"}
_PRINTABLE = "".join(map(chr, range(32, 127)))


@dataclass(frozen=True)
class Benchmark:
    """A published protocol. An episode ends at its first success, or fails after `max_steps`."""

    name: str
    extra: str
    """The extra that installs its simulator."""
    library: str
    """The simulator's module."""
    tasks: int
    """How many tasks it has. Episode i has task i mod `tasks`."""
    episodes: int
    """The standard number of episodes, over all tasks."""
    max_steps: int
    scored: bool = False
    """Whether it has a score: the mean of each episode's best reward, from 0 to 1."""
    scripted: bool = False
    """Whether it has scripted experts, which can demonstrate it."""
    limited: bool = False
    """Whether it has scenes for no more than its standard number of episodes."""
    mirrors: bool = False
    """Whether its protocol mirrors the pictures, which its environment's option `mirrored` can undo."""

    def require(self, episodes: int = 1) -> None:
        """Refuse now if its simulator is not installed, or if it has too few scenes."""
        if self.library not in sys.modules and importlib.util.find_spec(self.library) is None:
            raise UsageError(
                f"{self.name} needs its simulator; install kinoloom-envs[{self.extra}], "
                f"or in a clone use `uv run --extra {self.extra}`"
            )
        if self.limited and episodes > self.episodes:
            raise UsageError(
                f"{self.name} has scenes for {self.episodes} episodes, not {episodes}; ask for no more"
            )

    def make(self, **options: Any) -> "BenchmarkEnv":
        """Its gymnasium environment, with the arguments of `BenchmarkEnv`."""
        self.require()
        if _EGL in _SYSTEM_PACKAGES[self.extra]:
            if sys.platform == "linux" and not os.environ.get("DISPLAY"):
                os.environ.setdefault("MUJOCO_GL", "egl")  # It is read on import; the default seeks a window.
            # PyTorch imports Triton late, and its LLVM crashes the process if Mesa's was loaded before it.
            with suppress(ImportError):
                importlib.import_module("triton")
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        try:
            module = importlib.import_module(f".{self.extra}", __package__)
        except (ImportError, AttributeError, OSError, RuntimeError) as error:  # All are seen for lack of GL.
            raise self.cannot_start(error) from None
        env: BenchmarkEnv = module.Env(self, **options)
        return env

    def cannot_start(self, error: BaseException) -> UsageError:
        """The error for a simulator that is installed, but lacks a library."""
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, ModuleNotFoundError):
            return UsageError(f"{self.name} cannot start ({cause}); install kinoloom-envs[{self.extra}]")
        packages, backend = _SYSTEM_PACKAGES[self.extra], os.environ.get("MUJOCO_GL", "unset")
        choice = f"set MUJOCO_GL=egl, which is now {backend}, and " * (_EGL in packages and backend != "egl")
        return UsageError(
            f"{self.name} cannot start ({cause}); {choice}install its system libraries, on Debian and Ubuntu "
            f"with `apt-get install {packages}`"
        )


@dataclass(frozen=True)
class Demonstration:
    """An expert's episode: at each step what it saw, and then what it did. The last action succeeds."""

    instruction: str
    images: NDArray[np.uint8]
    states: NDArray[np.float32]
    actions: NDArray[np.float32]
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    robot: str
    fps: float


class BenchmarkEnv(gymnasium.Env[dict[str, Any], NDArray[np.float32]], ABC):
    """A benchmark's episodes, each of which depends on the seed of its `reset` alone.

    That of `first_seed` is episode 0. `size` is the height and width of the pictures, by default the
    protocol's. An observation has `image`, any other cameras, `state`, and any `instruction`. The `info` of a
    reset has `task_name`, and `scene`: numbers that tell scenes apart, which are not for the policy.
    """

    render_mode = "rgb_array"
    instruction: str | None = None

    def __init__(self, benchmark: Benchmark, size: int, first_seed: int) -> None:
        if not isinstance(size, int) or not 8 <= size <= 2048:
            raise ValueError(f"size must be a whole number from 8 to 2048, not {size!r}")
        self.benchmark, self.size, self._first_seed, self._steps = benchmark, size, first_seed, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:
            seed = self._first_seed + int(self.np_random.integers(2**31))
        repeat, task = divmod(seed - self._first_seed, self.benchmark.tasks)
        self._steps = 0
        name, scene = self._start(task, repeat, seed)
        return self.observe(), {"task_name": name, "scene": scene}

    def step(self, action: NDArray[np.float32]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        outcome = self.advance(action)
        return self.observe(), *outcome

    def advance(self, action: NDArray[np.float32]) -> tuple[float, bool, bool, dict[str, Any]]:
        """A step without its observation."""
        reward, success = self._move(action)
        self._steps += 1
        return reward, success, self._steps >= self.benchmark.max_steps, {"is_success": success}

    def observe(self, *, pictures: bool = True) -> dict[str, Any]:
        """The present observation. Nothing is rendered without `pictures`."""
        told = {} if self.instruction is None else {"instruction": self.instruction}
        return {**(self._pictures() if pictures else {}), "state": self._state(), **told}

    def render(self) -> Any:
        return self._pictures()["image"]

    def demonstrate(self, task: int, repeat: int, seed: int, jolts: float) -> Demonstration:
        """A success of the scripted expert, with `jolts` of that strength, in a scene that no reset has."""
        raise NotImplementedError

    def _describe(self, cameras: tuple[str, ...], state_size: int, fps: int, *, told: bool) -> None:
        """Set the observation space and the metadata."""
        parts: Mapping[str, spaces.Space[Any]] = {
            **{name: spaces.Box(0, 255, (self.size, self.size, 3), np.uint8) for name in cameras},
            "state": spaces.Box(-np.inf, np.inf, (state_size,)),
            **({"instruction": spaces.Text(200, charset=_PRINTABLE)} if told else {}),
        }
        self.observation_space = spaces.Dict(dict(parts))
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}

    @abstractmethod
    def _start(self, task: int, repeat: int, seed: int) -> tuple[str, NDArray[np.float64]]:
        """Set up that task for its episode number `repeat`. Returns the task's name, and the scene."""

    @abstractmethod
    def _move(self, action: NDArray[np.float32]) -> tuple[float, bool]:
        """Carry out an action. Returns the reward, and whether the task is done."""

    @abstractmethod
    def _state(self) -> NDArray[np.float32]: ...

    @abstractmethod
    def _pictures(self) -> Pictures: ...
