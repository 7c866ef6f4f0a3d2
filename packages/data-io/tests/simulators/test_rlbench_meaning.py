"""Geometry, keyframes and files of RLBench that are not as the simulator left them."""

import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import blosc
import numpy as np
import pytest
import simulators
from PIL import Image

from kinoloom.data_io import DatasetError, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.pytorch import KeyframeDataset

EPISODES = "open_jar/variation1/episodes"


def pack(source, output, *options):
    return main(["pack", str(source), str(output), "--image_size", "stored", "--workers", "1", *options])


def write_poses(folder, poses, monkeypatch):
    monkeypatch.setattr(simulators.Simulator, "pose", lambda step, *_: np.array(poses[step], float))
    return simulators.Simulator.write(folder, len(poses), cameras=["front"])


def resize(folder, size):
    for path in folder.rglob("*.png"):
        Image.open(path).resize(size[::-1], Image.NEAREST).save(path)


@pytest.mark.parametrize("camera", ["front", "wrist"])
@pytest.mark.parametrize("steps", [(3, 3), (5, 3)])
def test_resized_files_give_the_points_of_their_pixels(tmp_path, simulator, camera, steps):
    folder = simulator.write(tmp_path / "raw/task/episode0", 2, size=(30, 48), cameras=[camera])
    assert pack(folder, tmp_path / "whole") == 0
    resize(folder, (30 // steps[0], 48 // steps[1]))
    true = simulator.render(camera, 0, (30, 48))[1][steps[0] // 2 :: steps[0], steps[1] // 2 :: steps[1]]
    assert pack(folder, tmp_path / "small") == 0
    for path in (folder, tmp_path / "small"):
        assert np.abs(open_dataset(path)[0].point_cloud(camera, [0])[0] - true).max() < 1e-5
    whole, small = (
        open_dataset(tmp_path / name)[0].column(f"{camera}_attention") for name in ("whole", "small")
    )
    assert np.abs(whole / steps[::-1] - small).max() <= 1
    focal = open_dataset(folder)[0].intrinsics(camera, [0])[0, 0, 0]
    assert focal == pytest.approx(simulator.camera(camera, 0, (30, 48))[0][0, 0] / steps[1])


def test_a_real_cameras_resized_files_are_refused(tmp_path, simulator, monkeypatch):
    camera = simulator.camera

    def off_centre(*given):
        intrinsics, *rest = camera(*given)
        intrinsics[:2, 2] += 0.73
        return intrinsics, *rest

    monkeypatch.setattr(simulator, "camera", off_centre)
    folder = simulator.write(tmp_path / "task/episode0", 2, size=(30, 48), cameras=["front"])
    points = open_dataset(folder)[0].point_cloud("front", [0])[0]
    assert np.abs(points - simulator.render("front", 0, (30, 48))[1]).max() < 1e-5
    resize(folder, (15, 24))
    with pytest.raises(DatasetError, match="intrinsics that is not for pictures of 24x15"):
        open_dataset(folder)[0].point_cloud("front", [0])


@pytest.mark.parametrize(("degrees", "stored"), [(20, "0"), (20, "1"), (150, "0")])
def test_a_trajectory_turns_along_the_short_arc(tmp_path, monkeypatch, degrees, stored):
    def turns(count):
        half = np.radians(np.linspace(170, 170 + degrees, count)) / 2
        return np.column_stack([np.sin(half), 0 * half, 0 * half, np.cos(half)])

    poses = [[0, 0, 0.4, *turn * np.sign(turn[3]), 1] for turn in turns(10)]
    write_poses(tmp_path / "raw/task/episode0", poses, monkeypatch)
    assert pack(tmp_path / "raw", tmp_path / "out", "--store_intermediate_actions", stored) == 0
    (sample,) = KeyframeDataset(tmp_path / "out", trajectory_length=25)
    assert sample["trajectory"][:, 3:7].numpy() == pytest.approx(turns(25), abs=1e-4)


def test_keyframes_holes_and_numbers_survive_packing(tmp_path, monkeypatch):
    places = [(0.3, 0.5, 1), (0.3, 0.35, 1), (0.3, 0.35, 0), (0.1, 0.5, 0)]
    poses = [[x, 0, z, 0, 1, 0, 0, gripper] for x, z, gripper in places]
    for number in (3, 7):
        path = write_poses(tmp_path / f"raw/task/episode{number}", poses, monkeypatch) / "front_depth/1.png"
        depth = np.array(Image.open(path))
        depth[2:4, 5:8] = 0
        Image.fromarray(depth).save(path)
    assert pack(tmp_path / "raw", tmp_path / "out") == 0
    samples = list(KeyframeDataset(tmp_path / "out"))
    assert [sample["episode"] for sample in samples] == [3, 3, 3, 7, 7, 7]
    assert np.array([sample["action"] for sample in samples[:3]]) == pytest.approx(np.array(poses[1:]))
    assert [int(sample["pcds"].isnan().sum()) for sample in samples[:3]] == [0, 18, 0]
    assert samples[1]["pcds"][0, :, 2:4, 5:8].isnan().all() and main(["check", str(tmp_path / "out")]) == 0
    assert open_dataset(tmp_path / "raw")[0].depth("front", [1])[0, 2, 5] == 0
    assert pack(tmp_path / "raw", tmp_path / "found", "--no-every_step") == 0
    assert open_dataset(tmp_path / "found").lengths.tolist() == [1, 1]


def test_the_real_sample_keeps_its_grasp(samples, tmp_path):
    assert pack(samples / "rlbench", tmp_path) == 0
    (episode,) = open_dataset(tmp_path)
    assert episode.actions[:, 2] == pytest.approx([0.021862, 0.131914], abs=1e-6)
    assert np.isnan(episode.point_cloud("front", [0, 1])[..., 0]).sum((1, 2)).tolist() == [28361, 26441]


def test_a_package_with_other_bytes_in_its_middle_is_named_and_packed_again(raw, tmp_path, capsys):
    pack(raw, out := tmp_path / "out")
    sound = (path := next(out.rglob("ep0.dat"))).read_bytes()
    for place in range(len(sound) // 2, len(sound)):  # Until it is a byte that still decompresses.
        damaged = sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :]
        with suppress(blosc.blosc_extension.error):
            if blosc.decompress(damaged) != blosc.decompress(sound):
                break
    path.write_bytes(damaged)
    assert main(["check", str(out), "--workers=1"]) == 1 and "its checksum" in capsys.readouterr().out
    pack(raw, out)
    assert path.read_bytes() == sound


def test_changed_pictures_are_packed_again(raw, tmp_path, capsys):
    assert pack(raw, tmp_path / "out") == 0
    moved = shutil.copytree(raw, tmp_path / "moved", copy_function=shutil.copy)
    Image.new("RGB", (16, 12), (9, 8, 7)).save(moved / EPISODES / "episode2/front_rgb/0.png")
    assert pack(moved, tmp_path / "out") == 0
    assert "1 packed, 2 finished before" in capsys.readouterr().err
    assert open_dataset(tmp_path / "out")[1].frames("front", [0])[0, 0, 0].tolist() == [9, 8, 7]


@pytest.mark.parametrize("settings", [None, {}, {"typesize": 4, "cname": "lz4"}])
def test_another_tools_file_is_kept(raw, tmp_path, capsys, settings):
    assert pack(raw, tmp_path / "out") == 0
    path = tmp_path / "out/open_jar+1/ep0.dat"
    slots = pickle.dumps(pickle.loads(blosc.decompress(path.read_bytes())), 4)
    path.write_bytes(theirs := b"other data" if settings is None else blosc.compress(slots, **settings))
    assert pack(raw, tmp_path / "out") == 1
    assert "did not write it; use --overwrite" in capsys.readouterr().err and path.read_bytes() == theirs
    assert pack(raw, tmp_path / "out", "--overwrite") == 0 and path.read_bytes() != theirs


def test_a_pickle_that_cannot_be_read_once(raw, monkeypatch):
    opener = Path.open

    def denying(path, *given, **named):
        if path.parts[-2:] == ("episode0", "low_dim_obs.pkl"):
            raise PermissionError(13, "Permission denied", str(path))
        return opener(path, *given, **named)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", denying)
        assert open_dataset(raw).lengths.tolist() == [1, 8, 6]
    assert open_dataset(raw).lengths.tolist() == [10, 8, 6]


@pytest.mark.parametrize(
    "name", ["low_dim_obs.pkl", "front_rgb/0.png", "../../variation_descriptions.pkl", "dat"]
)
def test_git_lfs_pointers_are_named(raw, tmp_path, name):
    path = tmp_path / "ep0.dat" if name == "dat" else raw / EPISODES / "episode0" / name
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9000\n")
    with pytest.raises(DatasetError, match="Git LFS pointer"):
        episode = open_dataset(path if name == "dat" else raw)[0]
        _ = episode.task, episode.frames("front", [0])


def test_episodes_and_packages_are_found_at_any_depth(raw, tmp_path, simulator):
    simulator.write(raw / "val/more/open_jar/variation0/episodes/episode5", 3)
    simulator.write(raw / EPISODES / "retake", 4, cameras=[*simulators.ONE_ARM, "spare"])
    (raw / "logs/episode1").mkdir(parents=True)
    dataset = open_dataset(raw)
    assert (dataset.lengths.tolist(), dataset.splits["val"].tolist()) == ([10, 8, 6, 4, 3], [4])
    assert "spare" not in dataset.cameras and "spare" in dataset.notes[0]
    (raw / "wipe/episode0/front_rgb").mkdir(parents=True)
    assert "wipe/episode0/low_dim_obs.pkl is missing" in next(open_dataset(raw)[5].problems())

    out = tmp_path / "out"
    assert pack(raw / EPISODES / "episode2", out) == 0
    shutil.copytree(out / "open_jar+1", out / "later/lift+0")
    for name in ("ep2.npy", "ep4.npy"):
        (out / "open_jar+1" / name).touch()
    dataset = open_dataset(out)
    assert [episode.name for episode in dataset] == [
        "open_jar+1/ep2.dat",
        "open_jar+1/ep4.npy",
        "lift+0/ep2.dat",
    ]
    assert "ep4.npy is an array of objects" in next(dataset[1].problems())


def test_dynamos_state_has_no_objects_and_all_suites_are_read(libero):
    shutil.copytree(libero / "libero_goal/turn_on_the_stove", libero / "libero_object/lift")
    assert len(open_dataset(libero)) == 7
    assert open_dataset(libero / "libero_object")[0].state.shape == (6, 16)
