"""Low-rank adapters (Hu et al., 2021): a frozen weight W acts as W + scale * B @ A, and B starts at zero."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .wan.block import Linear, compute_dtype


class AdaptedLinear(Linear):
    """A linear layer with an adapter. It keeps the parameters' names, and adds `lora_A` and `lora_B`."""

    def __init__(self, base: nn.Linear, rank: int, scale: float) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias, self.scale = base.weight, base.bias, scale
        bound, device = 1 / math.sqrt(base.in_features), base.weight.device
        self.lora_A = nn.Parameter(torch.empty(rank, base.in_features).uniform_(-bound, bound))
        self.lora_B = nn.Parameter(torch.zeros(base.out_features, rank))
        if device.type != "meta":
            self.to(device)

    def forward(self, input: Tensor) -> Tensor:
        dtype = compute_dtype(self.weight)
        rows = input.to(dtype).flatten(0, -2)
        low = F.linear(rows, self.lora_A.to(dtype))
        out = torch.addmm(super().forward(rows), low, self.lora_B.to(dtype).T, alpha=self.scale)
        return out.view(*input.shape[:-1], -1)


@dataclass(frozen=True)
class LoRA:
    rank: int = 32
    alpha: float | None = None
    """The adapters are scaled by `alpha / rank`; by default, by 1."""

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank

    def attach(self, model: nn.Module, dtype: torch.dtype = torch.float32) -> None:
        """Freeze a `WanTransformer`, and adapt every linear layer of its blocks.

        Those layers take `dtype`. The adapters are float32, and hold values even on a meta model.
        """
        model.requires_grad_(False)
        blocks = model.get_submodule("blocks")
        for name, layer in list(blocks.named_modules()):
            if isinstance(layer, nn.Linear):
                blocks.set_submodule(name, AdaptedLinear(layer.to(dtype), self.rank, self.scale))

    def merged(
        self, weights: Iterable[tuple[str, Tensor]], adapters: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """The weights of a plain model that computes the same, one at a time."""
        for name, weight in weights:
            layer, _, kind = name.rpartition(".")
            if kind == "weight" and f"{layer}.lora_A" in adapters:
                up, down = adapters[f"{layer}.lora_B"], adapters[f"{layer}.lora_A"]
                weight = torch.addmm(weight.float(), up, down, alpha=self.scale)
            yield name, weight
