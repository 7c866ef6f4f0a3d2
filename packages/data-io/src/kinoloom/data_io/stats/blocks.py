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
from ..media.timeline import stretches_of
from ..parallel import split
from .plan import ActionChunks, Lane, RowSpec

ValueBlock = NDArray[Any]
FrameMask = NDArray[np.bool_] | None
"""Which frames to keep; None keeps all."""

# Larger blocks fall out of the processor's cache, and smaller ones cost more calls.
_BLOCK_VALUES = 1 << 19
_EXACT_INTEGER, _LEAST_SPACINGS = 2**53, 1000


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
        plain = blocks
        if spec.layout and spec.layout.state_rotations:
            state = spec.layout.continuous_state(_side_by_side(blocks, dataset.state_columns).T).T
            plain = blocks | _by_column(spec, state, dataset.state_columns)
        for name in spec.columns:
            if name not in spec.chunked:
                finite = _finite_frames(dataset, spec, name, group, blocks[name])
                skipped[name] += _count_skipped(finite)
                yield (name, None), plain[name] if finite is None else plain[name].compress(finite, axis=1)
        if spec.chunks:
            yield from _chunks(dataset, spec, spec.chunks, group, blocks, skipped)


def _chunks(
    dataset: Dataset,
    spec: RowSpec,
    chunks: ActionChunks,
    group: list[int],
    blocks: dict[str, ValueBlock],
    skipped: Counter[str],
) -> Iterator[tuple[Lane, ValueBlock]]:
    """The actions at each step of the chunks from every frame. A gap in time ends one as an episode does."""
    layout, masks = spec.layout, {}
    for name in spec.chunked:
        finite = _finite_frames(dataset, spec, name, group, blocks[name])
        masks[name] = finite, _finite_origins(dataset, spec, name, group, blocks)
        skipped[name] += _count_skipped(_both(*masks[name]))
    columns = dataset.action_columns if layout else spec.chunked
    actions = _side_by_side(blocks, columns)
    origins = np.zeros((len(actions), 1))
    if layout and layout.relative:
        origins = layout.origin(_side_by_side(blocks, dataset.state_columns).T).T.astype(np.float64, "C")
    lengths = np.array([stop - start for index in group for start, stop in stretches_of(dataset[index])])
    for step, (starts, ends) in enumerate(_steps(chunks, lengths)):
        block = actions.take(ends, axis=1)
        if layout:
            with np.errstate(invalid="ignore"):  # Such frames are left out below.
                block = layout.targets(block.T, origins.take(starts, axis=1, mode="clip").T).T
        parts = _by_column(spec, block, columns)
        for name, (finite, usable) in masks.items():
            keep = _both(None if finite is None else finite[ends], None if usable is None else usable[starts])
            part = parts[name] if keep is None else parts[name].compress(keep, axis=1)
            yield (name, step if chunks.per_step else None), part


def _side_by_side(blocks: dict[str, ValueBlock], names: Sequence[str]) -> ValueBlock:
    return blocks[names[0]] if len(names) == 1 else np.concatenate([blocks[name] for name in names])


def _by_column(spec: RowSpec, block: ValueBlock, names: Sequence[str]) -> dict[str, ValueBlock]:
    return dict(
        zip(
            names,
            np.split(block, np.cumsum([spec.width(name) for name in names[:-1]], dtype=int)),
            strict=True,
        )
    )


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
    np.concatenate([part.reshape(len(part), width).T for part in parts], axis=1, out=block)
    if not narrow and parts[0].dtype.kind in "iu" and np.abs(block).max() > _EXACT_INTEGER:
        _require_resolved(dataset, name, np.concatenate(parts).reshape(-1, width))
    return block


def _require_resolved(dataset: Dataset, name: str, rows: NDArray[Any]) -> None:
    """Refuse large whole numbers that lie so close together that rounding them would show in their spread."""
    for dimension, ends in enumerate(zip(rows.min(axis=0).tolist(), rows.max(axis=0).tolist(), strict=True)):
        largest = max(map(abs, ends))
        if largest > _EXACT_INTEGER and 0 < ends[1] - ends[0] < _LEAST_SPACINGS * np.spacing(float(largest)):
            raise DatasetError(
                f"{dataset.path}: column {name!r} has whole numbers beyond 2**53 in dimension {dimension}, "
                "too close together for float64; store them from an origin, or choose other columns"
            )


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


def _finite_origins(
    dataset: Dataset, spec: RowSpec, name: str, group: list[int], blocks: dict[str, ValueBlock]
) -> FrameMask:
    """The frames whose state is finite wherever a column of actions counts from it."""
    if spec.layout is None:
        return None
    offset = sum(map(spec.width, dataset.action_columns[: dataset.action_columns.index(name)]))
    own = [each for each in spec.layout.relative if 0 <= each - offset < spec.width(name)]
    partners, usable, first = np.array([spec.layout.partners[each] for each in own]), None, 0
    for column in dataset.state_columns if own else ():
        used = np.isin(first + np.arange(spec.width(column)), partners)
        state = np.where(used[:, None], blocks[column], 0)
        usable = _both(usable, _finite_frames(dataset, spec, column, group, state))
        first += len(used)
    return usable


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
