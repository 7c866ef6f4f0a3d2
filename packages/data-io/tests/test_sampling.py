"""Clip rules, tiles, windows, mixtures and splits, on episodes held in memory."""

import pickle
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from kinoloom.data_io import (
    Clips,
    Dataset,
    DatasetError,
    Episode,
    Mixture,
    RandomCrop,
    Windows,
    open_dataset,
    split_dataset,
)
from kinoloom.data_io.media.pictures import fit_frames
from kinoloom.data_io.pytorch import ClipStream, WindowStream
from kinoloom.data_io.sampling.cameras import tiles


class Made(Dataset):
    """A pixel holds (step, 10 times its camera's number, its column); an action, (episode, step)."""

    format, path = "made", Path("/made")
    cameras, columns, action_columns = ("a", "b", "c"), ("action",), ("action",)

    def __init__(self, lengths, fps=30, bad=(), rates=None):
        self.lengths, self.fps, self.bad, self._rates = np.array(lengths), fps, bad, rates

    def rates(self):
        return super().rates() if self._rates is None else np.array(self._rates, float)

    def _episode(self, index):
        return MadeEpisode(self, index)


class MadeEpisode(Episode):
    task = "wave"
    name = property(lambda self: f"demo_{self.index}")

    def fingerprint(self, camera):
        return f"{self.index}{camera}"

    def _column(self, name):
        rows = np.stack([np.full(len(self), self.index), np.arange(len(self))], 1).astype(float)
        return rows * (np.nan if self.index in self.dataset.bad else 1)

    def _frames(self, camera, steps, size, crop):
        if self.index in self.dataset.bad:
            raise DatasetError("the file is cut off")
        frames = np.empty((len(steps), 48, 64, 3), np.uint8)
        frames[..., 0], frames[..., 2] = steps[:, None, None], np.arange(64)
        frames[..., 1] = 10 * (1 + self.cameras.index(camera))
        return fit_frames(frames, size, crop)


@pytest.mark.parametrize(
    ("length", "rules", "steps", "padded"),
    [
        (17, {"long": "speedup"}, "0 2 4 6 8 10 12 14 16", 0),
        (17, {"long": "random_cut"}, "0 2 4 6 8 10 12 14 16", 0),
        (30, {"long": "speedup"}, "0 4 7 11 14 18 22 25 29", 0),
        (6, {"long": "speedup"}, "0 1 1 2 2 3 4 4 5", 0),
        (6, {"long": "speedup", "short": "pad_last"}, "0 2 4 5 5 5 5 5 5", 6),
        (6, {"short": "pad_last"}, "0 2 4 5 5 5 5 5 5", 6),
        (34, {"long": "random_cut", "source_fps": 60}, "0 4 8 12 16 21 25 29 33", 0),
        (1, {"long": "random_cut"}, "0 0 0 0 0 0 0 0 0", 0),
    ],
)
def test_long_and_short_episodes_follow_large_video_planner(length, rules, steps, padded):
    clips = Clips(Made([length]), 9, fps=16, **rules)
    assert len(clips) == 1
    for clip in (clips[0], clips.at(5)):
        assert clip.frames[:, 0, 0, 0].tolist() == clip.steps.tolist() == list(map(int, steps.split()))
        assert clip.padded == padded


def test_a_random_cut_reaches_every_start_and_a_fixed_one_is_centred():
    clips = Clips(Made([21]), 9, fps=16, long="random_cut")
    assert {clips.at(n).steps[0] for n in range(60)} == {0, 1, 2, 3, 4}
    assert clips[0].steps[0] == 2


def test_each_episode_is_resampled_by_its_own_rate():
    clips = Clips(Made([5, 13, 3], fps=None, rates=[10, 30, np.nan]), 3, fps=5)
    assert [clips[i].steps.tolist() for i in range(len(clips))] == [[0, 2, 4], [0, 6, 12], [0, 1, 2]]


def test_length_filters_include_their_ends():
    data = Made([4, 5, 0, 16, 17, 40, 41])
    assert Clips(data, 2, min_frames=5, max_frames=40).episodes.tolist() == [1, 3, 4, 5]
    assert Clips(data, 9, fps=16, long="speedup", short="discard").episodes.tolist() == [4, 5, 6]
    with pytest.raises(DatasetError, match=r"0 to 41 frames.*50 to 60"):
        Clips(data, 2, min_frames=50, max_frames=60)


def test_one_random_crop_serves_a_whole_clip_and_repeats():
    clips = Clips(Made([9]), 3, size=(24, 32), crop=RandomCrop(scale=(0.3, 0.6)))
    columns = [clips.at(n, seed=1).frames[..., 2] for n in range(12)]
    assert all((each == each[0]).all() for each in columns)
    assert len({each[0, 0, 0] for each in columns}) > 4
    assert np.array_equal(pickle.loads(pickle.dumps(clips)).at(3, seed=1).frames[..., 2], columns[3])
    assert np.ptp(clips[0].frames[..., 2]) >= 61


def test_random_crops_keep_to_their_ranges_or_take_the_centre():
    rng_key = Random(0)
    crops = np.array([RandomCrop().draw((900, 1600), (90, 160), rng_key) for _ in range(500)])
    areas, aspects = crops[:, 2] * crops[:, 3] / 900 / 1600, crops[:, 3] / crops[:, 2] * 9 / 16
    assert 0.799 < areas.min() < 0.81 and 0.98 < areas.max() <= 1
    assert 0.979 < aspects.min() < 0.985 and 1.015 < aspects.max() < 1.021
    assert (crops[:, :2] + crops[:, 2:] <= (900, 1600)).all()
    assert RandomCrop().draw((480, 640), (480, 832), rng_key) == (55, 0, 369, 640)


def test_cameras_are_tiled_row_by_row():
    frames = Clips(Made([4]), 2, size=(32, 40), camera=["c", "a", "b"])[1].frames
    assert frames[0, ::16, ::20, 1].tolist() == [[30, 10], [20, 0]]
    assert frames[:, 0, 0, 0].tolist() == [1, 2]
    assert tiles(2, (480, 832)) == [(0, 0, 480, 416), (0, 416, 480, 416)]
    assert tiles(2, (64, 33)) == [(0, 0, 32, 33), (32, 0, 32, 33)]


def test_a_description_changes_with_all_that_the_pixels_depend_on():
    def key(index=0, **changes):
        return Clips(Made([9, 9]), **{"num_frames": 3, "size": (8, 8)} | changes).describe(index)[0]

    others = [key(1), key(7), key(size=(8, 16)), key(fps=15), key(camera="b"), key(camera=["a", "b"])]
    assert len({key(), *others}) == 7 and key() == key(min_frames=2)


def test_an_episode_too_damaged_to_have_a_length_passes_the_length_filters():
    data = Made([6, 1, 1, 3], bad=[1])
    for rule in ({"min_frames": 4}, {"short": "discard"}):
        assert Clips(data, 4, **rule).episodes.tolist() == [0, 1]
    with pytest.raises(DatasetError, match="cut off"):
        Clips(Made([1], bad=[0]), 4, min_frames=4)[0]


def test_a_bad_episode_is_named_or_replaced_the_same_way_each_time():
    data = Made([6, 6, 6], bad=[1])
    with pytest.raises(DatasetError, match=r"episode 1 \(demo_1\) of /made: the file is cut off"):
        Clips(data, 2)[5]
    sound, skipping = Clips(Made([6, 6, 6]), 2), Clips(data, 2, skip_bad=True)
    for position in range(30):
        wanted, clip = sound.at(position), skipping.at(position)
        assert np.array_equal(clip.steps, Clips(data, 2, skip_bad=True).at(position).steps)
        if wanted.episode == 1:
            assert clip.episode != 1 and clip.skipped == "episode 1 (demo_1) of /made: the file is cut off"
        else:
            assert (clip.episode, clip.steps[0], clip.skipped) == (wanted.episode, wanted.steps[0], "")
    with pytest.raises(DatasetError, match=r"too many to skip.*cut off"):
        Clips(Made([6], bad=[0]), 2, skip_bad=True).at(0)


def test_windows_repeat_the_ends_and_mark_them():
    windows = Windows(Made([3, 8]), frames=[-1, 0], actions=range(4), cameras=["b"], fps=15)
    window = windows[4]
    assert (len(windows), window.episode, window.step, window.state) == (11, 1, 1, None)
    assert window.frames["b"][:, 0, 0, :2].tolist() == [[0, 20], [1, 20]]
    assert window.padded["frames"].tolist() == [True, False]
    assert window.actions.tolist() == [[1, 1], [1, 3], [1, 5], [1, 7]] and not window.padded["actions"].any()
    assert windows[1].actions[:, 1].tolist() == [1, 2, 2, 2]
    assert windows[1].padded["actions"].tolist() == [False, True, True, True]


def test_windows_refuse_nan_and_need_no_camera():
    with pytest.raises(DatasetError, match=r"episode 1 .*nan in its actions, at step 0"):
        Windows(Made([2, 2], bad=[1]), frames=[])[2]
    assert Windows(Made([2, 2], bad=[1]), frames=[], skip_bad=True)[2].episode == 0


def test_a_stream_of_windows_is_batched(v3, numbered):
    windows = Windows(open_dataset(v3), frames=[0, 2], actions=range(3))
    batch = next(iter(DataLoader(WindowStream(windows, seed=1), len(windows))))
    shown = numbered.read(batch["frames"]["top"].flatten(0, 1).numpy())
    assert shown == batch["actions"][:, ::2, 0].flatten().tolist()
    assert batch["padded"]["actions"].sum(0).tolist() == [0, 3, 6]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=6), st.integers(0, 10**12))
def test_any_stretch_of_a_mixture_has_the_asked_shares(weights, start):
    names = "abcdef"[: len(weights)]
    mixture = Mixture(dict.fromkeys(names, Clips(Made([3]), 1)), dict(zip(names, weights, strict=True)))
    counts = Counter(mixture.index_at(start + n) // 3 for n in range(200))
    for number, weight in enumerate(weights):
        assert abs(counts[number] - 200 * weight / sum(weights)) <= number + 1


def test_members_go_through_all_their_samples_before_repeating():
    members = {"small": Clips(Made([4]), 1), "large": Clips(Made([6, 6]), 1), "off": Clips(Made([1]), 1)}
    mixture = Mixture(members, {"small": 3, "large": 1, "off": 0}, relative=True)
    assert mixture.shares == {"large": 0.5, "small": 0.5}
    drawn = [mixture.at(position, seed=2) for position in range(24)]
    counts = Counter((clip.source, clip.episode, clip.steps[0]) for clip in drawn)
    assert sorted(counts.values()) == [1] * 12 + [3] * 4
    for position, clip in enumerate(drawn):
        same = mixture[mixture.index_at(position, seed=2)]
        assert (same.source, same.episode, same.steps[0]) == (clip.source, clip.episode, clip.steps[0])
    assert Counter(mixture[index].source for index in mixture.spread(6)) == {"large": 3, "small": 3}
    batch = next(iter(DataLoader(ClipStream(mixture, numbers=True), 16)))
    assert batch["actions"][:, 0, 1].tolist() == batch["frames"][:, 0, 0, 0, 0].tolist()


@pytest.mark.parametrize("weights", [{"b": 1}, {"a": 0}, {"a": -1}, {"a": float("nan")}])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        Mixture({"a": Clips(Made([3]), 1)}, weights)


def test_a_recording_stays_on_one_side():
    data = Made([5] * 60)
    data.recordings = np.arange(60) % 20
    training, held_out = split_dataset(data, 0.25)
    assert sorted(training + held_out) == list(range(60)) and len(held_out) == 15
    assert not set(data.recordings[training]) & set(data.recordings[held_out])


def test_the_files_own_parts_are_kept_unless_they_leak():
    data = Made([5] * 8)
    data.splits = {"Train": np.arange(4), "val": np.array([4, 5]), "test": np.array([6, 7])}
    assert split_dataset(data, 0.5) == ([0, 1, 2, 3], [4, 5])
    assert split_dataset(data, 0) == ([0, 1, 2, 3], [])
    assert [len(side) for side in split_dataset(data, 0.5, by_files=False)] == [4, 4]
    data.recordings = np.array([0, 1, 2, 3, 3, 4, 5, 6])
    assert split_dataset(data, 0.5) == ([0, 1, 2, 3], [5])
    data.splits = {"train": np.arange(8)}
    assert split_dataset(data, 0.3) == split_dataset(data, 0.3, by_files=False)
