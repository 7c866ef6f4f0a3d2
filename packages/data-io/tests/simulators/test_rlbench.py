import os
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from kinoloom.data_io import Clips, DatasetError, cli, episode_keyframes, open_dataset
from kinoloom.data_io.formats.rlbench.geometry import project

EPISODES = "open_jar/variation1/episodes"


@pytest.mark.parametrize("level", ["", "pick_in_two_keyframe", "pick_in_two_keyframe/episode0"])
def test_the_real_sample(samples, level):
    (episode,) = open_dataset(samples / "rlbench" / level)
    assert (len(episode), episode.cameras, episode.keyframes, episode.variation) == (3, ["front"], [2], 0)
    assert episode.task == "place the two cubes in boxes of the corresponding color."
    right = [[0.284889, -0.378275, 0.136481], [0.253534, -0.3858, 0.021862], [0.200922, -0.601338, 0.131914]]
    left = [[0.477336, -0.377431, 0.132412], [0.492298, -0.395931, 0.012036], [0.563383, -0.601257, 0.14564]]
    assert episode.state[:, :3] == pytest.approx(np.array(right), abs=1e-6)
    assert episode.state[:, 8:11] == pytest.approx(np.array(left), abs=1e-6)
    assert episode.state[:, [7, 15]].tolist() == [[0, 0], [0, 0], [1, 1]]

    steps, size = [0, 1, 2], (480, 640)
    intrinsics, extrinsics = episode.intrinsics("front", steps), episode.extrinsics("front", steps)
    assert intrinsics[0, [0, 1, 0, 1], [0, 1, 2, 2]] == pytest.approx(
        [603.231445, 603.260803, 325.348053, 251.164993]
    )
    pixels = [
        project(episode.state[:, at : at + 3], intrinsics, extrinsics, size, size).tolist() for at in (0, 8)
    ]
    assert pixels == [[[277, 326], [258, 399], [181, 371]], [[402, 328], [414, 408], [492, 359]]]

    depth, points = episode.depth("front", steps), episode.point_cloud("front", steps)
    assert (depth == 0).sum(axis=(1, 2)).tolist() == [28361, 26441, 30321]
    for where, code, point in [
        ((0, 420, 260), 15160542, [0.231728, -0.244775, -0.065625]),
        ((1, 420, 260), 15227659, [0.230933, -0.240161, -0.067413]),
        ((1, 460, 340), 12699627, [0.380496, -0.413376, -0.061929]),
        ((2, 420, 260), 16457454, [0.216375, -0.155608, -0.100170]),
    ]:
        assert depth[where] == np.float32(1.2 * code / (2**24 - 1))
        assert points[where] == pytest.approx(point, abs=1e-6)
    assert episode.frames("front", steps)[:, 420, 260].tolist() == [
        [18, 100, 140],
        [17, 98, 141],
        [205, 200, 196],
    ]
    assert list(episode.problems()) == []


@pytest.mark.parametrize("arms", [1, 2])
def test_a_plane_comes_back_from_every_camera(tmp_path, simulator, arms):
    size = (48, 64)
    (episode,) = open_dataset(simulator.write(tmp_path / "raw/task/episode0", 3, arms=arms, size=size))
    assert len(episode.depth_cameras) == 4 + arms
    assert sum(episode.intrinsics(camera, [0])[0, 0, 0] < 0 for camera in episode.cameras) == 3 + arms
    for camera in episode.cameras:
        depths, points = zip(*(simulator.render(camera, step, size) for step in (2, 0)), strict=True)
        assert np.abs(episode.depth(camera, [-1, 0]) - depths).max() < 1e-6
        assert np.linalg.norm(episode.point_cloud(camera, [-1, 0]) - points, axis=-1).max() < 1e-5
        picked = np.array(points)[:, 1::3, 1::2]
        assert np.abs(episode.point_cloud(camera, [-1, 0], (16, 32)) - picked).max() < 1e-5


@pytest.mark.parametrize(("arms", "protocol"), [(1, 2), (1, 3), (2, 4), (2, 5)])
def test_numbers_and_pictures(tmp_path, simulator, arms, protocol):
    dataset = open_dataset(simulator.write(tmp_path / "raw/lift_box/episode0", arms=arms, protocol=protocol))
    (episode,) = pickle.loads(pickle.dumps(dataset))
    poses = np.array(
        [np.hstack([simulator.pose(step, 10, arm) for arm in range(arms)]) for step in range(10)]
    )
    assert (dataset.format, episode.task, episode.cameras[0]) == ("rlbench", "lift box", "front")
    assert np.array_equal(episode.state, poses)
    assert np.array_equal(episode.actions, poses[[*range(1, 10), 9]].astype(np.float32))
    assert episode.column("task_low_dim_state").shape == (10, 3)
    assert episode.keyframes == episode_keyframes(episode) == ([5, 9] if arms == 1 else [5, 7, 9])
    expected = np.array([simulator.colours("overhead", step, (12, 16)) for step in (9, 2, 2)])
    assert np.array_equal(episode.frames("overhead", [-1, 2, 2]), expected)
    assert np.array_equal(episode.frames("overhead", [-1, 2, 2], crop=(1, 2, 3, 4)), expected[:, 1:4, 2:6])
    assert episode.frames("overhead", [], (6, 8)).shape == (0, 6, 8, 3)
    assert episode.depth("overhead", []).shape == (0, 12, 16)


def test_every_level_is_a_dataset(raw):
    (raw / EPISODES / ".DS_Store").touch()
    (raw / EPISODES / "episode0/front_rgb/._3.png").touch()
    for level in ("", "open_jar", "open_jar/variation1", EPISODES):
        dataset = open_dataset(raw / level)
        assert [episode.name for episode in dataset] == [f"{EPISODES}/episode{n}" for n in (0, 2, 10)]
        assert dataset.lengths.tolist() == [10, 8, 6]
    for level in ("episode2", "episode2/low_dim_obs.pkl"):
        (episode,) = open_dataset(raw / EPISODES / level)
        assert (len(episode), episode.variation, episode.task) == (8, 1, "open the jar")
    (raw / "open_jar/variation1/variation_descriptions.pkl").write_bytes(pickle.dumps(np.ones(3)))
    assert episode.task == "open jar"


def test_an_episode_in_both_forms_counts_once(tmp_path, simulator):
    task = tmp_path / "raw/task"
    for number in (0, 1):
        simulator.write(task / f"all_variations/episodes/episode{number}", 2, variation=7 + number)
    (task / "variation8/episodes").mkdir(parents=True)
    (task / "variation8/episodes/episode0").symlink_to(task / "all_variations/episodes/episode1")
    assert [(episode.name, episode.variation) for episode in open_dataset(task)] == [
        ("task/variation8/episodes/episode0", 8),
        ("task/all_variations/episodes/episode0", 7),
    ]


def test_a_damaged_episode_leaves_the_others_readable(raw, tmp_path, capsys):
    assert open_dataset(raw).lengths.tolist() == [10, 8, 6]
    os.truncate(raw / EPISODES / "episode2/low_dim_obs.pkl", 999)
    dataset = open_dataset(raw)
    assert dataset.lengths.tolist() == [10, 1, 6]
    assert "episode2/low_dim_obs.pkl is cut off" in dataset.notes[0]
    out = str(tmp_path / "out")
    for words, status in (
        (["stats"], 2),
        (["convert", out, "--fps=20", "--workers=1"], 2),
        (["convert", out, "--fps=20", "--workers=1", "--skip-bad"], 0),
    ):
        assert cli.main([words[0], str(raw), *words[1:]]) == status
        assert "episode2/low_dim_obs.pkl is cut off" in capsys.readouterr().err.replace(dataset.notes[0], "")
    assert open_dataset(out).lengths.tolist() == [10, 6]
    with pytest.raises(DatasetError, match=r"episode 1 \(.*episode2\).*cut off"):
        Clips(dataset, 2, long="speedup", min_frames=4)[1]
    assert "cut off" in next(dataset[1].problems())
    assert dataset[2].actions.shape == (6, 8)
    with pytest.raises(DatasetError, match="cut off"):
        dataset[1].column("action")
    with pytest.raises(DatasetError, match="cut off"):
        open_dataset(raw / EPISODES / "episode2")


def test_faults_of_pictures_name_their_file(raw):
    folder = raw / EPISODES / "episode2"
    episode = open_dataset(raw)[1]
    before = episode.fingerprint("overhead")
    shutil.rmtree(folder / "wrist_rgb")
    shutil.rmtree(folder / "front_depth")
    (folder / "front_rgb/7.png").unlink()
    os.truncate(folder / "overhead_rgb/1.png", 60)
    Image.fromarray(np.ones((12, 16), np.uint16)).save(folder / "overhead_depth/2.png")
    shutil.copy(folder / "left_shoulder_rgb/0.png", folder / "left_shoulder_rgb/8.png")
    episode = open_dataset(raw)[1]
    assert episode.fingerprint("overhead") != before
    for read, message in [
        (lambda: episode.frames("wrist", [0]), "wrist_rgb is missing or empty"),
        (lambda: episode.point_cloud("front", [0]), "front_depth is missing or empty"),
        (lambda: episode.frame_size("front"), r"front_rgb/7\.png, the frame of step 7, is missing"),
        (lambda: episode.frames("overhead", [0, 1]), r"overhead_rgb/1\.png.* cut off"),
        (lambda: episode.depth("overhead", [2]), r"overhead_depth/2\.png is not 8-bit RGB"),
    ]:
        with pytest.raises(DatasetError, match=message):
            read()
    (extra,) = episode.problems()
    assert "left_shoulder_rgb has a frame for step 8" in extra


def test_tasks_with_different_arms_under_one_root(raw, simulator):
    simulator.write(raw / "lift_box/episode0", 3, arms=2)
    dataset = open_dataset(raw)
    assert dataset[0].column("left.action").shape == (3, 8)
    assert dataset.action_columns == ("action",) and dataset[1].actions.shape == (10, 8)
    with pytest.raises(DatasetError, match="has no column 'action'"):
        dataset[0].column("action")
    assert "wrist_left" in dataset.notes[0] and "left.gripper_pose" in dataset.notes[-1]
