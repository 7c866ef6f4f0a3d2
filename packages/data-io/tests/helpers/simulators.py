"""Episodes in the simulators' layouts, written with pickle, Pillow, numpy and torch alone."""

import pickle
import sys
from types import ModuleType
from unittest import mock

import numpy as np
from PIL import Image

ONE_ARM = ("left_shoulder", "right_shoulder", "overhead", "wrist", "front")
TWO_ARMS = ("over_shoulder_left", "over_shoulder_right", "overhead", "wrist_right", "wrist_left", "front")


def _class(module, name):
    return type(
        name, (), {"__module__": module, "__init__": lambda self, **fields: vars(self).update(fields)}
    )


Demo = _class("rlbench.demo", "Demo")
Observation, Bimanual, ArmData = (
    _class("rlbench.backend.observation", name)
    for name in ("Observation", "BimanualObservation", "UnimanualObservationData")
)


class Simulator:
    """Cameras look at a tilted plane, and the gripper closes half-way through an episode."""

    NORMAL, DISTANCE = np.array([0.1, -0.2, 1]) / np.sqrt(1.05), 0.3

    @staticmethod
    def dumps(value, protocol=4):
        names = ("rlbench", "rlbench.demo", "rlbench.backend", "rlbench.backend.observation")
        modules = {name: ModuleType(name) for name in names}
        for each in (Demo, Observation, Bimanual, ArmData):
            setattr(modules[each.__module__], each.__name__, each)
        with mock.patch.dict(sys.modules, modules):
            return pickle.dumps(value, protocol)

    @staticmethod
    def camera(name, step, size):
        """(intrinsics, extrinsics, near, far). Wrists move, and only `front` has positive focal lengths."""
        rng = np.random.default_rng([*name.encode(), step if "wrist" in name else 0])
        position = rng.uniform([-1, -1, 1.8], [1, 1, 2.2])
        forward = -position / np.linalg.norm(position)
        side = np.cross(forward, rng.normal(size=3))
        side /= np.linalg.norm(side)
        extrinsics = np.eye(4)
        extrinsics[:3] = np.column_stack([side, np.cross(forward, side), forward, position])
        focal = size[1] / (2 * np.tan(np.radians(20))) * (1 if name == "front" else -1)
        intrinsics = np.array([[focal, 0, size[1] / 2], [0, focal * 1.1, size[0] / 2], [0, 0, 1]])
        return intrinsics, extrinsics, 0.01, rng.uniform(4, 4.5)

    @classmethod
    def render(cls, name, step, size):
        """Each pixel's depth, and the point at which its ray meets the plane."""
        ((fx, _, cx), (_, fy, cy), _), extrinsics, _, _ = cls.camera(name, step, size)
        v, u = np.indices(size)
        rays = np.stack([(u - cx) / fx, (v - cy) / fy, np.ones(size)], -1) @ extrinsics[:3, :3].T
        depth = (cls.DISTANCE - extrinsics[:3, 3] @ cls.NORMAL) / (rays @ cls.NORMAL)
        return depth, extrinsics[:3, 3] + depth[..., None] * rays

    @staticmethod
    def colours(name, step, size):
        return np.random.default_rng([*name.encode(), step]).integers(0, 256, (*size, 3), np.uint8)

    @staticmethod
    def pose(step, length, arm=0):
        position = [0.01 * step, 0.2 * arm - 0.1, 0.4 + 0.001 * step**2]
        return np.array([*position, 0, 0.6, 0, 0.8, float(step < length // 2 + 2 * arm)])

    @classmethod
    def write(
        cls, folder, length=10, *, arms=1, size=(12, 16), cameras=None, protocol=4, variation=None, objects=1
    ):
        """With 10 steps, the keyframes are [5, 9] for one arm and [5, 7, 9] for two."""
        folder.mkdir(parents=True)
        cameras, steps = cameras or (ONE_ARM if arms == 1 else TWO_ARMS), []
        for step in range(length):
            misc = {"variation_index": 0}
            for name in cameras:
                *_, near, far = values = cls.camera(name, step, size)
                parts = ("intrinsics", "extrinsics", "near", "far")
                misc |= {f"{name}_camera_{part}": value for part, value in zip(parts, values, strict=True)}
                code = np.floor((cls.render(name, step, size)[0] - near) / (far - near) * (2**24 - 1) + 0.5)
                depth = (code.astype(int)[..., None] >> [16, 8, 0] & 255).astype(np.uint8)
                for kind, pixels in (("rgb", cls.colours(name, step, size)), ("depth", depth)):
                    (folder / f"{name}_{kind}").mkdir(exist_ok=True)
                    file = f"{step}.png" if arms == 1 else f"{kind}_{step:04}.png"
                    Image.fromarray(pixels).save(folder / f"{name}_{kind}" / file)
            fields = [
                {
                    "gripper_pose": cls.pose(step, length, arm)[:7],
                    "gripper_open": float(cls.pose(step, length, arm)[7]),
                    "joint_velocities": np.full(7, 0.5),
                    "joint_forces": None,
                }
                for arm in range(arms)
            ]
            if arms == 1:
                steps.append(
                    Observation(
                        **fields[0], front_rgb=None, task_low_dim_state=np.ones(3 * objects), misc=misc
                    )
                )
            else:
                right, left = (ArmData(**each, ignore_collisions=np.array(0.0)) for each in fields)
                shared = {"perception_data": {}, "task_low_dim_state": (np.ones(3 * objects),), "misc": misc}
                steps.append(Bimanual(right=right, left=left, **shared))
        demo = Demo(_observations=steps, random_seed=np.random.RandomState(0).get_state(), variation_number=0)
        (folder / "low_dim_obs.pkl").write_bytes(cls.dumps(demo, protocol))
        if variation is not None:
            (folder / "variation_number.pkl").write_bytes(pickle.dumps(variation))
        return folder


def write_rlbench(root):
    """Three one-arm episodes of one variation, numbered with a gap."""
    variation = root / "open_jar/variation1"
    for number, length in ((0, 10), (2, 8), (10, 6)):
        Simulator.write(variation / f"episodes/episode{number}", length)
    (variation / "variation_descriptions.pkl").write_bytes(pickle.dumps(["open the jar", "take the lid off"]))
    return root


LIBERO_LENGTHS = {"open_the_drawer": {0: 8, 2: 5, 10: 9}, "turn_on_the_stove": {0: 6, 1: 12}}


def write_libero(root, size=(6, 8)):
    """Step t of the n-th demo has 20 n + t as its first action, and as the first byte of both views.

    The two tasks have different numbers of objects.
    """
    import torch

    demos = [(task, *each) for task, lengths in LIBERO_LENGTHS.items() for each in lengths.items()]
    for order, (task, number, length) in enumerate(demos):
        (folder := root / "libero_goal" / task / f"demo_{number}").mkdir(parents=True)
        rng = np.random.default_rng(order)
        gripper = "robot0_gripper_qpos" if order % 2 else "robot0_gripper_pos"
        for name, width in {
            "robot0_joint_pos": 7,
            "robot0_eef": 7,
            gripper: 2,
            "object_states": 56 if order < 3 else 28,
        }.items():
            np.save(folder / name, rng.normal(size=(length, width)))
        marks = 20 * order + np.arange(length)
        np.save(folder / "actions", np.column_stack([marks, rng.uniform(-1, 1, (length, 6))]))
        for camera in ("agentview_image", "robot0_eye_in_hand_image"):
            frames = rng.integers(0, 256, (length, *size, 3), np.uint8)
            frames[:, 0, 0, 0] = marks
            torch.save(torch.from_numpy(frames), folder / f"{camera}.pth")
    (root / "libero_goal/.DS_Store").touch()
    (root / "libero_goal/open_the_drawer/notes.txt").touch()
    return root
