import io
import json
import multiprocessing
import operator
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import pytest
from PIL import Image

from kinoloom.data_io import DatasetError, open_dataset

PICTURES = np.random.default_rng(0).integers(256, size=(6, 16, 24, 3), dtype=np.uint8)


def faults(dataset):
    return "\n".join([*dataset.problems(), *(text for episode in dataset for text in episode.problems())])


def write_demos(path, demos=(0, 2, 10), camera="agentview_image", state=("eef_pos",), **attributes):
    """Every action of demo n is n."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(attributes)
        for number in demos:
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = np.full((6, 7), number, ">f8")
            demo[f"obs/{camera}"] = demo[f"next_obs/{camera}"] = PICTURES
            for name in state:
                demo[f"obs/{name}"] = np.ones((6, 3), np.float32)
    return path


def write_aloha(path, number, pictures=PICTURES, **storage):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs["sim"] = False
        file["action"] = np.full((6, 14), number, np.float32)
        file["observations/qpos"] = file["observations/qvel"] = np.full((6, 14), -number, np.float32)
        for camera in ("cam_left_wrist", "cam_high"):
            file.create_dataset(f"observations/images/{camera}", data=pictures, **storage)
    return path


def test_robomimic(tmp_path):
    settings = json.dumps({"env_kwargs": {"control_freq": 20, "robots": ["Panda"]}})
    state = ("object", "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
    path = write_demos(tmp_path / "set/image.hdf5", state=state, env_args=settings, total=18)
    with h5py.File(path, "a") as file:
        file["mask/train"], file["mask/valid"] = np.array([b"demo_10", b"demo_0"]), np.array([b"demo_2"])
        file["data/demo_2"].attrs["ep_meta"] = '{"lang": "open the drawer"}'
        for demo in file["data"].values():
            demo["obs/agentview_depth"] = PICTURES[..., :1] / np.float32(100)
    for place in (path, path.parent):
        dataset = pickle.loads(pickle.dumps(open_dataset(place)))
        assert (dataset.version, dataset.fps, dataset.robot, faults(dataset)) == (
            "robomimic",
            20,
            "Panda",
            "",
        )
        assert [(e.name, e.actions[0, 0], e.task) for e in dataset] == [
            ("demo_0", 0, ""),
            ("demo_2", 2, "open the drawer"),
            ("demo_10", 10, ""),
        ]
    assert {name: part.tolist() for name, part in dataset.splits.items()} == {"train": [0, 2], "valid": [1]}
    episode = dataset[1]
    assert episode.cameras == ["obs/agentview_image"] and episode.state.shape == (6, 9)
    for _ in range(2):  # The second read goes straight to the bytes.
        assert np.array_equal(episode.frames("obs/agentview_image", [5, 0, 1, 5]), PICTURES[[5, 0, 1, 5]])
    assert episode.frames("obs/agentview_image", []).shape == (0, 16, 24, 3)
    assert np.array_equal(episode.depth("obs/agentview_depth", [2]), PICTURES[2:3, ..., 0] / np.float32(100))
    assert [columns["actions"].sum() for _, columns in dataset.read_columns([2, 0], ["actions"])] == [420, 0]


def test_libero_is_turned_upright_and_has_a_task_for_each_file(tmp_path):
    like = {"camera": "agentview_rgb", "state": ("ee_states", "gripper_states", "joint_states")}
    told = {"problem_info": json.dumps({"language_instruction": "turn on the stove"})}
    write_demos(tmp_path / "goal/a_demo.hdf5", [0], **like, **told, macros_image_convention="opengl")
    write_demos(tmp_path / "ten/KITCHEN_SCENE3_open_it_demo.hdf5", [0], **like)
    write_demos(tmp_path / "ten/b_demo.hdf5", [0], **like, macros_image_convention="opencv")
    dataset = open_dataset(tmp_path)
    assert (dataset.version, dataset.fps, dataset[0].name) == ("libero", 20, "goal/a_demo/demo_0")
    assert dataset.state_columns == ("obs/ee_states", "obs/gripper_states")
    assert [episode.task for episode in dataset] == ["turn on the stove", "open it", "b"]
    for episode, true in zip(dataset, [PICTURES[:, ::-1], PICTURES[:, ::-1], PICTURES], strict=True):
        assert np.array_equal(episode.frames("obs/agentview_rgb", [1], crop=(0, 2, 4, 6)), true[1:2, :4, 2:8])


def test_aloha_folder_with_flawed_files(tmp_path):
    for number in (0, 1, 2, 10):
        write_aloha(tmp_path / f"episode_{number}.hdf5", number)
    (tmp_path / "._episode_0.hdf5").write_text("left by macOS")
    dataset = open_dataset(tmp_path)
    assert (dataset.version, dataset.fps, faults(dataset)) == ("aloha", 50, "")
    assert dataset.cameras[0] == "observations/images/cam_high"
    assert [(e.actions[0, 0], e.state[0, 0]) for e in dataset] == [(0, 0), (1, -1), (2, -2), (10, -10)]
    before = dataset[0].fingerprint(dataset.cameras[0])

    write_aloha(tmp_path / "episode_0.hdf5", 0, PICTURES[:5])
    (tmp_path / "episode_1.hdf5").write_bytes((tmp_path / "episode_1.hdf5").read_bytes()[:-99])
    with h5py.File(tmp_path / "episode_2.hdf5", "a") as file:
        del file["observations/qvel"]
    dataset = open_dataset(tmp_path)
    assert dataset[0].fingerprint(dataset.cameras[0]) != before and dataset[3].actions[0, 0] == 10
    for part in (
        "has 5 rows for 6 steps",
        "episode_1.hdf5 cannot be read",
        "qvel of episode 2 (episode_2) is",
    ):
        assert part in faults(dataset)
    with pytest.raises(DatasetError, match=r"episode_1\.hdf5.*truncated"):
        dataset[1].column("action")


@pytest.mark.parametrize("rows", ["padded", "strings", "variable"])
def test_aloha_jpeg_has_its_colours_back(tmp_path, rows):
    files = []
    for red in range(0, 240, 40):
        # OpenCV takes the RGB that it is given for BGR.
        Image.new("RGB", (24, 16), (30, 100, red)).save(buffer := io.BytesIO(), "JPEG", quality=95)
        files.append(buffer.getvalue())
    padded = np.array(files, "S2000")
    variable = np.empty(6, h5py.vlen_dtype(np.uint8))
    variable[:] = [np.frombuffer(file + bytes(n), np.uint8) for n, file in enumerate(files)]
    stored = {"padded": padded.view(np.uint8).reshape(6, -1), "strings": padded, "variable": variable}[rows]
    with h5py.File(path := write_aloha(tmp_path / "episode_0.hdf5", 1, stored), "a") as file:
        file.attrs["compress"] = True
        file["compress_len"], file["base_action"] = np.ones((2, 6)), np.zeros((6, 2), np.float32)
    episode = open_dataset(path)[0]
    frames = episode.frames("observations/images/cam_high", [5, 1], (4, 6))
    assert np.abs(frames[:, 2, 3] - np.array([[200, 100, 30], [40, 100, 30]])).max() <= 2
    assert episode.actions.shape == (6, 16) and "compress_len" not in episode.columns


def test_compressed_chunks_need_no_plugin(tmp_path):
    pictures = PICTURES // 64
    pictures[3] = PICTURES[3]  # Blosc cannot shrink this one.
    kinds = [
        {"compression": "gzip"},
        {"compression": "lzf"},
        {"chunks": (1, 16, 24, 3), **hdf5plugin.Blosc()},
    ]
    kinds += [{"chunks": (4, 10, 24, 2), **hdf5plugin.Blosc("zstd", shuffle=2)}, dict(hdf5plugin.Zstd())]
    for number, storage in enumerate(kinds):
        write_aloha(tmp_path / f"episode_{number}.hdf5", number, pictures, **storage)
    code = """if True:
        import sys
        from kinoloom.data_io import open_dataset
        for episode in open_dataset(sys.argv[1]):
            assert "hdf5plugin" not in sys.modules
            sys.stdout.buffer.write(episode.frames(episode.cameras[0], [5, 3, 0]).tobytes())"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, check=True)
    assert done.stdout == pictures[[5, 3, 0]].tobytes() * 5


@pytest.mark.parametrize("kind", ["link", "soft link", "virtual", "storage"])
@pytest.mark.parametrize("target", ["parts/actions.bin", "../actions.bin"])
def test_other_files_must_be_inside(tmp_path, kind, target):
    path, values = write_demos(tmp_path / "set/demo.hdf5", [0]), np.arange(42.0).reshape(6, 7)
    (other := path.parent / target).parent.mkdir(exist_ok=True)
    with h5py.File(other, "w") as file:
        file["values"] = values
    with h5py.File(path, "a") as file:
        demo = file["data/demo_0"]
        if kind == "link":
            demo["extra"] = h5py.ExternalLink(target, "values")
        elif kind == "soft link":
            file["door"], demo["extra"] = h5py.ExternalLink(target, "/"), h5py.SoftLink("/door/values")
        elif kind == "virtual":
            layout = h5py.VirtualLayout((6, 7), float)
            layout[:] = h5py.VirtualSource(target, "values", (6, 7))
            demo.create_virtual_dataset("extra", layout)
        else:
            other.write_bytes(values.tobytes())
            demo.create_dataset("extra", (6, 7), float, external=[(target, 0, values.nbytes)])
    is_outside = target.startswith("..")
    episode = open_dataset(path, allow_outside=is_outside)[0]
    assert np.array_equal(episode.column("extra"), values)
    assert episode.fingerprint(episode.cameras[0]) is None
    if is_outside:
        with pytest.raises(DatasetError, match="outside the dataset"):
            open_dataset(path)
    other.unlink()
    with pytest.raises(DatasetError, match=r"actions\.bin, which is missing"):
        episode.column("extra")


def test_metadata_that_disagrees(tmp_path):
    with h5py.File(path := write_demos(tmp_path / "demo.hdf5", total=99, env_args="{"), "a") as file:
        file["mask/train"] = np.array([b"demo_0", b"demo_7"])
        file["data/demo_2"].attrs["num_samples"] = 5
        del file["data/demo_0/obs/agentview_image"]
    dataset = open_dataset(path)
    assert dataset.fps is None and dataset.splits["train"].tolist() == [0]
    for part in ('"total" is 99', "lists demo_7", "(demo_2) is 5", "image of episode 0 (demo_0) is missing"):
        assert part in faults(dataset)


def test_files_that_are_no_dataset(tmp_path):
    write_demos(tmp_path / "image.hdf5")
    write_demos(tmp_path / "low_dim.hdf5", camera="other")
    with pytest.raises(DatasetError, match="different arrays"):
        open_dataset(tmp_path)
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["layer"] = [1.0]
    with pytest.raises(DatasetError, match=r"weights\.h5 holds no episodes"):
        open_dataset(tmp_path / "weights.h5")
    with h5py.File(tmp_path / "weights.h5", "a") as file:
        file["data"] = h5py.SoftLink("/data")
    with pytest.raises(DatasetError, match="circle"):
        open_dataset(tmp_path / "weights.h5")
    (tmp_path / "weights.h5").write_text("version https://git-lfs")
    with pytest.raises(DatasetError, match=r"weights\.h5 is a Git LFS pointer"):
        open_dataset(tmp_path / "weights.h5")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_forks_share_no_open_file(tmp_path):
    (link := tmp_path / "demo.hdf5").symlink_to(write_demos(tmp_path / "blob"))
    episodes = list(open_dataset(link)) * 8
    first_actions = [0, 2, 10] * 8
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda episode: episode.actions[0, 0], episodes)) == first_actions
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert [a[0, 0] for a in pool.map(operator.attrgetter("actions"), episodes)] == first_actions
    assert not h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)


def test_the_real_sample(samples):
    dataset = open_dataset(samples / "robomimic-franka-reach")
    assert (dataset.lengths.tolist(), dataset.cameras, dataset.fps, faults(dataset)) == (
        [120] * 11,
        (),
        None,
        "",
    )
    assert dataset.splits["valid"].tolist() == [10] and "states is not read" in dataset.notes[0]
    assert dataset.state_columns == ("obs/eef_pos",) and len(dataset.columns) == 5
    with h5py.File(next(dataset.path.glob("*.hdf5"))) as file:
        for number, episode in enumerate(dataset):
            for name in episode.columns:
                true = file[f"data/demo_{number}/{name}"][:]
                np.testing.assert_array_equal(episode.column(name), true, strict=True)
