"""`RunningStats` beside the 5000-bin histogram method of openpi and lingbot-vla.

uv run python benchmarks/running_stats.py speed       # time and error of both, at 32 and 1024 rows a batch
uv run python benchmarks/running_stats.py accuracy    # rank error and memory at 10 million rows
"""

import argparse
import time
import tracemalloc

import numpy as np

from kinoloom.norm_stats import RunningStats

DIMENSIONS = 14
LEVELS = np.array([0.01, 0.99])


class HistogramStats:
    """The peer's method: 5000 even bins per dimension, rebuilt whenever the range of any dimension grows."""

    BINS = 5000

    def __init__(self) -> None:
        self.count = 0

    def update(self, batch: np.ndarray) -> None:
        low, high = batch.min(axis=0), batch.max(axis=0)
        if not self.count:
            self.low, self.high = low, high
            self.edges = [self._edges(a - 1e-10, b + 1e-10) for a, b in zip(low, high, strict=True)]
            self.bins = np.zeros((len(low), self.BINS))
            self.powers = np.zeros((2, len(low)), batch.dtype)
        elif (low < self.low).any() or (high > self.high).any():
            self.low, self.high = np.minimum(low, self.low), np.maximum(high, self.high)
            for index, old in enumerate(self.edges):
                self.edges[index] = self._edges(self.low[index], self.high[index])
                self.bins[index] = np.histogram(old[:-1], self.edges[index], weights=self.bins[index])[0]
        self.count += len(batch)
        for row, values in zip(self.powers, (batch, batch * batch), strict=True):
            row += (values.mean(axis=0) - row) * (len(batch) / self.count)
        for index, edges in enumerate(self.edges):
            self.bins[index] += np.histogram(batch[:, index], edges)[0]

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        quantiles = [
            edges[np.searchsorted(bins.cumsum(), LEVELS * self.count)]
            for edges, bins in zip(self.edges, self.bins, strict=True)
        ]
        return np.transpose(quantiles), np.sqrt(np.maximum(self.powers[1] - self.powers[0] ** 2, 0))

    def _edges(self, low: float, high: float) -> np.ndarray:
        return np.linspace(low, high, self.BINS + 1)


class Ours(RunningStats):
    def result(self) -> tuple[np.ndarray, np.ndarray]:
        return self.quantile(LEVELS), self.statistics().std


def rank_error(ordered: np.ndarray, estimates: np.ndarray, levels: np.ndarray) -> float:
    """How far the levels lie outside the ranks that the estimates occupy in one sorted dimension."""
    below = np.searchsorted(ordered, estimates, "left") / len(ordered)
    through = np.searchsorted(ordered, estimates, "right") / len(ordered)
    return float(np.maximum(np.maximum(below - levels, levels - through), 0).max())


def speed(repeats: int) -> None:
    print(f"{DIMENSIONS} dimensions of N(0, 1); best of {repeats}; errors are the worst over dimensions")
    print("dtype    batch     rows  method      us/update  q01, q99 rank error  std error  speed-up")
    for dtype in (np.float32, np.float64):
        for batch_rows, rows in ((32, 1 << 17), (1024, 1 << 20)):
            data = np.random.default_rng(0).standard_normal((rows, DIMENSIONS)).astype(dtype)
            batches = np.split(data, rows // batch_rows)
            ordered = np.sort(data.T.astype(np.float64), axis=1)
            seconds = {"histogram": np.inf, "kinoloom": np.inf}
            results = {}
            for _ in range(repeats):
                for name, accumulator in (("histogram", HistogramStats()), ("kinoloom", Ours())):
                    start = time.perf_counter()
                    for batch in batches:
                        accumulator.update(batch)
                    seconds[name] = min(seconds[name], time.perf_counter() - start)
                    results[name] = accumulator.result()
            for name, (quantiles, std) in results.items():
                rank = max(rank_error(*pair, LEVELS) for pair in zip(ordered, quantiles.T, strict=True))
                print(
                    f"{dtype.__name__}  {batch_rows:5} {rows:8}  {name:10} "
                    f"{seconds[name] / len(batches) * 1e6:10.1f}  {rank:19.4%}  "
                    f"{np.abs(std / ordered.std(axis=1) - 1).max():9.0e}  "
                    f"{seconds['histogram'] / seconds[name]:7.1f}x"
                )


def accuracy(rows: int) -> None:
    rng = np.random.default_rng(0)
    cases = {
        "normal": lambda: rng.standard_normal(rows),
        "0/1 gripper": lambda: (rng.random(rows) < 0.3).astype(np.float64),
        "sorted": lambda: np.sort(rng.standard_normal(rows)),
        "reversed": lambda: np.sort(rng.standard_normal(rows))[::-1],
        "1e6 +- 1e-3": lambda: rng.normal(1e6, 1e-3, rows),
        "outlier of 1e12": lambda: np.insert(rng.standard_normal(rows - 1), rows // 3, 1e12),
        "Cauchy": lambda: rng.standard_cauchy(rows),
        "constant": lambda: np.full(rows, 0.1),
        "integers": lambda: rng.integers(-1000, 1000, rows),
    }
    levels = np.linspace(0.001, 0.999, 999)
    print(f"{rows:,} rows in batches of 1024; the worst of {len(levels)} quantiles")
    print("case             rank error  std error  most kB held between updates")
    for name, make in cases.items():
        data = make()
        running, held = RunningStats(), 0
        tracemalloc.start()
        for start in range(0, rows, 1024):
            running.update(data[start : start + 1024, None])
            held = max(held, tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        error = rank_error(np.sort(data), running.quantile(levels)[:, 0], levels)
        std = (data - data[0]).std()
        std_error = abs(running.statistics().std[0] - std) / (std or 1)
        print(f"{name:16} {error:10.4%}  {std_error:9.0e}  {held / 1000:8.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("subject", nargs="?", choices=["speed", "accuracy"], help="default: both")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=10_000_000, help="for accuracy")
    arguments = parser.parse_args()
    if arguments.subject != "accuracy":
        speed(arguments.repeats)
    if arguments.subject != "speed":
        accuracy(arguments.rows)
