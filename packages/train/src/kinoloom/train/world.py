"""The ranks of a run, and the few things that they do together. One process is a world of one."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import EXPECTED, LostRankError, UsageError, as_train_error

T = TypeVar("T")

_PATIENCE = timedelta(hours=6)
"""How long ranks wait for one that prepares the data alone. A rank that dies is noticed at once."""

_BROKEN_LINK = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: dist.ProcessGroup | None = None
    """A gloo group for Python values, which keeps them off the GPU's streams."""
    nodes: int = 1
    context: int = 1
    """This many consecutive ranks form a team, which works on the same samples."""

    @property
    def team(self) -> int:
        return self.rank // self.context

    @property
    def teams(self) -> int:
        return self.size // self.context

    @property
    def leads_team(self) -> bool:
        return self.rank % self.context == 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def sum(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, *values: float) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: tuple[float, ...], how: Any) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals, how, group=self.control)
        return totals.tolist()

    def aside(self) -> "World":
        """The same ranks with a group of their own, for another thread."""
        return replace(self, control=_control_group()) if self.size > 1 else self

    def take_device(self) -> None:
        """A new thread would otherwise work on the first GPU."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block meets an expected error on any rank, raise it on all, so that none is left waiting.

        The block itself must not talk to other ranks.
        """
        failure = None
        try:
            yield
        except EXPECTED as error:
            failure = as_train_error(error)
        if self.sum(failure is not None)[0]:
            raise next(each for each in self.gather(failure) if each is not None)

    def on_main(self, work: Callable[[], T]) -> T:
        """Do something on rank 0 alone, and give all ranks its result or its error."""
        with self.together():
            results = [work()] if self.is_main else [None]
        if self.size > 1:
            dist.broadcast_object_list(results, group=self.control, group_src=0)
        return results[0]  # type: ignore[return-value]


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if ranks > gpus:
        raise UsageError(
            f"{ranks} ranks need as many GPUs, and this machine has {gpus}; "
            'start fewer, or set CUDA_VISIBLE_DEVICES="" to use the CPU'
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


@contextmanager
def join_world(context: int = 1) -> Iterator[World]:
    """Join the ranks that torchrun started, if it did."""
    device = local_device()
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        world = World(device, dist.get_rank(), dist.get_world_size(), _control_group(), context=context)
        sizes = set(world.gather(int(os.environ.get("LOCAL_WORLD_SIZE", world.size))))
        yield replace(world, nodes=world.size // sizes.pop() if len(sizes) == 1 else 1)
    except EXPECTED:
        if dist.is_initialized():
            dist.destroy_process_group()
        raise
    except RuntimeError as error:
        if _BROKEN_LINK.search(str(error)):
            raise LostRankError from None
        raise  # After a bug on one rank there is no orderly end: it could wait for ever on the others.
    dist.destroy_process_group()


def _control_group() -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return group
