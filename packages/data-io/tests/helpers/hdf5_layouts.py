"""Writes HDF5 in the layouts of ManiSkill's and RoboTwin's recorders."""

import io
import json

import h5py
import numpy as np
from PIL import Image


def write_maniskill(path, takes, **settings):
    """Each take is its pictures and joints, which have one more row than there are steps."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for number, (pictures, joints) in enumerate(takes):
            rows, group = len(joints), file.create_group(f"traj_{number}", track_order=True)
            group["obs/agent/qpos"], group["obs/extra/goal_pos"] = joints, np.ones((rows, 3))
            group["obs/sensor_param/base_camera/intrinsic_cv"] = np.zeros((rows, 3, 3))
            camera, plane = group.create_group("obs/sensor_data/base_camera"), (*pictures.shape[:3], 1)
            camera.create_dataset("rgb", data=pictures, compression="gzip", compression_opts=5)
            camera["depth"], camera["segmentation"] = np.full(plane, 750, np.int16), np.ones(plane, np.int16)
            group["actions"] = np.diff(joints, axis=0).astype(np.float32)
            group["terminated"] = group["truncated"] = np.zeros(rows - 1, bool)
            group["success"] = np.arange(rows - 1) == (0 if number == 1 else rows - 2)
            group["env_states/actors/cube"] = np.zeros((rows, 13))
    environment = {"env_id": "PickCube-v1", "env_kwargs": {"control_mode": "pd_joint_delta_pos"} | settings}
    path.with_suffix(".json").write_text(json.dumps({"env_info": environment, "episodes": []}))
    return path


def write_robotwin(folder, takes):
    """OpenCV's encoder takes RGB for BGR, and the files go into strings of one length."""
    for name in ("data", "instructions", "video", "_traj_data"):
        (folder / name).mkdir(parents=True)
    for number, (pictures, joints) in enumerate(takes):
        files = [io.BytesIO() for _ in pictures]
        for file, picture in zip(files, pictures, strict=True):
            Image.fromarray(picture[..., ::-1]).save(file, "JPEG", quality=95)
        with h5py.File(folder / f"data/episode{number}.hdf5", "w") as file:
            for camera in ("front_camera", "head_camera"):
                file[f"observation/{camera}/rgb"] = np.array([each.getvalue() for each in files])
                file[f"observation/{camera}/intrinsic_cv"] = np.zeros((len(joints), 3, 3))
            file["observation/head_camera/depth"] = np.full(pictures.shape[:3], 750.0)
            file["joint_action/vector"], file["joint_action/left_gripper"] = joints, joints[:, -1]
            file["pointcloud"] = np.zeros((len(joints), 0))
        wordings = {"seen": [f"lift pot {number}", "raise it"], "unseen": ["hoist it"]}
        (folder / f"instructions/episode{number}.json").write_text(json.dumps(wordings))
    return folder
