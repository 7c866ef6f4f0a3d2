"""`episodes curate` finds what was planted, and leaves the rest alone."""

import tomllib

import h5py
import numpy as np
import pytest

from kinoloom.data_io import LeRobotWriter, curate, open_dataset
from kinoloom.data_io.cli import main

STEPS = 60


def take(seed, steps=STEPS, unit=1.0):
    """Three joints on smooth paths, an unused one, a gripper, and a camera that sees the first two."""
    random = np.random.default_rng(seed)
    path = np.sin(np.linspace(0, 4, steps + 1)[:, None] + random.uniform(0, 6, 3))
    gripper = np.arange(steps + 1) > random.integers(steps // 3, 2 * steps // 3 + 1)
    path = unit * (np.c_[path, np.zeros(steps + 1)] + random.normal(0, 1e-3, (steps + 1, 4)))
    path = np.c_[path, gripper]
    rows, columns = np.mgrid[-1:1:16j, -1:1:16j]
    near = np.hypot(rows - path[:-1, :1, None] / unit, columns - path[:-1, 1:2, None] / unit)
    top = (60 + 190 * np.exp(-4 * near**2)).astype(np.uint8)[..., None].repeat(3, -1)
    return {"actions": path[1:].copy(), "obs/joint_pos": path[:-1].copy(), "obs/top": top}


def rest(arrays, steps, at):
    for name in ("actions", "obs/joint_pos"):
        still = arrays[name][steps]
        still[:] = arrays[name][at] + np.random.default_rng(0).normal(0, 1e-3, still.shape) * [1, 1, 1, 1, 0]
    arrays["obs/top"][steps] = arrays["obs/top"][at]


def write(path, takes):
    with h5py.File(path, "w") as file:
        for number, arrays in enumerate(takes):
            for name, values in arrays.items():
                file[f"data/demo_{number}/{name}"] = values
    return open_dataset(path, stated={"fps": 10, "state": ["obs/joint_pos"]})


def found(curation):
    return {each.episode: each.reason for each in curation.proposals}


def test_the_command_writes_a_list_without_the_planted_flaws(tmp_path, capsys):
    takes = [take(seed, 4 if seed == 4 else STEPS) for seed in range(12)]
    rest(takes[1], slice(None), 0)
    takes[2]["obs/top"][20:] = takes[2]["obs/top"][20]
    takes[3]["obs/top"][25:45] = 0
    takes[5]["actions"][40, 2] = 4095
    rest(takes[6], slice(20), 20)
    rest(takes[8], slice(35, None), 35)
    takes[9] = takes[0]
    takes[10]["obs/top"][:3] = 0
    with LeRobotWriter(root := tmp_path / "day one", 10, quality="compact") as writer:
        for it in takes:
            columns = {"action": it["actions"], "observation.state": it["obs/joint_pos"]}
            writer.add_episode("wave", columns, {"top": it["obs/top"]})
    command = ["curate", str(root), "--out", str(out := tmp_path / "lists/clean.toml"), "--workers", "1"]
    assert main(command) == 0
    assert "keeps 6 of 12 episodes, 3 of them trimmed" in capsys.readouterr().out

    text = out.read_text()
    (source,) = tomllib.loads(text)["source"]
    assert (source["path"], source["drop"]) == ("../day one", [1, 2, 3, 4, 5, 9])
    for line in (
        "1,  # the robot never moves\n",
        "top is frozen from step 2",
        "top is black at steps 25-44\n",
        "4,  # too short: 4 steps, where 60 are usual\n",
        "to 4095 at step 40\n",
        "9,  # a copy of episode 0\n",
        "episodes.10 = { start = 3 }  # camera",
    ):
        assert line in text
    assert source["episodes"].keys() == {"6", "8", "10"}
    assert 17 <= source["episodes"]["6"].pop("start") <= 20 and not source["episodes"]["6"]
    assert 36 <= source["episodes"]["8"].pop("stop") <= 39 and not source["episodes"]["8"]
    clean = open_dataset(out)
    assert np.array_equal(clean[2].actions, takes[7]["actions"])
    assert not curate(clean).proposals

    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err
    assert main(["curate", str(out), "--out", str(out), "--overwrite"]) == 2
    assert out.read_text() == text


@pytest.mark.parametrize("unit", [1e-3, 1, 2000])
def test_it_judges_by_the_dataset_s_own_scale(tmp_path, unit):
    takes = [take(seed, unit=unit) for seed in range(8)]
    for name in ("actions", "obs/joint_pos"):
        takes[1][name][:20] = takes[1][name][20]
        takes[2][name][:] = takes[2][name][0]
    takes[3]["obs/joint_pos"][30:32, 1] += 3 * unit
    takes[4]["actions"][30:40, 0] = 5000 * unit
    takes[5]["obs/joint_pos"][7, 0] = np.nan
    takes[6]["obs/joint_pos"][:] = takes[6]["obs/joint_pos"][0]
    reasons = found(curate(write(tmp_path / "takes.hdf5", takes)))
    expected = [
        "idle for the first",
        "never moves",
        "joint_pos[1] jumps",
        "actions[0] jumps",
        "step 7",
        "actions do",
    ]
    assert list(reasons) == [1, 2, 3, 4, 5, 6]
    assert all(words in reason for words, reason in zip(expected, reasons.values(), strict=True)), reasons


def test_oddities_that_are_sound_are_left_alone(tmp_path):
    takes = [take(seed) for seed in range(8)]
    takes[1]["actions"][5, 4] = 1  # The gripper closes for one step.
    takes[2]["obs/joint_pos"][:, 3] = 3.14
    takes[2]["obs/joint_pos"][30, 3] = -3.14
    for name, values in takes[3].items():  # A pause in the middle, in which the picture stands still too.
        takes[3][name] = np.concatenate([values[:30], values[[30] * 25], values[30:]])
    takes[4] = take(4, 30 * STEPS)
    takes[5] = takes[0] | {"obs/top": takes[0]["obs/top"] // 2}  # A replay in another light.
    takes[6] = take(6, STEPS // 2)
    curation = curate(write(tmp_path / "takes.hdf5", takes))
    assert (found(curation), curation.dead_cameras, curation.notes) == ({}, {}, [])


def test_a_camera_that_is_often_dead_is_left_out_in_place_of_its_episodes(tmp_path):
    takes = [take(seed) for seed in range(6)]
    for number, arrays in enumerate(takes):
        arrays["obs/wrist"] = arrays["obs/top"] * (number == 2)
    curation = curate(write(tmp_path / "takes.hdf5", takes))
    assert (found(curation), curation.dead_cameras) == ({}, {"obs/wrist": "black in 5 of 6 episodes"})

    curation = curate(
        write(tmp_path / "dark.hdf5", [it | {"obs/top": 0 * it["obs/top"]} for it in map(take, range(3))])
    )
    assert not curation.proposals and "obs/top is black in 3 of 3 episodes" in curation.notes[0]


def test_real_recordings_are_kept(samples):
    names = ("lerobot-v21-g1-real", "rlds-bridge", "robomimic-irregular")
    curations = {name: curate(open_dataset(samples / name)) for name in names}
    assert all(each.keep for curation in curations.values() for each in curation.proposals)
    assert [name for name in names if curations[name].proposals] == [
        "robomimic-irregular"
    ]  # It rests at its goal.
    assert list(curations["rlds-bridge"].dead_cameras) == ["observation/image_3"]
