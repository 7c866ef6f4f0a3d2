"""Batches of windows that are made whole, and statistics through an action layout."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from kinoloom.data_io import (
    Dataset,
    DatasetError,
    Episode,
    FrameCache,
    Mixture,
    RandomCrop,
    Windows,
    compute_statistics,
)
from kinoloom.data_io.media.pictures import fit_frames
from kinoloom.data_io.pytorch import WindowStream
from kinoloom.data_io.sampling import permute, rows, tiled
from kinoloom.data_io.stats import action_layout

SIZE, MB = (16, 16), 1 << 20


class Arm(Dataset):
    """A pixel holds (step, episode, 4 times its column). The state is the last action, in another order."""

    format, path, fps = "made", Path("/arm"), 10
    cameras, columns = ("a", "b"), ("state", "move", "turn")
    state_columns, action_columns = ("state",), ("move", "turn")
    labels = {"state": ["yaw", "x"], "move": ["x"], "turn": ["yaw"]}  # noqa: RUF012

    def __init__(self, lengths, damaged=()):
        self.lengths, self.damaged, self.decoded = np.array(lengths), damaged, []

    def _episode(self, index):
        return ArmEpisode(self, index)


class ArmEpisode(Episode):
    task = "reach"

    def task_at(self, step):
        return "reach" if step < 4 else f"lift {self.index}"

    def fingerprint(self, camera):
        return f"{self.index}{camera}"

    def path(self):
        steps = np.arange(len(self) + 1)
        return np.stack([100 * self.index + steps, np.pi + 0.3 * np.sin(steps / 5 + self.index)], 1)

    def _column(self, name):
        path = self.path()
        path[:, 1] = (path[:, 1] + np.pi) % (2 * np.pi) - np.pi
        return {"state": path[:-1, ::-1], "move": path[1:, :1], "turn": path[1:, 1:]}[name]

    def _frame_size(self, camera):
        return 48, 64

    def _frames(self, camera, steps, size, crop):
        if any((self.index, step) in self.dataset.damaged for step in steps.tolist()):
            raise DatasetError("the frame is damaged")
        self.dataset.decoded.append(len(steps))
        frames = np.empty((len(steps), 48, 64, 3), np.uint8)
        frames[..., 0], frames[..., 1], frames[..., 2] = steps[:, None, None], self.index, 4 * np.arange(64)
        return fit_frames(frames, size, crop)


def windows_of(dataset, **options):
    return Windows(
        dataset, **{"frames": [-2, 0], "state": [-1, 0], "actions": range(3), "size": SIZE} | options
    )


def assert_same(batch, other):
    assert batch.keys() == other.keys()
    for name, each in batch.items():
        if isinstance(each, dict):
            assert_same(each, other[name])
        elif isinstance(each, torch.Tensor):
            assert each.dtype == other[name].dtype and torch.equal(each, other[name]), name
        else:
            assert each == other[name], name


@pytest.mark.parametrize("positions", [range(5, 70), range(4090, 4100), [10**12, 3, 3, 77], [9]])
@pytest.mark.parametrize("room", [MB, 200])
def test_a_batch_holds_the_windows_of_its_positions(positions, room, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_KEPT_BYTES", room)
    lengths = np.array([7, 1, 0, 12, 5])
    windows = windows_of(Arm(lengths), cache=FrameCache(tmp_path, MB))
    for each in (windows, windows, pickle.loads(pickle.dumps(windows))):
        batch = each.arrays(positions, seed=3)
        indices = [permute(position % 25, 25, f"3:{position // 25}") for position in positions]
        assert batch.episode.tolist() == np.repeat(range(5), lengths)[indices].tolist()
        assert batch.step.tolist() == np.concatenate([range(n) for n in lengths])[indices].tolist()
        step, last, first = (
            batch.step[:, None],
            lengths[batch.episode, None] - 1,
            100 * batch.episode[:, None],
        )
        assert np.array_equal(batch.frames["b"][:, :, 0, 0, 0], (step + [-2, 0]).clip(0))  # noqa: RUF005
        assert np.array_equal(batch.frames["b"][:, 0, 0, 0, 1], batch.episode)
        assert np.array_equal(batch.state[..., 1], first + (step + np.arange(-1, 1)).clip(0))
        assert np.array_equal(batch.actions[..., 0], first + 1 + (step + np.arange(3)).clip(0, last))
        assert np.array_equal(batch.padded["actions"], step + np.arange(3) > last)
        assert batch.task == [
            each.dataset[e].task_at(s) for e, s in zip(batch.episode, batch.step, strict=True)
        ]


@pytest.mark.parametrize("options", [{}, {"tiled": True, "crop": RandomCrop()}, {"skip_bad": True}])
def test_a_mixtures_batch_is_its_samples_collated(options, tmp_path):
    damaged = [(0, 2)] * ("skip_bad" in options)

    def stream(cache):
        members = {"x": Arm([6, 9], damaged), "y": Arm([4, 4, 8], damaged)}
        members = {key: windows_of(each, cache=cache, **options) for key, each in members.items()}
        return WindowStream(Mixture(members, {"x": 2, "y": 1}), seed=1)

    plain = stream(None)
    wanted = default_collate([plain[position] for position in range(3, 40)])
    assert set(wanted["source"]) == {"x", "y"} and any(wanted["skipped"]) == bool(damaged)
    assert_same(plain.batch(range(3, 40)), wanted)
    assert_same(stream(FrameCache(tmp_path, MB)).batch(range(3, 40)), wanted)


def test_a_bad_window_in_a_batch_is_named():
    with pytest.raises(DatasetError, match="episode 1 of /arm: the frame is damaged"):
        windows_of(Arm([5, 5], [(1, 3)])).arrays(range(10))


def test_the_cache_is_filled_in_runs_where_all_frames_fit(tmp_path):
    data = Arm([200, 30])
    windows = windows_of(data, cameras=["a"], cache=FrameCache(tmp_path, MB))
    windows[210]
    assert data.decoded == [2]
    windows.arrays(range(230))
    assert sorted(data.decoded[1:]) == [30, 72, 128]
    large = Arm([200] * 9)
    windows_of(large, cameras=["b"], cache=FrameCache(tmp_path, MB)).arrays(range(9))
    assert max(large.decoded) == 2


def test_random_crops_keep_the_cache_and_fixed_windows_have_their_mean_view(tmp_path):
    data, crop = Arm([40]), RandomCrop(scale=(0.4, 0.6))
    windows = windows_of(data, cameras=["a"], crop=crop, cache=FrameCache(tmp_path, MB))
    columns = windows.arrays(range(200)).frames["a"][:, :, 0, :, 2] / 4
    fixed = windows[5].frames["a"][-1]
    assert data.decoded == [40] and np.array_equal(columns[:, 0], columns[:, 1])
    assert len(np.unique(columns[:, 0, 0])) > 5
    assert np.abs(columns[:, 0].mean(0) - fixed[0, :, 2] / 4).max() < 1.5
    assert np.ptp(fixed[0, :, 2]) / 4 == pytest.approx(48 * 0.5**0.5 * 15 / 16, abs=1.5)
    assert np.array_equal(tiled(data[0].frames("a", [5]), SIZE, crop), fixed)
    whole = windows_of(data, crop=crop, crop_source=True)[5].frames["a"]
    assert np.array_equal(whole, windows_of(data)[5].frames["a"])


def test_statistics_pair_by_name_and_go_the_short_way_round():
    data = Arm([30, 25, 40])
    layout = action_layout(data)
    assert (layout.partners, layout.relative) == ((1, 0), (0, 1))
    paths = [episode.path() for episode in data]
    changes = np.concatenate([path[1 + n :] - path[: -1 - n] for path in paths for n in range(4)])
    for options in ({"relative": [0, 1]}, {"layout": layout}):
        stats = compute_statistics(data, chunk_steps=4, **options)
        found = [np.concatenate([getattr(stats[n], q) for n in data.action_columns]) for q in ("q01", "q99")]
        assert np.allclose(found, np.quantile(changes, [0.01, 0.99], axis=0))
        spread = stats["state"].max[0] - stats["state"].min[0]
        assert spread == pytest.approx(0.6 if "layout" in options else 2 * np.pi, abs=0.05)
    with pytest.raises(DatasetError, match=r"/arm: relative lists 'z'.*x, yaw"):
        action_layout(data, relative=["z"])
