"""The side channels through which Wan's image-to-video models are given frames: a mask, then a latent."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..encoders import VideoCodec


def side_channels(codec: VideoCodec, video: Tensor, given: Sequence[int]) -> Tensor:
    """[B, stride[0] + channels, T, h, w] that show the `given` frames of `video`, and nothing of the others.

    The latent is that of the video with its other frames mid-grey. The mask has a channel for each of the
    video frames in a latent frame; the first video frame, which is a latent frame by itself, fills them all.
    """
    shown = torch.zeros(video.shape[2], device=video.device)
    for frame in given:
        shown[frame].fill_(1)
    latents = codec.encode(video * shown[:, None, None])
    batch, _, frames, height, width = latents.shape
    mask = torch.cat([shown[:1].expand(codec.stride[0] - 1), shown]).view(frames, -1).T
    return torch.cat([mask[:, :, None, None].expand(batch, -1, -1, height, width), latents], dim=1)
