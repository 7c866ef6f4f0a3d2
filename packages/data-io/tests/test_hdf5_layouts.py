"""ManiSkill's and RoboTwin's HDF5 open by themselves, and a lab's own through the table that is proposed."""

import shutil

import h5py
import numpy as np
import pytest
from hdf5_layouts import write_maniskill, write_robotwin

from kinoloom.data_io import DatasetError, Windows, open_dataset
from kinoloom.data_io.cli import main

LENGTHS = (7, 10, 8)


def take(number):
    """Orange pictures whose green counts the steps, and joints."""
    pictures = np.tile(np.array([210, 0, 20], np.uint8), (LENGTHS[number], 16, 24, 1))
    pictures[..., 1] = 20 * np.arange(LENGTHS[number])[:, None, None]
    return pictures, np.random.default_rng(number).normal(size=(LENGTHS[number], 6))


TAKES = [take(number) for number in range(3)]


def test_maniskill_pairs_each_action_with_what_was_seen_before_it(tmp_path):
    write_maniskill(tmp_path / "PickCube-v1/rl/20250101.h5", TAKES, sim_config={"control_freq": 50})
    (tmp_path / "PickCube-v1/rl/0.mp4").touch()
    dataset = open_dataset(tmp_path / "PickCube-v1")
    assert dataset.cameras == ("obs/sensor_data/base_camera/rgb",) and dataset.fps == 50
    assert dataset.failed.tolist() == [False, True, False]
    for episode, (pictures, joints) in zip(dataset, TAKES, strict=True):
        assert episode.task == "pick cube" and not list(episode.problems())
        assert np.array_equal(episode.frames(dataset.cameras[0], range(len(episode))), pictures[:-1])
        assert np.array_equal(episode.state, joints[:-1])
        np.testing.assert_allclose(episode.state + episode.actions, joints[1:], atol=1e-6)
        assert (episode.depth("obs/sensor_data/base_camera/depth", [-1]) == 0.75).all()
    write_maniskill(tmp_path / "PickCube-v1/rl/replayed.h5", TAKES, control_mode="pd_joint_pos")
    with pytest.raises(DatasetError, match=r"has pd_joint_delta_pos actions, and .* has pd_joint_pos"):
        open_dataset(tmp_path / "PickCube-v1")


def test_a_real_maniskill_trajectory(samples):
    (episode,) = open_dataset(samples / "maniskill-fmb")
    assert episode.actions.shape == (812, 8)
    assert episode.actions.sum(dtype=np.float64) == pytest.approx(623.069544, abs=1e-6)
    with h5py.File(samples / "maniskill-fmb/fmb-assembly1.h5") as file:
        states = file["traj_0/env_states"][()]
    assert len(states) == 813 and np.array_equal(episode.state, states[:-1])


def test_robotwin_acts_by_the_next_joints_in_true_colours(tmp_path):
    folder = write_robotwin(tmp_path / "lift_pot/demo_clean", TAKES)
    (folder / "instructions/episode2.json").unlink()
    for path in (folder.parent, folder / "data"):
        dataset = open_dataset(path)
        assert [episode.task for episode in dataset] == ["lift pot 0", "lift pot 1", "lift pot"]
    assert dataset.cameras[0] == "observation/head_camera/rgb" and dataset.fps == pytest.approx(250 / 15)
    assert "pointcloud" not in dataset.columns
    for episode, (pictures, joints) in zip(dataset, TAKES, strict=True):
        assert np.array_equal(episode.state, joints[:-1]) and np.array_equal(episode.actions, joints[1:])
        np.testing.assert_allclose(
            episode.frames(dataset.cameras[0], range(len(episode))), pictures[:-1], atol=3
        )
        assert (episode.depth("observation/head_camera/depth", [0]) == 0.75).all()


def fill(group, pictures, joints):
    group["cam0/color"], group["cam1/color"], group["cam0/matrix"] = pictures, pictures, np.eye(3)
    group["arm/joint_pos"], group["arm/joint_cmd"] = joints, joints + 1
    group["timestamp"] = np.arange(len(joints)) / 15


def in_files(folder):
    for number, each in enumerate(TAKES):
        with h5py.File(folder / f"take{number}.h5", "w") as file:
            fill(file, *each)
            file.attrs["prompt"] = "wipe"


def in_groups(folder, names=("day1/run_9", "day1/run_10", "day2/run_1")):
    with h5py.File(folder / "all.h5", "w") as file:
        file["calibration/offsets"] = np.zeros(6)
        for name, each in zip(names, TAKES, strict=True):
            fill(group := file.create_group(name), *each)
            group["meta/description"] = "wipe"


def in_named_groups(folder):
    in_groups(folder, ("log/blue", "log/green", "log/red"))


def end_to_end(folder, name="episode_ends", marks=np.cumsum(LENGTHS)):  # noqa: B008
    with h5py.File(folder / "all.h5", "w") as file:
        fill(file, *map(np.concatenate, zip(*TAKES, strict=True)))
        file[name], file.attrs["task"] = marks, "wipe"


def flagged(folder):
    end_to_end(folder, "terminals", np.isin(np.arange(25), (6, 16)))


def numbered_rows(folder):
    end_to_end(folder, "episode_id", np.repeat([4, 5, 9], LENGTHS))


@pytest.mark.parametrize("write", [in_files, in_groups, in_named_groups, end_to_end, flagged, numbered_rows])
def test_the_table_that_inspect_proposes_opens_a_labs_own_layout(tmp_path, capsys, write):
    (folder := tmp_path / "my lab").mkdir()
    write(folder)
    (listing := folder / "source.toml").touch()
    assert main(["stats", str(folder)]) == 2
    assert f"`episodes inspect '{folder}' --out source.toml`" in capsys.readouterr().err
    assert main(["inspect", str(folder)]) == 0
    listing.write_text(capsys.readouterr().out)
    shutil.copy(listing, folder / "unrelated.bin")
    dataset = open_dataset(listing)
    assert dataset.cameras == ("cam0/color", "cam1/color") and dataset.fps == 15
    assert (
        len({episode.name for episode in dataset})
        == len({it.fingerprint("cam0/color") for it in dataset})
        == 3
    )
    for episode, (pictures, joints) in zip([*dataset, *dataset], TAKES * 2, strict=True):
        assert episode.task == "wipe" and not list(episode.problems())
        assert np.array_equal(episode.frames("cam1/color", range(len(episode))), pictures)
        assert np.array_equal(episode.state, joints) and np.array_equal(episode.actions, joints + 1)


def test_one_column_may_be_the_state_and_a_step_later_the_action(tmp_path):
    in_files(tmp_path)
    stated = {"hdf5": {}, "state": "arm/joint_pos", "action": "arm/joint_pos", "observation": "after"}
    window = Windows(open_dataset(tmp_path, stated=stated), frames=())[2]
    np.testing.assert_allclose([window.state[0], window.actions[0]], TAKES[0][1][2:4], rtol=1e-6)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"episode": "*"}, "did you mean episodes?"),
        ({"episodes": "run_*"}, r"no group like 'run_\*'; correct hdf5.episodes"),
        ({"instruction": "note"}, "no text called 'note'; correct hdf5.instruction"),
        ({"ends": "cam0/matrix"}, "correct hdf5.ends"),
    ],
)
def test_a_wrong_table_is_refused_with_its_key(tmp_path, layout, message):
    end_to_end(tmp_path)
    with pytest.raises(DatasetError, match=message):
        open_dataset(tmp_path, stated={"hdf5": layout})


def test_the_observation_after_the_last_action_is_left_out_and_no_outcome_is_state(tmp_path):
    joints = TAKES[0][1]
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file["joints"], file["joints_vel"], file["command"] = joints, joints, joints[1:]
        file["next_joints"], file["done"] = joints[1:], np.zeros(6, bool)
    dataset = open_dataset(tmp_path / "log.h5", stated={"hdf5": {}, "action": "command"})
    assert np.array_equal(dataset[0].state, np.tile(joints[:-1], 2))
    assert np.array_equal(dataset[0].actions, joints[1:])
