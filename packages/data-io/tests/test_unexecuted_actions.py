"""Steps of raw DROID and AgiBot World at which no action was sent."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from kinoloom.data_io import DatasetError, Windows, convert_to_lerobot, executed_steps, open_dataset


def write(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_droid(root, numbered, outcome, enabled=None, clock_ms=None):
    folder, steps = root / f"LAB/{outcome}/2023-01-02/Mon_{enabled is None}", np.arange(8.0)
    arrays = {"cartesian_position": np.tile(steps[:, None], 6), "gripper_position": steps}
    arrays = {
        f"{side}/{n}": values
        for side in ("action", "observation/robot_state")
        for n, values in arrays.items()
    }
    if enabled:
        arrays["observation/controller_info/movement_enabled"] = np.array(enabled, bool)
    if clock_ms is not None:
        arrays["observation/timestamp/control/step_start"] = 1_700_000_000_000 + clock_ms
    write(folder / "trajectory.h5", arrays)
    numbered.encode(folder / "recordings/MP4/ext1.mp4", range(8), 60)
    (folder / "metadata_a.json").write_text(json.dumps({"uuid": folder.name, "trajectory_length": 8}))
    return folder


def test_droid_steps_without_movement_enabled(tmp_path, numbered):
    write_droid(root := tmp_path / "set", numbered, "success", [0, 0, 1, 1, 0, 1, 1, 0])
    write_droid(root, numbered, "success")
    dataset = open_dataset(root)
    convert_to_lerobot(dataset, tmp_path / "out")
    for each in (dataset, open_dataset(tmp_path / "out")):
        paused, whole = executed_steps(each)
        assert paused.actions[:, 0].tolist() == [2, 3, 5, 6] and len(whole) == 8
        assert numbered.read(paused.frames(paused.cameras[0], range(4))) == [2, 3, 5, 6]
    assert len(Windows(dataset, actions=[0])) == 4 + 8


def test_droid_failures_are_flagged_and_stay_so(tmp_path, numbered):
    failure = write_droid(root := tmp_path / "set", numbered, "failure")
    write_droid(root, numbered, "success")
    assert open_dataset(root).failed.tolist() == [False]
    with pytest.raises(DatasetError, match="keep_failed"):
        Windows(open_dataset(failure), actions=[0])
    convert_to_lerobot(open_dataset(failure.parent), tmp_path / "out")
    assert open_dataset(failure).failed.tolist() == open_dataset(tmp_path / "out").failed.tolist() == [True]


def test_failures_are_imitated_only_when_asked(v3):
    from kinoloom.data_io.pytorch import PolicySlicerDataset

    dataset = open_dataset(v3, stated={"failed": [1]})
    for options, wanted in (({}, {0, 2}), ({"episodes": [1, 2]}, {2}), ({"keep_failed": True}, {0, 1, 2})):
        assert {each.episode for each in Windows(dataset, actions=[0], cameras=[], **options)} == wanted
    assert {trajectory for trajectory, *_ in PolicySlicerDataset(dataset, 1, 1).slices} == {0, 2}


def test_droid_metadata_that_cannot_be_read_once(tmp_path, numbered, monkeypatch):
    locked = write_droid(tmp_path, numbered, "success") / "metadata_a.json"
    write_droid(tmp_path, numbered, "success", [1] * 8)
    read = Path.read_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: read(path.parent if path == locked else path))
        with pytest.raises(DatasetError, match=f"{locked} cannot be read"):
            open_dataset(tmp_path)[1].frames("ext1", [0])
    assert open_dataset(tmp_path)[1].actions.shape == (8, 7)
    locked.unlink()
    with pytest.raises(DatasetError, match=r"Mon_True/metadata_\*.json is missing"):
        open_dataset(tmp_path)[1].frames("ext1", [0])


def test_droid_keeps_the_time_of_its_control_loop(tmp_path, numbered):
    steps = np.arange(8)
    write_droid(tmp_path / "stalled", numbered, "success", clock_ms=67 * steps + 900 * (steps >= 5))
    dataset = open_dataset(tmp_path / "stalled")
    assert dataset[0].timestamps_s[[1, 5]].tolist() == [0.067, 1.235]
    assert Windows(dataset, actions=range(4))[3].actions[:, 0].tolist() == [3, 4, 4, 4]


def test_agibot_actions_are_placed_by_their_index(tmp_path, numbered):
    widths = {"joint": 14, "effector": 2, "head": 2, "waist": 2}
    state = {f"state/{part}/position": np.full((6, width), 100.0) for part, width in widths.items()}
    whole = {name.replace("state", "action"): values + 1 for name, values in state.items()}
    whole["action/robot/velocity"] = np.ones((6, 2))
    short = {"action/head/position": np.zeros(0), "action/robot/velocity": np.zeros(0)}
    for part, values in (("joint", [7, 8, 9]), ("effector", [0.25, 1, 0.5])):
        short[f"action/{part}/position"] = np.tile(np.c_[values], widths[part])
        short[f"action/{part}/index"] = np.array([1, 2, 4])
    for number, changes in enumerate([{}, short, short | {"action/joint/index": np.array([1, 2, 6])}]):
        write(tmp_path / f"proprio_stats/1/{number}/proprio_stats.h5", state | whole | changes)
        numbered.encode(tmp_path / f"observations/1/{number}/videos/head_color.mp4", range(6), 30)
    (tmp_path / "task_info").mkdir()
    (tmp_path / "task_info/task_1.json").write_text(json.dumps([{"episode_id": n} for n in range(3)]))
    (tmp_path / "task_info/task_2.json").write_text("[{")
    dataset = open_dataset(tmp_path)
    assert "task_2.json is not valid JSON" in next(dataset.problems())
    joint, gripper, head, waist, base = dataset[1].actions[:, [0, 14, 16, 18, 20]].T.tolist()
    assert joint == [100, 7, 8, 100, 9, 100] and gripper == [0.25, 0.25, 1, 1, 0.5, 0.5]
    assert (head, waist, base) == ([100] * 6, [101] * 6, [0] * 6)
    with pytest.raises(DatasetError, match="3 rows of action/joint/position for 6"):
        dataset[2].column("action/joint/position")
