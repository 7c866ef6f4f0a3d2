"""What is not computed twice: the keys and values of known frames, and all else that sampling steps share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

KeysValues = tuple[Tensor, Tensor]
"""[B, tokens, heads, head_dim] each, frame after frame. The keys are already rotated. Under context
parallelism, a rank has all tokens of its share of the heads."""


class KVCache(NamedTuple):
    """What each block's self-attention keeps of a video's first frames. It is never changed in place."""

    layers: tuple[KeysValues, ...]
    frames: int
    """How many latent frames have gone in, which is the rotary position of the next."""
    first: Tensor
    """The embedded patches of the first frame, for `WanConfig.first_frame_skip`."""

    @property
    def tokens(self) -> int:
        return self.layers[0][0].shape[1]

    def of_samples(self, samples: Tensor) -> "KVCache":
        """The cache of those samples of the batch."""
        layers = tuple((k.index_select(0, samples), v.index_select(0, samples)) for k, v in self.layers)
        return KVCache(layers, self.frames, self.first.index_select(0, samples))


class Memo:
    """What the layers keep from the first of several calls that differ only in the noisy tokens and timestep.

    The layers fill it as they run, since sharded weights are whole only then. It is no `dict`, which FSDP and
    DDP would copy.
    """

    def __init__(self) -> None:
        self.kept: dict[object, Any] = {}


def once(memo: Memo | None, layer: object, compute: Callable[[], T]) -> T:
    """What `compute` gives, or gave that layer before. A compiled block always computes it."""
    if memo is None or torch.compiler.is_compiling():
        return compute()
    if layer not in memo.kept:
        memo.kept[layer] = compute()
    result: T = memo.kept[layer]
    return result


def joined(past: KeysValues | None, new: KeysValues) -> KeysValues:
    return new if past is None else (torch.cat([past[0], new[0]], 1), torch.cat([past[1], new[1]], 1))
