"""Runs in an environment with `lerobot`, and edits the dataset FOLDER/ours for each folder that it is given.

It leaves `resumed`, with one more episode, and `deleted`, which is that less its first. `merged` and
`reversed` join `ours` with FOLDER/source in both orders, or with itself where there is none.
"""

import shutil
import sys
import traceback
from pathlib import Path

import numpy as np
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset
from lerobot.utils.constants import DEFAULT_FEATURES

ADDED_STEPS = 4


def opened(root):
    return LeRobotDataset("local/edited", root=root, return_uint8=True)


def same_pictures(dataset, step, other, its_step):
    for camera in dataset.meta.camera_keys:
        assert (dataset[step][camera] == other[its_step][camera]).all(), camera


def value_of(feature, step):
    if feature["dtype"] == "string":
        return f"step {step}"
    pictures = "uint16" if feature["shape"][-1] == 1 else "uint8"
    return np.full(
        feature["shape"], step, pictures if feature["dtype"] in ("video", "image") else feature["dtype"]
    )


def edit(folder):
    ours = opened(folder / "ours")
    writer = LeRobotDataset.resume("local/edited", root=shutil.copytree(ours.root, folder / "resumed"))
    features = {name: each for name, each in writer.features.items() if name not in DEFAULT_FEATURES}
    for step in range(ADDED_STEPS):
        frame = {name: value_of(each, step) for name, each in features.items()}
        writer.add_frame(frame | {"task": "one more"})
    writer.save_episode(parallel_encoding=False)
    writer.finalize()
    resumed = opened(folder / "resumed")
    assert len(resumed) == len(ours) + ADDED_STEPS and resumed[len(ours)]["task"] == "one more"
    same_pictures(resumed, len(ours) - 1, ours, len(ours) - 1)

    deleted = delete_episodes(resumed, [0], folder / "deleted")
    assert deleted.meta.total_episodes == ours.meta.total_episodes
    assert deleted[len(deleted) - 1]["task"] == "one more"
    for name in ours.meta.stats:
        assert {"q01", "q10", "q50", "q90", "q99"} <= deleted.meta.stats[name].keys(), name

    if (folder / "source/meta/episodes.jsonl").exists():
        convert_dataset("local/edited", root=folder / "source", push_to_hub=False)
    source = opened(folder / "source") if (folder / "source").exists() else ours
    for name, parts in (("merged", [source, ours]), ("reversed", [ours, source])):
        merge_datasets(parts, "local/edited", folder / name)
        merged = opened(folder / name)
        assert len(merged) == 2 * len(ours)
        for step in (0, len(ours) // 2, len(ours) - 1):
            same_pictures(merged, len(ours) + step, parts[1], step)
    return "its source" if source is not ours else "itself"


if __name__ == "__main__":
    failed = False
    for folder in map(Path, sys.argv[1:]):
        try:
            print(f"{folder.name}: opens, resumes, deletes, and merges with {edit(folder)}", flush=True)
        except Exception:
            failed = True
            print(f"{folder.name}: failed\n{traceback.format_exc()}", flush=True)
    sys.exit(failed)
