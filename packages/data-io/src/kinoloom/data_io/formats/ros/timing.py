"""When the steps of a bag are, given when its messages arrived. All times are in nanoseconds."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Times = NDArray[np.int64]

SECOND = 1_000_000_000
SAME_RATE = 0.05
MOST_STEPS = 10_000_000

_HOLD_S, _HOLD_PERIODS = 0.5, 4
"""A sensor that is silent for longer than both has a gap. `hold` takes the place of the first."""
_JITTER = 0.45
"""How much a step may differ from its period. Beyond a half, it would look like a lost one."""


def period_of(times_ns: Times) -> float | None:
    """The nanoseconds between messages, whatever their jitter and however many are lost. None for a few."""
    if len(times_ns) < 3 or (rough := float(np.median(times_ns[2:] - times_ns[:-2])) / 2) <= 0:
        return None
    spans = np.diff(times_ns)
    spans = spans[spans < 4.5 * rough]
    return float(spans.sum() / max(np.rint(spans / rough).sum(), 1)) or None


def longest_hold(arrivals: Times, hold_s: float | None) -> float:
    return max((hold_s or _HOLD_S) * SECOND, _HOLD_PERIODS * (period_of(arrivals) or 0))


def ticks(arrivals: Times, begin: int, fps: float, hold_s: float | None) -> Times | None:
    """The times of the steps: the clock's own if it runs at the rate, and else even ones. None if too many.

    Where a message is lost they go on at the same pace, so that time is not compressed.
    """
    period, own, longest = SECOND / fps, period_of(arrivals), longest_hold(arrivals, hold_s)
    if follows := own is not None and abs(own / period - 1) <= SAME_RATE:
        arrivals = _evened(arrivals, own or period)
    shown = int(min(period, own or period))  # How long the last message before a gap, or the end, lasts.
    spans = np.diff(arrivals, append=arrivals[-1] + shown)
    spans = np.where(spans > longest, shown, spans)
    first = np.ceil((arrivals - begin) / period)
    if follows:
        counts = np.rint(spans / (own or period)).clip(1)
    else:
        counts = np.ceil((arrivals + spans - begin) / period) - first
    if not 0 <= counts.min() <= counts.sum() <= MOST_STEPS:
        return None
    of = np.repeat(np.arange(len(arrivals)), repeats := counts.astype(np.int64))
    within = np.arange(len(of)) - (repeats.cumsum() - repeats)[of]
    if follows:
        times = arrivals[of] + spans[of] // repeats[of] * within
    else:
        times = begin + np.ceil((first[of] + within) * period).astype(np.int64)
    return np.unique(times[times >= begin])


def while_heard(times: Times, arrivals: Times, fps: float, hold_s: float | None) -> Times:
    """The times that lie neither in a gap of a sensor nor after its end."""
    last = arrivals.searchsorted(times, "right") - 1
    silences = np.append(np.diff(arrivals), times.max(initial=0) - arrivals[-1] if hold_s else np.inf)
    is_fresh = times - arrivals[last] < max(period_of(arrivals) or 0, SECOND / fps)
    return times[is_fresh | (silences[last] <= longest_hold(arrivals, hold_s))]


def _evened(arrivals: Times, period: float) -> Times:
    """The arrivals, put off just enough that a late or early message looks neither lost nor doubled."""
    phases = (arrivals - arrivals[0]) / period - np.arange(len(arrivals))
    # A lost message shifts all later ones, and the median keeps that. A late one shifts only itself.
    lasting = np.median(sliding_window_view(np.pad(phases, 2, "edge"), 5), axis=1)
    counts = (1 + np.rint(np.diff(lasting))).clip(0)
    arrivals, counts = arrivals[np.append(counts > 0, True)], counts[counts > 0]
    given = (arrivals - arrivals[0]) / period
    most, least = (np.append(0, (counts + slack).cumsum()) for slack in (_JITTER, -_JITTER))
    times = np.maximum.accumulate((given - most)[::-1])[::-1] + most
    delays = np.maximum.accumulate(times - least) + least - given
    evened: Times = arrivals + np.where(delays > 1e-4, delays * period, 0).astype(np.int64)
    return evened
