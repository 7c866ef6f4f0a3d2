"""Each episode's share of the clips, its wordings, its bucket, and pictures among videos."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from kinoloom.data_io import (
    Clips,
    Dataset,
    DatasetError,
    Episode,
    check_dataset,
    convert_to_lerobot,
    open_dataset,
)
from kinoloom.data_io.sampling import BucketedClips, BucketMixture, NoClips

WIDE, TALL = (9, 48, 80), (9, 80, 48)


class Shapes(Dataset):
    """An episode for each (steps, height, width)."""

    format, cameras, fps = "made", ("top",), 10.0

    def __init__(self, path, *shapes):
        self.path, self.shapes, self.lengths = path, shapes, np.array([each[0] for each in shapes])

    def _episode(self, index):
        return Blank(self, index)


class Blank(Episode):
    task = "wait"

    def _column(self, name):
        raise NotImplementedError

    def _frames(self, camera, steps, size, crop):
        if not all(own := self.dataset.shapes[self.index][1:]):
            raise DatasetError("it is damaged")
        return np.zeros((len(steps), *(size or own), 3), np.uint8)


def test_a_long_episode_has_ten_times_the_median_share_and_shows_all_of_itself_in_turn(tmp_path):
    dataset = Shapes(tmp_path, *[(10, 4, 4)] * 7, (208, 4, 4))
    clips = Clips(dataset, 9)
    assert len(clips) == 7 * 2 + 20 and len(Clips(dataset, 9, max_share=None)) == 7 * 2 + 200
    passes = [clips.batch(range(n * len(clips), (n + 1) * len(clips)), seed=3) for n in range(10)]
    for drawn in passes:
        assert Counter(each.episode for each in drawn) == dict.fromkeys(range(7), 2) | {7: 20}
        assert sorted(each.steps[0] // 10 for each in drawn if each.episode == 7) == list(range(20))
    assert sorted(it.steps[0] for drawn in passes for it in drawn if it.episode == 7) == list(range(200))


def test_five_wordings_are_one_episode_of_which_each_clip_draws_one(tmp_path, tmp_path_factory, numbered):
    for name in "ab":
        numbered.encode(tmp_path / f"{name}.mp4", range(12), 10)
    wordings = [f"wording {number}" for number in range(5)]
    rows = [("a", ""), ("b", "alone"), ("a", wordings[:2]), *(("a", each) for each in wordings[2:])]
    lines = [json.dumps({"video": f"{name}.mp4", "caption": caption}) for name, caption in rows]
    (tmp_path / "metadata.jsonl").write_text("\n".join(lines))
    dataset = open_dataset(tmp_path)
    assert [(each.task, each.wordings) for each in dataset] == [(wordings[0], wordings), ("alone", ["alone"])]
    assert len(open_dataset(tmp_path, stated={"wordings": "apart"})) == 7

    clips = pickle.loads(pickle.dumps(Clips(dataset, 9, size=(16, 16))))
    tasks = [each.task for each in clips.batch(range(400), seed=1)]
    assert tasks[:24] == [clips.at(n, seed=1).task for n in range(24)]
    counts = Counter(tasks)
    assert counts.pop("alone") == 200 and sorted(counts) == wordings and min(counts.values()) > 25

    edits = tmp_path / "edits.toml"
    edits.write_text('[[source]]\npath = "."\ndrop = [1]\n[[source]]\npath = "."\nepisodes.0.task = "new"')
    assert [each.wordings for each in open_dataset(edits)] == [wordings, ["new"], ["alone"]]
    convert_to_lerobot(open_dataset(edits), out := tmp_path_factory.mktemp("converted"))
    assert [each.wordings for each in open_dataset(out)] == [wordings, ["new"], ["alone"]]


def test_captioned_pictures_are_episodes_of_one_step(tmp_path, numbered):
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    for name in ("a.png", "b.jpg", "bare.png", "c.webp"):
        Image.fromarray(pixels).save(tmp_path / name)
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(f"about {name}")
    assert len(open_dataset(tmp_path)) == 3
    numbered.encode(tmp_path / "b.mp4", range(12), 10)
    dataset = open_dataset(tmp_path)
    found = [(each.name, each.task, len(each)) for each in dataset]
    assert found == [("b.mp4", "about b", 12), ("a.png", "about a", 1), ("c.webp", "about c", 1)]
    assert dataset.fps == 10 and dataset.notes[0].endswith("b.jpg, bare.png")
    assert np.array_equal(dataset[1].frames("video", [0, 0]), [pixels, pixels])
    assert {(it.episode, "save it as PNG" in it.message) for it in check_dataset(dataset).faults} == {
        (2, True)
    }
    assert len(open_dataset(tmp_path, stated={"pictures": "ignored"})) == 1

    (tmp_path / "metadata.csv").write_text("image,text,crop_left\nbare.png,a part,10\nlost.png,gone,\n")
    part, lost = open_dataset(tmp_path)
    assert part.task == "a part" and np.array_equal(part.frames("video", [0])[0], pixels[:, 10:])
    with pytest.raises(DatasetError, match=r"lost\.png, the picture of episode 1, is missing"):
        lost.frames("video", [0])


def test_nothing_is_stretched_or_cropped_past_its_limit_unasked(tmp_path):
    dataset = Shapes(tmp_path, (49, 480, 640), (2, 480, 832), (13, 480, 832), (49, 1920, 1080), (1, 48, 83))
    uses = list(BucketedClips(dataset, [(49, 480, 832)]).uses())
    assert [each.share for each in uses] == [1 / 3, 0, 1 / 3, 0, 1 / 3]
    assert [each.stretch for each in uses] == [1, 48, 4, 1, 1]
    assert [round(each.cropped, 2) for each in uses] == [0.23, 0, 0, 0.68, 0]
    assert "max_stretch = 4" in uses[1].left_out and "max_crop = 0.5" in uses[3].left_out
    assert (uses[4].bucket, round(uses[4].enlarged)) == ((1, 480, 832), 10)
    assert len(BucketedClips(dataset, [(49, 480, 832)], max_stretch=48, max_crop=0.7)) == 5
    for episode, setting in ((1, "raise max_stretch"), (3, r"lose 68% at \[480, 832\].*raise max_crop")):
        with pytest.raises(NoClips, match=setting):
            BucketedClips(dataset, [(49, 480, 832)], episodes=[episode])


def test_an_episode_takes_the_nearest_aspect_then_length_then_size(tmp_path):
    buckets = [(17, 48, 80), (5, 24, 42), (17, 96, 160), TALL, (1, 64, 64)]
    nearest = {
        (40, 45, 80): (17, 48, 80),
        (16, 900, 1600): (17, 96, 160),
        (8, 900, 1600): (5, 24, 42),
        (40, 160, 90): TALL,
        (1, 45, 80): (1, 64, 64),
    }
    uses = BucketedClips(Shapes(tmp_path, *nearest), buckets).uses()
    assert [each.bucket for each in uses] == list(nearest.values())


def test_a_block_has_one_shape_and_every_episode_its_share(tmp_path):
    mixed = Shapes(tmp_path, (11, 9, 16), (10, 16, 9), (1, 16, 9), (9, 9, 16), (1, 0, 0))
    members = {"a": mixed, "b": Shapes(tmp_path, (12, 16, 9))}
    clips = {name: BucketedClips(each, [WIDE, TALL], skip_bad=True) for name, each in members.items()}
    mixture = BucketMixture(clips, {"a": 2, "b": 1}, block=4)
    drawn = mixture.batch(range(4 * 12), seed=5)
    assert all(len({each.frames.shape for each in drawn[n : n + 4]}) == 1 for n in range(0, 48, 4))
    assert Counter(each.frames.shape[:3] for each in drawn) == {WIDE: 20, TALL: 24, (1, 80, 48): 4}
    counts = Counter((it.source, 4 if it.skipped else it.episode) for it in drawn)
    assert counts == {(it.source, it.episode): pytest.approx(48 * it.share) for it in mixture.uses()}
    for position, clip in enumerate(drawn):
        for same in () if clip.skipped else (mixture.at(position, 5), mixture[mixture.index_at(position, 5)]):
            assert (same.source, same.episode, *same.steps) == (clip.source, clip.episode, *clip.steps)


def test_a_bucket_with_only_a_bad_episode_borrows_from_the_others(tmp_path):
    dataset = Shapes(tmp_path, (9, 9, 16), (9, 16, 9))
    clips = BucketedClips(dataset, [WIDE, TALL], skip_bad=True)
    dataset.shapes = (9, 9, 16), (9, 0, 0)
    assert (clips[1].frames.shape[:3], clips[1].episode) == (TALL, 0) and "episode 1" in clips[1].skipped
