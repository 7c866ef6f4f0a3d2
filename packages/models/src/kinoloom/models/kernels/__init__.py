"""The operations of a Wan block, each with its quickest way on the device at hand. Results do not differ."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cpu_gelu import PIECE, CpuGELU, gelu_into
from .cpu_norm import CpuRMSNorm, normed_and_inverse

_FEW_QUERIES = 256
"""Up to this many, the CPU's attention trains several times faster in float32 than in bfloat16."""
_NARROW_HEAD = 8
"""For few queries in heads no wider than this, two products are quicker than the CPU's fused attention."""


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    kind = x.device.type
    cast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if cast else nullcontext()


def has_hooks(module: nn.Module) -> bool:
    """A shortcut that bypasses a module, or overwrites its output, must not be taken if it has any."""
    return any(
        (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if _eager_cpu(x) and not torch.is_grad_enabled():  # For a few tokens, `apply` is a third of the time.
        return normed_and_inverse(x, weight.float(), eps)[0]
    if _eager_cpu(x):
        normed: Tensor = CpuRMSNorm.apply(x, weight.float(), eps)  # type: ignore[no-untyped-call]
        return normed
    with no_autocast(x):  # The fused kernel needs one dtype, and computes in float32 whichever that is.
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def linear_then_gelu(linear: nn.Module, gelu: nn.Module, input: Tensor) -> Tensor:
    x: Tensor = linear(input)
    if not _eager_cpu(x) or x.dtype != torch.float32 or x.numel() < PIECE or has_hooks(gelu):
        x = gelu(x)
    elif x.requires_grad or has_hooks(linear):
        x = CpuGELU.apply(x.contiguous())  # type: ignore[no-untyped-call]
    else:
        x = x.contiguous()
        gelu_into(x, x)
    return x


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    """Attention on [B, ..., heads, head_dim] each, with `bias` added to the scores."""
    shape, dtype = q.shape, q.dtype
    bias = None if bias is None else bias.to(dtype)
    q, k, v = (x.flatten(1, -3).transpose(1, 2) for x in (q, k, v))
    if not (q.is_cpu and q.shape[2] <= _FEW_QUERIES and dtype != torch.float32):
        return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).reshape(shape)
    with no_autocast(q):
        q, k, v, bias = q.float(), k.float(), v.float(), None if bias is None else bias.float()
        if shape[-1] > _NARROW_HEAD:
            mixed = F.scaled_dot_product_attention(q, k, v, bias)
        else:
            scores = (q * shape[-1] ** -0.5) @ k.mT
            mixed = (scores if bias is None else scores + bias).softmax(3) @ v
    return mixed.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format).view(shape)


def has_few_keys(q: Tensor, k: Tensor) -> bool:
    """Whether `attention_then_linear` is less work. Its scores are exact in float32 alone."""
    return 2 * k.shape[1] <= q.shape[-1] <= q.shape[1] * q.shape[2] // 2 and q.dtype == torch.float32


def attention_then_linear(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, linear: nn.Linear) -> Tensor:
    """Attention from [B, T, S, heads, head_dim], and then `linear`, which the values go through first."""
    head_dim = q.shape[-1]
    scores = torch.einsum("btshd,bkhd->btshk", q, k * head_dim**-0.5)
    weights = (scores if bias is None else scores + bias).softmax(-1)
    projected = torch.einsum("bkhd,ehd->bhke", v, torch.unflatten(linear.weight, -1, (-1, head_dim)))
    out = torch.baddbmm(linear.bias, weights.flatten(3).flatten(1, 2), projected.flatten(1, 2))
    return out.view(*q.shape[:3], -1)


def _eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()
