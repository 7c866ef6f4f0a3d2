"""The frozen encoders around a video model, as interfaces that fit Wan's VAE, umT5 and CLIP too."""

from collections.abc import Sequence
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor


class VideoCodec(Protocol):
    """A causal codec: latent frame 0 holds video frame 0, and each later one the next `stride[0]` frames."""

    @property
    def channels(self) -> int: ...

    @property
    def stride(self) -> tuple[int, int, int]:
        """(frames, height, width) of video for each latent pixel."""

    def encode(self, video: Tensor) -> Tensor:
        """[B, 3, 1 + k * stride[0], H, W] in [-1, 1] to [B, C, 1 + k, h, w], of about unit variance."""

    def decode(self, latents: Tensor) -> Tensor:
        """The inverse of `encode`, clamped to [-1, 1]."""


class TextEncoder(Protocol):
    @property
    def width(self) -> int: ...

    def encode(self, prompts: Sequence[str]) -> Tensor:
        """[B, tokens, width], with the same number of tokens for every prompt; rows past its end are zero."""


class ImageEncoder(Protocol):
    @property
    def width(self) -> int: ...

    def encode(self, images: Tensor) -> Tensor:
        """[B, H, W, 3] uint8 RGB to [B, tokens, width]."""


def require_fit(video: Tensor, stride: tuple[int, int, int]) -> None:
    """Refuse video that a `VideoCodec` of this stride cannot encode."""
    frames, height, width = video.shape[2:]
    if (frames - 1) % stride[0] or height % stride[1] or width % stride[2]:
        raise ValueError(
            f"{frames} frames of {height}x{width} do not fit the stride {stride}; use "
            f"1 + {stride[0]}k frames, and sides that are multiples of the stride"
        )


def resized(planes: Tensor, size: tuple[int, int]) -> Tensor:
    """[C, H, W] that were learned at one size of picture, stretched to another."""
    return planes if planes.shape[1:] == size else F.interpolate(planes[None], size, mode="bilinear")[0]
