from collections.abc import Sequence

import torch
from torch import Tensor


def random_shift(clips: Tensor, share: float, generators: Sequence[torch.Generator]) -> Tensor:
    """Move each of [B, N, H, W, C] by up to that share of its sides, and repeat its edges into the gap."""
    batch, count, height, width, channels = clips.shape
    rows, columns = round(share * height), round(share * width)
    padded = clips.new_empty(batch, count, height + 2 * rows, width + 2 * columns, channels)
    middle = padded[:, :, rows : rows + height]
    middle[:, :, :, columns : columns + width] = clips
    middle[:, :, :, :columns], middle[:, :, :, columns + width :] = clips[:, :, :, :1], clips[:, :, :, -1:]
    padded[:, :, :rows], padded[:, :, rows + height :] = middle[:, :, :1].clone(), middle[:, :, -1:].clone()
    tops, lefts, moved = 2 * rows + 1, 2 * columns + 1, []
    for clip, generator in zip(padded, generators, strict=True):
        top, left = torch.randint(tops * lefts, (2,), generator=generator).tolist()
        moved.append(clip.narrow(1, top % tops, height).narrow(2, left % lefts, width))
    return torch.stack(moved)
