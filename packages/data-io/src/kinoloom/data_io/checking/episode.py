"""The checks of one episode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..episode import Episode
from ..errors import DatasetError
from ..measuring.pictures import READ_FRAMES, measure, parts
from ..stats.surveying import Survey, describe, kind_of
from .findings import Recorder, listed

_DECODED_SIZE = (16, 16)
"""The size that frames are read at. They are decoded in full anyway; a small one saves converting colours."""
_LONGEST_STEP = 1.5
"""The longest step that is no gap, in periods. A lost frame makes one of two, and jitter stays well below."""
_RATE_TOLERANCE = 0.1


def check_columns(episode: Episode, usual: Survey, found: Recorder) -> int:
    """Check the numbers, and return a digest of the actions, or 0 where they cannot identify the episode."""
    dataset, present = episode.dataset, episode.columns
    trained_on = {*dataset.action_columns, *dataset.state_columns}
    actions = []
    for name in dict.fromkeys((*dataset.columns, *present)):
        unlike = found.fault if name in trained_on else found.note
        if name not in present:
            unlike("column", f"has no column {name!r}, which other episodes have")
            continue
        with found.reading("column", f"column {name!r}"):
            values = episode.column(name)
            if len(values) != len(episode):
                found.fault("column", f"column {name!r} has {len(values)} rows for {len(episode)} steps")
            kind = kind_of(values)
            if kind != (expected := usual.kinds.get(name, kind)):
                report = found.note if kind[1] == expected[1] else unlike
                report("column", f"column {name!r} is {describe(kind)}, but {describe(expected)} elsewhere")
            _check_finite(name, values, found)
            if name in dataset.action_columns:
                actions.append(values)
    if not actions or len(episode) < 2:
        return 0
    if all((values == values[:1]).all() for values in actions):
        found.note("column", "the action is the same at every step")
        return 0
    return xxhash.xxh3_64_intdigest(b"".join(values.tobytes() for values in actions))


def _check_finite(name: str, values: NDArray[Any], found: Recorder) -> None:
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return
    for word, test in (("NaN", np.isnan), ("infinite", np.isinf)):
        bad = test(values).reshape(len(values), -1)
        if bad.any():
            where = listed("step", np.flatnonzero(bad.any(1)))
            if bad.shape[1] > 1:
                where += f", in {listed('dimension', np.flatnonzero(bad.any(0)))}"
            found.fault("nonfinite", f"column {name!r} is {word} at {where}")


def check_timestamps(episode: Episode, found: Recorder) -> None:
    times = episode.timestamps_s
    if times is None or len(times) < 2:
        return
    if not np.isfinite(times).all():
        steps = listed("step", np.flatnonzero(~np.isfinite(times)))
        found.fault("timestamps", f"the timestamps are no numbers at {steps}")
        return
    periods = np.diff(times)
    # Video alone may have a variable rate by design, and has no actions to fall out of step with.
    report = found.fault if episode.columns else found.note
    if (stalled := np.flatnonzero(periods <= 0) + 1).size:
        report("timestamps", f"the timestamps repeat or go back at {listed('step', stalled)}")
    if stalled.size == periods.size:
        return
    period = float(np.quantile(periods[periods > 0], 0.5, method="lower"))
    if episode.fps and abs((times[-1] - times[0]) / len(periods) * episode.fps - 1) <= _RATE_TOLERANCE:
        period = 1 / episode.fps  # A coarse clock makes the median misleading.
    elif episode.fps and abs(period * episode.fps - 1) > _RATE_TOLERANCE:
        report("timestamps", f"the timestamps run at {1 / period:.3g} fps, but the rate is {episode.fps:g}")
    if (gaps := np.flatnonzero(periods > _LONGEST_STEP * period) + 1).size:
        report(
            "timestamps",
            f"the timestamps have a gap before {listed('step', gaps)}: up to {periods.max():.3g} s, "
            f"where a step takes {period:.3g} s",
        )


def check_camera(episode: Episode, camera: str, usual: Survey, quick: bool, found: Recorder) -> None:
    if camera not in episode.cameras:
        found.fault("pictures", f"has no camera {camera!r}, which other episodes have")
        return
    size = episode.frame_size(camera)
    if size != (expected := usual.sizes.get(camera, size)):
        found.note("pictures", f"camera {camera!r} is not {expected[1]}x{expected[0]}, as it is elsewhere")
    read = partial(measure, episode, camera, size=_DECODED_SIZE)
    try:
        measures = read(_steps(episode, quick))
    except DatasetError:
        read(np.arange(1))  # A missing file is told as such.
        if _read_all(episode, read, quick, f"camera {camera!r}", found):
            raise
        return
    if quick or measures.shift.any():
        return
    if not measures.peak.any():
        found.note("pictures", f"camera {camera!r} is black throughout")
    elif len(episode) > 1:
        found.note("pictures", f"camera {camera!r} shows one picture throughout")


def check_depth(episode: Episode, camera: str, quick: bool, found: Recorder) -> None:
    _read_all(episode, lambda steps: episode.depth(camera, steps), quick, f"the depth of {camera!r}", found)


def _steps(episode: Episode, quick: bool) -> NDArray[np.int64]:
    return np.unique([0, len(episode) - 1]) if quick else np.arange(len(episode))


def _read_all(
    episode: Episode, read: Callable[[NDArray[np.int64]], object], quick: bool, what: str, found: Recorder
) -> bool:
    """Read in batches, narrow the first that fails down to its steps, and tell whether all went well."""
    failed: list[int] = []
    cause = ""
    for batch in parts(_steps(episode, quick), READ_FRAMES):
        if not (error := _failure(read, batch)):
            continue
        if failed:  # Later batches count whole: in a long group of pictures, each try starts afresh.
            failed += batch.tolist()
        else:
            singly = {int(step): text for step in batch if (text := _failure(read, step[None]))}
            cause = next(iter(singly.values()), error)
            failed += singly or batch.tolist()
    if failed:
        found.fault("pictures", f"{what} cannot be decoded within {listed('step', failed)}: {cause}")
    return not failed


def _failure(read: Callable[[NDArray[np.int64]], object], steps: NDArray[np.int64]) -> str | None:
    try:
        read(steps)
    except DatasetError as error:
        return str(error)
    return None
