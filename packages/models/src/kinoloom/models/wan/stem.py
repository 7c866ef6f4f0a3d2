"""Convolutions before the patches of a new transformer (Xiao et al., 2021).

A pretrained VAE hands Wan features of each latent pixel's surroundings. A linear codec has none, and a small
transformer takes long to learn them.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..convolution import ConvBlock


class Stem(nn.Module):
    """A 3 x 3 convolution for each of `widths`, within each frame of [B, channels, T, H, W]."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(ConvBlock(*pair, bias=True) for pair in pairwise([channels, *widths])))

    def forward(self, latents: Tensor) -> Tensor:
        x = latents.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        return torch.unflatten(self.layers(x), 0, (len(latents), -1)).transpose(1, 2)
