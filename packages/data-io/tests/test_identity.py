"""An episode's side of a split follows from what it holds."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from takes import STEPS, arrays, pictures, video, write_demos, write_videos
from xxhash import xxh3_64_intdigest

from kinoloom.data_io import (
    Clips,
    Dataset,
    DatasetError,
    EditedDataset,
    Episode,
    FrameCache,
    LeRobotWriter,
    Mixture,
    convert_to_lerobot,
    open_dataset,
    split_dataset,
    write_video,
)
from kinoloom.data_io.identity import number_digests, picture_digests, recording_keys
from kinoloom.data_io.identity.digests import scrambled
from kinoloom.data_io.identity.recordings import joined
from kinoloom.data_io.pytorch import EpisodeTrajectories, TrajectorySubset, split_traj_datasets
from kinoloom.data_io.sampling import split_together


class InMemory(Dataset):
    """A format that has only what every plugin must have."""

    format, path, columns = "memory", Path("/memory"), ("joints",)

    def __init__(self, takes, cameras=()):
        self.takes, self.cameras, self.lengths = list(takes), cameras, np.full(len(takes), STEPS)

    def _episode(self, index):
        return MemoryEpisode(self, index)


class MemoryEpisode(Episode):
    task = ""

    def _column(self, name):
        return np.arange(STEPS) * 0.5 + self.dataset.takes[self.index]

    def _frames(self, camera, steps, size, crop):
        return pictures(self.dataset.takes[self.index])[steps]


def held_out(dataset, takes, share=0.3):
    dataset = dataset if isinstance(dataset, Dataset) else open_dataset(dataset)
    training, held = split_dataset(dataset, share)
    assert sorted(training + held) == list(range(len(takes)))
    assert not {takes[index] for index in training} & {takes[index] for index in held}
    return {takes[index] for index in held}


def write_lerobot(path, takes, **changes):
    with LeRobotWriter(path, 10) as writer:
        for take in takes:
            columns = {"action": arrays(take)["actions"], "observation.state": arrays(take)["obs/state"]}
            writer.add_episode(f"as {len(takes)}", columns | changes, {"top": pictures(take)})
    return path


MAKERS = {
    "hdf5": lambda path, takes: write_demos(path / "demos.hdf5", takes),
    "videos": lambda path, takes: write_videos(path, {f"{n:03}": take for n, take in enumerate(takes)}),
    "plugin": lambda path, takes: InMemory(takes, ("top",)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_episodes_stay_on_their_sides_when_others_are_dropped_added_or_copied(tmp_path, make):
    takes = list(range(30))
    first = held_out(make(tmp_path, takes), takes)
    assert 3 <= len(first) <= 16
    for later in (takes[1:], [*takes, *range(30, 40)], takes[::-1], takes + takes):
        assert held_out(make(tmp_path, later), later) & set(takes) == first & set(later)


def test_the_share_is_met_and_a_lower_one_holds_out_a_subset():
    takes = list(range(4000))
    tenth, half = (held_out(InMemory(takes), takes, share) for share in (0.1, 0.5))
    assert tenth < half and abs(len(tenth) - 400) < 4 * 19 and abs(len(half) - 2000) < 4 * 32
    assert split_dataset(InMemory(takes), 0.1, seed=1)[1] != sorted(tenth)


@pytest.mark.parametrize("share", [0.001, 0.999])
def test_a_small_dataset_has_a_recording_on_each_side(share):
    assert sorted(map(len, split_dataset(InMemory([1, 2, 3, 1, 2, 3]), share))) == [2, 4]
    assert split_dataset(InMemory([5, 5]), share) == ([0, 1], [])
    (one, _), (training, held) = split_together([InMemory([1]), InMemory([1, 2])], share)
    assert (one, training, held) == ([0], [0], [1])


def test_keys_never_change():
    """Runs and conversions store them."""
    values = (np.arange(STEPS) * 0.5 + 1).astype("<f4")
    assert recording_keys(InMemory([1])).tolist() == [
        xxh3_64_intdigest(b"<f4(6, 1)" + values.tobytes()) | 2**63
    ]
    assert scrambled(np.zeros(1, np.uint64)).tolist() == [0xE220A8397B1DCDAF]  # SplitMix64's first output.


def test_a_key_follows_the_numbers_in_any_format_and_ignores_captions(tmp_path):
    takes = list(range(5))
    keys = recording_keys(open_dataset(write_demos(tmp_path / "demos.hdf5", takes)))
    rounded = [
        {name: it.astype("f4") if it.ndim == 2 else 255 - it for name, it in arrays(t).items()} for t in takes
    ]
    assert len(set(keys)) == 5
    assert (recording_keys(open_dataset(write_demos(tmp_path / "other.hdf5", rounded))) == keys).all()
    assert (recording_keys(open_dataset(write_lerobot(tmp_path / "lerobot", takes))) == keys).all()


@pytest.mark.parametrize("numbers", [np.zeros((STEPS, 2)), np.arange(2.0 * STEPS).reshape(-1, 2)])
def test_pictures_tell_episodes_apart_where_the_numbers_do_not(tmp_path, numbers):
    takes = [0, 1, 2, 3, 0]
    demos = [arrays(take) | {"actions": numbers, "obs/state": numbers} for take in takes]
    keys = recording_keys(open_dataset(write_demos(tmp_path / "demos.hdf5", demos)))
    assert len(set(keys)) == 4 and keys[0] == keys[4]


def test_black_pictures_do_not_join_episodes_with_other_numbers(tmp_path):
    def black(name, takes):
        demos = [arrays(take) | {"obs/top": 0 * pictures(0)} for take in takes]
        return open_dataset(write_demos(tmp_path / name, demos))

    members = [black("a.hdf5", range(9)), black("b.hdf5", range(9, 18))]
    assert split_together(members, 0.4) == [split_dataset(each, 0.4) for each in members]


def test_members_over_the_same_recordings_agree(tmp_path):
    takes = list(range(12))
    plain = open_dataset(write_lerobot(tmp_path / "plain", takes))
    relabelled = [arrays(take) | {"actions": -arrays(take)["actions"]} for take in takes]
    members = [plain, open_dataset(write_demos(tmp_path / "a.hdf5", takes[::-1]))]
    members += [open_dataset(write_demos(tmp_path / "b.hdf5", relabelled))]
    (_, first), (_, backwards), (_, third) = split_together(members, 0.4)
    assert first and first == third == sorted(11 - index for index in backwards)

    named = open_dataset(write_demos(tmp_path / "c.hdf5", takes, {"train": range(10), "valid": [10, 11]}))
    assert split_together([plain, named], 0.4) == [(takes[:10], [10, 11])] * 2


def test_copies_that_cross_the_files_own_split_are_not_scored(tmp_path):
    path = write_demos(tmp_path / "demos.hdf5", [0, 1, 2, 1, 3], {"train": [0, 1, 2], "valid": [3, 4]})
    assert split_dataset(open_dataset(path), 0.3) == ([0, 1, 2], [4])


def test_no_held_out_episode_of_the_bridge_sample_has_a_copy_in_training(samples):
    dataset = open_dataset(samples / "rlds-bridge")
    training, held = ({dataset[i].actions.tobytes() for i in side} for side in split_dataset(dataset, 0.2))
    assert held and len(training | held) == len(training) + len(held) == 25


def test_what_the_files_leave_out_stays_out(tmp_path):
    path = write_lerobot(tmp_path / "data", range(5))
    info = path / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"splits": {"train": "0:3"}}))
    training, held = split_dataset(dataset := open_dataset(path), 0.3)
    assert held and sorted(training + held) == [0, 1, 2]
    dataset.splits = {"val": np.array([0]), "test": np.array([1])}
    assert split_dataset(dataset, 0.3) == ([2, 3, 4], [0])


def test_the_scenes_of_a_take_are_one_recording_whichever_are_left(tmp_path):
    scenes = {f"take{n // 4}-Scene-{n % 4 + 1:03}": n for n in range(32)}
    first = held_out(write_videos(tmp_path, scenes), [n // 4 for n in range(32)])
    later = {name: n for name, n in scenes.items() if n % 4 == 3}
    assert first and held_out(write_videos(tmp_path, later), range(8)) == first


def test_the_spans_of_a_video_have_its_key(tmp_path):
    whole = recording_keys(open_dataset(write_videos(tmp_path, range(2))))
    (tmp_path / "metadata.csv").write_text(
        "video,caption,trim_start,trim_end\n001.mp4,a,0,3\n001.mp4,b,3,6\n000.mp4,c,1,4\n"
    )
    cut = open_dataset(tmp_path)
    assert cut.lengths.tolist() == [3, 3, 3] and (recording_keys(cut) == whole[[1, 1, 0]]).all()


def test_a_key_is_inherited_through_views_and_edits(tmp_path):
    source = open_dataset(write_demos(tmp_path / "demos.hdf5", range(4)))
    keys = recording_keys(source)
    assert (recording_keys(EditedDataset(source, state=[], action=["actions[1:2]"])) == keys).all()
    (edits := tmp_path / "edits.toml").write_text(
        '[[source]]\npath = "demos.hdf5"\ndrop = [0]\nepisodes.2 = { start = 1, stop = 4, task = "new" }\n'
        '[[source]]\npath = "demos.hdf5"\n'
    )
    assert (recording_keys(open_dataset(edits)) == keys[[1, 2, 3, 0, 1, 2, 3]]).all()


def test_a_key_is_inherited_through_conversions(tmp_path):
    source = open_dataset(write_videos(tmp_path / "videos", range(3)))
    convert_to_lerobot(source, tmp_path / "first", size=(32, 32), workers=1)
    convert_to_lerobot(
        first := open_dataset(tmp_path / "first"), tmp_path / "second", reencode=True, workers=1
    )
    assert not np.isin(picture_digests(first, first.cameras), picture_digests(source, source.cameras)).any()
    for name in ("first", "second"):
        assert (recording_keys(open_dataset(tmp_path / name)) == recording_keys(source)).all()

    stored = tmp_path / "first/meta/recordings.json"
    stored.write_text('{"version": 1, "recordings": [0, 1, 0]}')
    keys = recording_keys(open_dataset(tmp_path / "first"))
    assert keys[0] == keys[2] != keys[1]
    for text in ('{"version": 2, "keys": "abc"}', '{"version": 3, "keys": ""}', "[]"):
        stored.write_text(text)
        with pytest.raises(DatasetError, match=r"recordings\.json is no list of recordings"):
            open_dataset(tmp_path / "first")


def test_digests_are_read_once_and_follow_a_change_but_not_a_passing_fault(tmp_path, monkeypatch):
    def digests():
        dataset = open_dataset(tmp_path / "demos.hdf5")
        return np.stack([number_digests(dataset).state, picture_digests(dataset, dataset.cameras)], 1)

    def fail(*_):
        raise DatasetError("busy")

    write_demos(tmp_path / "demos.hdf5", range(3))
    with monkeypatch.context() as patch:
        patch.setattr(Episode, "frames", fail)
        assert not digests()[:, 1].any()
    first = digests()
    write_demos(tmp_path / "demos.hdf5", [0, arrays(1) | {"obs/top": pictures(9)}, 2])
    second = digests()
    assert first.all() and (first != second).tolist() == [[0, 0], [0, 1], [0, 0]]
    for name in ("frames", "column"):
        monkeypatch.setattr(Episode, name, fail)
    assert (digests() == second).all()


def test_a_large_video_is_not_read_whole(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(40, 96, 96, 3), dtype=np.uint8)
    write_video(path := tmp_path / "a.mp4", frames, 10)
    key, content = recording_keys(open_dataset(path)), bytearray(path.read_bytes())
    content[len(content) // 4 : len(content) // 4 + 1000] = bytes(1000)
    path.write_bytes(content)
    assert len(content) > 100_000 and recording_keys(open_dataset(path)) == key


def test_shared_marks_join_as_scipys_components():
    random = np.random.default_rng(0)
    for _ in range(20):
        marks = (random.integers(1, 400, (100, 3)) * (random.random((100, 3)) < [1, 0.7, 0.7])).astype(
            np.uint64
        )
        rows, columns = np.nonzero(marks)
        graph = coo_array((np.ones(len(rows)), (rows, 100 + marks[rows, columns].astype(int))), (500, 500))
        labels = connected_components(graph, directed=False)[1][:100]
        assert joined(marks).tolist() == [marks[labels == label, 0].min() for label in labels]


def test_trajectories_are_split_in_the_one_way(tmp_path):
    dataset = open_dataset(write_demos(tmp_path / "demos.hdf5", [*range(10), *range(10)]))
    sides = split_dataset(dataset, 0.25)
    for given in (dataset, EpisodeTrajectories(dataset)):
        assert tuple(part.indices for part in split_traj_datasets(given, 0.75)) == sides
    _, validation = split_traj_datasets(TrajectorySubset(dataset, range(5, 20)), 0.75)
    assert [index + 5 for index in validation.indices] == [index for index in sides[1] if index >= 5]
    dataset.splits = {"train": np.arange(3), "valid": np.array([4])}
    assert [part.indices for part in split_traj_datasets(dataset)] == [[0, 1, 2], [4]]


def test_the_frame_cache_serves_a_copy_of_a_video(tmp_path, monkeypatch):
    def frames(folder):
        return Clips(open_dataset(folder), STEPS, size=(8, 8), cache=FrameCache(tmp_path, 1 << 20))[0].frames

    first = frames(write_videos(tmp_path / "first", [0]))
    assert not np.array_equal(frames(write_videos(tmp_path / "first", [1])), first)
    (shutil.copytree(tmp_path / "first", tmp_path / "copy") / "001.mp4").write_bytes(video(0))
    monkeypatch.delattr(Episode, "frames")
    assert np.array_equal(frames(tmp_path / "copy"), first)


def test_a_mixture_of_a_thousand_members_keeps_their_shares():
    clips = Clips(InMemory([0], ("top",)), 1)
    weights = {f"{number:04}": 1 + number % 3 for number in range(1000)}
    mixture = Mixture(dict.fromkeys(weights, clips), weights)
    assert mixture.shares == pytest.approx({name: weight / 1999 for name, weight in weights.items()})
