"""The convolution that the small networks for pictures and latents are stacked from."""

from torch import Tensor, nn


class ConvBlock(nn.Module):
    """A 3 x 3 convolution, with a residual connection where it keeps the shape.

    Each picture is normalized by itself, so that a sample's loss is the same in any batch and on any rank.
    """

    def __init__(
        self, inputs: int, outputs: int, stride: int = 1, dilation: int = 1, *, bias: bool = False
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=bias)
        self.norm = nn.GroupNorm(1, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.conv(x)).relu_()
        return x + y if y.shape == x.shape else y
