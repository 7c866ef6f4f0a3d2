from typing import Any

import torch
from torch import Tensor


class CpuRMSNorm(torch.autograd.Function):
    """PyTorch has no fused RMS norm for the CPU, and its composite one makes a dozen passes over the tokens.

    The gradient is that of a layer norm with a mean of zero, less the term for centring.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()
        inverse = squares.div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        normed: Tensor = (x * inverse).mul_(weight).to(x.dtype)
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse = ctx.saved_tensors
        x, gradient = x.float(), gradient.float().contiguous()
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(inverse), inverse, weight, None, [True, True, False]
        )
        return of_x.add_((gradient @ weight)[..., None] * inverse / len(weight)), of_weight, None
