"""Stands in for the lab's recorder: `python -m lab.record DATASET OUT` copies a dataset into its format."""

import json
import sys
from pathlib import Path

import numpy as np

from kinoloom.data_io import open_dataset


def record(source: str, out: Path) -> None:
    runs = []
    for episode in open_dataset(source):
        (folder := out / f"run{episode.index}").mkdir(parents=True)
        np.save(folder / "front.npy", episode.frames(episode.cameras[0], range(len(episode))))
        np.save(folder / "joints.npy", np.asarray(episode.state, np.float32))
        np.save(folder / "targets.npy", np.asarray(episode.actions, np.float32))
        runs.append({"task": episode.task, "steps": len(episode)})
    (out / "lab.json").write_text(json.dumps(runs, indent=1), encoding="utf-8")


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
