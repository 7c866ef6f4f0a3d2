"""The work and memory of the compact policy, from one sample's pass on the meta device."""

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from kinoloom.models.visuomotor import Visuomotor

from ...checkpoint.weights import freeze
from ...distributed.precision import compute_dtype
from ..footprint import Footprint, Part
from .config import VisuomotorConfig


def footprint(config: VisuomotorConfig, model: Visuomotor, text_width: int) -> Footprint:
    """`model` is for one robot, whose state is one number."""
    model.to("meta")
    if config.train.freeze:
        freeze(model, config.train.freeze)
    history, saved = config.history, dict[Tensor, int]()

    def keep(tensor: Tensor) -> Tensor:
        whole = tensor if tensor._base is None else tensor._base
        saved[whole] = 0 if isinstance(whole, nn.Parameter) else whole.numel()
        return tensor

    with torch.device("meta"):
        frames = torch.empty(1, len(model.encoder), len(history.frames), *config.data.size, 3).byte()
        state = torch.empty(1, config.augment.draws, len(history.state), 1)
        inputs = frames, state, torch.empty(1, 1, text_width), torch.zeros(1, dtype=torch.int64)
    with (
        FlopCounterMode(display=False) as counter,
        torch.autograd.graph.saved_tensors_hooks(keep, lambda it: it),
    ):
        model(*inputs)[0].sum().backward()
    kept = frames.nbytes + sum(saved.values()) * compute_dtype(config, torch.device("cpu")).itemsize
    return Footprint(
        [], Part.of(model.parameters(), kept=kept), 0, counter.get_total_flops(), counts_freeze=True
    )
