"""`tfds/` holds a dataset that tensorflow-datasets wrote, and the values that it read back."""

import gzip
import json
import os
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from kinoloom.data_io import DatasetError, open_dataset

TFDS = Path(__file__).parent / "tfds"
FIRST = "zoo-train.tfrecord-00000-of-00002"


@pytest.fixture
def zoo(tmp_path):
    return shutil.copytree(TFDS / "zoo", tmp_path / "sets/zoo") / "1.0.0"


@pytest.fixture(scope="module")
def expected():
    with np.load(TFDS / "values.npz") as values:
        return dict(values)


def edit_json(path, change):
    raw = json.loads(path.read_text())
    change(raw)
    path.write_text(json.dumps(raw))


def faults(dataset):
    return [*dataset.problems(), *(problem for episode in dataset for problem in episode.problems())]


def test_values_equal_those_of_tensorflow_datasets(zoo, expected):
    dataset = pickle.loads(pickle.dumps(open_dataset(zoo)))
    assert (dataset.format, dataset.name, dataset.notes, faults(dataset)) == ("rlds", "zoo", (), [])
    assert {*dataset.columns, *dataset.cameras, *dataset[0].depth_cameras} == set(expected)
    for name in dataset.columns:
        values = np.concatenate([episode.column(name) for episode in dataset])
        np.testing.assert_array_equal(values, expected[name], name, strict=True)
    assert len(dataset.cameras) == 5
    for name in dataset.cameras:
        frames = np.concatenate([episode.frames(name, range(len(episode))) for episode in dataset])
        assert (frames == expected[name]).all(), name
        assert np.array_equal(dataset[2].frames(name, [-1, 0, 0]), frames[[7, 4, 4]])
        assert dataset[2].frames(name, [], (4, 6)).shape == (0, 4, 6, 3)
    for name, unit in {"depth_mm": 1000, "image_with_depth": 1, "depth_tensor": 1}.items():
        true = expected[f"observation/{name}"][[7, 5]].reshape(2, 8, 12).astype(np.float32) / unit
        np.testing.assert_array_equal(dataset[2].depth(f"observation/{name}", [3, 1]), true, strict=True)


def test_roles_splits_and_texts(zoo, expected):
    dataset = open_dataset(zoo)
    assert dataset.lengths.tolist() == [3, 1, 4, 2, 1]
    assert {name: part.tolist() for name, part in dataset.splits.items()} == {
        "train": [0, 1, 2],
        "test": [3, 4],
    }
    assert (dataset.cameras[0], dataset.state_columns) == ("observation/image", ("observation/state",))
    parts = [expected[f"action/{name}"][:3] for name in ("open_gripper", "terminate_episode", "world_vector")]
    assert np.array_equal(dataset[0].actions, np.column_stack(parts))
    episode = dataset[2]
    assert (episode.name, episode.task, episode.task_at(-1)) == (
        "train/2.npy",
        "pousse train 2",
        "lâche train 2",
    )
    assert len({each.fingerprint(camera) for each in dataset for camera in dataset.cameras}) == 25


def test_opens_from_the_folders_above(zoo):
    shutil.copytree(zoo, zoo.with_name("0.10.0"))
    assert open_dataset(zoo.parent).path == open_dataset(zoo.parents[1]).path == zoo
    shutil.copytree(zoo, zoo.parents[1] / "other/1.0.0")
    with pytest.raises(DatasetError, match=r"2 RLDS datasets.*other, zoo"):
        open_dataset(zoo.parents[1])


def test_the_index_is_built_once_and_a_read_takes_only_its_part(zoo, user_cache, monkeypatch):
    before, sizes, pread = sorted(zoo.iterdir()), [], os.pread
    open_dataset(zoo)
    assert sorted(zoo.iterdir()) == before and len(list(user_cache.glob("indexes/rlds-*"))) == 1
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    episode = open_dataset(zoo)[2]
    assert not sizes
    episode.frames("observation/image", [3])
    episode.column("reward")
    assert 288 < sum(sizes) < 600  # The episode has 15 kB.


def test_a_subset_of_the_shards_opens(zoo):
    whole = [episode.name for episode in open_dataset(zoo)]
    for shard in (zoo / FIRST, *zoo.glob("*-test.*")):
        shard.unlink()
    dataset = open_dataset(zoo)
    assert [episode.name for episode in dataset] == whole[2:3] and list(dataset.splits) == ["train"]
    assert "only 1 of 4 shards" in dataset.notes[0]
    assert "is missing, as are 2 more" in faults(dataset)[0]
    next(zoo.glob("*.tfrecord*")).unlink()
    with pytest.raises(DatasetError, match=f"none of the shards.*{FIRST}"):
        open_dataset(zoo)


@pytest.mark.parametrize(
    ("damage", "lost", "message"),
    [
        (lambda data: data[:-100], 1, "cut off"),
        (lambda data: b"", 0, "absent"),
        (lambda data: b"\1" + data, 0, "damaged header"),
        (gzip.compress, 0, "gzip"),
        (lambda data: data[:12] + b"\xff" * 40 + data[52:], 0, "damaged"),
    ],
)
def test_a_damaged_shard_spoils_only_its_own_episodes(zoo, expected, damage, lost, message):
    open_dataset(zoo)
    (zoo / FIRST).write_bytes(damage((zoo / FIRST).read_bytes()))
    dataset = open_dataset(zoo)
    assert len(dataset) == 5 and dataset.notes and FIRST in faults(dataset)[0]
    assert np.array_equal(dataset[2].column("reward"), expected["reward"][4:8])
    with pytest.raises(DatasetError, match=f"{FIRST}.*episode {lost}.*{message}"):
        dataset[lost].column("reward")


def test_any_changed_byte_is_found_and_none_escapes_as_another_error(zoo):
    data, random = (zoo / FIRST).read_bytes(), np.random.default_rng(0)
    for at in random.integers(len(data), size=25):
        (zoo / FIRST).write_bytes(data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :])
        dataset = open_dataset(zoo)
        assert faults(dataset)
        for episode in dataset[:2]:
            with suppress(DatasetError):
                assert all(len(episode.column(name)) == len(episode) for name in episode.columns)
            with suppress(DatasetError):
                assert all(len(episode.frames(name, [0])) == 1 for name in episode.cameras)


def test_metadata_that_disagrees_with_the_records(zoo):
    def change(raw):
        step = raw["featuresDict"]["features"]["steps"]["sequence"]["feature"]["featuresDict"]["features"]
        step["reward"]["tensor"]["shape"] = {"dimensions": ["3"]}
        step["ghost"], step["sound"] = step["is_first"], {"audio": {}}

    edit_json(zoo / "features.json", change)
    edit_json(zoo / "dataset_info.json", lambda raw: raw["splits"][0].update(shardLengths=["1", "7"]))
    dataset = open_dataset(zoo)
    assert "sound is not read" in dataset.notes[0] and "hold 5 episodes" in dataset.notes[1]
    found = "\n".join(faults(dataset))
    assert all(part in found for part in ("says 7", "ghost of episode 0", "1 steps, not 3"))
    with pytest.raises(DatasetError, match="3 values for 3 steps of shape"):
        dataset[0].column("reward")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("dataset_info.json", lambda raw: raw.update(fileFormat="array_record"), "'array_record' files"),
        ("dataset_info.json", lambda raw: raw.pop("splits"), "lacks 'splits'"),
        ("dataset_info.json", lambda raw: raw.update(name="../zoo"), "outside the dataset"),
        ("features.json", lambda raw: raw["featuresDict"]["features"].pop("steps"), "not RLDS"),
        ("features.json", lambda raw: raw.update(featuresDict=3), "features.json is not as"),
    ],
)
def test_bad_metadata_is_named(zoo, name, change, message):
    edit_json(zoo / name, change)
    with pytest.raises(DatasetError, match=message) as caught:
        open_dataset(zoo)
    assert str(caught.value).count(name) == 1


def test_shards_outside_are_read_when_allowed(zoo):
    template = "../{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}-of-{NUM_SHARDS}"
    edit_json(
        zoo / "dataset_info.json", lambda raw: [s.update(filepathTemplate=template) for s in raw["splits"]]
    )
    for shard in zoo.glob("*.tfrecord*"):
        shard.rename(zoo.parent / shard.name)
    assert open_dataset(zoo, allow_outside=True)[4].task == "pousse test 1"


def test_the_real_sample(samples):
    dataset = open_dataset(samples / "rlds-bridge")
    assert (dataset.name, dataset.lengths.tolist(), faults(dataset)) == ("bridge_dataset", [10] * 50, [])
    assert dataset.cameras == tuple(f"observation/image_{n}" for n in range(4))
    tasks = {
        "train": "put cup from counter or drying rack into sink",
        "val": "flip pot upright which is in sink",
    }
    for split, indices in dataset.splits.items():
        assert dataset[indices[0]].task == tasks[split]
        assert sum(dataset[i].actions.sum(dtype=np.float64) for i in indices) == pytest.approx(179.191858)
    assert dataset[0].state.shape == (10, 7)
    assert dataset[0].frames("observation/image_0", [0]).any()
    assert not dataset[0].frames("observation/image_3", [0]).any()
