"""Batches that numpy would misread, threads, and the places that `save` writes to."""

import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kinoloom.norm_stats import NormStats, RunningStats, load, save

STATS = {"actions": NormStats(mean=[1.0], std=[2.0])}


def test_masked_rows_are_padding():
    masked = np.ma.masked_equal([[1, 10], [-999, -999], [3, 30]], -999)
    for batch in (masked, list(masked), masked.astype("f4")[None]):
        running = RunningStats()
        running.update(batch)
        assert (running.count, running.statistics().mean.tolist()) == (2, [2, 20])
    masked[0, 1] = np.ma.masked
    with pytest.raises(ValueError, match="masked in some dimensions only"):
        running.update(masked)
    running.update(masked, mask=~masked.mask.any(-1))
    assert running.count == 3


def test_whole_numbers_that_float64_would_round_are_refused():
    running, times = RunningStats(), 1_700_000_000_000_000_000 + np.arange(100)[:, None]
    for batch in (times, -times, times.astype(np.uint64), times.tolist()):
        with pytest.raises(ValueError, match="subtract an origin"):
            running.update(batch)
    running.update(np.vstack([times - times[0], times]), mask=np.arange(200) < 100)
    assert running.statistics().std[0] == pytest.approx(np.arange(100).std())


def test_values_of_one_dimension_are_not_taken_for_a_row():
    running = RunningStats()
    with pytest.raises(ValueError, match=r"batch\[:, None\]"):
        running.update(np.arange(200.0))
    running.update(np.arange(7.0))
    with pytest.raises(ValueError, match=r"batch\[:, None\]"):
        running.statistics()
    running.update(np.arange(7.0) + 2)
    assert running.statistics().mean.tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_threads_share_an_accumulator():
    rows, running = np.random.default_rng(0).normal(1, 1.5, (200_000, 3)), RunningStats()

    def count(batch):
        running.update(batch[:50])
        own = pickle.loads(pickle.dumps(RunningStats()))
        own.update(batch[50:])
        running.merge(own)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count, np.split(rows, 2000)))
    finally:
        sys.setswitchinterval(interval)
    assert running.count == len(rows)
    np.testing.assert_allclose(running.statistics().std, rows.std(axis=0), rtol=1e-9)


@pytest.mark.parametrize("folder", [".", "assets/lab/arm", "assets/pi0.5", "old.folder"])
def test_a_folder_gets_the_file_that_openpi_loads(tmp_path, folder):
    (tmp_path / "old.folder").mkdir()
    save(tmp_path / folder, STATS)
    assert json.loads((tmp_path / folder / "norm_stats.json").read_text())["norm_stats"]["actions"][
        "std"
    ] == [2]


def test_saving_keeps_a_link_and_a_mode(tmp_path):
    (target := tmp_path / "shared.json").write_text("old")
    target.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(target)
    save(link, STATS)
    assert link.is_symlink() and load(target) == STATS and target.stat().st_mode & 0o777 == 0o640
