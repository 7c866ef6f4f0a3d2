"""The settings of a policy's actions."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ..config import Section


class Actions(Section):
    normalize: Literal["quantile", "mean_std", "min_max"] = "quantile"
    """How the state and actions are scaled, by the statistics of the training episodes."""


class RelativeActions(Section):
    relative: tuple[NonNegativeInt, ...] = ()
    """The dimensions of the actions that are learned as differences from the same ones of the state."""


class ActionChunks(RelativeActions, Actions):
    chunk: PositiveInt = 16
    """Actions in a chunk, at the dataset's own rate."""
    mix: dict[str, RelativeActions] = Field(default_factory=dict)
    """For a member of `data.mix`, its own `relative`."""
