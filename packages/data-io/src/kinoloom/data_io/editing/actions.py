"""The steps of a dataset that teach something about actions."""

import numpy as np
from numpy.typing import NDArray

from ..episode import Dataset
from ..errors import DatasetError
from .cuts import Cut, CutDataset
from .view import EditedDataset


def executed_steps(dataset: Dataset) -> Dataset:
    """A view in which every step has an action that was executed, and that followed its observation.

    It applies the facts `filler`, `executed` and `observation`. Episodes keep their numbers. Where those
    facts ask for nothing, as they do of the result, it is the dataset itself.
    """
    filler, flag = dataset.fact("filler").value, dataset.fact("executed").value
    lead = int(dataset.fact("observation").value == "after")
    if not dataset.action_columns or not (filler or flag or lead):
        return dataset
    if lead and (shared := {*dataset.action_columns} & {*dataset.state_columns}):
        # Such a column must move as the action and stay as the state, so the action takes it as a slice.
        actions = [f"{name}[:]" if name in shared else name for name in dataset.action_columns]
        dataset = EditedDataset(dataset, action=actions)
    by_length = {n: _steps(np.ones(n, bool), filler, lead) for n in np.unique(dataset.lengths).tolist()}
    cuts = []
    for index, length in enumerate(dataset.lengths.tolist()):
        steps = by_length[length]
        try:
            if length == 1:  # It may be too damaged to count.
                dataset[index].column(dataset.action_columns[0])
            if flag and len(executed := dataset[index].column(flag).reshape(-1) != 0) == length:
                steps = _steps(executed, filler, lead)
        except DatasetError:  # It must keep a step, so that whoever reads it reports the damage.
            steps = steps if len(steps) else range(1)
        cuts.append(Cut(index, steps))
    view = CutDataset(dataset, cuts, lead=lead)
    for key, value in (("filler", ()), ("executed", ""), ("observation", "before")):
        view.know(key, value, origin=dataset.fact(key).origin)
    return view


def _steps(executed: NDArray[np.bool_], filler: list[int], lead: int) -> range | NDArray[np.int64]:
    """The steps whose observations come before the `executed` actions that are no filler."""
    length = len(executed)
    executed[[step for step in filler if -length <= step < length]] = False
    steps = np.flatnonzero(executed[lead:])
    if len(steps) and steps[-1] - steps[0] >= len(steps):
        return steps
    return range(steps[0], steps[-1] + 1) if len(steps) else range(0)
