"""The settings of a policy's actions."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from ..config import Section
from ..config.limits import MOST_ACTIONS, MOST_ITEMS


class Actions(Section):
    normalize: Literal["quantile", "mean_std", "min_max"] = "quantile"
    """How the state and actions are scaled, by the statistics of the training episodes."""


_Dimension = Annotated[int, Field(ge=0, lt=MOST_ITEMS)] | str
_Dimensions = Annotated[tuple[_Dimension, ...], Field(max_length=MOST_ITEMS)] | Literal["auto"]


class RelativeActions(Section):
    relative: _Dimensions = "auto"
    """The dimensions of the actions, by number or name, that are learned as differences from the state.
    "auto" takes those that say where a dimension of the state is to go."""
    angles: _Dimensions = "auto"
    """The dimensions that are angles, by number or name. "auto" takes those that are seen to wrap."""
    quaternions: _Dimensions = "auto"
    """The first dimension of each quaternion. "auto" takes any four in a row that turn with length 1."""

    @field_validator("relative", "angles", "quaternions", mode="wrap")
    @classmethod
    def _one_message(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        with suppress(ValidationError):
            if not (isinstance(value, list | tuple) and any(isinstance(each, bool) for each in value)):
                return check(value)
        raise ValueError('must be "auto", or a list of numbers from 0 and names')


class ActionChunks(RelativeActions, Actions):
    chunk: int = Field(default=16, gt=0, le=MOST_ACTIONS)
    """Actions in a chunk, at the dataset's own rate."""
    mix: dict[str, RelativeActions] = Field(default_factory=dict, max_length=MOST_ITEMS)
    """For a member of `data.mix`, its own `relative`, `angles` and `quaternions`."""
