"""Latents and text embeddings on disk, each in a file named by a digest of all that it depends on.

Nothing is ever looked up by a clip's number or path. So what has changed is not found and is computed again,
and a copy of a dataset finds all that the original has.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from kinoloom.data_io import Clip, Clips, DatasetError, Window
from kinoloom.data_io.sampling import WindowBatch, draw_wording
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_write
from kinoloom.runtime.terminal import progress, say

from ...data.run_data import RunData
from ...data.windows import only_sample
from ...errors import EXPECTED, TrainError, as_train_error
from ..base import Batch
from .config import WanI2VConfig
from .drawn import all_drawn, drawn_at
from .encoders import Encoded, Encoders, clips_at_once

_VERSION = 2
"""Raise it with any change to how the entries are computed or stored."""


def folder_of(config: WanI2VConfig) -> Path:
    return (config.cache.latents_dir or config.cache.dir / "latents") / f"v{_VERSION}"


class Store:
    """Reads and writes the cache's files. It holds no encoder, and so can go to loader processes."""

    def __init__(self, config: WanI2VConfig, encoders: Encoders) -> None:
        self.folder, self._digests = folder_of(config), config.cache.dir / "digests" / "clips"
        self._keys = {"clips": encoders.clip_key, "text": encoders.text_key}

    def path(self, kind: str, key: str) -> Path:
        digest = _sha256(repr((self._keys[kind], key)))
        return self.folder / kind / digest[:2] / f"{digest[2:40]}.safetensors"

    def path_of_pixels(self, frames: NDArray[np.uint8]) -> Path:
        return self.path("clips", f"{frames.shape}{hashlib.sha256(frames.tobytes()).hexdigest()}")

    def path_of_clip(self, clips: Clips, number: int, fingerprint: str | None) -> Path:
        """The clip's digest is noted under its `fingerprint`, so this machine reads its content only once."""
        if fingerprint is None:
            return self.path("clips", _sha256(clips.digest(number)))
        name = _sha256(fingerprint)
        note = self._digests / name[:2] / name[2:40]
        with suppress(OSError):
            if len(known := note.read_text(errors="replace")) == 64:
                return self.path("clips", known)
        digest = _sha256(clips.digest(number))
        with suppress(OSError), atomic_write(note) as partial:
            partial.write_text(digest)
        return self.path("clips", digest)

    def read(self, path: Path) -> Encoded:
        try:
            return safetensors.torch.load(path.read_bytes())
        except FileNotFoundError:
            raise TrainError(
                f"{path} is missing: the data or the cache has changed since the start, or the machines' "
                "copies of the data differ; make them alike, and run the command again"
            ) from None
        except SafetensorError:
            path.unlink(missing_ok=True)
            raise TrainError(
                f"{path} was damaged and is deleted; run the command again to replace it"
            ) from None

    def write(self, path: Path, tensors: Encoded) -> None:
        content = safetensors.torch.save({name: each.contiguous().cpu() for name, each in tensors.items()})
        with atomic_write(path) as partial:
            partial.write_bytes(content)

    def with_encoded_frames(self, window: Batch) -> Batch:
        """A window's sample, with the cache's entry in place of the frames of its one picture."""
        rest = {name: each for name, each in window.items() if name != "frames"}
        return rest | self.read(self.path_of_pixels(window["frames"][0]))

    def embeddings(self, prompts: Sequence[str], length: int) -> tuple[Tensor, int]:
        """[B, length, width], and the most rows that a prompt has before its padding."""
        rows = {prompt: self.read(self.path("text", prompt))["rows"] for prompt in set(prompts)}
        padded = [F.pad(rows[prompt], (0, 0, 0, length - len(rows[prompt]))) for prompt in prompts]
        return torch.stack(padded), max(map(len, rows.values()))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


@dataclass(frozen=True)
class _Entry:
    path: Path
    task: str
    frames: NDArray[np.uint8] | None = None
    """None where the clip was not decoded."""
    skipped: str = ""
    wordings: Sequence[str] = ()
    """The tasks that the stream may draw in place of `task`."""


def _entry_of_pixels(store: Store, sample: Clip | Window, *, decode: bool) -> _Entry:
    frames = sample.frames["tiled"] if isinstance(sample, Window) else sample.frames
    return _Entry(store.path_of_pixels(frames), sample.task, frames if decode else None, sample.skipped)


def _entry(store: Store, data: RunData[Any], index: int, *, decode: bool = True) -> _Entry:
    """With `decode`, a clip that the cache lacks comes with its frames. A window is known by its pixels.

    `index` is as `drawn_at` gives it.
    """
    in_pass, index = divmod(index, len(data.training))
    clips, number = data.training.locate(index)
    if not isinstance(clips, Clips):
        return _entry_of_pixels(store, clips[number], decode=decode)
    clips, path = clips.in_pass(in_pass), None
    with suppress(DatasetError):  # Reading the clip reports the fault, or replaces the clip.
        fingerprint, task = clips.describe(number)
        path = store.path_of_clip(clips, number, fingerprint)
        if not decode or path.exists():
            return _Entry(path, task, wordings=clips.wordings(clips.episode_of(number), task))
    clip = clips[number]
    path = path if path and not clip.skipped else store.path_of_pixels(clip.frames)
    wordings = clips.wordings(clip.episode, clip.task)
    return _Entry(path, clip.task, clip.frames if decode else None, clip.skipped, wordings)


class CachedStream(Dataset[Batch]):
    """The training clips in the order of a `ClipStream`, encoded. A sample has `task` and `skipped` too."""

    def __init__(self, store: Store, data: RunData[Clip], seed: int) -> None:
        self._store, self._data, self._seed = store, data, seed

    def __len__(self) -> int:
        return len(self._data.training)

    def __getitem__(self, position: int) -> Batch:
        training = self._data.training
        entry = _entry(self._store, self._data, drawn_at(training, position, self._seed))
        (part,) = training.parts([position], self._seed)
        task = draw_wording(entry.wordings, part.positions[0], part.seed)
        return self._store.read(entry.path) | {"task": task, "skipped": entry.skipped}


@dataclass(frozen=True)
class CachedWindows(Dataset[Batch]):
    """The training windows in the order of a `WindowStream`, as `transform` gives them, but encoded."""

    store: Store
    data: RunData[Window]
    seed: int
    transform: Callable[[WindowBatch], Batch]

    def __len__(self) -> int:
        return len(self.data.training)

    def __getitem__(self, position: int) -> Batch:
        window = self.data.training[self.data.training.index_at(position, self.seed)]
        sample = only_sample(self.transform(WindowBatch.of([window])))
        return self.store.with_encoded_frames(sample) | {"skipped": window.skipped}


@dataclass(frozen=True)
class _Needed(Dataset[_Entry | TrainError]):
    """Training clips by their index. Below 0 come the held-out clips, and then the prompts."""

    store: Store
    data: RunData[Any]
    prompts: Sequence[Batch]
    indices: Sequence[int]
    decode: bool

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> _Entry | TrainError:
        index, held_out = self.indices[position], self.data.held_out_count
        try:
            if index >= 0:
                return _entry(self.store, self.data, index, decode=self.decode)
            if (number := -1 - index) < held_out:
                return _entry_of_pixels(self.store, self.data.held_out(number), decode=self.decode)
            sample = self.prompts[number - held_out]
            path = self.store.path_of_pixels(sample["frames"])
            return _Entry(path, sample["task"], sample["frames"] if self.decode else None)
        except EXPECTED as error:
            return as_train_error(error)  # Raised in a worker, it would arrive wrapped in a traceback.


def fill(
    config: WanI2VConfig,
    store: Store,
    encoders: Encoders,
    data: RunData[Any],
    prompts: Sequence[Batch],
    part: slice,
    positions: range,
) -> None:
    """Compute what is missing of this rank's part of the held-out clips, the prompts and the clips that the
    run will draw at `positions`. One kind of encoder is loaded at a time."""
    first, drawn = not part.start, all_drawn(data.training, positions, config.run.seed)
    mine = [*range(-data.held_out_count - len(prompts), 0), *drawn][part]
    tasks = {"", config.sampling.negative_text or ""} if first else set()

    def entries(label: str, indices: Sequence[int], *, decode: bool) -> Iterator[_Entry]:
        needed = _Needed(store, data, prompts, indices, decode)
        loader = DataLoader(needed, batch_size=None, num_workers=config.data.workers if indices else 0)
        with progress(label, len(indices), show=first and bool(indices)) as advance:
            for done, entry in enumerate(loader, 1):
                if isinstance(entry, TrainError):
                    raise entry
                tasks.update([entry.task, *entry.wordings])
                yield entry
                advance(done, "")

    found = zip(mine, entries("looking for cached clips", mine, decode=False), strict=True)
    missing = list({entry.path: index for index, entry in found if not entry.path.exists()}.values())
    _require_room(store.folder, len(missing) * (part.step or 1), encoders.bytes_per_clip, show=first)
    decoded = (
        (entry.path, entry.frames)
        for entry in entries("caching clips", missing, decode=True)
        if entry.frames is not None and not entry.path.exists()  # Another rank may have come first.
    )
    for _, alike in groupby(decoded, lambda pair: pair[1].shape):
        while some := dict(islice(alike, clips_at_once(config, encoders.device))):
            encoded = encoders.clips(torch.from_numpy(np.stack(list(some.values()))).to(encoders.device))
            for number, path in enumerate(some):
                store.write(path, {name: each[number] for name, each in encoded.items()})
    encoders.release()
    _fill_text(store, encoders, tasks, show=first)
    encoders.release()


def _require_room(folder: Path, clips: int, size: int, *, show: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    needed, free = clips * size, shutil.disk_usage(folder).free
    summary = f"about {clips:,} new clips take {needed / 1e9:,.2f} GB in {folder}"
    if needed > free:
        raise UsageError(
            f"{summary}, which has {free / 1e9:,.2f} GB free; set another cache.latents_dir, "
            "raise data.start_every, or set cache.latents = false"
        )
    if clips and show:
        say(summary)


def _fill_text(store: Store, encoders: Encoders, tasks: Iterable[str], *, show: bool) -> None:
    missing = [task for task in tasks if not store.path("text", task).exists()]
    with progress("caching instructions", len(missing), show=show and bool(missing)) as advance:
        for done, task in enumerate(missing, 1):
            if not (path := store.path("text", task)).exists():  # Another rank may have come first.
                rows = encoders.embed([task])[0]
                used = 1 + max(rows.any(1).nonzero().flatten().tolist(), default=0)
                store.write(path, {"rows": rows[:used]})
            advance(done, "")
