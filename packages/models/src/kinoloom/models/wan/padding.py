"""Wan attends to all 512 rows of its text, though most are the same padding.

Attending to n equal rows is attending to one of them with log(n) added to its score.
"""

import math

import torch
from torch import Tensor

_ROWS = 32
"""Kept rows are a multiple of this, which suits attention kernels and spares compiled blocks new shapes."""


def collapse(text: Tensor) -> tuple[Tensor, Tensor | None]:
    """Cut the padding of [B, tokens, width] short. Returns the rest, and what to add to its rows' scores."""
    length = text.shape[1]
    # The flash kernel takes no bias, so someone who has switched the others off keeps all rows.
    biased = not text.is_cuda or torch.backends.cuda.mem_efficient_sdp_enabled()
    if length <= _ROWS or not biased or text.requires_grad or text.is_meta or torch.compiler.is_compiling():
        return text, None
    different = (text != text[:, -1:]).any(2).any(0)
    used = int((different * torch.arange(1, length + 1, device=text.device)).max())
    kept = _ROWS * math.ceil((used + 2) / _ROWS)
    if kept >= length:
        return text, None
    # Two rows share the count: one with a logarithm that bfloat16 holds exactly, and one with the remainder.
    count = length - kept + 2
    most = math.floor(32 * math.log(count - 1)) / 32
    bias = torch.tensor([0.0] * (kept - 2) + [most, math.log(count - math.exp(most))], device=text.device)
    return text[:, :kept], bias.view(1, 1, 1, kept)
