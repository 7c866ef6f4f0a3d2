"""How many ranks a command has, and whether the settings fit that many."""

import os

from kinoloom.runtime.errors import UsageError

from ..config import Config


def inside_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def count_ranks(requested: int | None) -> int:
    if inside_torchrun():
        if requested not in (None, int(os.environ.get("LOCAL_WORLD_SIZE", requested or 1))):
            raise UsageError(
                f"--nproc {requested} contradicts torchrun, which has started the ranks; leave it out"
            )
        return int(os.environ["WORLD_SIZE"])
    if requested is not None:
        return requested
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 1


def check_ranks(config: Config, ranks: int, *, training: bool) -> None:
    train, parallel = config.train, config.parallel
    fits = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
    if ranks > 1 and ranks % parallel.context:
        raise UsageError(
            f"parallel.context = {parallel.context} does not divide {ranks} ranks; use one of: {fits}"
        )
    least = max(ranks // parallel.context, 1) * train.accumulation
    if training and train.batch_size < least:
        raise UsageError(
            f"train.batch_size = {train.batch_size} is too small for {ranks} ranks with train.accumulation = "
            f"{train.accumulation}; use at least {least}"
        )
    if ranks > 1 and parallel.strategy == "fsdp" and ranks % (parallel.replicate or 1):
        raise UsageError(
            f"parallel.replicate = {parallel.replicate} does not divide {ranks} ranks; use one of: {fits}"
        )
