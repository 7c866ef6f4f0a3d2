"""Evaluates items of several shapes, though a batch has only one."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from ..recipes.base import Batch, Spread

T = TypeVar("T")


def by_shape(
    spread: Spread,
    shapes: Sequence[Hashable],
    load: Callable[[int], Batch],
    compute: Callable[[Batch], Sequence[T]],
) -> list[T]:
    """As `spread` gives it for items that have these `shapes`. All ranks work on one shape at a time."""

    def of_shape(shape: Hashable) -> dict[int, T]:
        items = [item for item, each in enumerate(shapes) if each == shape]
        return dict(zip(items, spread(len(items), lambda number: load(items[number]), compute), strict=True))

    results = {item: result for shape in dict.fromkeys(shapes) for item, result in of_shape(shape).items()}
    return [results[item] for item in range(len(shapes))]
