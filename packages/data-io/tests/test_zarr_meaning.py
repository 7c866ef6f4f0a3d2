"""What a replay buffer means: its videos, UMI's actions, absent chunks, and very large ones."""

import shutil

import numcodecs
import numpy as np
import pytest
import zarr

import fastdecode
from kinoloom.data_io import DatasetError, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.formats.zarr import array, stores

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9000\n"


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def write(path, ends, arrays, chunks=None, **storage):
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.array(ends))
    for name, values in arrays.items():
        shape = (*(chunks or values.shape), *values.shape[len(chunks or values.shape) :])[: values.ndim]
        root.create_array(f"data/{name}", data=values, chunks=shape, **storage)
    return path


def test_videos_serve_the_steps_at_their_own_times(tmp_path, numbered):
    ticks = [np.arange(8), np.array([0, 1, 2, 5, 6, 7, 8, 9]), np.arange(8), np.arange(8)]
    times = np.concatenate([1.7e9 + 100 * number + each / 10 for number, each in enumerate(ticks)])
    arrays = {"action": noise(0, 32, 6), "robot_eef_pose": noise(1, 32, 6), "timestamp": times}
    path = write(tmp_path / "replay_buffer.zarr", [8, 16, 24, 32], arrays)
    for episode, frames in {1: 30, 2: 24, 3: 12, 7: 2}.items():
        numbered.encode(tmp_path / f"videos/{episode}/0.mp4", 50 * (episode % 4) + np.arange(frames), 30)
    for place in (path, tmp_path):
        dataset = open_dataset(place)
        assert (dataset.cameras, dataset.fps, dataset.state_columns) == (
            ("camera_0",),
            10,
            ("robot_eef_pose",),
        )
    for episode in (1, 2):
        shown = numbered.read(dataset[episode].frames("camera_0", range(8)))
        assert shown == (50 * episode + 3 * ticks[episode]).tolist()
    assert dataset[1].frame_size("camera_0") == (32, 64) and "7/0.mp4" in dataset.notes[0]
    for episode, message in {
        0: r"0/0\.mp4, the video of episode 0, is missing",
        3: r"ends at 0\.37 s",
    }.items():
        with pytest.raises(DatasetError, match=message):
            dataset[episode].frame_size("camera_0")
    before = list(dataset.fingerprints()), dataset[2].fingerprint("camera_0")
    numbered.encode(tmp_path / "videos/2/0.mp4", range(24), 30)
    assert list(dataset.fingerprints()) != before[0] and dataset[2].fingerprint("camera_0") != before[1]


def test_umi_acts_by_the_poses_of_its_grippers(tmp_path):
    widths = {"eef_pos": 3, "eef_rot_axis_angle": 3, "gripper_width": 1}
    poses = {
        f"robot{arm}_{k}": noise([arm, n], 9, w) for arm in (0, 1) for n, (k, w) in enumerate(widths.items())
    }
    path = write(tmp_path / "umi.zarr", [4, 9], poses | {"robot0_demo_end_pose": noise(5, 9, 6)})
    episode = open_dataset(path)[1]
    assert np.array_equal(episode.actions, np.hstack(list(poses.values()))[4:])
    assert np.array_equal(episode.state, episode.actions)
    zarr.open_group(path).create_array("data/action", data=noise(6, 9, 2))
    assert np.array_equal(open_dataset(path)[1].actions, noise(6, 9, 2)[4:])
    (path / "data/action/.zarray").write_text("{")
    assert open_dataset(path)[1].actions is None


@pytest.mark.parametrize("lost", [0, 1, 2])
@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_lost_chunk_spoils_only_its_episode(tmp_path, lost, fill):
    actions = 200 + noise(0, 55, 2)  # The last chunk is padded with the fill value.
    path = write(tmp_path / "set.zarr", [20, 40, 55], {"action": actions}, (20,), fill_value=fill)
    (path / f"data/action/{lost}.0").unlink()
    for episode in open_dataset(path):
        if episode.index == lost:
            with pytest.raises(DatasetError, match=rf"action/{lost}\.0 is missing"):
                episode.column("action")
        else:
            assert np.array_equal(episode.actions, actions[20 * episode.index :][:20])
    assert main(["stats", str(path)]) == 2


@pytest.mark.parametrize("chunks", [(20,), (20, 1)])
def test_chunks_that_zarr_left_out_are_sound(tmp_path, chunks):
    arrays = {"action": noise(0, 60, 2), "reward": np.zeros(60), "state": noise(1, 60, 2)}
    arrays["action"][18:40] = arrays["state"][:, 1] = 0
    path = write(tmp_path / "set.zarr", [20, 40, 60], arrays, chunks)
    assert not (path / "data/action/1.0").exists()
    for name, values in arrays.items():
        assert np.array_equal(np.concatenate([each.column(name) for each in open_dataset(path)]), values)


def test_a_chunk_of_many_episodes_is_decoded_once(tmp_path, monkeypatch):
    actions = noise(0, 30_000, 7)
    path = write(
        tmp_path / "a.zarr", range(100, 30_001, 100), {"action": actions}, compressors=numcodecs.Blosc()
    )
    dataset, reads, read = open_dataset(path), [], stores.FolderStore.read
    monkeypatch.setattr(stores.FolderStore, "read", lambda *given: reads.append(read(*given)) or reads[-1])
    assert np.array_equal(np.concatenate([episode.actions for episode in dataset]), actions)
    assert len(reads) == 1

    monkeypatch.setattr(array, "_LARGE_NARROW_BYTES", 0)
    (path / "data/action/0.0").write_bytes(fastdecode.blosc_compress(actions.tobytes(), codec="lz4", level=1))
    archive = shutil.make_archive(tmp_path / "b", "zip", path)
    for place in (archive, path):
        dataset = open_dataset(place)
        reads.clear()
        assert np.array_equal(dataset[200].actions, actions[20_000:20_100])
    assert 0 < sum(map(len, reads)) < actions.nbytes / 3


@pytest.mark.parametrize(
    "key", ["data/action/0.0", "meta/episode_ends/0", "meta/episode_ends/.zarray", "zip"]
)
def test_git_lfs_pointers_are_named(tmp_path, key):
    path = write(tmp_path / "set.zarr", [4], {"action": noise(0, 4, 2)})
    path = tmp_path / "other.zarr.zip" if key == "zip" else path
    (path if key == "zip" else path / key).write_text(POINTER)
    with pytest.raises(DatasetError, match="Git LFS pointer"):
        open_dataset(path)[0].column("action")


def test_arrays_that_are_not_of_the_steps_are_named_and_spoil_nothing(tmp_path):
    buffer = np.full((20, 8, 8), 0.99, "f4")
    arrays = {
        "action": noise(0, 20, 2),
        "calibration": np.eye(4),
        "top_depth": buffer,
        "side_depth": buffer + 1,
    }
    path = write(tmp_path / "set.zarr", [10, 20], arrays)
    zarr.open_group(path).create_array("meta/seeds", data=np.array([3, 4]))
    dataset = open_dataset(path)
    assert (dataset.columns, dataset.depth_cameras) == (("action", "top_depth"), ("side_depth",))
    assert dataset[1].depth("side_depth", [0])[0, 0, 0] == pytest.approx(1.99)
    assert all(name in " ".join(dataset.notes) for name in ("calibration", "meta/seeds", "top_depth"))
    assert main(["check", str(path)]) == 0
    zarr.open_group(tmp_path / "features.zarr")
    zarr.open_group(path).create_group("labels")
    assert "labels" in open_dataset(tmp_path).notes[1]
    shutil.copytree(path, tmp_path / "later/more.zarr")
    with pytest.raises(DatasetError, match=r"set\.zarr, later/more\.zarr"):
        open_dataset(tmp_path)
