"""The passes over a dataset. Each is a picklable function of one shard, and a small merge.

The first pass takes the moments, a sample and, if they fit, the tails. Otherwise later passes, usually one,
settle the quantiles.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kinoloom.norm_stats import ActionLayout, Moments, NormStats

from ..editing import executed_steps
from ..episode import Dataset
from ..errors import DatasetError
from ..parallel import ResultSpec, Runner, split
from .blocks import ValueBlock, read_blocks
from .plan import ActionChunks, Lane, RowSpec, StatsPlan, make_plan
from .selection import Bracket, Selection, Tally, thin
from .tails import Tails

SHARD_ROWS = (1 << 18, 1 << 20)
"""The least and most rows of a shard. Long ones waste less on row groups shared with a neighbour."""
TAIL_VALUES = 1 << 23
"""If the ends of the data that hold the quantiles fit in this many values, one pass keeps them."""
SAMPLE_VALUES = 1 << 22
"""The size of the first pass's sample, over all lanes. A dataset that fits needs no other pass."""
GATHERED_VALUES = 1 << 24
"""How many values a later pass may gather, over all brackets."""
LEAST_SAMPLE = 2000
"""The smallest sample of a lane or bracket: with fewer values, a pass would hardly narrow anything."""
VALUES_WORTH_PROCESSES = 1 << 29
"""Where a reader takes many episodes at once, and so seldom holds the interpreter's lock, threads count
fewer values than this as fast as processes would, and in less memory."""

_MOST_PASSES = 30
_PLOTTED_ROWS = 20_000


@dataclass(frozen=True)
class ColumnStats:
    """A column's statistics, with what a report of them needs."""

    stats: NormStats
    per_step: bool
    skipped: int
    """Frames left out for NaN or infinity."""
    distribution: ValueBlock
    """(D, M) values spread evenly over the ranks of each dimension, for drawing."""


@dataclass
class _Part:
    """What the first pass has seen of one shard."""

    moments: dict[Lane, Moments]
    samples: dict[Lane, ValueBlock]
    tails: dict[Lane, list[NDArray[Any]]]
    skipped: dict[str, int]


@dataclass
class _FirstPass:
    tails: dict[Lane, Tails]
    moments: dict[Lane, Moments] = field(default_factory=dict)
    samples: dict[Lane, list[ValueBlock]] = field(default_factory=lambda: defaultdict(list))
    skipped: Counter[str] = field(default_factory=Counter)

    def add(self, lane: Lane, moments: Moments, sample: ValueBlock) -> None:
        self.moments[lane] = self.moments[lane] + moments if lane in self.moments else moments
        self.samples[lane].append(sample)

    def part(self) -> _Part:
        samples = {lane: np.concatenate(some, axis=1) for lane, some in self.samples.items()}
        return _Part(
            self.moments, samples, {lane: each.kept() for lane, each in self.tails.items()}, self.skipped
        )

    def merge(self, part: _Part) -> None:
        for lane, moments in part.moments.items():
            with np.errstate(over="ignore", invalid="ignore"):  # Reported once, by `_usable`.
                self.add(lane, moments, part.samples[lane])
        for lane, kept in part.tails.items():
            self.tails[lane].merge(kept)
        self.skipped.update(part.skipped)


def compute_statistics(
    dataset: Dataset,
    columns: Sequence[str] | None = None,
    *,
    episodes: Iterable[int] | None = None,
    quantiles: Sequence[float] = (0.01, 0.99),
    chunk_steps: int | None = None,
    relative: Iterable[int] = (),
    layout: ActionLayout | None = None,
    per_step: bool = False,
    episode_end: Literal["cut", "pad", "drop"] = "cut",
    skip_nonfinite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    show_progress: bool = False,
    resume: bool = False,
) -> dict[str, NormStats]:
    """Statistics by column name, with the quantiles of `numpy.quantile`, in bounded memory.

    No picture is read and no process is started. The result does not depend on `workers` or `executor`.
    Steps whose actions are filler, or were not executed, do not count.

    Args:
        columns: By default the state and the actions, which may be none at all.
        episodes: Positions in the dataset, each counted once; by default all but the failures.
        quantiles: The levels to find.
        chunk_steps: Count the actions as a policy sees them, in chunks of this many steps from every frame.
            50 if `relative`, `per_step` or `episode_end` is given.
        relative: The dimensions of `Episode.actions` that count from their partners in `Episode.state`, at
            the chunk's first step. `action_layout` finds the partners, and which of them are rotations.
        layout: In place of `relative`: count the state, and chunks of actions, as this layout gives them to
            a network.
        per_step: Give the actions (H, D) statistics instead of pooling the steps.
        episode_end: What becomes of a chunk that passes the end of its episode, or a gap in its
            timestamps: "cut" counts its real steps, "pad" repeats the last action, and "drop" counts none.
        skip_nonfinite: Leave out a column's rows that hold NaN or infinity, instead of raising.
        workers: How many threads to use; by default one per core, up to 8.
        executor: Run the shards here instead, such as on a pool of processes or a cluster.
        resume: Keep each finished shard's result in the user's cache until the call succeeds, so that the
            same call after an interruption does only the others. The dataset must lie in files.

    Raises:
        DatasetError: A value is NaN or infinite, a file is damaged, or the arguments do not fit the dataset.
    """
    chunks = ActionChunks.from_options(chunk_steps, relative, per_step, episode_end)
    dataset = executed_steps(dataset)
    plan = make_plan(dataset, columns, episodes, chunks, skip_nonfinite, layout)
    with Runner(dataset, workers, executor, show_progress, resume=resume) as runner:
        measured = measure(plan, quantiles, runner)
    return {name: column.stats for name, column in measured.items()}


def measure(plan: StatsPlan, levels: Sequence[float], runner: Runner) -> dict[str, ColumnStats]:
    if not all(0 <= level <= 1 for level in levels):
        raise DatasetError(f"quantile levels must lie between 0 and 1, not {list(levels)}")
    if not plan.lanes:
        return {}
    spec, dataset = plan.spec, runner.dataset
    # Chunks multiply the work per frame, so their shards are shorter.
    work = dataset.lengths[plan.episodes] * (min(spec.chunks.steps, 16) if spec.chunks else 1)
    shards = split(plan.episodes, work, int(np.clip(work.sum() // 4, *SHARD_ROWS)))

    values = work.sum() * sum(map(spec.width, spec.shapes))
    if dataset.reads_in_bulk and values < VALUES_WORTH_PROCESSES:
        runner = replace(runner, processes=False)

    first_pass = _first_pass(plan, levels, shards, runner)
    selections, distributions = {}, defaultdict(list)
    for lane in plan.lanes:
        moments = _usable(dataset, lane, first_pass.moments.get(lane))
        sample = np.concatenate(first_pass.samples.pop(lane), axis=1)
        sample.sort(axis=1)
        if not first_pass.tails:
            selections[lane] = Selection(levels, int(moments.mass), sample, moments.min, moments.max)
        stride = 1 + sample.shape[1] // _PLOTTED_ROWS
        distributions[lane[0]].append(sample[:, stride // 2 :: stride].copy())
    _settle(selections, spec, shards, runner)
    finders = first_pass.tails or selections
    quantiles = {lane: each.quantiles(int(first_pass.moments[lane].mass)) for lane, each in finders.items()}

    measured = {}
    for name in spec.columns:
        lanes = [lane for lane in plan.lanes if lane[0] == name]
        per_step = lanes[0][1] is not None
        shape = (len(lanes), *spec.shapes[name]) if per_step else spec.shapes[name]
        stats = _stack(
            [first_pass.moments[lane] for lane in lanes], [quantiles[lane] for lane in lanes], shape, plan
        )
        measured[name] = ColumnStats(
            stats, per_step, first_pass.skipped[name], np.hstack(distributions[name])
        )
    return measured


def _first_pass(
    plan: StatsPlan, levels: Sequence[float], shards: list[list[int]], runner: Runner
) -> _FirstPass:
    spec = plan.spec
    tails = {lane: Tails(levels, rows, spec.width(lane[0])) for lane, rows in plan.lanes.items()}
    sampled = SAMPLE_VALUES
    if sum(each.values_kept for each in tails.values()) <= TAIL_VALUES:
        sampled //= 8  # It is only drawn.
    else:
        tails = {}
    sample_rows = max(LEAST_SAMPLE, sampled // sum(spec.width(name) for name, _ in plan.lanes))
    rates = {lane: sample_rows / rows for lane, rows in plan.lanes.items()}
    first_pass = _FirstPass(tails)
    # Shards start from what has been ruled out so far. One that gets an older copy is only slower.
    starts = {lane: merged.branch() for lane, merged in tails.items()}

    def merge(part: _Part) -> None:
        first_pass.merge(part)
        starts.update({lane: merged.branch() for lane, merged in tails.items()})

    keep = ResultSpec((spec, rates, tails and list(levels)), (_Part, Moments), "numbers")
    runner.map("pass 1", partial(_first_pass_shard, spec, rates, starts), shards, merge, keep)
    return first_pass


def _first_pass_shard(
    spec: RowSpec, rates: dict[Lane, float], tails: dict[Lane, Tails], dataset: Dataset, shard: list[int]
) -> _Part:
    first_pass = _FirstPass({lane: start.branch() for lane, start in tails.items()})
    rng = np.random.default_rng([1, shard[0]])
    for lane, block in read_blocks(dataset, spec, shard, first_pass.skipped):
        if not block.size:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            first_pass.add(lane, Moments.of(block), thin(block, rates[lane], rng))
        if tails:
            first_pass.tails[lane].add(block)
    return first_pass.part()


def _usable(dataset: Dataset, lane: Lane, moments: Moments | None) -> Moments:
    where = f"{dataset.path}: column {lane[0]!r}" + ("" if lane[1] is None else f" at step {lane[1]}")
    if moments is None:
        raise DatasetError(
            f"{where} has NaN or infinity in every row, or gaps in time that leave no such chunk; "
            "repair it, or choose other columns or shorter chunks"
        )
    if (overflowed := np.flatnonzero(~np.isfinite(moments.variance))).size:
        raise DatasetError(
            f"{where} has values too large to square in dimension {overflowed[0]}; repair them"
        )
    return moments


def _settle(
    selections: dict[Lane, Selection], spec: RowSpec, shards: list[list[int]], runner: Runner
) -> None:
    for number in range(2, _MOST_PASSES):
        brackets = {lane: selection.brackets for lane, selection in selections.items() if selection.brackets}
        if not brackets:
            return
        rate = GATHERED_VALUES / sum(bracket.expected for some in brackets.values() for bracket in some)
        totals = {lane: [Tally() for _ in some] for lane, some in brackets.items()}
        work = partial(_tally, spec, brackets, rate, number)
        keep = ResultSpec((spec, brackets, rate), (Tally,), "numbers")
        runner.map(f"pass {number}", work, shards, partial(_add, totals), keep)
        for lane in brackets:
            selections[lane].advance(totals.pop(lane))
    raise DatasetError(
        f"{runner.dataset.path} keeps changing while it is read; try again once it is complete"
    )


def _tally(
    spec: RowSpec,
    brackets: dict[Lane, list[Bracket]],
    rate: float,
    number: int,
    dataset: Dataset,
    shard: list[int],
) -> dict[Lane, list[Tally]]:
    rng = np.random.default_rng([number, shard[0]])
    tallies = {lane: [Tally() for _ in some] for lane, some in brackets.items()}
    for lane, block in read_blocks(dataset, spec, shard, Counter()):
        for bracket, tally in zip(brackets.get(lane, ()), tallies.get(lane, ()), strict=True):
            tally.add(block[bracket.dimension], bracket, max(rate, LEAST_SAMPLE / bracket.expected), rng)
    return {lane: [tally.joined() for tally in some] for lane, some in tallies.items()}


def _add(totals: dict[Lane, list[Tally]], tallies: dict[Lane, list[Tally]]) -> None:
    for lane, some in tallies.items():
        for total, tally in zip(totals[lane], some, strict=True):
            total.merge(tally)


def _stack(
    moments: list[Moments], quantiles: list[dict[float, Any]], shape: tuple[int, ...], plan: StatsPlan
) -> NormStats:
    """The lanes of one column as one set of statistics."""
    return NormStats(
        count=int(max(lane.mass for lane in moments)),
        mean=np.reshape([lane.mean for lane in moments], shape),
        std=np.reshape([lane.std for lane in moments], shape),
        min=np.reshape([lane.min for lane in moments], shape),
        max=np.reshape([lane.max for lane in moments], shape),
        quantiles={level: np.reshape([lane[level] for lane in quantiles], shape) for level in quantiles[0]},
        episodes=len(plan.episodes),
    )
