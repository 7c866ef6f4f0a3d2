"""Brings the topics of a bag to steps. A step holds the last of each that had arrived by its time."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError
from .cameras import Footage
from .contents import Contents
from .numbers import Series
from .plan import Plan
from .timing import MOST_STEPS, SAME_RATE, SECOND, Times, longest_hold, period_of, ticks, while_heard

_WAIT_NS = SECOND
"""How long the first step waits for a topic that is no camera, state or action."""


@dataclass
class Steps:
    times_s: NDArray[np.float64]
    """Since the bag's first message."""
    files: list[str]
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)
    cameras: dict[str, Footage] = field(default_factory=dict)
    """Their `numbers` are those of each step's picture."""
    tasks: list[tuple[int, str]] = field(default_factory=list)
    lacks: dict[str, str] = field(default_factory=dict)
    """What is wrong with each camera or column of the plan that this bag does not give."""
    notes: list[str] = field(default_factory=list)


class _Stream(NamedTuple):
    """A camera, a joint, or a column whose numbers come together."""

    times_ns: Times
    values: NDArray[Any]


def steps_of(found: Contents, plan: Plan, where: object) -> Steps:
    if found.fault:
        raise DatasetError(found.fault)
    steps, streams = Steps(np.empty(0), found.files, notes=list(found.notes)), {}
    for name in (*plan.cameras, *plan.depth_cameras, *plan.columns):
        try:
            streams[name] = _streams(found, plan, name)
        except ValueError as error:
            steps.lacks[name] = str(error)
    if not streams:
        cause = next(iter(steps.lacks.values()), "has no camera and no numbers")
        raise DatasetError(f"{where} {cause}; leave it out")
    firsts = {name: max(int(each.times_ns[0]) for each in own) for name, own in streams.items()}
    begin = max([firsts[name] for name in plan.needed if name in firsts] or [min(firsts.values())])
    for name in [name for name in streams if firsts[name] > begin + _WAIT_NS]:
        steps.lacks[name] = f"has {name} only from {(firsts.pop(name) - found.start_ns) / SECOND:.3g} s on"
        del streams[name]
    latest = max(firsts, key=firsts.__getitem__)
    if firsts[latest] - min(firsts.values()) > _WAIT_NS:
        steps.notes.append(
            f"its steps begin at {(firsts[latest] - found.start_ns) / SECOND:.3g} s, with {latest}"
        )

    clock = next(name for name in (*plan.sensors, *plan.needed, *streams) if name in streams)
    hold = plan.hold if clock in plan.sensors else np.inf
    if (times := ticks(streams[clock][0].times_ns, firsts[latest], plan.fps, hold)) is None:
        raise DatasetError(f"{where} would have more than {MOST_STEPS:,} steps; split it, or lower `fps`")
    own = period_of(streams[clock][0].times_ns)
    if own and not plan.is_rate_stated and abs(SECOND / own / plan.fps - 1) > 2 * SAME_RATE:
        steps.notes.append(f"{clock} runs at {SECOND / own:.3g} Hz, and the steps at {plan.fps:g}")
    end = max(int(each.times_ns[-1]) for own_streams in streams.values() for each in own_streams)
    for name in [name for name in plan.sensors if name in streams]:
        for stream in streams[name]:
            times = while_heard(times, stream.times_ns, plan.fps, plan.hold)
        steps.notes += _silences(name, streams[name], plan, found.start_ns, (firsts[latest], end))
    if not len(times):
        raise DatasetError(
            f"{where} has no step, as {latest} begins only when another topic has ended; leave the bag out, "
            "or choose `topics`"
        )

    steps.times_s = (times - found.start_ns) / SECOND
    for name, parts in streams.items():
        held = [values[arrivals.searchsorted(times, "right") - 1] for arrivals, values in parts]
        if name in plan.columns:
            steps.columns[name] = np.column_stack(held)
        else:
            steps.cameras[name] = Footage(
                **vars(found.cameras[name]) | {"times_ns": times[:0], "numbers": held[0]}
            )
    steps.tasks = _tasks(found, plan, times)
    return steps


def _streams(found: Contents, plan: Plan, name: str) -> list[_Stream]:
    series: Series | None = found.columns.get(name)
    if name not in plan.columns and name in found.cameras:
        return [_Stream(found.cameras[name].times_ns, found.cameras[name].numbers)]
    if name not in plan.columns or series is None:
        raise ValueError(f"has no {name}" + (f" ({found.unread[name]})" if name in found.unread else ""))
    if (joints := plan.joints.get(name)) is None:
        if series.by_name or series.values.shape[1] != plan.columns[name]:
            raise ValueError(f"has other numbers in {name} than the {plan.columns[name]} of most bags")
        return [_Stream(series.times_ns, series.values)]
    if missing := [joint for joint in joints if not series.by_name or joint not in series.labels]:
        raise ValueError(f"has no joint {', '.join(missing)} in {name}")
    values = (series.values[:, series.labels.index(joint)] for joint in joints)
    return [_Stream(series.times_ns[given := ~np.isnan(each)], each[given]) for each in values]


def _silences(name: str, streams: list[_Stream], plan: Plan, start: int, span: tuple[int, int]) -> list[str]:
    for arrivals, _ in streams:
        ends = np.append(arrivals[1:], span[1])
        gaps = np.flatnonzero((ends - arrivals > longest_hold(arrivals, plan.hold)) & (ends > span[0]))
        if len(gaps):
            since, until = ((each[gaps[0]] - start) / SECOND for each in (arrivals, ends))
            more = f", and {len(gaps) - 1} more times" * (len(gaps) > 1)
            return [
                f"{name} is silent from {since:.2f} to {until:.2f} s{more}; no steps lie there (see `hold`)"
            ]
    return []


def _tasks(found: Contents, plan: Plan, times: Times) -> list[tuple[int, str]]:
    """The first instruction holds from the first step, as it may have been typed in after the take."""
    if not (changes := found.texts.get(plan.task_topic)):
        return [(0, plan.task or found.custom.get(plan.task_key, "").strip())]
    starts = {0: changes[0][1]} | {int(times.searchsorted(time)): text for time, text in changes[1:]}
    return [(step, text) for step, text in starts.items() if step < len(times)]
