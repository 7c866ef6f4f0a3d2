"""Timesteps and token positions as angles. They stay in float32 whatever the weights are."""

import torch
from torch import Tensor

_BASE = 10000.0


def _angles(positions: Tensor, pairs: int) -> Tensor:
    exponents = torch.arange(pairs, dtype=positions.dtype, device=positions.device) / pairs
    return positions[..., None] * torch.pow(_BASE, -exponents)


def sinusoid(timesteps: Tensor, width: int) -> Tensor:
    """[...] to [..., width], cosines first."""
    angles = _angles(timesteps.double(), width // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=-1).float()


def rotary_table(grid: tuple[int, int, int], head_dim: int, device: torch.device, start: int = 0) -> Tensor:
    """[T, S, 1, head_dim / 2, 2]: cosine and sine for the channel pairs of a (frame, row, column) grid.

    `start` is the number of its first frame.
    """
    spatial = head_dim // 6
    frames, rows, columns = (torch.arange(n, dtype=torch.float64, device=device) for n in grid)
    axes = torch.meshgrid(start + frames, rows, columns, indexing="ij")
    pairs = (head_dim // 2 - 2 * spatial, spatial, spatial)
    angles = torch.cat([_angles(axis.flatten(1), n) for axis, n in zip(axes, pairs, strict=True)], dim=-1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)[:, :, None].float()


def rotary_row(length: int, head_dim: int, device: torch.device) -> Tensor | None:
    """[1, length, 1, head_dim / 2, 2]: the same for tokens that stand in a row. A lone one is not turned."""
    if length == 1:
        return None
    angles = _angles(torch.arange(length, dtype=torch.float64, device=device), head_dim // 2)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)[None, :, None].float()


def rotate(x: Tensor, table: Tensor | None) -> Tensor:
    """Turn adjacent channel pairs of [B, T, S, heads, head_dim]."""
    if table is None:
        return x
    pairs = torch.unflatten(x.float(), -1, (-1, 2))
    if torch.compiler.is_compiling():  # The compiler fuses real arithmetic only.
        (a, b), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    return turned.flatten(-2).to(x.dtype)
