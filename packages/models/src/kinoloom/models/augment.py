from collections.abc import Sequence

import torch
from torch import Tensor


def random_shift(clips: Tensor, share: float, generators: Sequence[torch.Generator]) -> Tensor:
    """Move each of [B, N, H, W, C] by up to that share of its sides, and repeat its edges into the gap."""
    return shifted(clips, draw_shifts(clips.shape[2:4], share, generators))


def draw_shifts(size: Sequence[int], share: float, generators: Sequence[torch.Generator]) -> Tensor:
    """[B, 2] on the CPU: rows and columns, each up to that share of its side of `size`, either way."""
    most = torch.tensor([round(share * side) for side in size])
    choices = int((2 * most + 1).prod())
    draws = torch.stack([torch.randint(choices, (2,), generator=generator) for generator in generators])
    return draws % (2 * most + 1) - most


def shifted(clips: Tensor, shifts: Tensor) -> Tensor:
    """Each of [B, N, H, W, C], moved up and left by its `shifts`, with its edges repeated into the gap."""
    batch, count, height, width, channels = clips.shape
    rows, columns = shifts.abs().amax(0).tolist()
    padded = clips.new_empty(batch, count, height + 2 * rows, width + 2 * columns, channels)
    middle = padded[:, :, rows : rows + height]
    middle[:, :, :, columns : columns + width] = clips
    middle[:, :, :, :columns], middle[:, :, :, columns + width :] = clips[:, :, :, :1], clips[:, :, :, -1:]
    padded[:, :, :rows], padded[:, :, rows + height :] = middle[:, :, :1].clone(), middle[:, :, -1:].clone()
    places = zip(padded, shifts.tolist(), strict=True)
    return torch.stack(
        [clip.narrow(1, rows + y, height).narrow(2, columns + x, width) for clip, (y, x) in places]
    )
