"""Times contenders in turns, so that a change in the machine's speed falls on all of them."""

import statistics
import time
from collections.abc import Callable, Sequence


def median_seconds(
    contenders: Sequence[Callable[[], object]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, own in zip(contenders, times, strict=True):
            start = clock()
            contender()
            own.append(clock() - start)
    return [statistics.median(own) for own in times]
