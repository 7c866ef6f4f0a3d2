from collections.abc import Sequence

import torch
from torch import Tensor


def random_shift(clips: Tensor, share: float, generators: Sequence[torch.Generator]) -> Tensor:
    """Move each of [B, N, H, W, C] by up to that share of its sides, and repeat its edges into the gap."""
    moved = []
    for clip, generator in zip(clips, generators, strict=True):
        for axis in (1, 2):
            side = clip.shape[axis]
            most = round(share * side)
            offset = int(torch.randint(-most, most + 1, (), generator=generator))
            kept = clip.narrow(axis, max(offset, 0), side - abs(offset))
            edge = clip.narrow(axis, -1 if offset > 0 else 0, 1).expand_as(clip).narrow(axis, 0, abs(offset))
            clip = torch.cat([kept, edge] if offset > 0 else [edge, kept], axis)
        moved.append(clip)
    return torch.stack(moved)
