"""One transformer block.

Tokens are [B, T, S, D]: batch, latent frames, tokens per frame and width. In that shape a frame's
modulation broadcasts over its tokens, and is never built per token. The residual stream, the norms and
the modulation are float32; only matrix products run in the dtype of the weights.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import WanConfig
from .cpu_norm import CpuRMSNorm
from .positions import rotate


class Linear(nn.Linear):
    """Takes its input in any dtype, and computes in that of its weights."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.to(self.weight.dtype), self.weight, self.bias)


class Float32Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return F.linear(input.float(), self.weight.float(), self.bias.float())


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(
            input.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps
        )


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.device.type == "cpu" and not torch.compiler.is_compiling():
            normed: Tensor = CpuRMSNorm.apply(x.float(), self.weight.float(), self.eps)  # type: ignore[no-untyped-call]
            return normed.to(x.dtype)
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps).to(x.dtype)


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


class Attention(nn.Module):
    """The projections of both kinds of attention. Queries and keys are normed across all heads."""

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.q, self.k, self.v, self.o = (Linear(config.dim, config.dim) for _ in range(4))
        self.norm_q, self.norm_k = (RMSNorm(config.dim, config.eps) for _ in range(2))

    def split(self, x: Tensor) -> Tensor:
        """[B, ..., D] to [B, tokens, heads, head_dim]."""
        return x.reshape(len(x), -1, x.shape[-1] // self.head_dim, self.head_dim)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


class SelfAttention(Attention):
    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        x = x.to(self.q.weight.dtype)
        q = rotate(self.split(self.norm_q(self.q(x))), rotary)
        k = rotate(self.split(self.norm_k(self.k(x))), rotary)
        out: Tensor = self.o(self.attend(q, k, self.split(self.v(x))).reshape(x.shape))
        return out


class CrossAttention(Attention):
    def __init__(self, config: WanConfig) -> None:
        super().__init__(config)
        if config.image_dim is not None:
            self.k_img, self.v_img = (Linear(config.dim, config.dim) for _ in range(2))
            self.norm_k_img = RMSNorm(config.dim, config.eps)

    def forward(self, x: Tensor, text: Tensor, image: Tensor | None) -> Tensor:
        q = self.split(self.norm_q(self.q(x)))
        mixed = self.attend(q, self.split(self.norm_k(self.k(text))), self.split(self.v(text)))
        if image is not None:
            k = self.split(self.norm_k_img(self.k_img(image)))
            mixed = mixed + self.attend(q, k, self.split(self.v_img(image)))
        out: Tensor = self.o(mixed.reshape(x.shape))
        return out


class Block(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.eps = config.eps
        self.modulation = nn.Parameter(torch.empty(1, 6, config.dim))
        self.self_attn = SelfAttention(config)
        self.norm3 = LayerNorm(config.dim, config.eps)
        self.cross_attn = CrossAttention(config)
        self.ffn = nn.Sequential(
            Linear(config.dim, config.ffn_dim), nn.GELU("tanh"), Linear(config.ffn_dim, config.dim)
        )

    def forward(self, x: Tensor, time: Tensor, rotary: Tensor, text: Tensor, image: Tensor | None) -> Tensor:
        """`time` is [B, T, 1, 6, D]."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (time + self.modulation.float()).unbind(-2)
        x = torch.addcmul(x, self.self_attn(modulate(x, shift, scale, self.eps), rotary), gate)
        x = x + self.cross_attn(self.norm3(x), text, image)
        return torch.addcmul(x, self.ffn(modulate(x, ffn_shift, ffn_scale, self.eps)), ffn_gate)
