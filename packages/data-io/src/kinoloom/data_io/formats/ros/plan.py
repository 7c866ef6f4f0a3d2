"""What all episodes of a folder of bags hold: what the user states, and else what most bags have."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from kinoloom.runtime.errors import suggest

from ...errors import DatasetError
from ...meaning import Stated
from ..common.arrays import names_by_role, natural
from ..common.depth import stated_depths
from .contents import Contents
from .numbers import Series
from .pictures import UNITS_M
from .roles import Role, find_roles
from .timing import SECOND, period_of

_T = TypeVar("_T")
_TASK = re.compile(r"(.*[/._])?(task|instruction|prompt)(_(description|text))?", re.IGNORECASE)
_NEARLY_WHOLE = 0.03


@dataclass
class Plan:
    """What `steps_of` needs to know."""

    fps: float = 0
    is_rate_stated: bool = False
    hold: float | None = None
    cameras: list[str] = field(default_factory=list)
    depth_cameras: list[str] = field(default_factory=list)
    columns: dict[str, int] = field(default_factory=dict)
    """With the count of numbers in each."""
    joints: dict[str, list[str]] = field(default_factory=dict)
    """The order of each column that goes by name."""
    needed: list[str] = field(default_factory=list)
    """The cameras and columns that the first step waits for, and without which a bag is faulty."""
    sensors: list[str] = field(default_factory=list)
    """Those of them that are sent all the time, so that silence is a gap. The first is the clock."""
    task: str = ""
    task_topic: str = ""
    task_key: str = ""


class Census:
    """Counts what the bags have, one bag at a time, and keeps none of their messages."""

    def __init__(self) -> None:
        self.bags = 0
        self.columns: dict[str, list[Series]] = defaultdict(list)
        self.encodings: dict[str, list[str]] = defaultdict(list)
        self.periods: dict[str, list[float]] = defaultdict(list)
        self.texts: Counter[str] = Counter()
        self.keys: Counter[str] = Counter()
        self.unread: dict[str, str] = {}

    def add(self, found: Contents) -> None:
        self.bags += bool(found.columns or found.cameras)
        self.texts.update(list(found.texts))
        self.keys.update(list(found.custom))
        self.unread = found.unread | self.unread
        times = {name: footage.times_ns for name, footage in found.cameras.items()}
        for name, footage in found.cameras.items():
            self.encodings[name].append(footage.encoding)
        for name, it in found.columns.items():
            times[name] = it.times_ns[~np.isnan(it.values[:, 0])] if it.by_name else it.times_ns
            self.columns[name].append(
                replace(it, times_ns=it.times_ns[:0].copy(), values=it.values[:0].copy())
            )
        for name, each in times.items():
            self.periods[name] += filter(None, [period_of(each)])

    def usual(self, name: str) -> Series:
        kinds = [
            (it.type, it.by_name, it.is_plan, it.by_name or it.values.shape) for it in self.columns[name]
        ]
        return self.columns[name][kinds.index(commonest(kinds))]

    def topics(self) -> list[str]:
        return list(dict.fromkeys((*self.encodings, *(each[0].topic for each in self.columns.values()))))


def commonest(values: Iterable[_T]) -> _T:
    return Counter(values).most_common(1)[0][0]


def make_plan(census: Census, stated: Stated, where: object) -> tuple[Plan, dict[str, Role]]:
    listed = list(dict.fromkeys(stated.get("topics", ())))
    for topic in listed:
        _require(where, "topics", topic, census.topics(), census.unread.get(topic))
    told = {key: [_column(text, census) for text in stated.get(key, ())] for key in ("state", "action")}
    asked = [*told["state"], *told["action"], stated.get("executed", "")]

    def is_read(name: str, topic: str, count: int) -> bool:
        return name in asked or (topic in listed if listed else 2 * count >= census.bags)

    plan = Plan(is_rate_stated="fps" in stated, hold=stated.get("hold"))
    encodings = {n: commonest(all_) for n, all_ in census.encodings.items() if is_read(n, n, len(all_))}
    deep = [name for name in encodings if encodings[name] == "mono16"]
    depths = {*stated_depths(stated, ()), *(name for name in deep if "depth" in name.lower())}.intersection(
        deep
    )
    kinds = {name: "depth" if name in depths or it in UNITS_M else "camera" for name, it in encodings.items()}
    cameras, depth_cameras, _ = names_by_role(dict(sorted(kinds.items())))
    plan.cameras = sorted(cameras, key=listed.index) if listed else list(cameras)
    plan.depth_cameras = list(depth_cameras)

    names = [name for name, all_ in census.columns.items() if is_read(name, all_[0].topic, len(all_))]
    columns = {
        name: census.usual(name) for name in sorted(names, key=lambda n: natural(census.usual(n).topic))
    }
    roles = find_roles(columns)
    chosen = {
        key: [name for name in told[key] if name in columns] if key in stated else it.proposed * it.is_certain
        for key, it in roles.items()
    }
    plan.joints = _joints(census, [*chosen["state"], *columns], stated.get("joints", ()), where)
    plan.columns = {
        n: len(plan.joints[n]) if n in plan.joints else it.values.shape[1] for n, it in columns.items()
    }
    mains = {series.topic: name for name, series in reversed(columns.items())}
    plan.sensors = [
        *plan.cameras,
        *(name for name in chosen["state"] if columns[name].labels),
        *depth_cameras,
    ]
    wanted = (*chosen["state"], *chosen["action"], *filter(None, map(mains.get, listed)), asked[-1])
    plan.needed = list(dict.fromkeys((*plan.sensors, *(name for name in wanted if name in columns))))
    plan.fps = float(stated.get("fps") or _rate(census, [*plan.needed, *columns]))
    _find_task(plan, census, stated.get("task"), where)
    return plan, roles


def _column(text: str, census: Census) -> str:
    return text if text in census.columns else text.rpartition("[")[0].strip()


def _joints(census: Census, names: list[str], listed: Collection[str], where: object) -> dict[str, list[str]]:
    """The joints that most bags have. All columns have them in one order: the usual one of the first."""
    orders: dict[str, list[list[str]]] = {
        name: [it.labels for it in census.columns[name] if it.by_name]
        for name in names
        if census.usual(name).by_name
    }
    usual = (commonest(map(tuple, each)) for each in orders.values())
    known = dict.fromkeys(
        j for order in (*usual, *(o for each in orders.values() for o in each)) for j in order
    )
    for joint in listed:
        _require(where, "joints", joint, known, None)
    joints = {}
    for name, each in orders.items():
        counts = Counter(joint for order in each for joint in order)
        joints[name] = (
            [joint for joint in dict.fromkeys(listed) if joint in counts]
            or [joint for joint in known if 2 * counts[joint] >= len(each)]
            or each[0]
        )
    return joints


def _rate(census: Census, names: list[str]) -> float:
    """That of the first topic that has one, or 0."""
    periods = next(filter(None, map(census.periods.get, names)), None)
    rate = SECOND / float(np.quantile(periods, 0.5, method="lower")) if periods else 0
    return round(rate) if abs(round(rate) - rate) <= _NEARLY_WHOLE * rate else float(f"{rate:.3g}")


def _find_task(plan: Plan, census: Census, given: str | None, where: object) -> None:
    if given is None:
        topics, keys = ([*filter(_TASK.fullmatch, names)] for names in (census.texts, census.keys))
        plan.task_topic, plan.task_key = (each[0] if len(each) == 1 else "" for each in (topics, keys))
    elif given.startswith("/"):
        _require(where, "task", given, census.texts, census.unread.get(given))
        plan.task_topic = given
    else:
        plan.task = given


def _require(where: object, key: str, name: str, known: Collection[str], cause: str | None) -> None:
    if name not in known:
        remedy = suggest(name, known) if known and not cause else "leave it out"
        lack = f"cannot be read ({cause})" if cause else "no bag has"
        raise DatasetError(f"{where}: {key} names {name!r}, which {lack}; {remedy}")
