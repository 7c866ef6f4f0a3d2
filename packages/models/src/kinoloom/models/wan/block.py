"""One transformer block.

Tokens are [B, T, S, D]: batch, latent frames, tokens per frame and width. In that shape a frame's
modulation broadcasts over its tokens, and is never built per token. The residual stream, the norms and
the modulation are float32; only matrix products run in the dtype of the weights.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.cpu_gelu import PIECE, CpuGELU, gelu_into
from ..kernels.cpu_norm import CpuRMSNorm
from .config import WanConfig
from .context import Split
from .positions import rotate

_FEW_QUERIES = 256
"""Up to this many, the CPU's attention trains several times faster in float32 than in bfloat16."""


def compute_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    cast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if cast else weight.dtype


def _no_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def _eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def _hooked(module: nn.Module) -> bool:
    return any(
        (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    )


class Linear(nn.Linear):
    """Takes its input in any dtype, and computes in that of its weights or of autocast."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.to(compute_dtype(self.weight)), self.weight, self.bias)


class Float32Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        with _no_autocast(input):
            return F.linear(input.float(), self.weight.float(), self.bias.float())


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(
            input.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps
        )


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if _eager_cpu(x):
            normed: Tensor = CpuRMSNorm.apply(x, self.weight.float(), self.eps)  # type: ignore[no-untyped-call]
            return normed
        # The fused kernel needs one dtype, and computes in float32 whichever that is.
        with _no_autocast(x):
            return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class FeedForward(nn.Sequential):
    def __init__(self, config: WanConfig) -> None:
        super().__init__(
            Linear(config.dim, config.ffn_dim), nn.GELU("tanh"), Linear(config.ffn_dim, config.dim)
        )

    def forward(self, input: Tensor) -> Tensor:
        up, gelu, down = self
        x = up(input)
        if not _eager_cpu(x) or x.dtype != torch.float32 or x.numel() < PIECE or _hooked(gelu):
            x = gelu(x)
        elif x.requires_grad or _hooked(up):
            x = CpuGELU.apply(x.contiguous())  # type: ignore[no-untyped-call]
        else:
            x = x.contiguous()
            gelu_into(x, x)
        out: Tensor = down(x)
        return out


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


class Attention(nn.Module):
    """The projections of both kinds of attention. Queries and keys are normed across all heads."""

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.q, self.k, self.v, self.o = (Linear(config.dim, config.dim) for _ in range(4))
        self.norm_q, self.norm_k = (RMSNorm(config.dim, config.eps) for _ in range(2))

    def heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_dim))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        """Each is [B, ..., heads, head_dim]."""
        shape, bias = q.shape, None if bias is None else bias.to(q.dtype)
        q, k, v = (x.flatten(1, -3).transpose(1, 2) for x in (q, k, v))
        if q.device.type == "cpu" and q.shape[2] <= _FEW_QUERIES and q.dtype != torch.float32:
            with _no_autocast(q):
                mixed = F.scaled_dot_product_attention(
                    q.float(), k.float(), v.float(), None if bias is None else bias.float()
                )
            return mixed.transpose(1, 2).to(q.dtype, memory_format=torch.contiguous_format).view(shape)
        return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).reshape(shape)


class SelfAttention(Attention):
    def forward(self, x: Tensor, rotary: Tensor, split: Split | None) -> Tensor:
        # One cast for the three projections; autocast would make and keep one for each.
        x = x.to(compute_dtype(self.norm_q.weight))
        q = rotate(self.heads(self.norm_q(self.q(x))), rotary)
        k = rotate(self.heads(self.norm_k(self.k(x))), rotary)
        v = self.heads(self.v(x))
        if split is None:
            mixed = self.attend(q, k, v)
        else:
            mixed = split.by_tokens(self.attend(split.by_heads(q), split.by_heads(k), split.by_heads(v)))
        out: Tensor = self.o(mixed.flatten(-2))
        return out


class CrossAttention(Attention):
    def __init__(self, config: WanConfig) -> None:
        super().__init__(config)
        if config.image_dim is not None:
            self.k_img, self.v_img = (Linear(config.dim, config.dim) for _ in range(2))
            self.norm_k_img = RMSNorm(config.dim, config.eps)

    def forward(self, x: Tensor, text: Tensor, text_bias: Tensor | None, image: Tensor | None) -> Tensor:
        q = self.heads(self.norm_q(self.q(x)))
        k, v = self.heads(self.norm_k(self.k(text))), self.heads(self.v(text))
        # Other dtypes need a fused kernel, to keep the scores in float32.
        few = 2 * k.shape[1] <= self.head_dim <= x.shape[1] * x.shape[2] // 2 and q.dtype == torch.float32
        if few and image is None and type(self.o) is Linear and not _hooked(self.o):
            return self._attend_to_projected(q, k, v, text_bias)
        mixed = self.attend(q, k, v, text_bias)
        if image is not None:
            k = self.heads(self.norm_k_img(self.k_img(image)))
            mixed = mixed + self.attend(q, k, self.heads(self.v_img(image)))
        out: Tensor = self.o(mixed.flatten(-2))
        return out

    def _attend_to_projected(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        """With fewer keys than a head has channels, it is less work to put the values through `o` first."""
        scores = torch.einsum("btshd,bkhd->btshk", q, k * self.head_dim**-0.5)
        weights = (scores if bias is None else scores + bias).softmax(-1)
        projected = torch.einsum("bkhd,ehd->bhke", v, self.heads(self.o.weight))
        out = torch.baddbmm(self.o.bias, weights.flatten(3).flatten(1, 2), projected.flatten(1, 2))
        return out.view(*q.shape[:3], -1)


class Block(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.eps = config.eps
        self.modulation = nn.Parameter(torch.empty(1, 6, config.dim))
        self.self_attn = SelfAttention(config)
        self.norm3 = LayerNorm(config.dim, config.eps)
        self.cross_attn = CrossAttention(config)
        self.ffn = FeedForward(config)

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        rotary: Tensor,
        text: Tensor,
        text_bias: Tensor | None,
        image: Tensor | None,
        split: Split | None,
    ) -> Tensor:
        """`time` is [B, T, 1, 6, D]."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (time + self.modulation.float()).unbind(-2)
        x = torch.addcmul(x, self.self_attn(modulate(x, shift, scale, self.eps), rotary, split), gate)
        x = x + self.cross_attn(self.norm3(x), text, text_bias, image)
        return torch.addcmul(x, self.ffn(modulate(x, ffn_shift, ffn_scale, self.eps)), ffn_gate)
