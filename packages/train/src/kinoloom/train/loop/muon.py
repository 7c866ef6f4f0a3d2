"""Muon (Jordan et al., 2024): each matrix moves along the nearest orthogonal matrix to its momentum."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

_MOMENTUM = 0.95
_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_STACKED_VALUES = 1 << 24


class Muon(torch.optim.Optimizer):
    """The steps of `torch.optim.Muon`, for several matrices of one shape at once, with products in `dtype`.

    A convolution's kernel counts as the matrix [outputs, the rest]. Under FSDP every rank gathers the whole
    of each update, and keeps its own shard of the result.
    """

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for shape, matrices in by_shape.items():
                count = max(_STACKED_VALUES // shape.numel(), 1)
                for start in range(0, len(matrices), count):
                    self._move(matrices[start : start + count], group["lr"], group["weight_decay"])

    def _move(self, matrices: list[Any], lr: float, weight_decay: float) -> None:
        for matrix in matrices:
            if "momentum_buffer" not in self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        gradients = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        # Nesterov's momentum, in the gradients' place: PyTorch 2.11 can shard only this form.
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        ahead = torch.stack(gradients).to(self._dtype)
        whole = (ahead.full_tensor() if isinstance(ahead, DTensor) else ahead).flatten(2)
        _, rows, columns = whole.shape
        updates = _orthogonalized(whole).float().reshape(ahead.shape)
        if isinstance(ahead, DTensor):
            updates = distribute_tensor(updates, ahead.device_mesh, ahead.placements, src_data_rank=None)
        if weight_decay:
            torch._foreach_mul_(matrices, 1 - lr * weight_decay)
        torch._foreach_add_(matrices, updates.unbind(), alpha=-lr * max(rows / columns, 1) ** 0.5)


def _orthogonalized(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring all singular values of [N, rows, columns] near 1."""
    a, b, c = _COEFFICIENTS
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT.contiguous() if tall else x
