"""Reads a shard of episodes as blocks of finite rows, lane by lane.

A block is (D, N): numpy reduces and compares several times faster where each dimension is contiguous.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset
from ..errors import DatasetError
from ..parallel import split
from .plan import ActionChunks, Lane, RowSpec

ValueBlock = NDArray[Any]
FrameMask = NDArray[np.bool_] | None
"""Which frames to keep; None keeps all."""

# Larger blocks fall out of the processor's cache, and smaller ones cost more calls.
_BLOCK_VALUES = 1 << 19


def read_blocks(
    dataset: Dataset, spec: RowSpec, shard: Sequence[int], skipped: Counter[str]
) -> Iterator[tuple[Lane, ValueBlock]]:
    """Yield float32 or float64 blocks, and add the frames that are left out to `skipped`."""
    episodes = dataset.read_columns(shard, list(spec.shapes))
    frames = max(1, _BLOCK_VALUES // sum(map(spec.width, spec.shapes)))
    for group in split(np.array(shard), dataset.lengths[list(shard)], frames):
        read = [next(episodes)[1] for _ in group]
        blocks = {
            name: _join(dataset, spec, name, group, [each[name] for each in read]) for name in spec.shapes
        }
        del read
        for name in spec.columns:
            finite = _finite_frames(dataset, spec, name, group, blocks[name])
            if spec.chunks is None or name not in spec.chunked:
                skipped[name] += _count_skipped(finite)
                yield (name, None), blocks[name] if finite is None else blocks[name].compress(finite, axis=1)
                continue
            origins, usable = _origins(dataset, spec, spec.chunks, name, group, blocks)
            skipped[name] += _count_skipped(_both(finite, usable))
            for step, (starts, ends) in enumerate(_steps(spec.chunks, dataset.lengths[group])):
                keep = _both(
                    None if finite is None else finite[ends], None if usable is None else usable[starts]
                )
                if keep is not None:
                    starts, ends = starts[keep], ends[keep]
                block = blocks[name].take(ends, axis=1)
                if origins is not None:
                    block = np.subtract(block, origins.take(starts, axis=1), dtype=np.float64)
                yield (name, step if spec.chunks.per_step else None), block


def _both(first: FrameMask, second: FrameMask) -> FrameMask:
    if first is None:
        return second
    return first if second is None else first & second


def _count_skipped(kept: FrameMask) -> int:
    return 0 if kept is None else int(np.count_nonzero(~kept))


def _join(
    dataset: Dataset, spec: RowSpec, name: str, group: list[int], parts: list[NDArray[Any]]
) -> ValueBlock:
    lengths, shape, width = dataset.lengths[group].tolist(), spec.shapes[name], spec.width(name)
    for index, length, part in zip(group, lengths, parts, strict=True):
        if len(part) != length or (part.shape[1:] or (1,)) != shape:
            raise DatasetError(
                f"{dataset.path}: column {name!r} of episode {index} has shape {part.shape}, where "
                f"{(length, *shape)} was expected; repair that episode or leave it out"
            )
    narrow = all(np.can_cast(dtype, np.float32) for dtype in {part.dtype for part in parts})
    block = np.empty((width, sum(lengths)), np.float32 if narrow else np.float64)
    return np.concatenate([part.reshape(len(part), width).T for part in parts], axis=1, out=block)


def _finite_frames(
    dataset: Dataset, spec: RowSpec, name: str, group: list[int], block: ValueBlock
) -> FrameMask:
    finite = np.isfinite(block)
    if finite.all():
        return None
    frames = np.asarray(finite.all(axis=0))
    if spec.skip_nonfinite:
        return frames
    row = int(frames.argmin())
    dimension = int(finite[:, row].argmin())
    starts = np.cumsum([0, *dataset.lengths[group]])
    position = int(starts.searchsorted(row, "right")) - 1
    raise DatasetError(
        f"{dataset.path}: column {name!r} is {'NaN' if np.isnan(block[dimension, row]) else 'infinite'} in "
        f"episode {group[position]}, frame {row - starts[position]}, dimension {dimension}; repair or leave "
        "out that episode, or skip such frames with `episodes stats --skip-nonfinite`"
    )


def _origins(
    dataset: Dataset,
    spec: RowSpec,
    chunks: ActionChunks,
    name: str,
    group: list[int],
    blocks: dict[str, ValueBlock],
) -> tuple[ValueBlock | None, FrameMask]:
    """What to subtract from a column of actions in the chunk from each frame, and where that is finite."""
    earlier = dataset.action_columns[: dataset.action_columns.index(name)]
    offset = sum(map(spec.width, earlier)) if chunks.relative else 0
    relative = [index for index in chunks.relative if 0 <= index - offset < spec.width(name)]
    if not relative:
        return None, None
    states, usable, first = [], None, 0
    for column in dataset.state_columns:
        used = np.isin(first + np.arange(spec.width(column)), relative)
        states.append(np.where(used[:, None], blocks[column], 0))
        usable = _both(usable, _finite_frames(dataset, spec, column, group, states[-1]))
        first += len(used)
    state = np.concatenate(states)[offset : offset + spec.width(name)]
    return np.pad(state, [(0, spec.width(name) - len(state)), (0, 0)]), usable


def _steps(
    chunks: ActionChunks, lengths: NDArray[np.int64]
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """For each step, the frames at which its chunks start, and the frames that it falls on."""
    frames = np.arange(lengths.sum())
    last = np.repeat(np.cumsum(lengths) - 1, lengths)
    if chunks.episode_end == "pad":
        for step in range(chunks.steps):
            yield frames, np.minimum(frames + step, last)
        return
    for step in range(min(chunks.steps, lengths.max())):
        starts = np.flatnonzero(last - frames >= (step if chunks.episode_end == "cut" else chunks.steps - 1))
        yield starts, starts + step
