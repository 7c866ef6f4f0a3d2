"""`episodes stats` gives the right numbers, in files that other tools' loaders can use, and replaces none."""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from kinoloom.data_io import DatasetError, LeRobotWriter, compute_statistics, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.stats import action_layout
from kinoloom.norm_stats import load


def written(root, episodes, **options):
    with LeRobotWriter(root, 10, **options) as writer:
        for columns in episodes:
            writer.add_episode("stack", columns)
    return root


def stats(path, out, *words):
    assert main(["stats", str(path), "--out", str(out), "--workers=1", *words]) == 0
    return json.loads((out / "norm_stats.json" if out.is_dir() else out).read_text())


@pytest.fixture
def parts(tmp_path):
    """A robot whose actions and state have two columns each. Its gripper opens and closes."""
    rng = np.random.default_rng(0)
    episodes = [
        {
            "action.arm": rng.normal(0, 0.02, (40, 6)),
            "action.hand": (np.arange(40) > 25).astype(float),
            "observation.state.pose": rng.normal(size=(40, 2, 3)),
            "observation.state.width": rng.random(40),
        }
        for _ in range(3)
    ]
    return written(tmp_path / "robot", episodes)


def test_openvla_and_octo_get_the_joined_action_with_its_grippers_mask(parts, tmp_path):
    actions = np.concatenate([episode.actions for episode in open_dataset(parts)])
    states = np.concatenate([episode.state for episode in open_dataset(parts)])
    [(name, openvla)] = stats(parts, tmp_path / "a.json", "--layout=openvla").items()
    octo = stats(parts, tmp_path / "b.json", "--layout=octo")
    assert name == "robot"
    for file, low in ((openvla, "q01"), (octo, "p01")):
        assert file.keys() == {"action", "proprio", "num_transitions", "num_trajectories"}
        assert file["action"]["mask"] == [True] * 6 + [False]
        np.testing.assert_allclose(file["action"][low], np.quantile(actions, 0.01, axis=0))
        np.testing.assert_allclose(file["proprio"]["std"], states.std(axis=0))
    action = {name: np.array(values) for name, values in openvla["action"].items()}
    predicted = np.zeros(7)  # OpenVLA's way back from what its network says.
    sent = np.where(action["mask"], (predicted + 1) / 2 * (action["q99"] - action["q01"]) + action["q01"], 0)
    assert sent[6] == 0
    for words, mask in (("0,6", [False, *[True] * 5, False]), ("none", [True] * 7)):
        chosen = stats(parts, tmp_path / f"{words}.json", "--layout=octo", "--grippers", words)
        assert chosen["action"]["mask"] == mask


def test_grippers_are_told_by_name_or_by_switching_and_never_beyond_one(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "x": rng.uniform(-1, 1, 200),
        "left_gripper": rng.uniform(0, 0.08, 200),
        "suction": rng.choice([-1, 1], 200),
        "keyboard": rng.choice([-1, 0, 1], 200),
        "gripper_percent": rng.choice([0, 100], 200),
        "idle": np.zeros(200),
    }
    root = written(
        tmp_path / "arm", [{"action": np.stack([*columns.values()], 1)}], names={"action": [*columns]}
    )
    file = stats(root, tmp_path / "s.json", "--layout=openvla")["arm"]
    assert file["action"]["mask"] == [True, False, False, True, True, True]
    assert file["proprio"]["q99"] == [0] * 6  # OpenVLA's loader looks it up whatever the robot.


def test_openpi_finds_its_keys_in_its_folder(parts, tmp_path, capsys):
    actions = np.concatenate([episode.actions for episode in open_dataset(parts)])
    found = stats(parts, tmp_path / "assets/lab/arm", "--layout=openpi")["norm_stats"]
    assert list(found) == ["state", "actions"] and len(found["state"]["q99"]) == 7
    np.testing.assert_allclose(found["actions"]["mean"], actions.mean(axis=0))
    steps = stats(parts, tmp_path / "steps.json", "--layout=openpi", "--chunk=4", "--per-step")
    assert np.shape(steps["norm_stats"]["actions"]["q01"]) == (4, 7)
    assert main(["stats", str(parts), "--compare", str(tmp_path / "assets/lab/arm")]) == 0
    assert "action.arm + action.hand (stored as actions): agrees" in capsys.readouterr().out


def test_no_file_is_replaced_unasked(v3, tmp_path, capsys):
    table, own = next(v3.glob("data/*/*")), v3 / "meta/stats.json"
    (plot := tmp_path / "plot.png").write_bytes(b"mine")
    before = [path.read_bytes() for path in (table, own, plot)]
    for words in (["--out", table], ["--out", own, "--layout=lerobot"], ["--plot", plot]):
        assert main(["stats", str(v3), *map(str, words)]) == 2 and "--overwrite" in capsys.readouterr().err
    assert [path.read_bytes() for path in (table, own, plot)] == before

    own.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(own)
    assert stats(v3, link, "--layout=lerobot", "--overwrite").keys() == json.loads(before[1]).keys()
    assert link.is_symlink() and own.stat().st_mode & 0o777 == 0o640 and own.read_bytes() != before[1]


def test_lerobots_file_has_depth_and_last_axes(parts, tmp_path):
    millimetres = (800 + 3 * np.arange(64) + np.zeros((48, 1))).astype(np.uint16)
    Image.fromarray(millimetres).save(png := io.BytesIO(), "PNG")
    table = pq.read_table(path := next(parts.glob("data/*/*")))
    cells = pa.array([{"bytes": png.getvalue(), "path": None}] * len(table))
    pq.write_table(table.append_column(key := "observation.images.depth", cells), path)
    info = json.loads((parts / "meta/info.json").read_text())
    details = {"is_depth_map": True, "depth_unit": "mm"}
    info["features"][key] = {"dtype": "image", "shape": [48, 64, 1], "info": details}
    (parts / "meta/info.json").write_text(json.dumps(info))

    file = stats(parts, tmp_path / "s.json", "--layout=lerobot")
    assert file.keys() == info["features"].keys() and file[key]["count"] == [120]
    np.testing.assert_allclose([file[key]["min"], file[key]["mean"]], [[[[800]]], [[[894.5]]]], rtol=1e-6)
    poses = np.concatenate([each.column("observation.state.pose") for each in open_dataset(parts)])
    np.testing.assert_allclose(file["observation.state.pose"]["q90"], np.quantile(poses, 0.9, axis=(0, 1)))


def test_failed_episodes_do_not_count_unasked(tmp_path, capsys):
    with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
        for number, success in enumerate([True, False, True]):
            file[f"data/demo_{number}/actions"] = np.full((4, 2), [1.0, 100, 3][number])
            file[f"data/demo_{number}"].attrs["success"] = success
    assert stats(path, tmp_path / "a.json")["norm_stats"]["actions"]["mean"] == [2, 2]
    assert "failed episodes left out: 1 of 3" in capsys.readouterr().err
    assert stats(path, tmp_path / "b.json", "--with-failed")["norm_stats"]["actions"]["max"] == [100, 100]
    assert main(["stats", str(path), "--episodes=1"]) == 2 and "--with-failed" in capsys.readouterr().err
    assert compute_statistics(open_dataset(path))["actions"].count == 8
    assert compute_statistics(open_dataset(path), episodes=[1])["actions"].count == 4


def test_filler_does_not_count(tmp_path):
    root = written(tmp_path / "arm", [{"action": np.array([1.0, 2, 3, -99])}])
    assert compute_statistics(open_dataset(root, stated={"filler": [-1]}))["action"].mean.tolist() == [2]


def test_nanoseconds_that_float64_would_flatten_are_refused(tmp_path):
    start = 1_700_000_000_000_000_000
    times = {"close": start + np.arange(100), "apart": start + 33_333_333 * np.arange(100)}
    dataset = open_dataset(written(tmp_path / "arm", [times]))
    with pytest.raises(DatasetError, match=r"'close' has whole numbers beyond 2\*\*53"):
        compute_statistics(dataset, ["close"])
    std = compute_statistics(dataset, ["apart"])["apart"].std[0]
    assert std == pytest.approx((times["apart"] - start).std(), rel=1e-7)


def motions():
    rng = np.random.default_rng(0)
    return [np.sin(np.linspace(0, 3, 25)[:, None] + rng.uniform(0, 6, 3)) for _ in range(6)]


def differences(paths):
    """Each action of a chunk, less the position at its first step. An action is the next position."""
    return np.concatenate([path[start + 1 :] - path[start] for path in paths for start in range(24)])


def test_a_state_in_another_order_is_paired_by_name(tmp_path):
    paths, joints = [path + np.array([0, 40, -70]) for path in motions()], ["base", "elbow", "wrist"]
    states = [np.stack([path[:-1], np.diff(path, axis=0)], -1).reshape(-1, 6) for path in paths]
    names = {
        "action": [f"{joint}.pos" for joint in joints],
        "observation.state": [f"{joint}.{kind}" for joint in joints for kind in ("pos", "vel")],
    }
    episodes = [{"action": p[1:], "observation.state": s} for p, s in zip(paths, states, strict=True)]
    root = written(tmp_path / "arm", episodes, names=names)
    stats(root, tmp_path / "s.json", "--relative=0-2")
    np.testing.assert_allclose(load(tmp_path / "s.json")["action"].mean, differences(paths).mean(0))
    layout = action_layout(open_dataset(root))
    still = layout.errors(layout.held(states[0]), paths[0][1:])
    np.testing.assert_allclose(still, np.abs(np.diff(paths[0], axis=0)))


def test_a_yaw_that_wraps_goes_the_short_way(tmp_path):
    paths = [path * [1, 1, 0.2] for path in motions()]
    wrapped = [np.column_stack([path[:, :2], path[:, 2] % (2 * np.pi) - np.pi]) for path in paths]
    episodes = [{"action": path[1:], "observation.state": path[:-1]} for path in wrapped]
    root = written(tmp_path / "arm", episodes, names=dict.fromkeys(episodes[0], ("x", "y", "yaw")))
    stats(root, tmp_path / "s.json", "--relative=0-2")
    found = load(tmp_path / "s.json")["action"]
    np.testing.assert_allclose([found.q01, found.q99], np.quantile(differences(paths), [0.01, 0.99], 0))
    layout = action_layout(open_dataset(root))
    for path in wrapped:
        assert layout.errors(path[:-1], path[1:])[:, 2].max() < 0.03
        origin = layout.origin(path[0])
        np.testing.assert_allclose(layout.actions(layout.targets(path, origin), origin), path, atol=1e-12)
