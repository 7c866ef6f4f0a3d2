"""What one episode shows, before it is compared with the others."""

from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_intdigest

from ..episode import Dataset, Episode
from ..errors import DatasetError
from ..measuring.pictures import Measures, measure, second_of
from ..storage.lru import sweep_caches
from .cameras import Outage, find_outage, lit_from, still_steps
from .movement import Movement, Scale

_IDLE_SHARE, _FEWEST_IDLE_STEPS, _END_PATIENCE = 0.2, 8, 1.5
"""A start is idle after a second, or that share of a short episode. An end may rest longer."""
_MARGIN_S = (0.2, 0.3)
"""How much of the rest stays, so that a policy sees the robot set off and stop."""
_SAMPLED_STEPS = 5


@dataclass
class Take:
    episode: int
    task: int = 0
    """A digest of the instruction."""
    fault: str = ""
    """Why it cannot be read, or is no number."""
    standstill: str = ""
    spike: str = ""
    idle: tuple[int, int] = (0, 0)
    """The steps to cut from the start and from the end, since the robot rests."""
    outages: dict[str, Outage] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    lit_from: dict[str, int] = field(default_factory=dict)
    look: list[float] = field(default_factory=list)
    """The brightness of each camera at a few steps, which a copy has too, even if it was encoded again."""

    def is_dead(self, camera: str) -> bool:
        """Whether the camera is black or frozen for half of the episode or more."""
        outage = self.outages.get(camera)
        return outage is not None and 2 * (outage.stop - outage.start) >= outage.length


def judge_shard(scale: Scale | None, dataset: Dataset, shard: list[int]) -> list[Take]:
    return [judge(dataset, index, scale) for index in shard]


def judge(dataset: Dataset, index: int, scale: Scale | None, *, sampled: bool = False) -> Take:
    """`sampled` looks at only a few of the pictures."""
    sweep_caches()
    take = Take(index)
    try:
        if not len(episode := dataset[index]):
            raise DatasetError("it has no steps")
        take.task = xxh3_64_intdigest(episode.task.encode(errors="surrogatepass"))
        movement = Movement(episode, scale) if scale else None
    except DatasetError as error:
        return Take(index, fault=str(error))
    seen, few = [], np.linspace(0, len(episode) - 1, _SAMPLED_STEPS).round().astype(np.int64)
    for camera in dataset.cameras:
        try:
            seen.append(measures := measure(episode, camera, np.unique(few) if sampled else None))
        except DatasetError as error:
            take.unreadable[camera] = str(error)
            continue
        if outage := find_outage(measures, len(episode), second_of(episode), movement):
            take.outages[camera] = outage
        elif measures.steps[0] < (lit := lit_from(measures)):
            take.lit_from[camera] = lit
        take.look += measures.brightness[measures.steps.searchsorted(few)].tolist()
    if movement:
        _judge_movement(take, episode, movement, seen)
    return take


def _judge_movement(take: Take, episode: Episode, movement: Movement, seen: list[Measures]) -> None:
    length, second, pauses = len(episode), second_of(episode), np.array(movement.pauses())
    is_confirmed = movement.has_state
    if seen and not is_confirmed:
        moving = seen[0].steps[~np.all([still_steps(each) for each in seen], 0)]
        pauses = np.minimum(pauses, (moving[0], length - 1 - moving[-1])) if moving.size else pauses
        is_confirmed = not moving.size
    take.spike = movement.spike() or ""
    take.standstill = (is_confirmed and movement.standstill()) or ""
    if episode.keyframes is None and (seen or movement.has_state):
        patience = max(min(second, _IDLE_SHARE * length), _FEWEST_IDLE_STEPS) * np.array([1, _END_PATIENCE])
        margins = np.minimum(np.ceil(second * np.array(_MARGIN_S)), pauses // 4)
        first, last = np.where(pauses >= patience, pauses - margins, 0).astype(int).tolist()
        take.idle = (first, last) if first + last < length - 1 else (0, 0)
