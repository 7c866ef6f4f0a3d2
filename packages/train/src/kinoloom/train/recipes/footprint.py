"""What a recipe tells `train plan`. The recipe counts its own model, and the plan spreads it over ranks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from torch import Tensor

__all__ = ["Footprint", "Part"]


@dataclass(frozen=True)
class Part:
    """A block, or all that lies outside the blocks. Activations are in bytes, for one sample on one rank."""

    trained: int
    frozen: int
    frozen_bytes: int
    kept: int
    """The activations kept for the backward pass."""
    kept_if_recomputed: int = 0
    working: int = 0
    """The further bytes that the part's backward pass needs."""
    attention: int = 0
    """The output of its self-attention, which `train.keep_attention` keeps too."""

    @classmethod
    def of(cls, parameters: Iterable[Tensor], **activations: int) -> Self:
        """The part that has these parameters. `activations` are `kept` and the fields after it."""
        tensors = list(parameters)
        frozen = [each for each in tensors if not each.requires_grad]
        return cls(
            sum(each.numel() for each in tensors if each.requires_grad),
            sum(each.numel() for each in frozen),
            sum(each.nbytes for each in frozen),
            **activations,
        )


@dataclass(frozen=True)
class Footprint:
    blocks: list[Part]
    rest: Part
    tokens: int
    flops: float
    """The FLOPs of training on one sample, as in `Work`."""
    encoders: int = 0
    """Bytes of the frozen encoders that every rank holds in training."""
    encoding: int = 0
    """The further bytes that the encoders need while they encode one sample."""
    caching: int = 0
    """The peak of filling a cache, which happens before the model exists."""
    decoder: int = 0
    """Bytes of what only sampling videos loads."""
    evaluating: int = 0
    """The bytes that sampling a video needs for each sample."""
    sample: int = 0
    """The bytes of a training sample's pictures, as the loader gives them."""
    counts_freeze: bool = False
    """Whether the parts in `train.freeze` count as frozen."""
    savings: tuple[str, ...] = ()
    """The recipe's own settings that save memory and train the same model, as for `--set`."""
    compromises: tuple[str, ...] = ()
    """The settings that save memory by training something else."""
