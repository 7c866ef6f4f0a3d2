import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from kinoloom.norm_stats import NormStats, RunningStats, mix

EXACT_ROWS = 32_768
LEVELS = np.linspace(0.01, 0.99, 99)

CASES = {
    "gripper": lambda rng, n: (rng.random(n) < 0.3).astype(float),
    "sorted": lambda rng, n: np.sort(rng.standard_normal(n)),
    "reversed": lambda rng, n: np.sort(rng.standard_normal(n))[::-1],
    "offset": lambda rng, n: rng.normal(1e6, 1e-3, n),
    "outlier": lambda rng, n: np.insert(rng.standard_normal(n - 1), n // 3, 1e12),
    "heavy tails": lambda rng, n: rng.standard_cauchy(n),
    "constant": lambda rng, n: np.full(n, 0.1),
    "integers": lambda rng, n: rng.integers(-1000, 1000, n),
}


def hard_columns(rows, seed=0):
    rng = np.random.default_rng(seed)
    return np.stack([make(rng, rows) for make in CASES.values()], axis=1)


def accumulate(*batches, **options):
    running = RunningStats(**options)
    for batch in batches:
        running.update(batch)
    return running


def rank_error(values, estimates):
    ordered = np.sort(values)
    below = np.searchsorted(ordered, estimates, "left") / len(values)
    through = np.searchsorted(ordered, estimates, "right") / len(values)
    return np.maximum(below - LEVELS, LEVELS - through).max()


def assert_moments_match(stats, data):
    data = data.astype(np.float64)
    assert stats.count == len(data)
    np.testing.assert_array_equal(stats.min, data.min(axis=0))
    np.testing.assert_array_equal(stats.max, data.max(axis=0))
    # Centred first, or numpy's own rounding of the mean would exceed the tolerance.
    middle = np.median(data, axis=0)
    std = (data - middle).std(axis=0)
    np.testing.assert_allclose(stats.std, std, rtol=1e-9, atol=0)
    mean = middle + (data - middle).mean(axis=0)
    assert (np.abs(stats.mean - mean) <= 1e-9 * np.abs(mean) + 1e-13 * std).all()


def merge_in_any_tree(draw, data, **options):
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=8)))
    batches = draw(st.permutations(np.split(data, cuts)))
    pool = [RunningStats(**options) for _ in range(draw(st.integers(1, 5)))]
    for batch in batches:
        draw(st.sampled_from(pool)).update(batch)
    while len(pool) > 1:
        other = pool.pop(draw(st.integers(0, len(pool) - 1)))
        draw(st.sampled_from(pool)).merge(pickle.loads(pickle.dumps(other)))
    return pool[0]


@given(st.data(), st.sampled_from(["f2", "f4", "f8", ">f8", "i1", "u1", "i4", "i8", "?"]))
def test_small_streams_equal_numpy_in_any_split_order_and_tree(choices, dtype):
    bounds = {"min_value": -1e4, "max_value": 1e4} if "f" in dtype else None
    bounds = {"min_value": -(2**53), "max_value": 2**53} if dtype == "i8" else bounds  # Others are refused.
    shapes = hnp.array_shapes(min_dims=2, max_dims=2, max_side=40)
    data = choices.draw(hnp.arrays(np.dtype(dtype), shapes, elements=bounds))
    running = merge_in_any_tree(choices.draw, data)
    assert_moments_match(running.statistics(), data)
    levels = [0, 0.01, choices.draw(st.floats(0, 1)), 0.99, 1]
    np.testing.assert_array_equal(running.quantile(levels), np.quantile(data.astype(float), levels, axis=0))


@pytest.fixture(scope="module")
def long_stream():
    return hard_columns(110_001)


@given(choices=st.data())
def test_long_streams_equal_numpy_in_any_split_order_and_tree(long_stream, choices):
    data = long_stream[:, [choices.draw(st.integers(0, len(CASES) - 1))]]
    running = merge_in_any_tree(choices.draw, data)
    assert_moments_match(running.statistics(), data)
    assert rank_error(data[:, 0], running.quantile(LEVELS)[:, 0]) <= 2e-4


@given(choices=st.data())
def test_moments_alone_equal_numpy_in_any_split_order_and_tree(long_stream, choices):
    data = long_stream[: choices.draw(st.integers(1, 6000))]
    stats = merge_in_any_tree(choices.draw, data, quantiles=()).statistics()
    assert_moments_match(stats, data)
    assert stats.q01 is None


def test_std_survives_a_large_offset_by_exact_arithmetic():
    data = np.random.default_rng(0).normal(1e6, 1e-3, (70_000, 1))
    data[40_000:] += 2e-3
    exact = [Fraction(value) for value in data[:, 0].tolist()]
    variance = sum(value**2 for value in exact) / len(exact) - (sum(exact) / len(exact)) ** 2
    assert accumulate(data).statistics().std[0] == pytest.approx(float(variance) ** 0.5, rel=1e-12, abs=0)


def test_quantiles_are_exact_up_to_the_stated_size():
    data = hard_columns(EXACT_ROWS)
    running = accumulate(*np.array_split(data, 77))
    np.testing.assert_array_equal(running.quantile(LEVELS), np.quantile(data, LEVELS, axis=0))


@pytest.mark.parametrize("case", CASES)
def test_ten_million_rows_keep_their_rank_in_a_megabyte(case):
    data = CASES[case](np.random.default_rng(1), 10_000_000)
    running = accumulate(*np.array_split(data[:, None], 1000))
    assert rank_error(data, running.quantile(LEVELS)[:, 0]) <= 2e-4
    assert len(pickle.dumps(running)) <= 1_000_000
    if case == "gripper":
        assert running.quantile([0.01, 0.99]).tolist() == [[0], [1]]


def test_errors_of_many_shards_do_not_add_up():
    data = np.random.default_rng(2).standard_normal((64 * 40_001, 1))
    pool = [accumulate(part) for part in np.split(data, 64)]
    while len(pool) > 1:
        pool[0].merge(pool[1])
        pool = [*pool[2:], pool[0]]
    assert rank_error(data[:, 0], pool[0].quantile(LEVELS)[:, 0]) <= 2e-4


def test_float64_after_float32_is_not_rounded():
    stats = accumulate(np.ones((40_000, 1), np.float32), np.array([[1 + 1e-12]])).statistics()
    assert stats.max[0] == 1 + 1e-12


def test_reading_merging_and_pickling_disturb_nothing(long_stream):
    first, second = long_stream[:50_000], long_stream[50_000:]
    batch = first.copy()
    running = accumulate(batch)
    batch[:] = 0
    running.statistics()
    receiver = RunningStats()
    receiver.merge(running)
    receiver.update(second)
    restored = pickle.loads(pickle.dumps(running))
    for accumulator in (running, restored):
        accumulator.update(second)
        assert accumulator.statistics() == accumulate(first, second).statistics()


def test_merging_with_itself_counts_every_row_twice(long_stream):
    running = accumulate(long_stream)
    running.merge(running)
    assert_moments_match(running.statistics(), np.concatenate([long_stream, long_stream]))


@pytest.mark.parametrize("per_step", [False, True])
def test_padding_is_never_counted(per_step):
    rng = np.random.default_rng(0)
    chunks = rng.standard_normal((6, 20, 4, 3))
    real = np.arange(4) < rng.integers(1, 5, (6, 20, 1))
    running = RunningStats(per_step=per_step)
    running.update(np.where(real[..., None], chunks, np.nan), mask=real)
    stats = running.statistics()
    groups = [chunks[:, :, step][real[..., step]] for step in range(4)] if per_step else [chunks[real]]
    assert stats.mean.shape == ((4, 3) if per_step else (3,))
    assert stats.count == len(groups[0])
    np.testing.assert_allclose(stats.std.reshape(-1, 3), [rows.std(axis=0) for rows in groups], rtol=1e-12)
    np.testing.assert_array_equal(stats.q99.reshape(-1, 3), [np.quantile(rows, 0.99, 0) for rows in groups])


@pytest.mark.parametrize(
    ("batch", "mask", "message"),
    [
        ([[1, 2, 3], [1, 2, np.nan]], None, r"dimension 2 holds NaN at batch\[1, 2\]"),
        ([[np.nan, 2, 3], [1, -np.inf, 3]], [False, True], "dimension 1 holds infinity"),
        ([[1, 2]], None, r"does not end in \(3,\)"),
        ([[1, 2, 3j]], None, "real numbers"),
        ([["1", "2", "3"]], None, "real numbers"),
        (1.0, None, "must have shape"),
        ([[1, 2, 3]], [True, True], "mask must have the shape"),
        ([[1, 2, 3]], [0.5], "booleans"),
    ],
)
def test_a_refused_batch_changes_nothing(batch, mask, message):
    running = accumulate(np.eye(3, dtype=np.float32))
    before = pickle.dumps(running)
    with pytest.raises(ValueError, match=message):
        running.update(batch, mask)
    assert pickle.dumps(running) == before


def test_skipped_rows_are_counted_across_merges():
    running = accumulate([[1, np.nan], [2, 4], [np.inf, np.inf]], skip_nonfinite=True)
    running.merge(accumulate([[4, 8], [np.nan, 0]], skip_nonfinite=True))
    assert (running.count, running.skipped) == (2, 3)
    assert running.statistics().mean.tolist() == [3, 6]


def test_torch_batches():
    torch = pytest.importorskip("torch")
    running = RunningStats()
    batch = torch.tensor([[1.0], [2.0], [9.0]], dtype=torch.bfloat16, requires_grad=True)
    running.update(batch, mask=torch.tensor([True, True, False]))
    assert running.statistics().mean.tolist() == [1.5]


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="no rows"):
        accumulate(np.empty((0, 3))).statistics()
    with pytest.raises(ValueError, match="between 0 and 1"):
        accumulate([[1]]).quantile(99)
    with pytest.raises(ValueError, match="shape"):
        accumulate([[1]]).merge(accumulate([[1, 2]]))
    with pytest.raises(ValueError, match="per step"):
        accumulate([[1]]).merge(accumulate([[1]], per_step=True))
    with pytest.raises(ValueError, match=r"quantiles=\(\)"):
        accumulate([[1]]).merge(accumulate([[1]], quantiles=()))
    running = RunningStats(per_step=True)
    running.update(np.ones((1, 2, 3)), mask=[[True, False]])
    with pytest.raises(ValueError, match="at step 1"):
        running.statistics()


def test_a_mixture_is_the_data_repeated_by_its_weights():
    rng = np.random.default_rng(0)
    small, large = rng.normal(10, 1, (20_000, 2)), rng.normal(0, 3, (200_000, 2))
    stats = mix([accumulate(small), accumulate(large), RunningStats()], weights=[1, 2, 0])
    repeated = np.concatenate([*[small] * 5, large])
    np.testing.assert_allclose(stats.mean, repeated.mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose(stats.std, repeated.std(axis=0), rtol=1e-9)
    for level, values in stats.quantiles.items():
        np.testing.assert_allclose((repeated <= values).mean(axis=0), level, atol=2e-4)
    assert len(stats.quantiles) == 7


def test_a_mixture_without_weights_pools_the_rows_of_each_step():
    chunks = np.random.default_rng(0).standard_normal((90, 4, 2))
    stats = mix([accumulate(part, per_step=True) for part in (chunks[:20], chunks[20:])])
    np.testing.assert_array_equal(stats.q01, np.quantile(chunks, 0.01, axis=0))


def test_stored_statistics_mix_without_inventing_quantiles():
    stats = mix([NormStats(mean=[0], std=[0], q99=[0]), accumulate([[4.0]])], weights=[3, 1])
    assert (stats.mean[0], stats.std[0]) == pytest.approx((1, np.std([0, 0, 0, 4])))
    assert (stats.q99, stats.min, stats.count) == (None, None, None)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        mix([accumulate([[1]]), accumulate([[2]])], weights)
