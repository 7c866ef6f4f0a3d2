"""An exponential moving average of the trained weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..checkpoint.weights import trained
from ..distributed.parallel import local


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        self._decay, self._parameters = decay, trained(model)
        self.weights = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Add a step. The decay starts low, so that a short run's average is not mostly its first weights."""
        decay = min(self._decay, (1 + step) / (10 + step))
        averages = [local(each) for each in self.weights.values()]
        torch._foreach_lerp_(averages, [local(each) for each in self._parameters.values()], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average inside the block."""
        self._swap()
        yield
        self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            weight, average = local(parameter), local(self.weights[name])
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)
