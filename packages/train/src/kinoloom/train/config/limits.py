"""The kinds of number that several settings share, each with a limit well above real use."""

from typing import Annotated

from pydantic import Field

MOST_ITEMS = 10_000
"""The longest list or table of names."""
MOST_ACTIONS = 4096
"""In one sample."""

_STEPS, _COUNT = 10**12, 10**6

Steps = Annotated[int, Field(gt=0, le=_STEPS)]
StepsOrZero = Annotated[int, Field(ge=0, le=_STEPS)]
Count = Annotated[int, Field(gt=0, le=_COUNT)]
CountOrZero = Annotated[int, Field(ge=0, le=_COUNT)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Processes = Annotated[int, Field(ge=0, le=512)]
Ranks = Annotated[int, Field(gt=0, le=100_000)]
Width = Annotated[int, Field(gt=0, le=65_536)]
Rate = Annotated[float, Field(ge=0.001, le=100_000)]
"""Frames in a second."""
LearningRate = Annotated[float, Field(ge=1e-30, le=1e6)]
Weight = Annotated[float, Field(ge=0, le=1000)]
Names = Annotated[tuple[str, ...], Field(max_length=MOST_ITEMS)]
