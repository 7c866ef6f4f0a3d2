"""The environment that a run's policy is rolled out in."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from gymnasium.vector import VectorEnv

from kinoloom.envs import BENCHMARKS, SIMULATED_ROBOTS, Benchmark, make_vector
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.machine import cores

from ..data.embodiments import Embodiments
from .config import PolicyConfig

_USUAL_EPISODES = 100


@dataclass(frozen=True)
class Environment:
    name: str
    robot: str | None
    """The member of the mixture that acts in it."""
    config: PolicyConfig
    mirrored: bool | None = None
    """Whether a benchmark that can is to mirror its pictures."""

    def as_seen_by(self, embodiments: Embodiments) -> "Environment":
        """This environment, with its pictures the way round that the policy was trained on."""
        if not (self.benchmark and self.benchmark.mirrors) or "mirrored" in self.config.rollout.options:
            return self
        robot = embodiments.acting(self.robot, "inputs.robot").embodiment
        ways = {robot.way_up.get(camera) for camera in robot.cameras}
        if None in ways or len(ways) > 1:
            raise UsageError(
                f"copies of {self.name} differ in their way_up, and the dataset does not say; set "
                "rollout.options.mirrored to true for one made from OpenVLA's, and to false for LIBERO's own"
            )
        return replace(self, mirrored=ways == {"mirrored"})

    @property
    def benchmark(self) -> Benchmark | None:
        return BENCHMARKS.get(self.name)

    @property
    def episodes(self) -> int:
        usual = self.benchmark.episodes if self.benchmark else _USUAL_EPISODES
        return usual if self.config.rollout.episodes is None else self.config.rollout.episodes

    @contextmanager
    def opened(self, episodes: int) -> Iterator[VectorEnv[Any, Any, Any]]:
        """Simulators for that many episodes. A `ValueError` within is put down to them."""
        settings, options = self.config.rollout, dict[str, Any]()
        if self.benchmark:
            options["first_seed"] = settings.seed
            options |= {} if self.mirrored is None else {"mirrored": self.mirrored}
            if self.benchmark.scripted:  # The others' demonstrations were drawn at one size, and shrunk.
                options["size"] = max(self.config.data.size)
        count = min(settings.together, episodes)
        with closing(
            make_vector(self.name, count, options | settings.options, workers=self._workers())
        ) as envs:
            try:
                yield envs
            except ValueError as error:
                raise UsageError(f"the environment {self.name} does not fit the policy: {error}") from error

    def _workers(self) -> int:
        if self.config.rollout.workers is not None:
            return self.config.rollout.workers
        share = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        # Another process knows a plain id only if gymnasium does, and ours are quicker than starting one.
        return share if share > 1 and (self.benchmark or ":" in self.name) else 0


def choose_environment(config: PolicyConfig, robots: Mapping[str, str | None]) -> Environment | None:
    """The run's environment, given each member's `Dataset.robot`. One that cannot be made is refused."""
    name, member = config.rollout.env, config.inputs.robot
    if name is None:
        own = {
            key: SIMULATED_ROBOTS[robot].environment
            for key, robot in robots.items()
            if robot in SIMULATED_ROBOTS
        }
        member = next(iter(own), None) if member is None else member
        name = own.get(member or "")
    if name is None or not (environment := Environment(name, member, config)).episodes:
        return None
    if environment.benchmark:
        environment.benchmark.require(environment.episodes)
    else:
        with environment.opened(1):
            pass
    return environment
