"""The bytes that training on one clip holds besides weights, counted from what `Block` computes."""

from dataclasses import dataclass

import torch

from .config import WanConfig


@dataclass(frozen=True)
class BlockMemory:
    input: int
    """All that a recomputed block keeps."""
    kept: int
    """What a block keeps for the backward pass, its input included."""
    working: int
    """The most gradients of activations that its backward pass holds at once."""


def block_memory(
    config: WanConfig, tokens: int, context_tokens: int, dtype: torch.dtype, *, frozen: bool = False
) -> BlockMemory:
    """`context_tokens` are those of text and image. A `frozen` block trains only adapters."""
    size, dim, hidden = dtype.itemsize, config.dim, config.ffn_dim
    # Each of the three layer norms keeps the stream, and the two modulated ones their output too.
    in_float32 = 3 if frozen else 5
    # Self-attention keeps 7 tensors, cross-attention 4 or 6, the feed-forward layer 1, and the gates 2.
    in_dtype = 7 + (6 if config.image_dim else 4) + 1 + (0 if frozen else 2)
    kept = tokens * (4 * in_float32 * dim + size * (in_dtype * dim + 2 * hidden))
    return BlockMemory(
        input=4 * tokens * dim,
        kept=kept + 3 * size * context_tokens * dim,
        working=tokens * (size * hidden + 2 * 4 * dim),
    )
