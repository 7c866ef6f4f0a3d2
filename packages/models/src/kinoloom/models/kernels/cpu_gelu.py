"""GELU's tanh form is x * sigmoid(a * x + b * x^3), and on the CPU PyTorch's sigmoid is far quicker than its
tanh. The several passes go over one piece at a time, which stays in the processor's cache."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A
PIECE = 1 << 18
"""For less than this, the one pass of PyTorch's own is quicker."""


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(x.view(-1).split(PIECE) for x in tensors), strict=True)


def _gate(x: Tensor) -> Tensor:
    return torch.addcmul(x.new_tensor(_A), x, x, value=_B).mul_(x).sigmoid_()


def gelu_into(out: Tensor, x: Tensor) -> Tensor:
    """Both are contiguous, and may be one tensor."""
    for result, piece in _pieces(out, x):
        torch.mul(piece, _gate(piece), out=result)
    return out


class CpuGELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return gelu_into(torch.empty_like(x), x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        for result, piece, incoming in _pieces(out, x, gradient.contiguous()):
            gate = _gate(piece)
            slope = torch.addcmul(piece.new_tensor(_A), piece, piece, value=3 * _B).mul_(piece)
            torch.mul(gate.add_(torch.ops.aten.sigmoid_backward(slope, gate)), incoming, out=result)
        return out
