"""Clips as the model can know them: encoded and decoded again."""

import math

import torch

from kinoloom.models import VideoCodec

from .encoders import to_frames, to_video
from .scoring import Frames

_VAE_PIXELS_ON_A_CPU = 1 << 20
"""Wan's VAE takes some ten million operations for each."""


class CodecRoundTrip:
    """If the codec `is_slow`, it takes a clip's first frames alone, for as long as an allowance lasts.

    Codecs are causal, so those frames come out as they would in the whole clip.
    """

    def __init__(self, codec: VideoCodec, device: torch.device, *, is_slow: bool) -> None:
        self._codec, self._device = codec, device
        self._pixels = _VAE_PIXELS_ON_A_CPU if is_slow else math.inf

    @torch.no_grad()
    def __call__(self, frames: Frames) -> Frames:
        pixels = frames.shape[1] * frames.shape[2]
        if (count := int(min(len(frames), self._pixels / pixels))) < 1:
            return frames[:0]
        count -= (count - 1) % self._codec.stride[0]
        self._pixels -= count * pixels
        video = to_video(torch.tensor(frames[None, :count], device=self._device))
        decoded: Frames = to_frames(self._codec.decode(self._codec.encode(video)))[0]
        return decoded
