from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from kinoloom.data_io import (
    Clips,
    FrameCache,
    LeRobotWriter,
    Mixture,
    RandomCrop,
    open_dataset,
    split_episodes,
)
from kinoloom.data_io.pytorch import ClipStream
from kinoloom.data_io.sampling import permute


def test_clips_are_resampled_and_stay_inside_their_episode(v3, numbered):
    clips = Clips(open_dataset(v3), 5, fps=4, episodes=[0, 1])
    assert [numbered.read(clips[i].frames) for i in range(len(clips))] == [
        [0, 2, 5, 8, 10],
        [1, 3, 6, 9, 11],
        [50, 50, 51, 52, 52],
    ]
    assert (clips[1].steps.tolist(), clips[-1].episode, clips[-1].task) == ([1, 3, 6, 9, 11], 1, "task 1")


def test_a_wide_picture_is_cropped_rather_than_squeezed(tmp_path):
    frames = np.zeros((2, 32, 96, 3), np.uint8)
    frames[:, :, 32:64] = 255
    with LeRobotWriter(tmp_path / "wide", 10) as writer:
        writer.add_episode("", {}, {"top": frames})
    clip = Clips(open_dataset(tmp_path / "wide"), 2, size=(16, 16))[0]
    assert clip.frames.shape == (2, 16, 16, 3) and clip.frames.min() > 200


@pytest.mark.parametrize("crop", [None, RandomCrop(scale=(0.3, 0.9))])
def test_a_batch_equals_its_clips_one_by_one(v2, v3, crop):
    members = {
        name: Clips(open_dataset(path), 3, size=(16, 32), crop=crop, skip_bad=True)
        for name, path in (("v2", v2), ("v3", v3))
    }
    mixture = Mixture(members, {"v2": 1, "v3": 2})

    def check(skips):
        clips = mixture.batch(range(5, 35), seed=3, threads=2)
        for position, clip in enumerate(clips, 5):
            np.testing.assert_equal(vars(clip), vars(mixture.at(position, seed=3)))
        assert any(clip.skipped for clip in clips) == skips

    check(skips=False)
    next(v2.rglob("episode_000002.mp4")).unlink()
    check(skips=True)


def test_each_pass_shows_every_clip_once_in_a_new_order(v3):
    clips = Clips(open_dataset(v3), 2)

    def order(epoch, seed):
        chosen = (clips.at(epoch * len(clips) + n, seed) for n in range(len(clips)))
        return [(clip.episode, clip.steps[0]) for clip in chosen]

    assert len(set(order(0, 0))) == len(set(order(1, 0))) == len(clips) == 32
    assert order(0, 0) == order(0, 0) and order(0, 0) not in (order(1, 0), order(0, 1))


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 5000])
def test_the_shuffle_is_a_permutation_without_a_trend(count):
    order = [permute(i, count, "key") for i in range(count)]
    assert sorted(order) == list(range(count))
    if count > 1000:
        assert abs(np.corrcoef(order, range(count))[0, 1]) < 0.05
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("count", "share", "held"), [(1, 0.1, 0), (2, 0.9, 1), (4, 0.1, 1), (4, 0, 0), (200, 0.1, 20)]
)
def test_split_is_a_partition(count, share, held):
    training, held_out = split_episodes(count, share)
    assert sorted(training + held_out) == list(range(count)) and len(held_out) == held


def test_appending_episodes_hardly_changes_the_split():
    assert len(set(split_episodes(1000, 0.1)[1]) - set(split_episodes(1100, 0.1)[1])) < 10


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_samples_of_one_process(v3, tmp_path, numbered, start):
    clips = Clips(open_dataset(v3), 3, size=(16, 32), cache=FrameCache(tmp_path / "cache", 1 << 20))
    plain = ClipStream(Clips(open_dataset(v3), 3, size=(16, 32)), seed=4, numbers=True)
    assert len(list(islice(plain, 100))) == len(plain)
    expected = next(iter(DataLoader(plain, len(plain))))  # The parent has decoded before it forks.
    loader = DataLoader(
        ClipStream(clips, seed=4, numbers=True), 4, num_workers=2, multiprocessing_context=start
    )
    frames = torch.cat([batch["frames"] for batch in loader])
    assert frames.dtype == torch.uint8 and torch.equal(frames, expected["frames"])
    assert numbered.read(frames.flatten(0, 1).numpy()) == expected["actions"][..., 0].flatten().tolist()
