"""`episodes pack` beside Pillow, numpy and python-blosc, on 200-step episodes of five 256x256 cameras.

python benchmarks/pack.py [--episodes 2] [--keyframes 6] [--workers 1] [--rounds 3]
"""

import argparse
import io
import multiprocessing
import pickle
import shutil
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import blosc
import numpy as np
import torch
from PIL import Image
from turns import median_seconds

from kinoloom.data_io import find_keyframes
from kinoloom.data_io.packing import Settings, pack
from kinoloom.data_io.pytorch import KeyframeDataset

STEPS, SIDE, SCENES = 200, 256, 10
CAMERAS = ("left_shoulder", "right_shoulder", "overhead", "wrist", "front")
NEAR, FAR = 0.01, 4.5


def stand_in(module, name):
    """A class that pickles under RLBench's name."""
    parts = module.split(".")
    for count in range(1, len(parts) + 1):
        sys.modules.setdefault(".".join(parts[:count]), ModuleType(module))
    setattr(sys.modules[module], name, type(name, (argparse.Namespace,), {"__module__": module}))
    return getattr(sys.modules[module], name)


Demo, Observation = stand_in("rlbench.demo", "Demo"), stand_in("rlbench.backend.observation", "Observation")


def scene(rng):
    """The colour and depth files of a grained table with boxes on it, before a plain wall."""
    v, u = np.indices((SIDE, SIDE))
    table = v > 60 + 0.1 * u
    grain = 12 * np.sin(u / 3 + 4 * np.sin(v / 17)) + rng.normal(0, 3, v.shape)
    colour = np.where(table[..., None], np.add([170, 130, 90], grain[..., None]), 120 + u[..., None] / 9)
    depth = np.where(table, 300 / (v + 0.2 * u + 70), 3 + u / 400)
    for top, left, height, width in rng.integers([40, 0, 15, 15], [200, 200, 60, 60], (6, 4)):
        box = np.s_[top : top + height, left : left + width]
        colour[box] = rng.uniform(30, 200, 3) + (u[box] - left)[..., None] / 2
        depth[box] = rng.uniform(0.6, 1) + u[box] / 900 + v[box] / 700
    code = np.floor((depth - NEAR) / (FAR - NEAR) * (2**24 - 1) + 0.5).astype(int)
    for pixels in (colour, code[..., None] >> [16, 8, 0] & 255):
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "png")
        yield file.getvalue()


def write_episode(folder, keyframes):
    rng, steps = np.random.default_rng(0), []
    for camera in CAMERAS:
        scenes = [list(scene(rng)) for _ in range(SCENES)]
        for number, kind in enumerate(("rgb", "depth")):
            (folder / f"{camera}_{kind}").mkdir(parents=True)
            for step in range(STEPS):
                (folder / f"{camera}_{kind}/{step}.png").write_bytes(scenes[step % SCENES][number])
    lengths = {"gripper_pose": 7, "joint_positions": 7, "joint_velocities": 7, "joint_forces": 7}
    lengths |= {"gripper_matrix": (4, 4), "gripper_joint_positions": 2, "gripper_touch_forces": 6}
    for step in range(STEPS):
        misc = {}
        for camera in CAMERAS:
            extrinsics = np.eye(4)
            extrinsics[:3] = np.column_stack([np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=3)])
            intrinsics = np.array([[-351.7, 0, SIDE / 2], [0, -351.7, SIDE / 2], [0, 0, 1]])
            values = {"extrinsics": extrinsics, "intrinsics": intrinsics, "near": NEAR, "far": FAR}
            misc |= {f"{camera}_camera_{name}": value for name, value in values.items()}
        fields = {name: rng.uniform(0.2, 1, shape) for name, shape in lengths.items()}
        steps.append(Observation(**fields, gripper_open=float(step * keyframes // STEPS % 2), misc=misc))
    (folder / "low_dim_obs.pkl").write_bytes(pickle.dumps(Demo(_observations=steps)))


def observe(folder, step, misc, camera):
    """Colour as stored, and the world point of each pixel."""
    colour = np.asarray(Image.open(folder / f"{camera}_rgb/{step}.png"))
    code = np.asarray(Image.open(folder / f"{camera}_depth/{step}.png")) @ np.float32([65536, 256, 1])
    near, far = misc[f"{camera}_camera_near"], misc[f"{camera}_camera_far"]
    depth = near + code * ((far - near) / (2**24 - 1))
    extrinsics = misc[f"{camera}_camera_extrinsics"].astype(np.float32)
    rays = extrinsics[:3, :3] @ np.linalg.inv(misc[f"{camera}_camera_intrinsics"]).astype(np.float32)
    return colour, (rays @ PIXELS).reshape(3, SIDE, SIDE) * depth + extrinsics[:3, 3, None, None]


PIXELS = np.vstack([np.indices((SIDE, SIDE))[::-1].reshape(2, -1), np.ones(SIDE**2)]).astype(np.float32)


def attend(observation, camera):
    local = np.linalg.inv(observation.misc[f"{camera}_camera_extrinsics"]) @ [
        *observation.gripper_pose[:3],
        1,
    ]
    u, v, z = observation.misc[f"{camera}_camera_intrinsics"] @ local[:3]
    return round(u / z), round(v / z)


def pack_plainly(output, every_frame, folder):
    steps = pickle.loads((folder / "low_dim_obs.pkl").read_bytes())._observations
    frames = [0, *find_keyframes([s.gripper_open for s in steps], [s.joint_velocities for s in steps])]
    observations = np.empty((len(frames) - 1, len(CAMERAS), 2, 3, SIDE, SIDE), np.float32)
    for step in range(len(steps)) if every_frame else frames[:-1]:
        for number, camera in enumerate(CAMERAS):
            colour, points = observe(folder, step, steps[step].misc, camera)
            if step in frames[:-1]:
                out = observations[frames.index(step), number]
                out[0], out[1] = 2 * (colour.transpose(2, 0, 1) / np.float32(255) - 0.5), points
    poses = torch.tensor(np.array([[*s.gripper_pose, s.gripper_open] for s in steps])).float()
    slots = [
        list(range(len(observations))),
        observations,
        [poses[f][None].clone() for f in frames[1:]],
        [{camera: attend(steps[f], camera) for camera in CAMERAS} for f in frames],
        [poses[f][None].clone() for f in frames[:-1]],
        [poses[a : b + 1].clone() for a, b in pairwise(frames)],
    ]
    (output / "task+0").mkdir(parents=True, exist_ok=True)
    (output / f"task+0/ep{folder.name[7:]}.dat").write_bytes(blosc.compress(pickle.dumps(slots)))


def load_plainly(path):
    return pickle.loads(blosc.decompress(path.read_bytes()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("episodes", 2), ("keyframes", 6), ("workers", 1), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    blosc.set_nthreads(1)
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("fork").Pool(arguments.workers) as pool,
    ):
        root = Path(name)
        folders = [root / f"raw/task/variation0/episodes/episode{n}" for n in range(arguments.episodes)]
        write_episode(folders[0], arguments.keyframes)
        for folder in folders[1:]:
            shutil.copytree(folders[0], folder)
        outputs = {}

        def fresh(name):
            """Replacing a file would time the file system, which then writes it out at once."""
            outputs[name] = Path(tempfile.mkdtemp(dir=root))
            return outputs[name]

        contenders = {
            "ours": lambda: pack(root / "raw", fresh("ours"), Settings(CAMERAS), workers=arguments.workers),
            "keyframes only": lambda: pool.map(
                partial(pack_plainly, fresh("keyframes only"), False), folders, 1
            ),
            "every frame": lambda: pool.map(partial(pack_plainly, fresh("every frame"), True), folders, 1),
        }
        seconds = median_seconds(list(contenders.values()), arguments.rounds)
        files = [outputs[name] / "task+0/ep0.dat" for name in contenders]
        ours, _, theirs = map(load_plainly, files)
        assert len(ours[0]) == arguments.keyframes
        assert np.abs(ours[1] - theirs[1]).max() < 1e-5
        assert all(all(map(torch.equal, ours[slot], theirs[slot])) for slot in (2, 4, 5))
        for name, time, file in zip(contenders, seconds, files, strict=True):
            each_ms, megabytes = 1000 * time / len(folders), file.stat().st_size / 1e6
            print(f"{name:<15}{each_ms:7.0f} ms per episode{time / seconds[0]:6.1f}x{megabytes:7.1f} MB")

        samples = KeyframeDataset(files[-1])
        one, whole = median_seconds([lambda: samples[len(samples) // 2], lambda: load_plainly(files[-1])], 9)
        print(
            f"one keyframe {1000 * one:.1f} ms, its whole package with blosc and pickle {1000 * whole:.1f} ms"
        )


if __name__ == "__main__":
    main()
