"""Latents and text embeddings on disk, each in a file named by a digest of all that it depends on.

Nothing is ever looked up by a clip's number, so what has changed is not found, and is computed again.
A clip's key covers its video files' stamps and its steps, or where a format cannot tell those, its pixels.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from kinoloom.data_io import Clips, DatasetError
from kinoloom.data_io.files import replacing
from kinoloom.data_io.terminal import progress, say

from ...data import ClipData
from ...errors import EXPECTED, TrainError, as_train_error
from ..base import Batch
from .config import WanI2VConfig
from .encoders import Encoded, Encoders

_VERSION = 1
"""Raise it with any change to how the entries are computed or stored."""


class Store:
    """The files alone. It holds no encoder, and so can go to loader processes."""

    def __init__(self, config: WanI2VConfig, encoders: Encoders) -> None:
        self.folder = (config.cache.latents_dir or config.cache.dir / "latents") / f"v{_VERSION}"
        self._keys = {"clips": encoders.clip_key, "text": encoders.text_key}

    def path(self, kind: str, key: str) -> Path:
        digest = hashlib.sha256(repr((self._keys[kind], key)).encode()).hexdigest()
        return self.folder / kind / digest[:2] / f"{digest[2:40]}.safetensors"

    def path_of_pixels(self, frames: NDArray[np.uint8]) -> Path:
        return self.path("clips", f"{frames.shape}{hashlib.sha256(frames.tobytes()).hexdigest()}")

    def read(self, path: Path) -> Encoded:
        try:
            return safetensors.torch.load(path.read_bytes())
        except FileNotFoundError:
            raise TrainError(
                f"{path} is missing: the data or the cache has changed since the start, or this machine "
                "lacks the disk; put cache.latents_dir on one that all share, and run the command again"
            ) from None
        except SafetensorError:
            path.unlink(missing_ok=True)
            raise TrainError(
                f"{path} was damaged and is deleted; run the command again to replace it"
            ) from None

    def write(self, path: Path, tensors: Encoded) -> int:
        content = safetensors.torch.save({name: each.contiguous().cpu() for name, each in tensors.items()})
        with replacing(path) as partial:
            partial.write_bytes(content)
        return len(content)

    def embeddings(self, prompts: Sequence[str], length: int) -> Tensor:
        rows = {prompt: self.read(self.path("text", prompt))["rows"] for prompt in set(prompts)}
        return torch.stack([F.pad(rows[prompt], (0, 0, 0, length - len(rows[prompt]))) for prompt in prompts])


@dataclass(frozen=True)
class _Entry:
    path: Path
    task: str
    frames: NDArray[np.uint8] | None = None
    """None where the file was found without decoding."""
    skipped: str = ""


def _entry(store: Store, data: ClipData, index: int) -> _Entry:
    clips, number = data.training.locate(index)
    assert isinstance(clips, Clips)
    key = None
    with suppress(DatasetError):  # Reading the clip reports the fault, or replaces the clip.
        key, task = clips.describe(number)
        if key and (path := store.path("clips", key)).exists():
            return _Entry(path, task)
    clip = clips[number]
    path = store.path("clips", key) if key and not clip.skipped else store.path_of_pixels(clip.frames)
    return _Entry(path, clip.task, clip.frames, clip.skipped)


class CachedStream(Dataset[Batch]):
    """The training clips in the order of a `ClipStream`, encoded. A sample has `task` and `skipped` too."""

    def __init__(self, store: Store, data: ClipData, seed: int) -> None:
        self._store, self._data, self._seed = store, data, seed

    def __len__(self) -> int:
        return len(self._data.training)

    def __getitem__(self, position: int) -> Batch:
        entry = _entry(self._store, self._data, self._data.training.index_at(position, self._seed))
        return self._store.read(entry.path) | {"task": entry.task, "skipped": entry.skipped}


class _Needed(Dataset[_Entry | TrainError]):
    """This rank's part of the held-out clips, and of those at the positions that the run will draw."""

    def __init__(self, store: Store, data: ClipData, seed: int, part: slice, positions: range) -> None:
        self._store, self._data, self._seed, self._positions = store, data, seed, positions
        self._all = len(positions) >= len(data.training)
        self._numbers = range(-data.held_out_count, min(len(positions), len(data.training)))[part]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, place: int) -> _Entry | TrainError:
        number, data = self._numbers[place], self._data
        try:
            if number < 0:
                sample = data.held_out_sample(-1 - number)
                return _Entry(self._store.path_of_pixels(sample["frames"]), sample["task"], sample["frames"])
            index = number if self._all else data.training.index_at(self._positions[number], self._seed)
            return _entry(self._store, data, index)
        except EXPECTED as error:
            return as_train_error(error)  # Raised in a worker, it would arrive wrapped in a traceback.


def fill(
    config: WanI2VConfig, store: Store, encoders: Encoders, data: ClipData, part: slice, positions: range
) -> None:
    """Compute what is missing of this rank's part, with one kind of encoder loaded at a time."""
    needed, first = _Needed(store, data, config.run.seed, part, positions), not part.start
    entries = DataLoader(needed, batch_size=None, num_workers=config.data.workers)
    tasks, sizes = {"", config.sampling.negative_text or ""} if first else set(), []
    with progress("caching clips", len(needed), show=first) as advance:
        for done, entry in enumerate(entries, 1):
            if isinstance(entry, TrainError):
                raise entry
            tasks.add(entry.task)
            if entry.frames is not None and not entry.path.exists():
                encoded = encoders.clips(torch.from_numpy(entry.frames)[None].to(encoders.device))
                sizes.append(store.write(entry.path, {name: each[0] for name, each in encoded.items()}))
                if first and len(sizes) == 1:
                    count = len(needed) * (part.step or 1)
                    say(f"about {count:,} clips take {count * sizes[0] / 1e9:,.2f} GB in {store.folder}")
            advance(done, f"{len(sizes):,} new")
    encoders.release()
    _fill_text(store, encoders, tasks, show=first)
    encoders.release()


def _fill_text(store: Store, encoders: Encoders, tasks: Iterable[str], *, show: bool) -> None:
    missing = [task for task in tasks if not store.path("text", task).exists()]
    with progress("caching instructions", len(missing), show=show and bool(missing)) as advance:
        for done, task in enumerate(missing, 1):
            if not (path := store.path("text", task)).exists():  # Another rank may have come first.
                rows = encoders.embed([task])[0]
                used = 1 + max(rows.any(1).nonzero().flatten().tolist(), default=0)
                store.write(path, {"rows": rows[:used]})
            advance(done, "")
