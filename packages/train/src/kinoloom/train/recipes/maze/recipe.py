from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinoloom.data_io.maze import Traces, trace_sample
from kinoloom.envs.maze import MazeEnv
from kinoloom.models import BehaviourCloning, SearchNetwork, SearchPolicy
from kinoloom.runtime.errors import UsageError

from ...assets import Assets
from ..base import Batch, Evaluation, Figure, Recipe, Spread
from ..footprint import Footprint, Part
from .config import ProcedureCloningConfig
from .solving import animation, solve, unseen_seeds

_CELLS_AT_ONCE = 1 << 15


class Learners(nn.Module):
    """The search network and the baseline learn side by side, from the same mazes, and share no weights."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.search, self.baseline = SearchNetwork(widths), BehaviourCloning(widths)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.search(batch["observation"], batch["before"]), self.baseline(batch["on_path"])


class ProcedureCloning(Recipe):
    def __init__(self, config: ProcedureCloningConfig) -> None:
        self.config = config

    def footprint(self) -> Footprint:
        """Each convolution of both networks keeps its output, and uses each weight once for each cell."""
        widths, cells = self.config.model.widths, self.config.mazes.size**2
        with torch.device("meta"):
            both = Part.of(Learners(widths).parameters(), kept=2 * 4 * cells * sum(widths))
        return Footprint([], both, 0, 6 * cells * both.trained)

    def open_data(self, part: slice) -> None:
        config = self.config
        self.traces = Traces(config.mazes.size, config.mazes.count, config.mazes.paths, config.run.seed)
        self._tests = [(size, self._unseen(size, count)) for size, count in config.search.tests]
        self._held_out = self._unseen(config.mazes.size, config.eval.clips)

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        self.device = device
        return Learners(self.config.model.widths)

    def samples(self) -> Traces:
        return self.traces

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        (cells, moves), after = model(batch), batch["after"].long()
        losses = F.cross_entropy(cells.movedim(-1, 1), after, reduction="none").mean((1, 2))
        right = cells.argmax(-1) == after
        baseline = F.cross_entropy(moves, batch["move"], reduction="none")
        self._measures = {
            "accuracy": right.flatten(1).all(1),
            "cell_accuracy": right.float().mean((1, 2)),
            "baseline_loss": baseline.detach(),
            "baseline_accuracy": moves.argmax(-1) == batch["move"],
        }
        return losses + (baseline - baseline.detach())  # The baseline's gradient, without its value.

    def measures(self) -> Mapping[str, Tensor]:
        return self._measures

    def held_out_loss(self, model: nn.Module, spread: Spread) -> float:
        def load(number: int) -> Batch:
            env = MazeEnv(self.config.mazes.size)
            _, info = env.reset(seed=self._held_out[number])
            return trace_sample(env.maze, number % info["distance"])

        return float(np.mean(spread(len(self._held_out), load, lambda b: self.loss(model, b, ()).tolist())))

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        assert isinstance(model, Learners)
        figures: dict[str, Figure] = {}
        for number, (size, seeds) in enumerate(self._tests):
            results = spread.apart(seeds, partial(self._solve, model, size))
            ours, baseline, fallbacks = np.array(results, float).T
            suffix = f"_{size}" if number else ""
            mazes = f"{len(seeds)} unseen {size}x{size} mazes"
            figures |= {
                f"success_rate{suffix}": Figure(
                    ours.mean(), f"The share of {mazes} solved by a shortest path."
                ),
                f"baseline_success_rate{suffix}": Figure(
                    baseline.mean(), "The share that behaviour cloning solves."
                ),
                f"random_moves{suffix}": Figure(fallbacks.sum(), "Moves that the search left to chance."),
            }
        shown = [
            (size, seeds[n])
            for n in range(self.config.eval.videos)
            for size, seeds in self._tests
            if n < len(seeds)
        ]
        videos = spread.apart(
            shown[: self.config.eval.videos],
            lambda some: [animation(model.search, size, seed, self.device) for size, seed in some],
        )
        caption = (
            "The network's search is on the left and the true one on the right. It spreads from the "
            "green goal to the red agent, and a cell's colour is its move: orange down, blue right, "
            "violet up and green left."
        )
        return Evaluation(figures, videos, caption)

    def _unseen(self, size: int, count: int) -> list[int]:
        if len(seeds := list(islice(unseen_seeds(size, self.traces.mazes), count))) < count:
            raise UsageError(f"training leaves too few mazes of side {size} unseen; raise mazes.size")
        return seeds

    def _solve(self, model: Learners, size: int, seeds: Sequence[int]) -> list[tuple[bool, bool, int]]:
        """For each maze, whether the search and the baseline solve it. A group's first has its fallbacks."""
        settings, results = self.config.search, list[tuple[bool, bool, int]]()
        limit = round(settings.max_bfs_steps * max(size / self.config.mazes.size, 1) ** 2)
        group = max(_CELLS_AT_ONCE // size**2, 1)
        for start in range(0, len(seeds), group):
            some = seeds[start : start + group]
            policy = SearchPolicy(model.search, max_bfs_steps=limit, keep_map=settings.keep_map, seed=some[0])
            ours = solve(policy.act, size, some, self.device)
            baseline = solve(lambda seen, _: model.baseline(seen).argmax(-1), size, some, self.device)
            results += zip(ours, baseline, [policy.fallbacks] + [0] * len(some), strict=False)
        return results
