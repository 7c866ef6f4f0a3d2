"""What HDF5 files mean, by the tool that wrote them: colours, depth, state, failures, and odd episodes."""

import io
import json
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

from kinoloom.data_io import DatasetError, Windows, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.formats.common import folders
from kinoloom.data_io.formats.hdf5 import contents

ORANGE = np.array([210, 90, 20], np.uint8)
FRAMES = np.tile(ORANGE, (6, 16, 24, 1))
FRAMES[:, :4] = 255
CAMERA = "observations/rgb_images/camera_top"


def noise(seed, width):
    return np.random.default_rng(seed).normal(size=(6, width))


def packed(items):
    rows = np.empty(len(items), h5py.vlen_dtype(np.uint8))
    for number, item in enumerate(items):
        rows[number] = np.frombuffer(item, np.uint8)
    return rows


def encoded(frames, kind="PNG"):
    files = [io.BytesIO() for _ in frames]
    for file, frame in zip(files, frames, strict=True):
        Image.fromarray(frame).save(file, kind, quality=95)
    return packed([file.getvalue() for file in files])


def write(path, arrays, **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(attributes)
    return path


def write_demos(path, demos, successes=(), **attributes):
    write(
        path, {f"data/demo_{n}/{key}": array for n, demo in enumerate(demos) for key, array in demo.items()}
    )
    with h5py.File(path, "a") as file:
        file["data"].attrs.update(attributes)
        for number, success in enumerate(successes):
            file[f"data/demo_{number}"].attrs["success"] = success
    return path


def demo(seed, **observed):
    arrays = {"joint_pos": noise([seed, 1], 9)} | observed
    return {"actions": noise(seed, 7)} | {f"obs/{name}": values for name, values in arrays.items()}


def robomind(seed, frames=FRAMES):
    arms = {"master/joint_position": noise(seed, 8), "puppet/joint_position": noise([seed, 1], 8)}
    return arms | {"puppet/end_effector": noise([seed, 2], 6), CAMERA: encoded(frames, "JPEG")}


def colour(episode, camera=CAMERA):
    return episode.frames(camera, [2])[0, 12, 12].tolist()


@pytest.mark.parametrize(("robot", "order"), [("h5_ur_1rgb", 1), ("h5_agilex_3rgb", -1)])
def test_robomind(tmp_path, robot, order):
    for seed, place in enumerate(["failed_episodes/0", "success_episodes/train/1", "success_episodes/val/2"]):
        path = tmp_path / robot / "wipe" / place / "data/trajectory.hdf5"
        write(path, robomind(seed, FRAMES[..., ::order]), compress=True, sim=False)
    dataset = open_dataset(tmp_path / robot)
    assert colour(dataset[1]) == pytest.approx(ORANGE, abs=3)
    assert np.array_equal(dataset[1].actions, noise(1, 8)) and np.array_equal(
        dataset[1].state, noise([1, 1], 8)
    )
    assert (dataset.failed.tolist(), dataset.splits["val"].tolist()) == ([True, False, False], [2])


def test_only_mobile_aloha_has_its_colours_swapped(tmp_path):
    camera = "observations/images/top"
    marked = {camera: encoded(FRAMES[..., ::-1]), "compress_len": np.ones((1, 6))}
    for number, pictures in enumerate([marked, {camera: encoded(FRAMES)}, marked, {camera: FRAMES}, marked]):
        write(tmp_path / f"episode_{number}.hdf5", {"action": noise(number, 14)} | pictures)
    assert [colour(episode, camera) for episode in open_dataset(tmp_path)] == [ORANGE.tolist()] * 5
    plain = tmp_path / "episode_1.hdf5"
    assert colour(open_dataset(plain)[0], camera) == ORANGE.tolist()
    assert colour(open_dataset(plain, stated={"channels": "bgr"})[0], camera) == ORANGE[::-1].tolist()


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x: (x - x.mean((1, 2), keepdims=True)).astype("f4"),
        lambda x: (x - x.mean((1, 2), keepdims=True)).astype("f2").transpose(0, 3, 1, 2),
        lambda x: (x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225],
        lambda x: 255 * x - 120,
    ],
)
def test_pictures_without_their_mean_are_refused(tmp_path, normalize):
    episode = open_dataset(write_demos(tmp_path / "a.hdf5", [demo(0, cam=normalize(FRAMES / 255))]))[0]
    with pytest.raises(DatasetError, match="colours cannot be restored"):
        episode.frames("obs/cam", [1])
    assert episode.actions.shape == (6, 7)


def test_depth_in_png_files(tmp_path):
    maps = encoded(np.full((6, 16, 24), 800, np.uint16))
    arrays = robomind(0) | {"observations/depth_images/camera_top": maps, "observations/infrared": maps}
    dataset = open_dataset(write(tmp_path / "trajectory.hdf5", arrays))
    assert (dataset.cameras, dataset.depth_cameras) == ((CAMERA,), ("observations/depth_images/camera_top",))
    assert np.array_equal(dataset[0].depth(dataset.depth_cameras[0], [3, 0]), np.full((2, 16, 24), 0.8, "f4"))
    assert "observations/infrared is not read" in dataset.notes[0]
    told = open_dataset(dataset.path, stated={"depth": {"observations/infrared": 0.0001}})
    assert told[0].depth("observations/infrared", [0])[0, 0, 0] == pytest.approx(0.08)


def test_depth_is_in_metres_only_where_it_can_be(tmp_path):
    metres = np.linspace(1.3, 3.8, 16, dtype="f4")[:, None, None] + np.zeros((6, 16, 24, 1), "f4")
    robosuite = {"env_args": json.dumps({"type": 1, "env_kwargs": {"camera_depths": True}})}

    def opened(far, near, stated=None, **attributes):
        arrays = demo(0, front_depth=far, hand_depth=near)
        return open_dataset(write_demos(tmp_path / "a.hdf5", [arrays], **attributes), stated=stated)

    buffers = opened(1 - 0.01 / metres, 1 - 0.5 / metres, **robosuite)
    assert buffers.depth_cameras == () and "obs/hand_depth" in buffers.columns
    converted = opened(metres, 1 - 0.01 / metres, **robosuite)
    assert converted[0].depth("obs/front_depth", [0])[0, 0, 0] == pytest.approx(1.3)
    assert len(converted.depth_cameras) == 2
    other = opened(1000 * metres, 1 - 0.01 / metres)
    assert other.depth_cameras == ("obs/front_depth",)
    with pytest.raises(DatasetError, match=r"in which unit obs/front_depth.*depth = "):
        other[0].depth("obs/front_depth", [0])
    told = opened(1000 * metres, metres, {"depth": {"obs/front_depth": 0.001}})
    assert told[0].depth("obs/front_depth", [0])[0, 0, 0] == pytest.approx(1.3)


def test_the_state_is_the_robots_own_readings_that_all_demos_have(tmp_path):
    names = ["actions", "object", "cube_positions", "cabinet_joint_pos", "eef_pos", "gripper_pos"]
    demos = [demo(seed, **{name: noise(seed, 3) for name in names}) for seed in range(12)]
    for each in demos[:7]:
        each["obs/joint_vel"] = noise(0, 9)
    for number, each in enumerate(demos):
        each["states"] = noise(number, 4) if number < 7 else np.zeros(1)
    del demos[0]["obs/eef_pos"]
    dataset = open_dataset(write_demos(tmp_path / "a.hdf5", demos))
    assert dataset.state_columns == ("obs/eef_pos", "obs/gripper_pos", "obs/joint_pos")
    assert [episode.state.shape for episode in dataset[1:]] == [(6, 15)] * 11
    assert "states" not in dataset.columns and not list(dataset[9].problems())
    assert "obs/joint_vel" not in dataset.columns and dataset[1].column("obs/joint_vel").shape == (6, 9)
    with pytest.raises(DatasetError, match="obs/eef_pos of episode 0"):
        dataset[0].column("obs/eef_pos")
    pair = open_dataset(write_demos(tmp_path / "b.hdf5", [{"actions": noise(0, 7)}, demo(1)]))
    assert np.array_equal(pair[1].state, noise([1, 1], 9))


def test_a_state_that_no_name_tells_is_asked_for(tmp_path):
    path = write_demos(tmp_path / "a.hdf5", [{"actions": noise(0, 7), "obs/policy": noise(1, 30)}])
    for use in (lambda dataset: dataset[0].state, lambda dataset: Windows(dataset)):
        with pytest.raises(DatasetError, match=r'state = \["obs/policy"\]'):
            use(open_dataset(path))
    assert np.array_equal(open_dataset(path, stated={"state": ["obs/policy"]})[0].state, noise(1, 30))
    assert open_dataset(path, stated={"state": []})[0].state is None


def test_the_irregular_sample(samples, tmp_path):
    dataset = open_dataset(samples / "robomimic-irregular")
    assert dataset.state_columns == ("obs/eef_pos",) and dataset.splits["valid"].tolist() == [10]
    assert sum(len(episode.state) for episode in dataset) == 2280
    assert sum(episode.actions.sum(dtype=float) for episode in dataset) == pytest.approx(-944.197387)
    assert not [fault for episode in dataset for fault in episode.problems()]
    assert main(["convert", str(dataset.path), str(tmp_path / "out"), "--fps=20", "--workers=1"]) == 0


def test_libero_observes_after_acting_and_openvlas_copy_before(tmp_path):
    def stepped(seed):
        """The position is the sum of the actions so far, with that of its own step."""
        states = {"ee_states": noise(seed, 6).cumsum(0), "gripper_states": noise(seed, 2)}
        return {"actions": noise(seed, 6), "obs/agentview_rgb": FRAMES} | {
            f"obs/{k}": v for k, v in states.items()
        }

    for seed in (0, 1):
        path = write_demos(tmp_path / f"{seed}_demo.hdf5", [stepped(seed)], macros_image_convention="opengl")
    windows = Windows(open_dataset(path), actions=[0])
    assert len(windows) == 5
    states, actions = (
        np.vstack([getattr(windows[n], key) for n in range(5)]) for key in ("state", "actions")
    )
    assert np.diff(states[:, :6], axis=0) == pytest.approx(actions[:-1], abs=1e-5)
    copy = write_demos(tmp_path / "2_demo.hdf5", [stepped(2)])
    assert open_dataset(copy).fact("observation").value == "before"
    with pytest.raises(DatasetError, match=r"2_demo\.hdf5 observes before.*observation = "):
        open_dataset(tmp_path)[2].column("actions")


def test_failures_are_told_apart(tmp_path):
    write_demos(tmp_path / "demos.hdf5", map(demo, range(3)), [True, False, True])
    assert open_dataset(tmp_path).failed.tolist() == [False, True, False]
    write_demos(tmp_path / "demos_failed.hdf5", map(demo, (3, 4)))
    assert open_dataset(tmp_path).failed.tolist() == [False, True, False, True, True]
    assert open_dataset(write_demos(tmp_path / "other.hdf5", [demo(5)])).failed is None


def test_isaac_labs_rate_and_a_mask_that_cannot_be_read(tmp_path):
    settings = json.dumps({"type": 2, "sim_args": {"dt": 0.01, "decimation": 5}})
    with h5py.File(path := write_demos(tmp_path / "a.hdf5", [demo(0)], env_args=settings), "a") as file:
        file["mask"] = h5py.ExternalLink("gone.hdf5", "mask")
    dataset = open_dataset(path)
    assert (dataset.fps, dataset[0].actions.shape) == (20, (6, 7)) and "gone.hdf5" in next(dataset.problems())


def test_a_demo_that_was_reset_at_once_has_no_steps(tmp_path):
    start = {"initial_state/joint_position": np.zeros((1, 9))}
    path = write_demos(tmp_path / "a.hdf5", [start, demo(1, cam=FRAMES) | start], total=6)
    with h5py.File(path, "a") as file:
        file["data/demo_0"].attrs["num_samples"] = 0
    dataset = open_dataset(path)
    assert (dataset.lengths.tolist(), dataset[0].actions.shape, list(dataset.problems())) == (
        [0, 6],
        (0, 7),
        [],
    )
    assert main(["stats", str(path)]) == 0
    assert main(["convert", str(path), str(tmp_path / "out"), "--fps=10", "--workers=1"]) == 0


def test_the_same_demos_in_two_files_are_refused(tmp_path):
    write_demos(tmp_path / "low_dim.hdf5", map(demo, range(4)))
    write_demos(tmp_path / "more.hdf5", map(demo, range(4, 8)))
    assert len(open_dataset(tmp_path)) == 8
    write_demos(tmp_path / "abs/low_dim.hdf5", [demo(seed) | {"actions": noise(9, 7)} for seed in range(4)])
    with pytest.raises(DatasetError, match=r"/low_dim\.hdf5 and .*abs/low_dim\.hdf5 hold the same"):
        open_dataset(tmp_path)


def test_a_file_without_masks_is_trained_on(tmp_path):
    with h5py.File(write_demos(tmp_path / "a.hdf5", map(demo, range(4))), "a") as file:
        file["mask/train"], file["mask/valid"] = [b"demo_0", b"demo_2"], [b"demo_1"]
    write_demos(tmp_path / "b.hdf5", [demo(4)])
    splits = {name: part.tolist() for name, part in open_dataset(tmp_path).splits.items()}
    assert splits == {"train": [0, 2, 4], "valid": [1]}


@pytest.mark.parametrize("odd", [0, 1])
def test_bare_pixels_among_encoded_pictures_spoil_only_their_episode(tmp_path, odd):
    for number in range(3):
        bare = {CAMERA: packed([frame.tobytes() for frame in FRAMES])} if number == odd else {}
        write(tmp_path / f"set/episode_{number}.hdf5", robomind(number) | bare)
    with pytest.raises(DatasetError, match=f"episode_{odd}.hdf5"):
        colour(open_dataset(tmp_path / "set")[odd])
    assert main(["convert", str(tmp_path / "set"), str(tmp_path / "out"), "--skip-bad", "--workers=1"]) == 0
    kept = np.array([episode.actions for episode in open_dataset(tmp_path / "out")])
    assert kept == pytest.approx(np.array([noise(1 - odd, 8), noise(2, 8)]))


def _unwritten(group):
    del group["actions"]
    group.create_dataset("actions", (6, 7), float, chunks=(2, 7))[:4] = 1


def _replace(name, value):
    return lambda group: (group.pop(name), group.__setitem__(name, value))


@pytest.mark.parametrize(
    "damage",
    [
        _unwritten,
        lambda group: group.clear(),
        _replace("obs", h5py.ExternalLink("gone.hdf5", "obs")),
        _replace("obs/cam", noise(0, 3)),
        _replace("obs/joint_pos", [b"text"] * 6),
    ],
)
def test_a_damaged_first_demo_spoils_no_other(tmp_path, damage):
    with h5py.File(
        path := write_demos(tmp_path / "a.hdf5", [demo(n, cam=FRAMES) for n in range(4)]), "a"
    ) as file:
        damage(file["data/demo_0"])
    first, *others = open_dataset(path)
    for seed, episode in enumerate(others, 1):
        assert np.array_equal(episode.state, noise([seed, 1], 9))
        assert colour(episode, "obs/cam") == ORANGE.tolist()
    with pytest.raises(DatasetError, match="demo_0"):
        _ = first.actions, first.state, colour(first, "obs/cam")


def test_nothing_is_passed_over_in_silence(tmp_path, monkeypatch):
    for seed, name in enumerate(["a.hdf5", "later/deep/down/b.h5", "locked/c.hdf5"]):
        write_demos(tmp_path / name, [demo(seed)])
    write_demos(tmp_path / "0_other.hdf5", [demo(3, cam=FRAMES)])
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        file.update({f"data/Take 2/{key}": values for key, values in demo(7).items()} | {"data/notes": 1})
    shutil.copy(tmp_path / "a.hdf5", tmp_path / "d.hdf5.part")
    (tmp_path / "later/loop").symlink_to(tmp_path)
    scandir = folders.scandir
    monkeypatch.setattr(folders, "scandir", lambda at: scandir(at / "denied" if at.name == "locked" else at))
    dataset = open_dataset(tmp_path)
    names = ["0_other/demo_0", "a/Take 2", "a/demo_0", "later/deep/down/b/demo_0"]
    assert ([episode.name for episode in dataset], dataset.cameras) == (names, ())
    assert all(name in " ".join(dataset.notes) for name in ("obs/cam", "d.hdf5.part", "data/notes", "locked"))
    assert "locked cannot be listed" in next(dataset.problems())


def test_strays_decide_no_format(tmp_path, numbered):
    for name in ("monday", "tuesday"):
        write(tmp_path / f"robot/{name}/episode_0.hdf5", robomind(0))
    (tmp_path / "robot/logs").mkdir()
    assert len(open_dataset(tmp_path / "robot")) == 2
    numbered.encode(tmp_path / "videos/a.mp4", range(3), 10)
    write(tmp_path / "videos/features.h5", {"a": noise(0, 4)})
    (tmp_path / "videos/metadata.csv").write_text("video,caption\na.mp4,lift it\n")
    assert open_dataset(tmp_path / "videos").format == "videos"


def test_a_passing_error_is_not_kept(tmp_path, monkeypatch):
    path, length = write_demos(tmp_path / "a.hdf5", map(demo, range(2))), contents._length

    def failing(files, group, spare_rows):
        if group.name == "/data/demo_0":
            raise OSError("Input/output error")
        return length(files, group, spare_rows)

    with monkeypatch.context() as patch:
        patch.setattr(contents, "_length", failing)
        with pytest.raises(DatasetError, match="Input/output error"):
            open_dataset(path)[0].column("actions")
    assert open_dataset(path).lengths.tolist() == [6, 6]
