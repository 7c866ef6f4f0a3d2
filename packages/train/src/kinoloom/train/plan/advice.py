"""Looks for the mildest settings that make a run fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from kinoloom.runtime.errors import UsageError

from .cluster import Cluster
from .memory import Plan

Planner = Callable[[Cluster, Sequence[str]], Plan]
"""The plan for a cluster with further `--set` settings. It raises `UsageError` for those that cannot run."""

_MOST_NODES = 256
_SHARES = (0, 0.25, 0.5, 0.75, 1)
_ADVISED_SHARE = 0.9


def remedies(plan: Plan, planner: Planner) -> Iterator[tuple[list[str], Plan]]:
    """Settings that make the run fit, with their plans: harmless ones, or a compromise and more nodes."""
    if same := _fitted(plan.cluster, planner, compromise=False):
        yield same
        return
    if changed := _fitted(plan.cluster, planner, compromise=True):
        yield changed
    nodes = plan.cluster.nodes
    while (nodes := 2 * nodes) <= _MOST_NODES:
        if larger := _fitted(replace(plan.cluster, nodes=nodes), planner, compromise=False):
            yield larger
            return


def speed_up(plan: Plan, planner: Planner) -> tuple[list[str], Plan] | None:
    """For a run that fits: the least recomputation that it still fits with, if that is less than it has."""
    train = plan.config.train
    choices = [
        [f"train.activation_checkpointing={share:g}", *(["train.keep_attention=true"] if keep else [])]
        for share in _SHARES
        if share < train.activation_checkpointing
        for keep in ([True, False] if share and not train.keep_attention else [False])
    ]
    if train.activation_checkpointing and not train.keep_attention:
        choices.append(["train.keep_attention=true"])
    for settings in choices:
        # The estimate is rough, and a run that is advised to its edge would die of a few percent.
        if (faster := planner(plan.cluster, settings)).total <= _ADVISED_SHARE * plan.cluster.memory:
            return settings, faster
    return None


def _fitted(cluster: Cluster, planner: Planner, *, compromise: bool) -> tuple[list[str], Plan] | None:
    """Apply one kind of change after another until the run fits, then take back what it fits without."""

    def attempt(settings: dict[str, str]) -> Plan | None:
        try:
            return planner(cluster, _words(settings))
        except UsageError:
            return None

    chosen: dict[str, str] = {}
    # More ranks than samples have to share them.
    for context in _divisors(cluster.ranks):
        if plan := attempt(chosen):
            break
        chosen = {"parallel.context": str(context), "train.accumulation": "1"}
    if not (plan := plan or attempt(chosen)):
        return None
    for change in _changes(plan, compromise=compromise):
        if plan.fits:
            break
        if (changed := attempt(chosen | change)) and changed.total <= plan.total:
            chosen, plan = chosen | change, changed
    if not plan.fits:
        return None
    for key in list(chosen):
        fewer = {name: value for name, value in chosen.items() if name != key}
        if (without := attempt(fewer)) and without.fits:
            chosen, plan = fewer, without
    return _words(chosen), plan


def _changes(plan: Plan, *, compromise: bool) -> Iterator[dict[str, str]]:
    """Changes that save memory, the least harmful first. A later value of a key replaces an earlier one."""
    config, cluster, footprint = plan.config, plan.cluster, plan.footprint
    train, parallel = config.train, config.parallel

    def one_at_a_time(context: int) -> int:
        return max(train.batch_size // max(cluster.ranks // context, 1), 1)

    yield from map(_setting, footprint.savings)
    if compromise:
        yield {"train.precision": "bfloat16"} if cluster.gpus else {}
        yield from map(_setting, footprint.compromises)
    yield {"checkpoint.asynchronous": "false"} if not cluster.gpus else {}
    for micro_batches in _divisors(one_at_a_time(parallel.context)):
        if micro_batches > train.accumulation:
            yield {"train.accumulation": str(micro_batches)}
    yield {"parallel.strategy": "fsdp"}
    for share in _SHARES:
        if share > train.activation_checkpointing:
            yield {"train.activation_checkpointing": str(share)}
    yield {"train.keep_attention": "false"}
    for replicas in reversed(_divisors(parallel.replicas(cluster.nodes))):
        yield {"parallel.replicate": str(replicas)}
    for context in _divisors(cluster.ranks):
        if context > parallel.context:
            yield {"parallel.context": str(context), "train.accumulation": str(one_at_a_time(context))}
    if compromise:
        yield {"ema.decay": "0"}


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _setting(word: str) -> dict[str, str]:
    key, _, value = word.partition("=")
    return {key: value}


def _words(settings: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]
