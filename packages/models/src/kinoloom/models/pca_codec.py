"""A video codec that needs no download: principal components of patches, fitted in seconds."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .encoders import require_fit, resized

_TO_PATCHES = "b c (t f) (h p) (w q) -> b t h w (f p q c)"
_FROM_PATCHES = "b t h w (f p q c) -> b c (t f) (h p) (w q)"

_SMOOTHING = 5
"""The side of the square of pixels over which `Persistence` is fitted."""
_NOISE = 2e-3
"""A pixel whose variance is below this, a camera's noise, has shown nothing, and keeps what is put there."""


class _Components(nn.Module):
    mean: Tensor
    basis: Tensor
    scale: Tensor

    def __init__(self, patch: tuple[int, int, int], channels: int) -> None:
        super().__init__()
        self.axes = dict(zip("cfpq", (3, *patch), strict=True))
        size = 3 * patch[0] * patch[1] * patch[2]
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("basis", torch.zeros(size, channels))
        self.register_buffer("scale", torch.ones(channels))

    def patches(self, video: Tensor) -> Tensor:
        return rearrange(video, _TO_PATCHES, **self.axes)

    def fit(self, moments: "_Moments") -> None:
        mean = moments.total / moments.count
        variances, vectors = torch.linalg.eigh(moments.products / moments.count - torch.outer(mean, mean))
        variances, vectors = (x.flip(-1)[..., : len(self.scale)] for x in (variances, vectors))
        # An eigenvector's sign is arbitrary; fixing it gives the same latents on every machine.
        vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
        self.mean.copy_(mean)
        self.basis.copy_(vectors)
        # One scale for all channels, so that an error in the latents weighs as it does in the picture.
        self.scale.fill_(variances.mean().clamp(min=1e-4).sqrt())

    def encode(self, patches: Tensor, reference: Tensor | None = None) -> Tensor:
        """`reference` is one frame's patches, to take from every frame.

        It and the mean are projected by themselves, which spares two passes over the whole video.
        """
        basis = self.basis / self.scale
        latents = patches @ basis - self.mean @ basis
        if reference is not None:
            latents = latents - reference @ basis.view(self.axes["f"], -1, len(self.scale)).sum(0)
        return latents.movedim(-1, 1)

    def decode(self, latents: Tensor) -> Tensor:
        patches = latents.movedim(1, -1) @ (self.basis * self.scale).T + self.mean
        return rearrange(patches, _FROM_PATCHES, **self.axes)


class _Moments:
    def __init__(self, size: int) -> None:
        self.count = 0
        self.total = torch.zeros(size, dtype=torch.float64)
        self.products = torch.zeros(size, size, dtype=torch.float64)

    def add(self, patches: Tensor) -> None:
        rows = patches.flatten(0, -2)
        self.count += len(rows)
        self.total += rows.sum(0).cpu()
        self.products += (rows.T @ rows).cpu()


class Persistence(nn.Module):
    """Expects each pixel of the later frames to be `offset + kept * first`, by least squares.

    Where things lie still, all of the first frame is kept. Where a robot always starts and then leaves, none
    is, so a model need not paint it out, and leaves no ghost of it.
    """

    kept: Tensor
    offset: Tensor

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.register_buffer("kept", torch.ones(1, *size))
        self.register_buffer("offset", torch.zeros(3, *size))

    def fit(self, videos: Iterable[Tensor]) -> None:
        """Fit it to batches of video such as a codec takes."""
        count, sums = 0, torch.zeros(4, *self.offset.shape, dtype=torch.float64)
        for video in videos:
            first, later = video[:, :, 0].double(), video[:, :, 1:].mean(2).double()
            sums += torch.stack([first, later, first * first, first * later]).sum(1).cpu()
            count += len(video)
        first, later, squares, products = sums / count
        spreads = torch.stack([squares - first * first, products - first * later]).mean(1, keepdim=True)
        smooth = F.avg_pool2d(spreads, _SMOOTHING, 1, _SMOOTHING // 2, count_include_pad=False)
        variance, covariance = smooth + _NOISE
        self.kept.copy_((covariance / variance).clamp(0, 1))
        self.offset.copy_(later - self.kept * first)

    def forward(self, first: Tensor) -> Tensor:
        """What is expected of the later frames, from the first. Both are [B, 3, 1, H, W]."""
        size = first.shape[3], first.shape[4]
        return torch.addcmul(resized(self.offset, size)[:, None], resized(self.kept, size), first)


class PCACodec(nn.Module):
    """A `VideoCodec` with one basis for the first frame and one for how later frames differ from it.

    Coding the difference spends every later channel on motion, and keeps the background still. With a fitted
    `persistence`, the difference is from what that expects of the first frame.
    """

    def __init__(
        self,
        channels: int = 16,
        stride: tuple[int, int, int] = (4, 8, 8),
        persistence: Persistence | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= channels <= (limit := 3 * stride[1] * stride[2]):
            raise ValueError(
                f"patches of {stride[1]}x{stride[2]} allow 1 to {limit} channels, not {channels}"
            )
        self.channels, self.stride = channels, stride
        self.first = _Components((1, *stride[1:]), channels)
        self.motion = _Components(stride, channels)
        self.persistence = persistence

    def fit(self, videos: Iterable[Tensor]) -> None:
        """Fit both bases to batches of video such as `encode` takes."""
        first, motion = _Moments(len(self.first.mean)), _Moments(len(self.motion.mean))
        for video in videos:
            require_fit(video, self.stride)
            first.add(self.first.patches(video[:, :, :1]))
            motion.add(self.motion.patches(video[:, :, 1:] - self._expected(video[:, :, :1])))
        if not motion.count:
            raise ValueError("fitting needs at least one video of more than one frame")
        self.first.fit(first)
        self.motion.fit(motion)

    def encode(self, video: Tensor) -> Tensor:
        require_fit(video, self.stride)
        with torch.autocast(video.device.type, enabled=False):
            start = video[:, :, :1].float()
            first = self.first.encode(self.first.patches(start))
            if video.shape[2] == 1:
                return first.contiguous()
            expected = self.first.patches(self._expected(start))
            later = self.motion.patches(video[:, :, 1:].float())
            return torch.cat([first, self.motion.encode(later, expected)], dim=2)

    def decode(self, latents: Tensor) -> Tensor:
        with torch.autocast(latents.device.type, enabled=False):
            first = self.first.decode(latents[:, :, :1].float())
            later = self._expected(first) + self.motion.decode(latents[:, :, 1:].float())
            return torch.cat([first, later], dim=2).clamp(-1, 1)

    def _expected(self, first: Tensor) -> Tensor:
        expected: Tensor = first if self.persistence is None else self.persistence(first)
        return expected
