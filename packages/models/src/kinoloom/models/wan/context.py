"""Context parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank holds a share of every frame's tokens, so a frame's modulation still broadcasts. Around
self-attention the ranks exchange them: each gets all the tokens of a share of the heads. Tokens and heads
that do not divide evenly are padded, and padding tokens are never attended to.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class _Exchange(torch.autograd.Function):
    """Sends x[r] to rank r. That transposes (rank, first axis), so its gradient is itself."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        return _all_to_all(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(gradient, ctx.group), None


def _all_to_all(x: Tensor, group: "dist.ProcessGroup") -> Tensor:
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous(), group=group)
    return received


@dataclass(frozen=True)
class Split:
    """How the tokens of one forward pass, [B, T, S, ...], lie across a group."""

    group: "dist.ProcessGroup"
    frame_tokens: int
    heads: int

    def own(self, x: Tensor, dim: int) -> Tensor:
        """This rank's share of the frame's tokens, which lie along `dim`."""
        return self._shares(x, dim)[self.group.rank()]

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's tokens.

        A share's gradient is the sum of those from all ranks, so the mean over the ranks of a parameter's
        gradient is that of the mean of their losses.
        """
        return self._exchange(x.expand(self.group.size(), *x.shape), 2, self.frame_tokens)

    def by_heads(self, x: Tensor) -> Tensor:
        """[B, T, some tokens, heads, head_dim] to [B, T, S, some heads, head_dim]."""
        return self._exchange(self._shares(x, 3), 2, self.frame_tokens)

    def by_tokens(self, x: Tensor) -> Tensor:
        """The inverse of `by_heads`."""
        return self._exchange(self._shares(x, 2), 3, self.heads)

    def _shares(self, x: Tensor, dim: int) -> Tensor:
        """Cut `dim` into a part for each rank, on a new first axis."""
        if spare := -x.shape[dim] % self.group.size():
            x = F.pad(x, (0, 0) * (x.ndim - dim - 1) + (0, spare))
        return torch.unflatten(x, dim, (self.group.size(), -1)).movedim(dim, 0)

    def _exchange(self, shares: Tensor, dim: int, length: int) -> Tensor:
        """Hand out `shares`, and join those that arrive into `length` entries along `dim`."""
        received: Tensor = _Exchange.apply(shares, self.group)  # type: ignore[no-untyped-call]
        return received.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length)
