"""The figures and tables of closed-loop episodes."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from statistics import fmean

from kinoloom.envs import Rollout, mean_interval, wilson_interval

from ..recipes.base import Figure

Row = dict[str, str | float | bool | None]


def figures_of(rollouts: Sequence[Rollout], *, scored: bool) -> dict[str, Figure]:
    """There is a success rate only if the environment gave a flag, and a score only if it is `scored`."""
    count, figures = len(rollouts), dict[str, Figure]()
    if any(each.success is not None for each in rollouts):
        successes = sum(bool(each.success) for each in rollouts)
        low, high = wilson_interval(successes, count)
        figures |= {
            "success_rate": Figure(successes / count, "The share of closed-loop episodes that succeeded."),
            "success_rate_low": Figure(low, "The lower end of its 95% confidence interval (Wilson's)."),
            "success_rate_high": Figure(high, "The upper end of that interval."),
        }
    if scored:
        best = [each.best_reward for each in rollouts]
        figures["score"] = Figure(fmean(best), "The best reward of an episode, on average.")
        if count > 1:
            low, high = mean_interval(best)
            figures["score_low"] = Figure(max(low, 0.0), "The lower end of its 95% confidence interval.")
            figures["score_high"] = Figure(min(high, 1.0), "The upper end of that interval.")
    return figures | {
        "mean_return": Figure(fmean(each.total_reward for each in rollouts), "The rewards of an episode."),
        "episodes": Figure(count, "How many closed-loop episodes were run."),
    }


def tables_of(rollouts: Sequence[Rollout], tasks: Sequence[str], *, scored: bool) -> dict[str, list[Row]]:
    """A row for each episode, given its task, and where there are several tasks a row for each of those."""
    groups: dict[str, list[Rollout]] = {}
    episodes: list[Row] = []
    for task, each in zip(tasks, rollouts, strict=True):
        groups.setdefault(task, []).append(each)
        row: Row = {"seed": each.seed, "task": task, "success": each.success, "steps": each.steps}
        episodes.append(row | {"return": each.total_reward, "best_reward": each.best_reward})
    by_task: list[Row] = [
        {"task": task, **{name: each.value for name, each in figures_of(group, scored=scored).items()}}
        for task, group in groups.items()
    ]
    return ({"tasks": by_task} if len(groups) > 1 else {}) | {"episodes": episodes}


def worth_showing(rollouts: Sequence[Rollout], count: int) -> list[int]:
    """The numbers of the first successes and the first failures, in equal parts where there are enough."""
    kinds = ([n for n, each in enumerate(rollouts) if bool(each.success) == kind] for kind in (True, False))
    in_turn = [number for number in chain.from_iterable(zip_longest(*kinds)) if number is not None]
    return sorted(in_turn[:count], key=lambda number: (not rollouts[number].success, number))


def outcome_of(rollout: Rollout) -> str:
    verb = {True: "succeeded in", False: "failed in", None: "ran for"}[rollout.success]
    return f"{verb} {rollout.steps} steps"
