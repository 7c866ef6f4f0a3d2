import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise

import blosc
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from kinoloom.data_io import DatasetError, open_dataset, packing
from kinoloom.data_io.cli import main
from kinoloom.data_io.packing import run
from kinoloom.data_io.pytorch import KeyframeDataset

EPISODES = "open_jar/variation1/episodes"
SIZE = (12, 16)
CAMERAS = {
    1: [["left_shoulder", "right_shoulder", "wrist", "front"]],
    2: [
        ["over_shoulder_right", "overhead", "wrist_right", "front"],
        ["over_shoulder_left", "overhead", "wrist_left", "front"],
    ],
}


def pack(source, output, *options):
    return main(
        ["pack", "--data_dir", str(source), "--output", str(output), "--image_size", "16,12", *options]
    )


def plainly(path):
    return pickle.loads(blosc.decompress(path.read_bytes()))


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def expected_slots(simulator, arms):
    """A package of the simulator's 10-step episode, from its scene and with torch."""
    frames, slots = [0, 5, 9] if arms == 1 else [0, 5, 7, 9], []
    for arm, cameras in enumerate(CAMERAS[arms]):
        poses = torch.tensor(np.array([simulator.pose(step, 10, arm) for step in range(10)])).float()

        def observe(camera, step):
            colours = 2 * (torch.tensor(simulator.colours(camera, step, SIZE)).float() / 255 - 0.5)
            return np.array([colours.numpy(), simulator.render(camera, step, SIZE)[1]], np.float32)

        def attend(camera, step, poses=poses):
            intrinsics, extrinsics, _, _ = simulator.camera(camera, step, SIZE)
            u, v, z = intrinsics @ (np.linalg.inv(extrinsics) @ [*poses[step, :3].tolist(), 1])[:3]
            return round(u / z), round(v / z)

        slots.append(
            [
                list(range(len(frames) - 1)),
                np.array([[observe(c, f) for c in cameras] for f in frames[:-1]]).transpose(0, 1, 2, 5, 3, 4),
                [poses[f][None] for f in frames[1:]],
                [{camera: attend(camera, f) for camera in cameras} for f in frames],
                [poses[f][None] for f in frames[:-1]],
                [poses[a : b + 1] for a, b in pairwise(frames)],
            ]
        )
    return [slot for of_all_arms in zip(*slots, strict=True) for slot in of_all_arms]


@pytest.mark.parametrize("arms", [1, 2])
def test_a_package_loads_with_blosc_pickle_and_torch(tmp_path, simulator, arms):
    simulator.write(tmp_path / "raw/task/all_variations/episodes/episode4", arms=arms, variation=3)
    assert pack(tmp_path / "raw", tmp_path / "out") == 0
    assert files(tmp_path / "out") == ["task+3/ep4.dat"]
    slots = plainly(tmp_path / "out/task+3/ep4.dat")
    assert type(slots) is list
    for ours, theirs in zip(slots, expected_slots(simulator, arms), strict=True):
        assert type(ours) is type(theirs)
        if isinstance(theirs, np.ndarray):
            assert (ours.dtype, ours.shape, ours.flags.writeable) == (np.float32, theirs.shape, True)
            assert np.array_equal(ours[:, :, 0], theirs[:, :, 0])
            assert np.abs(ours - theirs).max() < 1e-5
        elif isinstance(theirs[0], torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        else:
            assert repr(ours) == repr(theirs)  # The order of keys, and Python's own ints and tuples.


@pytest.mark.parametrize(
    ("arms", "form"), [(1, 4), (2, 4), (2, 5), (1, "uncompressed"), (1, "tensors"), (1, "five slots")]
)
def test_their_package_loads_in_ours(tmp_path, simulator, arms, form):
    slots = expected_slots(simulator, arms)
    written = slots[: 5 if form == "five slots" else None]
    if form == "tensors":
        written[1] = [torch.tensor(each) for each in slots[1]]
    data = pickle.dumps(written, form if form in (4, 5) else 4)
    path = tmp_path / "packages/close_jar+2" / ("ep0.pkl" if form == "uncompressed" else "ep0.dat")
    path.parent.mkdir(parents=True)
    path.write_bytes(data if form == "uncompressed" else blosc.compress(data))
    for level in (path, *path.parents[:2]):
        (episode,) = open_dataset(level)
    assert (episode.dataset.format, episode.task, episode.variation) == ("rlbench-packages", "close jar", 2)
    assert np.array_equal(
        episode.actions, np.hstack([torch.cat(slot) for slot in slots[2 * arms : 3 * arms]])
    )
    assert np.array_equal(episode.state, np.hstack([torch.cat(slot) for slot in slots[4 * arms : 5 * arms]]))
    for camera in {camera for cameras in CAMERAS[arms] for camera in cameras}:
        assert np.array_equal(episode.frames(camera, [1])[0], simulator.colours(camera, 5, SIZE))
        assert np.abs(episode.point_cloud(camera, [1])[0] - simulator.render(camera, 5, SIZE)[1]).max() < 1e-6
    pixels = episode.column("front_attention" if arms == 1 else "left.front_attention")
    assert list(map(tuple, pixels)) == [row["front"] for row in slots[4 * arms - 1][:-1]]
    if form == "five slots":
        assert episode.trajectory(0) is None
    else:
        assert episode.trajectory(0).shape == (6, 8 * arms)
        assert episode.column("demo_step").tolist() == [0, 5, 7][: 1 + arms]
    assert list(episode.problems()) == []


def test_the_real_sample(samples, tmp_path):
    assert pack(samples / "rlbench", tmp_path / "out", "--image_size", "stored", "--every_step") == 0
    slots = plainly(tmp_path / "out/pick_in_two_keyframe+0/ep0.dat")
    assert slots[2].shape == slots[3].shape == (2, 1, 2, 3, 480, 640)
    assert slots[6] == [{"front": pixel} for pixel in [(277, 326), (258, 399), (181, 371)]]
    assert slots[7] == [{"front": pixel} for pixel in [(402, 328), (414, 408), (492, 359)]]
    assert slots[3][1, 0, 1, :, 460, 340] == pytest.approx([0.380496, -0.413376, -0.061929], abs=1e-6)
    assert np.rint((slots[2][1, 0, 0, :, 420, 260] / 2 + 0.5) * 255).tolist() == [17, 98, 141]


def test_resizing_keeps_the_geometry(tmp_path, simulator):
    simulator.write(tmp_path / "raw/task/episode0", 4, size=(60, 80), cameras=["wrist"])
    assert pack(tmp_path / "raw", tmp_path / "whole", "--image-size", "stored") == 0
    assert pack(tmp_path / "raw", tmp_path / "small", "--image-size", "40x20") == 0
    whole, small = (plainly(tmp_path / name / "task+0/ep0.dat") for name in ("whole", "small"))
    assert np.array_equal(small[1][:, :, 1], whole[1][:, :, 1, :, 1::3, 1::2])
    for before, after in zip(whole[3], small[3], strict=True):
        assert np.abs(np.divide(before["wrist"], (2, 3)) - after["wrist"]).max() <= 1


def test_the_original_options(raw, tmp_path, simulator, capsys):
    for name in ("open_jar/variation0", "open_jar/variation2", "other/variation1"):
        simulator.write(raw / name / "episodes/episode0", 2)
    options = (
        "--tasks open_jar --cameras front overhead --offset 1 --max_variations 2 --num_workers 0 --seed 2"
    )
    assert pack(raw, tmp_path / "out", *options.split(), "--store_intermediate_actions", "0") == 0
    assert files(tmp_path / "out") == [f"open_jar+1/ep{number}.dat" for number in (0, 10, 2)]
    assert "left out 2 of the episodes" in capsys.readouterr().err
    slots = plainly(tmp_path / "out/open_jar+1/ep10.dat")
    assert (len(slots), list(slots[3][0]), slots[1].shape[1]) == (5, ["front", "overhead"], 2)
    simulator.write(raw / "two/episode0", 2, arms=2)
    assert main(["pack", str(raw / "two"), str(tmp_path / "out"), "--store_intermediate_actions", "0"]) == 0
    slots = plainly(tmp_path / "out/two+0/ep0.dat")
    assert (slots[2].shape, slots[10:]) == ((1, 4, 2, 3, 256, 256), [[], []])


FAULTS = {
    "camera": (lambda folder, _: shutil.rmtree(folder / "wrist_rgb"), "wrist_rgb is missing or empty"),
    "frame": (
        lambda folder, _: (folder / "front_depth/3.png").unlink(),
        "front_depth/3.png, the frame of step 3",
    ),
    "picture": (lambda folder, _: os.truncate(folder / "front_rgb/0.png", 50), "front_rgb/0.png"),
    "no steps": (lambda folder, sim: (shutil.rmtree(folder), sim.write(folder, 0)), "is an empty episode"),
    "one step": (lambda folder, sim: (shutil.rmtree(folder), sim.write(folder, 1)), "only one step"),
    "no files": (lambda folder, _: (shutil.rmtree(folder), folder.mkdir()), "low_dim_obs.pkl is missing"),
    "code": (
        lambda folder, _: (folder / "low_dim_obs.pkl").write_bytes(pickle.dumps(print)),
        "builtins.print",
    ),
}


@pytest.mark.parametrize(("damage", "message"), FAULTS.values(), ids=FAULTS)
def test_one_bad_episode_does_not_stop_the_others(raw, tmp_path, simulator, capsys, damage, message):
    damage(raw / EPISODES / "episode2", simulator)
    assert pack(raw, tmp_path / "out") == 1
    (failure,) = (line for line in capsys.readouterr().err.splitlines() if "failed:" in line)
    assert failure.startswith(f"{EPISODES}/episode2 failed")
    assert message in failure
    assert files(tmp_path / "out") == ["open_jar+1/ep0.dat", "open_jar+1/ep10.dat"]


def test_what_is_finished_is_skipped_and_what_is_cut_off_is_packed_again(raw, tmp_path, capsys):
    out = tmp_path / "out"
    assert pack(raw, out) == 0
    kept, cut = out / "open_jar+1/ep0.dat", out / "open_jar+1/ep2.dat"
    inode, whole = kept.stat().st_ino, cut.read_bytes()
    os.truncate(cut, len(whole) - 1)
    dataset = open_dataset(out)
    assert dataset.lengths.tolist() == [2, 1, 2]
    assert "ep2.dat is cut off" in next(dataset[1].problems())
    with pytest.warns(UserWarning, match="ep2.dat is cut off"):
        assert len(KeyframeDataset(out)) == 4
    capsys.readouterr()
    assert pack(raw, out) == 0
    told = capsys.readouterr().err
    assert "ep2.dat is cut off" in told
    assert "1 packed, 2 finished before, 0 failed" in told
    assert (kept.stat().st_ino, cut.read_bytes()) == (inode, whole)

    for options in (["--image_size", "8"], ["--cameras", "front"], ["--every_step"]):
        assert pack(raw, out, *options) == 1
        assert "use --overwrite" in capsys.readouterr().err
    assert cut.read_bytes() == whole
    assert pack(raw, out, "--every_step", "--overwrite") == 0
    assert open_dataset(out).lengths.tolist() == [9, 7, 5]


def test_a_kill_leaves_no_half_written_package_and_packing_needs_no_torch(raw, tmp_path):
    code = """
import os, sys
sys.modules["torch"] = sys.modules["blosc"] = None
from kinoloom.data_io.cli import main
from kinoloom.data_io.writers import keyframes
write = keyframes.blosc_write
def dying(file, parts, **settings):
    write(file, parts, **settings)
    if "ep2" in os.path.basename(file.name):
        file.truncate(999)
        os.kill(os.getpid(), 9)
keyframes.blosc_write = dying
main()
"""
    out = tmp_path / "out"
    words = ["pack", raw, out, "--image_size", "16,12", "--workers", "1"]
    assert subprocess.run([sys.executable, "-c", code, *words]).returncode == -9
    assert len(files(out)) == 2
    assert [path.name for path in out.glob("*/*.dat")] == ["ep0.dat"]
    assert pack(raw, out) == 0
    assert files(out) == [f"open_jar+1/ep{number}.dat" for number in (0, 10, 2)]


def packages(folder):
    return {name: (folder / name).read_bytes() for name in files(folder)}


def test_processes_and_executors_write_the_same_bytes(raw, tmp_path, monkeypatch):
    assert pack(raw, tmp_path / "alone", "--workers", "1") == 0
    assert len(alone := packages(tmp_path / "alone")) == 3
    monkeypatch.setattr(run, "_EPISODES_WORTH_PROCESSES", 1)
    assert pack(raw, tmp_path / "processes", "--workers", "2") == 0
    assert packages(tmp_path / "processes") == alone

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "_MOST_SHARDS", 2)
    elsewhere = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, ("/",))
    for name, executor in (("threads", ThreadPoolExecutor(2)), ("elsewhere", elsewhere)):
        with executor:
            assert packing.pack("raw", name, packing.Settings(size=SIZE), executor=executor).packed == 3
        assert packages(tmp_path / name) == alone


def test_slurm_writes_the_same_bytes_and_goes_on_after_a_lost_job(raw, tmp_path, slurm, capsys):
    assert pack(raw, tmp_path / "alone", "--workers", "1") == 0
    (slurm / "doomed/0").write_text("NODE_FAIL")
    assert pack(raw, tmp_path / "out", "--slurm", "jobs=2") == 1
    (slurm / "doomed/0").unlink()
    assert pack(raw, tmp_path / "out", "--slurm", "jobs=1") == 0
    assert "1 packed, 2 finished before" in capsys.readouterr().err
    assert packages(tmp_path / "out") == packages(tmp_path / "alone")


def test_two_episodes_never_share_a_package(raw, tmp_path, simulator, capsys):
    simulator.write(raw / "open_jar/all_variations/episodes/episode2", 2, variation=1)
    assert pack(raw, tmp_path / "out") == 1
    assert "all_variations/episodes/episode2 failed" in capsys.readouterr().err
    assert open_dataset(tmp_path / "out")[1].column("demo_step").tolist() == [0, 4]


def test_bad_usage_gets_one_line(raw, tmp_path, capsys):
    out = str(tmp_path / "out")
    for words, message in [
        ([raw, out, "--tasks", "open_jra"], "did you mean open_jar?"),
        ([raw, out, "--offset", "2"], "no episode in the chosen variations"),
        ([raw, raw / "open_jar/out"], "among the raw demonstrations"),
        ([tmp_path, out], f"did you mean {raw}?"),
        ([tmp_path / "missing", out], "does not exist"),
        ([raw], "one source and one output"),
    ]:
        assert main(["pack", *map(str, words)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert not (tmp_path / "out").exists()


def test_other_files_are_no_packages(tmp_path):
    path = tmp_path / "packages/task+0/ep0.dat"
    path.parent.mkdir(parents=True)
    for value, message in [
        ({"a": 1}, "a list of 6 or 12 slots"),
        ([[]] * 6, "empty episode"),
        ([[0]] * 6, "float observations"),
        ([[3], np.ones((1, 1, 2, 3, 2, 2)), [], [], [], []], "an observation for each frame id"),
        ([[0], np.ones((1, 1, 2, 3, 2, 2)), [torch.ones(7)], [], [], []], "poses of 8 numbers"),
    ]:
        path.write_bytes(blosc.compress(pickle.dumps(value)))
        with pytest.raises(DatasetError, match=message):
            open_dataset(path)


@pytest.mark.parametrize("arms", [1, 2])
def test_keyframe_samples(tmp_path, simulator, arms):
    simulator.write(tmp_path / "raw/task/episode0", arms=arms)
    assert pack(tmp_path / "raw", tmp_path / "out") == 0
    dataset = KeyframeDataset(tmp_path / "out", ["front", CAMERAS[arms][-1][0]], trajectory_length=11)
    (batch,) = DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=8)
    assert batch["task"] == ["task"] * (1 + arms)
    assert batch["rgbs"].shape == batch["pcds"].shape == (1 + arms, 2, 3, *SIZE)
    colours, (_, points) = simulator.colours("front", 5, SIZE), simulator.render(dataset.cameras[1], 5, SIZE)
    assert batch["rgbs"][1, 0].permute(1, 2, 0).numpy() == pytest.approx(colours / 255, abs=1e-6)
    assert batch["pcds"][1, 1].permute(1, 2, 0).numpy() == pytest.approx(points, abs=1e-5)

    def last_arm(name, keyframe):
        return (batch[name][keyframe] if arms == 1 else batch[name][keyframe, 1]).numpy()

    def poses(steps):
        return np.array([simulator.pose(step, 10, arms - 1) for step in steps])

    assert last_arm("action", 0) == pytest.approx(poses([5])[0])
    assert last_arm("curr_gripper_history", 1) == pytest.approx(poses([0, 0, 5]))
    # The height is a parabola in time, which a cubic spline follows exactly and a line does not.
    assert last_arm("trajectory", 0)[:, :7] == pytest.approx(poses(np.linspace(0, 5, 11))[:, :7], abs=1e-6)
    with pytest.raises(DatasetError, match="has no camera top"):
        KeyframeDataset(tmp_path / "out", ["top"])
    with pytest.raises(DatasetError, match="episodes pack"):
        KeyframeDataset(tmp_path / "raw")
