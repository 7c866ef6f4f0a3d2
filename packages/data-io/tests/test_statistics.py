import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinoloom.data_io import Dataset, DatasetError, Episode, LeRobotWriter, compute_statistics, open_dataset
from kinoloom.data_io.formats.lerobot import parquet, tables
from kinoloom.data_io.stats import blocks, passes, selection

LEVELS = (0, 0.01, 0.1, 0.5, 0.99, 1)


class Untimed(Episode):
    task = ""

    def _column(self, *_):
        raise AssertionError("statistics need only read_columns, and the timestamps")

    _frames = _column


class Arrays(Dataset):
    path, format = Path("memory"), "arrays"

    def __init__(self, episodes):
        self.episodes, self.reads = episodes, 0
        self.columns = tuple(episodes[0])
        self.action_columns = tuple(name for name in self.columns if name.startswith("action"))
        self.state_columns = tuple(name for name in self.columns if name.startswith("state"))
        self.lengths = np.array([len(episode[self.columns[0]]) for episode in episodes])

    def _episode(self, index):
        return Untimed(self, index)

    def read_columns(self, indices, names):
        self.reads += len(indices)
        return ((index, {name: self.episodes[index][name] for name in names}) for index in indices)


def robot(lengths=(30, 4, 0, 1, 17), seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"state": rng.normal(size=(n, 4)).astype("f4"), "action": rng.normal(size=(n, 3))} for n in lengths
    ]


def assert_equals_numpy(stats, rows):
    rows = np.asarray(rows, np.float64)
    rows = rows.reshape(len(rows), *rows.shape[1:] or (1,))
    assert stats.count == len(rows)
    np.testing.assert_array_equal(stats.min, rows.min(0))
    np.testing.assert_array_equal(stats.max, rows.max(0))
    np.testing.assert_allclose(stats.mean, rows.mean(0), rtol=1e-9, atol=1e-13)
    np.testing.assert_allclose(stats.std, (rows - np.median(rows, 0)).std(0), rtol=1e-9)
    assert {0.01, 0.99} <= stats.quantiles.keys()
    for level, values in stats.quantiles.items():
        np.testing.assert_array_equal(values, np.quantile(rows, level, axis=0))


def shrink(patch, margin=5.0, tails=False):
    """Limits so low that small data takes many shards, blocks and passes."""
    patch.setattr(passes, "SHARD_ROWS", (3000, 3000))
    patch.setattr(passes, "SAMPLE_VALUES", 1)
    patch.setattr(passes, "TAIL_VALUES", 1 << 30 if tails else 0)
    patch.setattr(passes, "GATHERED_VALUES", 1)
    patch.setattr(passes, "LEAST_SAMPLE", 300)
    patch.setattr(blocks, "_BLOCK_VALUES", 10_000)
    patch.setattr(selection, "MARGIN_SIGMAS", margin)


def hard_columns(rng, n):
    ramp = np.sort(rng.normal(size=n))
    return np.stack(
        [
            rng.random(n) < 0.3,
            np.arange(n) >= round(0.01 * n),  # q01 falls on the step
            ramp,
            ramp[::-1],
            np.maximum(ramp, 0),
            rng.normal(1e6, 1e-3, n),
            np.insert(rng.normal(size=n - 1), n // 2, 1e12),
            rng.standard_cauchy(n),
            np.full(n, 0.1),
            rng.integers(-20, 20, n),
        ],
        axis=1,
    )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    frames=st.integers(1, 12_000),
    cuts=st.lists(st.floats(0, 1), max_size=12),
    dtypes=st.lists(st.sampled_from(["f4", "f8"]), min_size=13, max_size=13),
    margin=st.sampled_from([0.3, 5.0]),  # The first makes most brackets miss.
    levels=st.lists(st.sampled_from(LEVELS) | st.floats(0, 1), max_size=3),
    tails=st.booleans(),
)
def test_quantiles_are_exact_however_little_memory_there_is(frames, cuts, dtypes, margin, levels, tails):
    parts = np.split(
        hard_columns(np.random.default_rng(frames), frames), sorted(int(c * frames) for c in cuts)
    )
    parts = [part.astype(dtype) for part, dtype in zip(parts, dtypes, strict=False)]
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, margin, tails)
        stats = compute_statistics(
            Arrays([{"action": part} for part in parts]), quantiles=[0.01, 0.99, *levels]
        )
    assert_equals_numpy(stats["action"], np.concatenate(parts))


@pytest.mark.parametrize(("levels", "count"), [((0.01, 0.99), 1), ((0.01, 0.5, 0.6, 0.99), 2)])
def test_large_data_takes_one_pass_for_tails_and_two_otherwise(levels, count):
    rows = hard_columns(np.random.default_rng(0), 1_000_000).astype(np.float32)
    dataset = Arrays([{"action": part} for part in np.split(rows, 100)])
    assert_equals_numpy(compute_statistics(dataset, quantiles=levels, workers=1)["action"], rows)
    assert dataset.reads == 1 + count * 100


def chunk_rows(episodes, steps, relative, episode_end):
    """For each step, the rows that a plain loop over chunks counts."""
    rows = [[] for _ in range(steps)]
    for episode in episodes:
        length = len(episode["action"])
        for start in range(length - (steps - 1 if episode_end == "drop" else 0)):
            for step in range(steps if episode_end == "pad" else min(steps, length - start)):
                row = episode["action"][min(start + step, length - 1)].astype(np.float64)
                row[relative] -= episode["state"][start, relative]
                if np.isfinite(row).all():
                    rows[step].append(row)
    return rows


@pytest.mark.parametrize("episode_end", ["cut", "pad", "drop"])
@pytest.mark.parametrize("relative", [[], [0, 2]])
@pytest.mark.parametrize("tails", [False, True])
def test_chunks_equal_a_plain_loop(monkeypatch, episode_end, relative, tails):
    shrink(monkeypatch, tails=tails)
    episodes = robot((300, 4, 0, 1, 170, 6))
    episodes[0]["action"][7, 1] = episodes[4]["state"][3, 2] = episodes[4]["state"][9, 1] = np.nan
    expected = chunk_rows(episodes, 6, relative, episode_end)
    options = {"chunk_steps": 6, "relative": relative, "episode_end": episode_end, "skip_nonfinite": True}
    pooled = compute_statistics(Arrays(episodes), **options)
    assert_equals_numpy(pooled["action"], np.concatenate(expected))
    assert pooled["state"].count == 481 - 2
    per_step = compute_statistics(Arrays(episodes), ["action"], per_step=True, **options)["action"]
    np.testing.assert_array_equal(per_step.q99, [np.quantile(rows, 0.99, axis=0) for rows in expected])
    np.testing.assert_allclose(per_step.std, [np.std(rows, axis=0) for rows in expected], rtol=1e-9)


def test_chunks_have_50_steps_by_default_even_where_episodes_are_shorter():
    stats = compute_statistics(Arrays(robot()), relative=[1])["action"]
    assert_equals_numpy(stats, [row for rows in chunk_rows(robot(), 50, [1], "cut") for row in rows])
    assert compute_statistics(Arrays(robot((60,))), per_step=True)["action"].mean.shape == (50, 3)


def test_relative_dimensions_count_across_columns():
    def divide(episode):
        state, action = episode["state"], episode["action"]
        return {
            "state.a": state[:, :2],
            "state.b": state[:, 2:],
            "action.a": action[:, 0],
            "action.b": action[:, 1:],
        }

    stats = compute_statistics(
        Arrays([divide(episode) for episode in robot()]), chunk_steps=3, relative=[1, 2]
    )
    rows = np.concatenate(chunk_rows(robot(), 3, [1, 2], "cut"))
    assert_equals_numpy(stats["action.a"], rows[:, :1])
    assert_equals_numpy(stats["action.b"], rows[:, 1:])


def test_chosen_episodes_and_columns_of_any_shape_and_dtype():
    rng = np.random.default_rng(0)
    episodes = [
        {"done": rng.random(9) < 0.5, "pose": rng.normal(size=(9, 2, 3)), "tick": rng.integers(2**40, size=9)}
        for _ in range(4)
    ]
    assert compute_statistics(Arrays(episodes)) == {}
    stats = compute_statistics(Arrays(episodes), ["tick", "pose", "done"], episodes=np.array([3, 1, 3]))
    assert list(stats) == ["tick", "pose", "done"]
    for name in stats:
        assert_equals_numpy(stats[name], np.concatenate([episodes[1][name], episodes[3][name]]))


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinite")])
def test_the_first_bad_value_is_located(monkeypatch, value, word):
    shrink(monkeypatch)
    episodes = robot([700] * 20)
    episodes[11]["state"][0, 3] = episodes[19]["state"][5, 0] = value
    for options in ({}, {"columns": ["action"], "relative": [0]}):
        where = "episode 19, frame 5, dimension 0" if options else "episode 11, frame 0, dimension 3"
        with pytest.raises(DatasetError, match=f"'state' is {word} in {where}"):
            compute_statistics(Arrays(episodes), workers=2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["actoin"]}, "use any of: state, action"),
        ({"episodes": [5]}, "no episode 5"),
        ({"episodes": [2]}, "no frames"),
        ({"relative": [3]}, "actions have 3 dimensions; use a number below 3"),
        ({"per_step": True}, "chunks of at most 30"),
        ({"episode_end": "drop"}, "chunks of at most 30"),
        ({"episode_end": "wrap"}, "use one of cut"),
        ({"chunk_steps": 0}, "at least 1 step"),
        ({"columns": ["state"], "chunk_steps": 2}, "add action to the columns"),
        ({"quantiles": [99]}, "between 0 and 1"),
        ({"workers": 0}, "at least 1"),
    ],
)
def test_arguments_that_do_not_fit_are_explained(options, message):
    with pytest.raises(DatasetError, match=message):
        compute_statistics(Arrays(robot()), **options)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([np.ones((2, 3)), np.ones((2, 4))], r"episode 1 has shape \(2, 4\)"),
        ([np.full((2, 3), np.nan)], "in every row"),
        ([np.array([[0, 1e300], [0, -1e300]])], "too large to square in dimension 1"),
    ],
)
def test_columns_without_statistics_are_explained(parts, message):
    with pytest.raises(DatasetError, match=message):
        compute_statistics(Arrays([{"action": part} for part in parts]), skip_nonfinite=True)


@pytest.fixture
def stored(tmp_path):
    episodes = robot((900, 4, 1, 2500, 700, 4000, 33))
    with LeRobotWriter(tmp_path / "robot", 10, data_file_mb=0.35) as writer:
        for episode in episodes:
            writer.add_episode("", episode)
    return tmp_path / "robot", episodes


@pytest.mark.parametrize("tail_values", [0, 1 << 20])
def test_threads_and_processes_give_the_result_of_one_thread(stored, monkeypatch, tail_values):
    monkeypatch.setattr(passes, "TAIL_VALUES", tail_values)
    monkeypatch.setattr(passes, "SHARD_ROWS", (3000, 3000))
    monkeypatch.setattr(passes, "SAMPLE_VALUES", 1)
    dataset = open_dataset(stored[0])
    alone = compute_statistics(dataset, workers=1)
    assert compute_statistics(dataset, workers=3) == alone
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert compute_statistics(dataset, executor=pool) == alone
    assert_equals_numpy(alone["action"], np.concatenate([episode["action"] for episode in stored[1]]))


@pytest.mark.parametrize("group_rows", [1, 250, 10_000])
@pytest.mark.parametrize("indices", [range(7), [1, 4, 6], [3, 0, 0, 5]])
def test_bulk_reads_cross_batches_row_groups_and_files(stored, monkeypatch, group_rows, indices):
    monkeypatch.setattr(parquet, "_SCANNED_ROWS", 512)
    root, episodes = stored
    files = sorted(root.glob("data/*/*.parquet"))
    assert len(files) > 1
    for file in files[: 1 if group_rows == 1 else None]:
        pq.write_table(
            pq.read_table(file, columns=["state", "action", "episode_index"]), file, group_rows * 7
        )
    if sorted(indices) == list(indices):
        monkeypatch.delattr(tables.Tables, "read")  # The slow way is for irregular input only.
    read = list(open_dataset(root).read_columns(indices, ["action", "state"]))
    assert [index for index, _ in read] == list(indices)
    for index, columns in read:
        np.testing.assert_equal(columns, episodes[index])


def test_rows_are_found_in_the_wrong_file_and_interleaved(stored):
    root, episodes = stored
    first, second, *_ = sorted(root.glob("data/*/*.parquet"))
    one, two = pq.read_table(first), pq.read_table(second)
    pq.write_table(one.sort_by("frame_index"), second)
    pq.write_table(two, first)
    stats = compute_statistics(open_dataset(root))
    assert_equals_numpy(stats["state"], np.concatenate([episode["state"] for episode in episodes]))


def test_a_nan_that_pandas_stored_as_null_is_located(v2):
    file = v2 / "data/chunk-000/episode_000001.parquet"
    action = pa.array([[1, 2], [3, 4], [5, None]], pa.list_(pa.float32()))
    pq.write_table(pq.read_table(file).set_column(0, "action", action), file)
    with pytest.raises(DatasetError, match="NaN in episode 1, frame 2, dimension 1"):
        compute_statistics(open_dataset(v2))


@pytest.mark.parametrize("name", ["lerobot-v20-gr1-sim", "lerobot-v21-g1-real", "lerobot-v30-so101-sim"])
@pytest.mark.parametrize("in_one_pass", [True, False])
def test_real_datasets_equal_numpy(samples, monkeypatch, name, in_one_pass):
    if not in_one_pass:
        shrink(monkeypatch)
    dataset = open_dataset(samples / name)
    table = pa.concat_tables(map(pq.read_table, sorted((samples / name).glob("data/*/*.parquet"))))
    stats = compute_statistics(dataset, dataset.columns, quantiles=LEVELS)
    assert {"action", "observation.state"} <= stats.keys()
    for column in stats:
        assert_equals_numpy(stats[column], table[column].to_pylist())
