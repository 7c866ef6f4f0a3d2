"""The keys and values of frames that are known, which later tokens attend to without computing them again."""

from typing import NamedTuple

import torch
from torch import Tensor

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


def joined(past: KeysValues | None, new: KeysValues) -> KeysValues:
    return new if past is None else (torch.cat([past[0], new[0]], 1), torch.cat([past[1], new[1]], 1))
