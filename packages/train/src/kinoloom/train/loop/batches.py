"""Which samples each rank takes, for training and for evaluation."""

import math
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, default_collate

from ..config import Config
from ..config.schema import Train
from ..distributed.parallel import gathered, unsplit
from ..distributed.spool import Spool
from ..distributed.stopping import SIGNALS, catching
from ..distributed.world import World
from ..errors import EXPECTED, TrainError, as_train_error
from ..recipes.base import Batch, Item, Recipe, SampleStream

T = TypeVar("T")

_RANKS_SIGNALS = (signal.SIGINT, *SIGNALS)
"""Terminals and schedulers send them to the loader's workers too, which the rank needs until it has saved."""

_WORKER_DIED = re.compile(r"DataLoader worker \(pid|Pin memory thread exited")


def share(positions: range, part: int, parts: int) -> range:
    """One of `parts` consecutive pieces, whose lengths differ by at most one."""
    return positions[len(positions) * part // parts : len(positions) * (part + 1) // parts]


def collated(samples: SampleStream, positions: list[int]) -> Batch:
    """The batch of the samples at `positions`, by the fastest way that the stream offers."""
    batch: Batch
    if whole := getattr(samples, "batch", None):
        batch = whole(positions)
    elif at_once := getattr(samples, "__getitems__", None):
        batch = default_collate(at_once(positions))
    else:
        batch = default_collate([samples[each] for each in positions])
    return batch


def _micro_batch(
    samples: SampleStream, train: Train, dp_rank: int, dp_size: int, position: int, index: int
) -> tuple[list[int], Batch] | TrainError:
    """The stream positions and the samples of a rank's `index`th micro-batch after `position`."""
    step, number = divmod(index, train.accumulation)
    start = position + step * train.batch_size
    mine = share(range(start, start + train.batch_size), dp_rank, dp_size)
    positions = list(share(mine, number, train.accumulation))
    try:
        return positions, collated(samples, positions)
    except EXPECTED as error:
        return as_train_error(error)  # Raised in a worker, it would arrive wrapped in a traceback.


class TrainingBatches:
    """This rank's batches, loaded one step ahead.

    So the device works while the next are made, and the ranks learn of a fault before any begins that step.
    """

    def __init__(
        self, samples: SampleStream, config: Config, world: World, position: int, steps: int
    ) -> None:
        indices: Any = range(steps * config.train.accumulation)
        loader = DataLoader(
            indices,
            batch_size=None,
            collate_fn=partial(_micro_batch, samples, config.train, world.dp_rank, world.dp_size, position),
            num_workers=config.data.workers,
            pin_memory=world.device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_rank,
        )
        self._stack, self._has_workers = ExitStack(), loader.num_workers > 0
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _RANKS_SIGNALS)  # Until the workers ignore them.
        try:
            self._items: Iterator[Any] = iter(loader)
            if loader.num_workers:  # PyTorch's handler would raise anywhere, even in the middle of an update.
                self._stack.enter_context(catching(lambda _: None, [signal.SIGCHLD]))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._world, self._micro_batches = world, config.train.accumulation
        self.load_next()

    def load_next(self) -> float:
        """Load the next step's batches, and return the seconds that it took."""
        began = time.perf_counter()
        try:
            self._next = list(islice(self._items, self._micro_batches))
        except (RuntimeError, OSError, EOFError) as error:
            if not self._has_workers or (
                isinstance(error, RuntimeError) and not _WORKER_DIED.match(str(error))
            ):
                raise
            self._next = [
                TrainError(
                    f"a worker of rank {self._world.rank}'s loader has ended, likely for want of memory; "
                    "lower data.workers, and run the command again to resume"
                )
            ]
        self.failure = next((each for each in self._next if isinstance(each, TrainError)), None)
        """Why the next step cannot be taken."""
        return time.perf_counter() - began

    def __iter__(self) -> Iterator[tuple[list[int], Batch]]:
        """The stream positions and the samples of each micro-batch of the next step, on the device."""
        return ((positions, _to_device(batch, self._world)) for positions, batch in self._next)

    def close(self) -> None:
        self._items = iter(())
        self._stack.close()


class RankSpread:
    """The `Spread` that recipes evaluate with. Its batches are as large as training's micro-batches."""

    items: int
    """How many items it has been called with in all."""

    def __init__(self, config: Config, world: World, recipe: Recipe, model: nn.Module) -> None:
        self._recipe, self.items = recipe, 0
        self._world, self._model, self.spool = world, model, Spool(config.run.dir, world)
        self._batch_size = math.ceil(config.train.batch_size / world.dp_size / config.train.accumulation)

    def __call__(
        self, count: int, load: Callable[[int], Batch], compute: Callable[[Batch], Sequence[T]]
    ) -> list[T]:
        world, self.items = self._world, self.items + count
        rounds = math.ceil(count / world.dp_size / self._batch_size)
        results: list[T] = []
        for number in range(rounds):
            items = share(share(range(count), world.dp_rank, world.dp_size), number, rounds)
            with world.synchronized_errors():
                # A rank with nothing left still runs the model, since the others need its shards.
                batch = default_collate([load(item) for item in items or [0]])
            results += compute(_to_device(batch, world))[: len(items)]
        parts = self.spool.gather(results if world.is_context_leader else [])
        return [result for part in parts for result in part]

    def apart(self, items: Sequence[Item], compute: Callable[[Sequence[Item]], Sequence[T]]) -> list[T]:
        world = self._world
        mine = [items[number] for number in share(range(len(items)), world.rank, world.size)]
        with gathered(self._model), unsplit(self._recipe, self._model, world), world.synchronized_errors():
            results = list(compute(mine)) if mine else []
        return [result for part in self.spool.gather(results) for result in part]


def _to_device(batch: Batch, world: World) -> Batch:
    if world.device.type == "cpu":
        return batch
    moved: Batch = tree_map_only(Tensor, lambda each: each.to(world.device, non_blocking=True), batch)
    return moved


def _leave_signals_to_the_rank(worker: int) -> None:
    for each in _RANKS_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
