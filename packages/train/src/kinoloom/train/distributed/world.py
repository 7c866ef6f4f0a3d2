"""The ranks of a run, and the few things that they do together. One process is a world of one."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from kinoloom.runtime.errors import UsageError

from ..config.schema import Parallel
from ..errors import EXPECTED, HungRankError, LostRankError, as_train_error, cause_of
from .watch import PATIENCE_S, Watch

T = TypeVar("T")

_GRACE_S = 60
"""PyTorch's own timeouts name no rank, so they come this much later than the watch's."""

_DEVICES = Path("/dev")

_BROKEN_LINK = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")
_TIMED_OUT = re.compile(r"Timed out waiting|collective operation timeout")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: dist.ProcessGroup | None = None
    """A gloo group for Python values, which keeps them off the GPU's streams. A plain process has none."""
    context_group: dist.ProcessGroup | None = None
    """The ranks that share this one's samples, where `context` is above 1."""
    nodes: int = 1
    context: int = 1
    """This many consecutive ranks work on the same samples, and so have one data-parallel rank."""
    watch: Watch | None = None
    _raised_by_all: list[Exception] = field(default_factory=list, compare=False)

    @property
    def dp_rank(self) -> int:
        return self.rank // self.context

    @property
    def dp_size(self) -> int:
        return self.size // self.context

    @property
    def is_context_leader(self) -> bool:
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

    def exchange(self, *values: float) -> list[tuple[float, ...]]:
        """For each value, that of every rank, in one collective."""
        if self.size == 1:
            return [(value,) for value in values]
        mine = torch.tensor(values, dtype=torch.float64)
        every = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(every, mine, group=self.control)
        return [tuple(row) for row in torch.stack(every, dim=1).tolist()]

    def with_new_group(self) -> "World":
        """The same ranks with a group of their own, for another thread."""
        return replace(self, control=_control_group()) if self.size > 1 else self

    def take_device(self) -> None:
        """Give the calling thread this rank's GPU. A new thread would otherwise work on the first."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    @contextmanager
    def synchronized_errors(self) -> Iterator[None]:
        """If the block meets an expected error on any rank, raise it on all, so that none is left waiting.

        The block itself must not talk to other ranks.
        """
        failure = None
        try:
            yield
        except EXPECTED as error:
            failure = as_train_error(error)
        if any(self.exchange(failure is not None)[0]):
            self._raised_by_all.append(next(each for each in self.gather(failure) if each is not None))
            raise self._raised_by_all[-1]

    def all_raised(self, error: Exception) -> bool:
        """Whether every rank has met this error at the same place, so that they can still work together."""
        return self.size == 1 or error in self._raised_by_all

    def stepping(self) -> AbstractContextManager[None]:
        """A block in which no rank works alone for long, so one that keeps the others waiting is stuck."""
        return self.watch.stepping() if self.watch else nullcontext()

    def on_main(self, work: Callable[[], T]) -> T:
        """Do something on rank 0 alone, and give all ranks its result or its error."""
        with self.synchronized_errors():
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


def require_usable_gpu() -> None:
    """Refuse a GPU that PyTorch cannot use. It would pass over it, and take months on the CPU."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (torch.cuda.is_available() or _has_nvidia_gpu()):
        return
    try:
        torch.ones(1, device=torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))).item()
    except (RuntimeError, AssertionError) as error:  # A build for the CPU raises the second.
        raise UsageError(
            f"this machine has an NVIDIA GPU that PyTorch {torch.__version__} cannot use "
            f"({cause_of(error)}); install a build for its driver's CUDA version, or a newer driver, "
            'or set CUDA_VISIBLE_DEVICES="" to use the CPU'
        ) from None


def _has_nvidia_gpu() -> bool:
    """Whether there is a GPU that this process may open. A scheduler keeps other jobs' GPUs from it."""
    for path in _DEVICES.glob("nvidia[0-9]*"):
        with suppress(OSError), path.open("rb"):
            return True
    return False


@contextmanager
def join_world(parallel: Parallel) -> Iterator[World]:
    """Join the ranks that torchrun started, if it did.

    After an error the groups are left as they are: under NCCL, a rank that destroys one alone waits for ever.
    """
    device = local_device()
    require_usable_gpu()
    alone = "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1
    if alone and not parallel.single_rank:
        yield World(device)
        return
    watch = None
    try:
        own: dict[str, Any] = {"store": HashStore(), "rank": 0, "world_size": 1} if alone else {}
        timeout = collective_timeout(parallel)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout, **own)
        context, watch = 1 if alone else parallel.context, Watch(parallel.timeout_minutes)
        world = World(
            device, dist.get_rank(), dist.get_world_size(), _control_group(), context=context, watch=watch
        )
        sizes = set(world.gather(int(os.environ.get("LOCAL_WORLD_SIZE", world.size))))
        if context > 1:
            world = replace(world, context_group=dist.new_subgroups(context, timeout=timeout)[0])
        yield replace(world, nodes=world.size // sizes.pop() if len(sizes) == 1 else 1)
        world.exchange(0)  # The watches end together, and before the store that they use.
        watch.close()
        world.exchange(0)
    except RuntimeError as error:
        if _BROKEN_LINK.search(str(error)):
            raise LostRankError from None
        if _TIMED_OUT.search(str(error)):
            limit = f"parallel.timeout_minutes = {parallel.timeout_minutes:g}"
            raise HungRankError.of(watch.behind() if watch else (), limit) from None
        raise
    finally:
        if watch:
            watch.close()
    dist.destroy_process_group()


def collective_timeout(parallel: Parallel) -> timedelta:
    """The timeout of a group that exchanges tensors."""
    return timedelta(minutes=parallel.timeout_minutes, seconds=_GRACE_S)


def _control_group() -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_group(
        backend="gloo", timeout=timedelta(seconds=PATIENCE_S + _GRACE_S)
    )
    return group
