"""From a picture to a feature map, and from that to the positions of keypoints."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..convolution import ConvBlock
from ..kernels import no_autocast

PATCH = 4
"""The side of the patches that `ConvEncoder` starts from. A picture's sides must be multiples of it."""

_STEM_WIDTH, _PIXEL_UNIT = 32, 32
_SHARPNESS = 2.0


class ConvEncoder(nn.Module):
    """From pictures, [B, H, W, 3] uint8, to a feature map, [B, width, H / stride, W / stride], with a block
    for each of the `dilations`. The `stride` is a multiple of `PATCH`."""

    def __init__(self, width: int, dilations: Sequence[int], stride: int = 8) -> None:
        super().__init__()
        self.width = width
        self.stem = nn.Linear(PATCH * PATCH * 3, _STEM_WIDTH)
        self.blocks = nn.Sequential(
            ConvBlock(_STEM_WIDTH, width, stride // PATCH, dilations[0]),
            *(ConvBlock(width, width, 1, dilation) for dilation in dilations[1:]),
        )

    def forward(self, pictures: Tensor) -> Tensor:
        count, height, width, _ = pictures.shape
        # A patch's row is moved as three words rather than as twelve bytes.
        rows = pictures.contiguous().view(count, height // PATCH, PATCH, width // PATCH, -1).view(torch.int32)
        patches = rows.transpose(2, 3).contiguous().view(torch.uint8).flatten(3)
        device = pictures.device.type
        halved = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        patches = patches.to(torch.get_autocast_dtype(device) if halved else self.stem.weight.dtype)
        # Without the mean, a plain background would outweigh all that stands on it.
        mean = patches[:, ::2, ::2].mean((1, 2), keepdim=True)
        patches.flatten(2).sub_(mean.repeat(1, 1, patches.shape[2], 1).flatten(2))  # Long rows are quicker.
        stem = F.linear(patches, self.stem.weight / _PIXEL_UNIT, self.stem.bias).relu()
        features: Tensor = self.blocks(stem.permute(0, 3, 1, 2))
        return features


class SpatialSoftmax(nn.Module):
    """The expected position of each of `count` keypoints in a feature map (Levine et al., 2016).

    What a keypoint looks for depends on a condition, so that an instruction can direct it to an object.
    """

    def __init__(self, width: int, count: int, condition_size: int) -> None:
        super().__init__()
        self.queries = nn.Linear(condition_size, count * width)
        nn.init.zeros_(self.queries.weight)
        nn.init.uniform_(self.queries.bias, -(width**-0.5), width**-0.5)
        self._count, self._condition_scale = count, condition_size**-0.5

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        """From [B * N, width, H, W] and [B, condition_size] to [B, N, count, 2], each between -1 and 1."""
        batch, (height, width) = len(condition), features.shape[2:]
        queries = self.queries(condition * self._condition_scale).view(batch, self._count, -1)
        cells = features.permute(0, 2, 3, 1).reshape(batch, -1, features.shape[1])
        # With the cells first, their gradient has its channels last, as the convolutions need for speed.
        heat = (
            (cells @ (_SHARPNESS * queries).mT).mT.contiguous().view(batch, self._count, -1, height * width)
        )
        centres = ((2 * torch.arange(side, device=heat.device) + 1) / side - 1 for side in (height, width))
        with no_autocast(heat):
            points: Tensor = heat.float().softmax(3) @ torch.cartesian_prod(*centres)
        return points.transpose(1, 2)
