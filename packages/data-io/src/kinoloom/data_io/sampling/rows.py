"""The state and actions of episodes, as training takes them."""

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset
from ..errors import DatasetError

_KEPT_BYTES = 128 << 20


class Rows:
    """Each episode's state and actions, kept while there is room, as they cost more than a cached frame."""

    def __init__(self, dataset: Dataset, *, finite: bool) -> None:
        self._dataset, self._finite = dataset, finite
        self._kept: dict[int, dict[str, NDArray[np.float32]]] = {}
        self._kept_bytes = 0

    def of(self, index: int) -> dict[str, NDArray[np.float32]]:
        """The "state" and "actions" that the dataset has, each [T, D]."""
        if (numbers := self._kept.get(index)) is None:
            episode = self._dataset[index]
            columns = {"state": episode.state, "actions": episode.actions}
            numbers = {name: rows.astype(np.float32) for name, rows in columns.items() if rows is not None}
            for name, rows in numbers.items():
                if self._finite and len(bad := np.argwhere(~np.isfinite(rows))):
                    raise DatasetError(
                        f"{episode} has {rows[tuple(bad[0])]} in its {name}, at step {bad[0][0]}, dimension "
                        f"{bad[0][1]}; correct it, or leave the episode out"
                    )
            if self._kept_bytes < _KEPT_BYTES:
                self._kept[index] = numbers
                self._kept_bytes += sum(rows.nbytes for rows in numbers.values())
        return numbers
