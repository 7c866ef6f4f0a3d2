"""A view in which the named numbers of some columns, such as joints, come in another order."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ..episode import Dataset, Episode
from ..errors import DatasetError
from .forwarding import View, ViewEpisode


def in_order_of(first: Dataset, source: Dataset) -> Dataset:
    """`source`, in which each column that has the same names as in `first` has them in that order."""
    orders = {
        name: [list(own).index(label) for label in wanted]
        for name, own in source.labels.items()
        if list(wanted := first.labels.get(name, own)) != list(own) and sorted(wanted) == sorted(set(own))
        if len(wanted) == len(own)
    }
    return ReorderedDataset(source, orders) if orders else source


class ReorderedDataset(View):
    def __init__(self, source: Dataset, orders: Mapping[str, list[int]]) -> None:
        super().__init__(source)
        self._orders = orders
        self.labels = {
            n: [own[i] for i in orders.get(n, range(len(own)))] for n, own in source.labels.items()
        }
        self.notes += (f"{source.path} takes the first source's order of names in {', '.join(orders)}",)

    def read_columns(
        self, indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, NDArray[Any]]]]:
        for index, read in self.source.read_columns(indices, names):
            yield index, {name: self._reordered(name, read[name], index) for name in names}

    def _episode(self, index: int) -> Episode:
        return ReorderedEpisode(self, index, self.source._episode(index))

    def _reordered(self, name: str, values: NDArray[Any], index: int) -> NDArray[Any]:
        if (order := self._orders.get(name)) is None:
            return values
        if values.shape[1:] != (len(order),):
            raise DatasetError(
                f"{self.source[index]} has rows of the shape {values.shape[1:]} in {name!r}, for "
                f"{len(order)} names; repair that episode, or leave it out"
            )
        return values[:, order]


class ReorderedEpisode(ViewEpisode):
    dataset: ReorderedDataset

    def _column(self, name: str) -> NDArray[Any]:
        return self.dataset._reordered(name, self.source.column(name), self.index)
