"""Which of its fixed samples a run draws, and so which the latent cache must hold."""

from collections.abc import Sequence
from typing import Any

from kinoloom.data_io import Clips, Mixture


def _passes(training: Mixture[Any], index: int) -> int:
    clips, number = training.locate(index)
    return clips.passes(number) if isinstance(clips, Clips) else 1


def drawn_at(training: Mixture[Any], position: int, seed: int) -> int:
    """The sample's index. A clip that has another start in pass k is k lengths of `training` further on."""
    index, (part,) = training.index_at(position, seed), training.parts([position], seed)
    return index + part.positions[0] // len(part.samples) % _passes(training, index) * len(training)


def all_drawn(training: Mixture[Any], positions: range, seed: int) -> Sequence[int]:
    """What `drawn_at` gives for the positions, or all that it can give, if that is less work."""
    count = len(training)
    starts = sum(getattr(each, "starts", len(each)) for each in training.members.values())
    if len(positions) < starts:
        return sorted({drawn_at(training, position, seed) for position in positions})
    if starts == count:
        return range(count)
    return [index + k * count for index in range(count) for k in range(_passes(training, index))]
