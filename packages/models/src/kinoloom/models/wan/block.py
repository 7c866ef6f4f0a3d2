"""One transformer block.

Tokens are [B, T, S, D]: batch, latent frames, tokens per frame and width. In that shape a frame's
modulation broadcasts over its tokens, and is never built per token. The residual stream, the norms and
the modulation are float32; only matrix products run in the dtype of the weights.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import kernels
from .cache import KeysValues, Memo, joined, once
from .config import WanConfig
from .context import Split
from .positions import rotate

Wanted = Literal["output", "cache", "both"]
"""What a pass is for: its output, the keys and values of its tokens, or both."""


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
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class FeedForward(nn.Sequential):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__(Linear(dim, hidden), nn.GELU("tanh"), Linear(hidden, dim))

    def forward(self, input: Tensor) -> Tensor:
        up, gelu, down = self
        out: Tensor = down(kernels.linear_then_gelu(up, gelu, input))
        return out


def modulate(x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=eps), 1 + scale)


class Attention(nn.Module):
    """The projections of both kinds of attention. Queries and keys are normed across all heads."""

    def __init__(self, config: WanConfig, dim: int) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.q, self.k, self.v = (Linear(dim, config.dim) for _ in range(3))
        self.o = Linear(config.dim, dim)
        self.norm_q, self.norm_k = (RMSNorm(config.dim, config.eps) for _ in range(2))

    def heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_dim))


class SelfAttention(Attention):
    def keys_and_values(self, x: Tensor, rotary: Tensor | None, split: Split | None) -> KeysValues:
        k, v = rotate(self.heads(self.norm_k(self.k(x))), rotary), self.heads(self.v(x))
        if split is not None:
            k, v = split.by_heads(k), split.by_heads(v)
        return k.flatten(1, 2), v.flatten(1, 2)

    def forward(
        self, x: Tensor, rotary: Tensor | None, split: Split | None, attended: KeysValues, bias: Tensor | None
    ) -> Tensor:
        q = rotate(self.heads(self.norm_q(self.q(x))), rotary)
        if split is None:
            mixed = kernels.attention(q, *attended, bias)
        else:
            mixed = split.by_tokens(kernels.attention(split.by_heads(q), *attended, bias))
        out: Tensor = self.o(mixed.flatten(-2))
        return out


class CrossAttention(Attention):
    def __init__(self, config: WanConfig, dim: int) -> None:
        super().__init__(config, dim)
        if config.image_dim is not None:
            self.k_img, self.v_img = (Linear(dim, config.dim) for _ in range(2))
            self.norm_k_img = RMSNorm(config.dim, config.eps)

    def forward(
        self,
        x: Tensor,
        text: Tensor,
        text_bias: Tensor | None,
        image: Tensor | None,
        memo: Memo | None = None,
    ) -> Tensor:
        q = self.heads(self.norm_q(self.q(x)))
        k, v = once(memo, self, lambda: (self.heads(self.norm_k(self.k(text))), self.heads(self.v(text))))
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
    """A block with the heads of `config`. An action expert's tokens have a width, `dim`, of their own."""

    def __init__(self, config: WanConfig, dim: int | None = None) -> None:
        super().__init__()
        self.eps, dim = config.eps, dim or config.dim
        self.modulation = nn.Parameter(torch.empty(1, 6, dim))
        self.self_attn = SelfAttention(config, dim)
        self.norm3 = LayerNorm(dim, config.eps)
        self.cross_attn = CrossAttention(config, dim)
        self.ffn = FeedForward(dim, config.ffn_dim)

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        rotary: Tensor | None,
        text: Tensor,
        text_bias: Tensor | None,
        image: Tensor | None,
        split: Split | None,
        past: KeysValues | None = None,
        bias: Tensor | None = None,
        wanted: Wanted = "output",
        memo: Memo | None = None,
    ) -> tuple[Tensor | None, KeysValues | None]:
        """The tokens, and the keys and values of `past` and of them, as far as they are `wanted`.

        `time` is [B, T, 1, 6, D], or has a row for each token. `bias` is added to self-attention's scores.
        """
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (time + self.modulation.float()).unbind(-2)
        # One cast for the three projections; autocast would make and keep one for each.
        normed = modulate(x, shift, scale, self.eps).to(compute_dtype(self.self_attn.norm_q.weight))
        attended = joined(past, self.self_attn.keys_and_values(normed, rotary, split))
        if wanted == "cache":
            return None, attended
        x = torch.addcmul(x, self.self_attn(normed, rotary, split, attended, bias), gate)
        kept = attended if wanted == "both" else None
        del normed, attended  # Sampling would hold them through the feed-forward layer, where memory peaks.
        # Attention to a single row gives its value, whatever the query, so all of it stays the same.
        fixed = memo if text.shape[1] == 1 and image is None else None
        x = x + once(fixed, self, lambda: self.cross_attn(self.norm3(x), text, text_bias, image, memo))
        return torch.addcmul(x, self.ffn(modulate(x, ffn_shift, ffn_scale, self.eps)), ffn_gate), kept
