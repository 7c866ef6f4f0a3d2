"""Writes checkpoints beside their final name and renames them, so that each is either whole or absent."""

import io
import os
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from xxhash import xxh3_128

from kinoloom.runtime.files import remove

from ..assets import Assets, digests_of
from ..config import Config
from ..distributed.parallel import local
from ..distributed.world import World
from ..errors import TrainError, cause_of
from .metadata import CheckpointMetadata
from .run_folder import RunFolder
from .tensors import allow_one_process, first_cause

_FILE_BYTES = 1 << 30


class _SummedFile(io.BufferedWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.sum = xxh3_128()

    def write(self, data: Any, /) -> int:
        self.sum.update(data)
        return super().write(data)


class _SummingFileSystem(FileSystem):
    """Takes each file's checksum from the bytes on their way to the disk, so that none is read back."""

    def __init__(self) -> None:
        self.checksums: dict[Path, str] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        with _SummedFile(Path(path)) as file:
            yield file
        self.checksums[Path(path)] = file.sum.hexdigest()


class _PiecewiseWriter(FileSystemWriter):
    """PyTorch keeps its host copy of every tensor until their file is done, so no file may be large."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, per_thread_copy_ahead=0)  # Its copies ahead are pinned, and never given back.
        self.fs: _SummingFileSystem = _SummingFileSystem()

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        files: list[list[WriteItem]] = [[]]
        size = 0
        for item in plan.items:
            assert item.tensor_data is not None
            if size >= _FILE_BYTES:
                files.append([])
                size = 0
            files[-1].append(item)
            size += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        results = []
        for number, items in enumerate(files):
            named = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
            results += super().write_data(replace(plan, items=items, storage_data=named), planner).wait()
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result(results)
        return done


class Saver:
    """Writes a run's checkpoints, one at a time. Leaving the `with` block waits for the last."""

    def __init__(self, config: Config, assets: Assets, world: World, history: Sequence[str] = ()) -> None:
        self._history = history
        self._config, self._assets, self._digests = config, assets, digests_of(assets)
        self._folder = RunFolder(config.run.dir)
        self._world = world.with_new_group()
        self._thread = ThreadPoolExecutor(1, "checkpoint", world.take_device)
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if kind is None:
            self.wait()

    @property
    def failed(self) -> bool:
        """Whether a write in the background has failed. Once it has on any rank, `wait` raises on all."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def save(
        self,
        tensors: dict[str, Tensor],
        step: int,
        position: int,
        skipped: dict[str, int],
        held_out_loss: float | None = None,
        *,
        last: bool,
        prune: bool = True,
    ) -> None:
        """Write a checkpoint, or begin to. `tensors` may change once this returns."""
        self.wait()
        checkpoint = CheckpointMetadata(
            self._folder.checkpoints / f".step-{step:08d}.partial",
            step,
            position,
            self._digests,
            skipped,
            held_out_loss=held_out_loss,
            history=self._history,
        )
        with self._world.synchronized_errors():
            _require_finite(tensors, step)
        allow_one_process()
        writer = _PiecewiseWriter(checkpoint.path / "tensors")
        if self._config.checkpoint.asynchronous and not last:
            self._pending = self._thread.submit(self._write, writer.stage(tensors), writer, checkpoint, prune)
        else:
            self._write(tensors, writer, checkpoint, prune)

    def _write(
        self,
        tensors: dict[str, Tensor],
        writer: _PiecewiseWriter,
        checkpoint: CheckpointMetadata,
        prune: bool,
    ) -> None:
        world, final = self._world, self._folder.checkpoints / f"step-{checkpoint.step:08d}"

        def give_up(cause: str) -> None:
            with suppress(OSError):
                remove(checkpoint.path)
            raise TrainError(
                f"{final} could not be written ({cause}); "
                "check the space on its disk, and run the command again to resume"
            )

        def finish(known: dict[Path, str]) -> None:
            try:
                checkpoint.write(self._config, self._assets, known)
                _sync(checkpoint.path / "tensors", checkpoint.path / "assets", checkpoint.path)
                checkpoint.path.rename(final)
            except OSError as error:
                give_up(cause_of(error))
            _sync(final.parent)  # Even a power cut must not find the old ones gone and this one not there.
            if prune:
                self._folder.prune(self._config.checkpoint.keep)

        try:
            state_dict_saver.save(
                tensors, storage_writer=writer, process_group=world.control, no_dist=world.size == 1
            )
        except CheckpointException as error:
            cause = first_cause(error)
            world.on_main(lambda: give_up(cause))
        # By name, as the machines may have the shared disk in different places.
        of_ranks = world.gather({path.name: each for path, each in writer.fs.checksums.items()})
        known = {checkpoint.path / "tensors" / name: each for some in of_ranks for name, each in some.items()}
        world.on_main(lambda: finish(known))


@torch.no_grad()
def _require_finite(tensors: dict[str, Tensor], step: int) -> None:
    """An update can overflow although its loss and gradient were finite."""
    finite = torch.stack([local(each).isfinite().all() for each in tensors.values()]).tolist()
    if not all(finite):
        raise TrainError(
            f"after step {step}, {list(tensors)[finite.index(False)]} is not finite, so nothing was saved; "
            "lower optim.lr, and run again to resume from the last checkpoint"
        )


def _sync(*folders: Path) -> None:
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        with suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(descriptor)
        os.close(descriptor)
