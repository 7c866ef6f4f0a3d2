"""One transformer block.

Tokens are [B, T, S, D]: batch, latent frames, tokens per frame and width. In that shape a frame's
modulation broadcasts over its tokens, and is never built per token. The residual stream, the norms and
the modulation are float32; only matrix products run in the dtype of the weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import kernels
from .config import WanConfig
from .context import Split
from .positions import rotate


def compute_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    cast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if cast else weight.dtype


class Linear(nn.Linear):
    """Takes its input in any dtype, and computes in that of its weights or of autocast."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.to(compute_dtype(self.weight)), self.weight, self.bias)


class Float32Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        with kernels.no_autocast(input):
            return F.linear(input.float(), self.weight.float(), self.bias.float())


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(
            input.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps
        )


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class FeedForward(nn.Sequential):
    def __init__(self, config: WanConfig) -> None:
        super().__init__(
            Linear(config.dim, config.ffn_dim), nn.GELU("tanh"), Linear(config.ffn_dim, config.dim)
        )

    def forward(self, input: Tensor) -> Tensor:
        up, gelu, down = self
        out: Tensor = down(kernels.linear_then_gelu(up, gelu, input))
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


class SelfAttention(Attention):
    def forward(self, x: Tensor, rotary: Tensor, split: Split | None) -> Tensor:
        # One cast for the three projections; autocast would make and keep one for each.
        x = x.to(compute_dtype(self.norm_q.weight))
        q = rotate(self.heads(self.norm_q(self.q(x))), rotary)
        k = rotate(self.heads(self.norm_k(self.k(x))), rotary)
        v = self.heads(self.v(x))
        if split is None:
            mixed = kernels.attention(q, k, v)
        else:
            mixed = split.by_tokens(
                kernels.attention(split.by_heads(q), split.by_heads(k), split.by_heads(v))
            )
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
        if (
            image is None
            and kernels.has_few_keys(q, k)
            and type(self.o) is Linear
            and not kernels.has_hooks(self.o)
        ):
            return kernels.attention_then_linear(q, k, v, text_bias, self.o)
        mixed = kernels.attention(q, k, v, text_bias)
        if image is not None:
            k = self.heads(self.norm_k_img(self.k_img(image)))
            mixed = mixed + kernels.attention(q, k, self.heads(self.v_img(image)))
        out: Tensor = self.o(mixed.flatten(-2))
        return out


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
