"""An exponential moving average of the trained weights and the running statistics, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..checkpoint.weights import trained
from ..distributed.parallel import local


class Ema:
    def __init__(self, model: nn.Module, decay: float) -> None:
        stored = model.state_dict().keys()
        buffers = {name: each for name, each in model.named_buffers() if name in stored}
        self._decay = decay
        self._current = trained(model) | {
            name: each for name, each in buffers.items() if each.is_floating_point()
        }
        self.weights = {name: each.detach().clone() for name, each in self._current.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Add a step. The decay starts low, so that a short run's average is not mostly its first weights."""
        decay = min(self._decay, (1 + step) / (10 + step))
        averages = [local(each) for each in self.weights.values()]
        torch._foreach_lerp_(averages, [local(each) for each in self._current.values()], 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average inside the block."""
        self._swap()
        try:
            yield
        finally:  # The weights may yet be saved.
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, current in self._current.items():
            weight, average = local(current), local(self.weights[name])
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)
