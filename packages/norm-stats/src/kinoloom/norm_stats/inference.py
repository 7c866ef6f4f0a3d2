"""Works out an `ActionLayout` from the names of dimensions and from episodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from .layout import ActionLayout
from .rotations import Angle, Quaternion, Rotation
from .stats import Array

Dimensions = Sequence[int | str] | Literal["auto"]

_TARGET_SHARE = 0.5
"""An action is a target for its partner if their difference has at most this share of its own spread."""
_IDLE_SHARE = 0.25
"""A joint that is idle has no spread to judge by. There the difference is at most this share of its value."""
_KINDS: tuple[tuple[type[Rotation], int, str, str], ...] = (
    (Quaternion, 4, "quaternions", "does not begin four dimensions of length 1"),
    (Angle, 1, "angles", "does not stay within one turn, in radians or degrees"),
)


@dataclass(frozen=True)
class _Rows:
    """The state or the actions of all episodes, [N, D], and each row's next one within its episode."""

    names: tuple[str, ...]
    values: Array
    before: Array
    after: Array

    @classmethod
    def of(cls, episodes: Sequence[Array], names: Sequence[str]) -> "_Rows":
        values = np.concatenate(episodes)
        before = np.concatenate([each[:-1] for each in episodes])
        after = np.concatenate([each[1:] for each in episodes])
        return cls(tuple(names) if len(names) == values.shape[1] else (), values, before, after)

    def fitted(self, kind: type[Rotation], at: Sequence[int | None]) -> Rotation | None:
        known = [each for each in at if each is not None and each < self.values.shape[1]]
        return kind.fitted(known, self.values[:, known]) if len(known) == len(at) else None


def infer_layout(
    episodes: Iterable[tuple[ArrayLike | None, ArrayLike | None]],
    *,
    state_names: Sequence[str] = (),
    action_names: Sequence[str] = (),
    relative: Dimensions = "auto",
    angles: Dimensions = "auto",
    quaternions: Dimensions = "auto",
) -> ActionLayout:
    """The layout of a robot, from the (state, actions) of some episodes, each [T, D] or None.

    Dimensions are paired by name where the state and the actions share any, and otherwise by position.
    A number in the options below is a dimension of the actions.

    Args:
        relative: With "auto", the dimensions that are targets for their partners: the difference has at
            most half the action's own spread or, as for an idle joint, a quarter of its size. Velocities,
            deltas and two-valued grippers are not.
        angles: With "auto", those that are seen to wrap. A name may also be one of the state alone.
        quaternions: The first dimension of each. With "auto", any four in a row that turn with length 1.
    """
    pairs = [pair for pair in map(_finite_rows, episodes) if len(pair[0])]
    if not pairs:
        raise ValueError("there is no step with a finite state and action to judge by")
    states, actions = (
        _Rows.of([s for s, _ in pairs], state_names),
        _Rows.of([a for _, a in pairs], action_names),
    )
    partners = _partners(states, actions)
    own: list[Rotation] = []
    of_state: list[Rotation] = []
    for (kind, width, option, fault), chosen in zip(_KINDS, (quaternions, angles), strict=True):
        if chosen == "auto":
            own += _evident(actions, kind, width, own)
            of_state += _evident(states, kind, width, of_state)
            continue
        for name in dict.fromkeys(chosen):
            in_state = name in states.names and name not in actions.names
            rows, found = (states, of_state) if in_state else (actions, own)
            first = _number(name, rows, option)
            rotation = rows.fitted(kind, range(first, first + width))
            if rotation is None or not _is_free(rotation, found):
                cause = fault if rotation is None else "is part of another rotation"
                raise ValueError(f"{option} lists {name!r}, which {cause}; leave it out")
            found.append(rotation)

    # A rotation may show on one side only. It is one on the other too where the action follows the state.
    paired = ActionLayout(partners, action_names=actions.names)
    for each in of_state:
        at = [partners.index(number) if number in partners else None for number in each.dimensions]
        if (twin := actions.fitted(type(each), at)) and _is_free(twin, own):
            own += [twin] if twin.dimensions[0] in _targets(paired, [twin], states, actions) else []
    targets = _targets(paired, own, states, actions)
    numbers = targets if relative == "auto" else {_number(each, actions, "relative") for each in relative}
    for each in own:
        twin = states.fitted(type(each), [partners[number] for number in each.dimensions])
        if twin and _is_free(twin, of_state) and each.dimensions[0] in targets:
            of_state.append(twin)
        if isinstance(each, Quaternion) and not twin and numbers.intersection(each.dimensions):
            raise ValueError(
                f"relative lists the quaternion {list(each.dimensions)}, but the state has none that pairs "
                "with it; leave it out"
            )
    for number in sorted(numbers):
        if partners[number] is None:
            name = f" ({actions.names[number]})" if actions.names else ""
            has = ", ".join(states.names) or f"{states.values.shape[1]} dimensions"
            raise ValueError(
                f"dimension {number}{name} cannot be relative, since it has no partner in the state, which "
                f"has {has}; choose dimensions that both have"
            )
    return ActionLayout(partners, tuple(sorted(numbers)), tuple(own), tuple(of_state), actions.names)


def _finite_rows(pair: tuple[ArrayLike | None, ArrayLike | None]) -> tuple[Array, Array]:
    given = [None if each is None else np.asarray(each, np.float64) for each in pair]
    length = max((len(each) for each in given if each is not None), default=0)
    state, actions = (np.zeros((length, 0)) if each is None else each for each in given)
    finite = np.isfinite(state).all(1) & np.isfinite(actions).all(1)
    return state[finite], actions[finite]


def _partners(states: _Rows, actions: _Rows) -> tuple[int | None, ...]:
    """A name that repeats, as for two arms, pairs in order."""
    if set(states.names).isdisjoint(actions.names):
        return tuple(n if n < states.values.shape[1] else None for n in range(actions.values.shape[1]))
    places = {name: iter([n for n, it in enumerate(states.names) if it == name]) for name in actions.names}
    return tuple(next(places[name], None) for name in actions.names)


def _number(name: int | str, rows: _Rows, option: str) -> int:
    count = rows.values.shape[1]
    if isinstance(name, str) and rows.names.count(name) == 1:
        return rows.names.index(name)
    if not isinstance(name, str) and 0 <= name < count:
        return int(name)
    if option == "relative" and not isinstance(name, str):
        fault = f"dimension {name} cannot be relative, since the actions have {count} dimensions"
    else:
        fault = f"{option} lists {name!r}, which is not one dimension of the actions"
    names = f", or one of: {', '.join(rows.names)}" if rows.names else ""
    raise ValueError(f"{fault}; use a number below {count}{names}")


def _is_free(rotation: Rotation, others: Sequence[Rotation]) -> bool:
    return all(set(rotation.dimensions).isdisjoint(each.dimensions) for each in others)


def _evident(rows: _Rows, kind: type[Rotation], width: int, known: list[Rotation]) -> list[Rotation]:
    found: list[Rotation] = []
    for first in range(rows.values.shape[1] - width + 1 if len(rows.after) else 0):
        at = list(range(first, first + width))
        each = rows.fitted(kind, at)
        if each and _is_free(each, known + found) and each.is_evident(rows.before[:, at], rows.after[:, at]):
            found.append(each)
    return found


def _targets(paired: ActionLayout, rotations: Sequence[Rotation], states: _Rows, actions: _Rows) -> set[int]:
    """The dimensions of the actions that say where their partners are to go."""
    layout, held = replace(paired, rotations=tuple(rotations)), paired.held(states.values)
    absolute, changes = layout.targets(actions.values, np.zeros(held.shape[1])), actions.values - held
    for each in rotations:
        at = list(each.dimensions)
        changes[:, at] = each.nearest(actions.values[:, at], held[:, at]) - held[:, at]
    own, left = (np.abs(each - np.median(each, 0)).mean(0) for each in (absolute, changes))
    switches, close = _is_switch(actions), np.abs(changes).mean(0) < _IDLE_SHARE * np.abs(absolute).mean(0)
    for each in rotations:
        at = list(each.dimensions)
        own[at], left[at], switches[at] = own[at].sum(), left[at].sum(), False
        close[at] = False
        if isinstance(each, Quaternion) and not states.fitted(Quaternion, [paired.partners[n] for n in at]):
            own[at] = 0
    follows = np.flatnonzero(((left < _TARGET_SHARE * own) | close) & ~switches).tolist()
    return {number for number in follows if paired.partners[number] is not None}


def _is_switch(actions: _Rows) -> np.typing.NDArray[np.bool_]:
    """[D]: whether a dimension rests at one of two values, and jumps between them."""
    low, high = actions.values.min(0), actions.values.max(0)
    at_an_end = np.minimum(actions.values - low, high - actions.values) <= 0.01 * (high - low)
    jumps = np.abs(actions.after - actions.before) > 0.9 * (high - low)
    return np.asarray((at_an_end.mean(0) > 0.98) & jumps.any(0))
