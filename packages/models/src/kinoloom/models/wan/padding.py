"""Wan attends to all 512 rows of its text, though most are the same padding.

Attending to n equal rows is attending to one of them with log(n) added to its score.
"""

import math

import torch
from torch import Tensor

_CPU_ROWS, _GPU_ROWS = 32, 128
"""The kept rows are a multiple of this, which spares compiled blocks new shapes. On a GPU it must be 128:
before 9.26, cuDNN's attention with a bias can give NaN gradients for 64 keys more than such a multiple."""


def rows_before_padding(text: Tensor) -> int:
    """The most rows that any prompt of [B, tokens, width] has before those that equal its last."""
    different = (text != text[:, -1:]).any(2).any(0)
    return int((different * torch.arange(1, text.shape[1] + 1, device=text.device)).max())


def collapse(text: Tensor, used: int | None = None) -> tuple[Tensor, Tensor | None]:
    """Cut the padding of [B, tokens, width] short. Returns the rest, and what to add to its rows' scores.

    A caller that knows `rows_before_padding` gives it as `used`, which spares a wait for the device.
    """
    length, unit = text.shape[1], _CPU_ROWS if text.is_cpu else _GPU_ROWS
    # The flash kernel takes no bias, so someone who has switched the others off keeps all rows.
    biased = not text.is_cuda or torch.backends.cuda.mem_efficient_sdp_enabled()
    if length <= unit or not biased or text.requires_grad or text.is_meta or torch.compiler.is_compiling():
        return text, None
    kept = unit * math.ceil(((rows_before_padding(text) if used is None else used) + 2) / unit)
    if kept >= length:
        return text, None
    # Two rows share the count: one with a logarithm that bfloat16 holds exactly, and one with the remainder.
    count = length - kept + 2
    most = math.floor(32 * math.log(count - 1)) / 32
    bias = torch.zeros(kept, device=text.device)
    bias[-2].fill_(most)
    bias[-1].fill_(math.log(count - math.exp(most)))
    return text[:, :kept], bias.view(1, 1, 1, kept)
