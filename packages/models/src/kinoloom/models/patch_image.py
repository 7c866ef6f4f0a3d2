from dataclasses import dataclass

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

_GRID = 4


@dataclass(frozen=True)
class PatchImageEncoder:
    """An `ImageEncoder` with no weights, in place of CLIP: a token is a 16th of the picture."""

    width: int = 1280

    def encode(self, images: Tensor) -> Tensor:
        side = max(int((self.width / 3) ** 0.5), 1)
        small = F.adaptive_avg_pool2d(images.movedim(-1, 1) / 127.5 - 1, _GRID * side)
        patches: Tensor = rearrange(small, "b c (h p) (w q) -> b (h w) (p q c)", h=_GRID, w=_GRID)
        return F.pad(patches, (0, self.width - patches.shape[-1]))
