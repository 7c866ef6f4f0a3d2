from typing import Any

import torch
from torch import Tensor


def normed_and_inverse(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x`, and the inverse of its root mean square. Neither has a gradient."""
    squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()
    inverse = squares.div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * inverse).mul_(weight).to(x.dtype), inverse


class CpuRMSNorm(torch.autograd.Function):
    """PyTorch has no fused RMS norm for the CPU, and its composite one makes a dozen passes over the tokens.

    The gradient is that of a layer norm with a mean of zero, less the term for centring.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed, inverse = normed_and_inverse(x, weight, eps)
        ctx.save_for_backward(x, weight, inverse)
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse = ctx.saved_tensors
        x, gradient = x.float(), gradient.float().contiguous()
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(inverse), inverse, weight, None, [True, True, False]
        )
        return of_x.add_((gradient @ weight)[..., None] * inverse / len(weight)), of_weight, None
