import json
import os
import shlex
import sys
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinoloom.data_io import LeRobotWriter


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("user-cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "kinoloom"


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """Puts the commands of a stand-in cluster on PATH, and gives the folder of its records."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "doomed").mkdir()
    for name in ("sbatch", "srun", "sacct", "scancel"):
        words = [sys.executable, "-IS", Path(__file__).parent / "slurm/fake.py", folder, name]
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def samples():
    folder = Path(__file__).parents[4] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the real samples are not here")
    return folder


class Numbered:
    """Pictures that spell out a number in eight black and white stripes."""

    @staticmethod
    def draw(numbers, height=32):
        bits = np.unpackbits(np.asarray(numbers, np.uint8)[:, None], axis=1) * np.uint8(255)
        return np.broadcast_to(bits.repeat(8, 1)[:, None, :, None], (len(bits), height, 64, 3)).copy()

    @staticmethod
    def read(frames):
        width = frames.shape[2]
        return np.packbits(frames[:, 0, width // 16 :: width // 8, 1] > 127, axis=1)[:, 0].tolist()

    @classmethod
    def encode(cls, path, numbers, fps):
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
            stream = container.add_stream("libx264", rate=fps)
            stream.height, stream.width = 32, 64
            for pixels in cls.draw(numbers):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode(None))


@pytest.fixture
def numbered():
    return Numbered


LENGTHS = (12, 3, 20)


@pytest.fixture
def v3(tmp_path):
    """Step t of episode e shows, and has as its first action value, 50 e + t."""
    with LeRobotWriter(tmp_path / "v3", 10) as writer:
        for episode, length in enumerate(LENGTHS):
            numbers = 50 * episode + np.arange(length)
            columns = {"action": np.stack([numbers, -numbers], 1).astype(np.float32)}
            writer.add_episode(f"task {episode}", columns, {"top": Numbered.draw(numbers)})
    return tmp_path / "v3"


@pytest.fixture
def v2(tmp_path):
    """The same episodes in the v2.1 layout, written without our writer."""
    root = tmp_path / "v2 données"
    (root / "meta").mkdir(parents=True)
    dtypes = {"action": "float32", "timestamp": "float32", "task_index": "int64", "top": "video"}
    info = {
        "codebase_version": "v2.1",
        "fps": 10,
        "chunks_size": 2,
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "features": {name: {"dtype": dtype} for name, dtype in dtypes.items()},
    }
    (root / "meta/info.json").write_text(json.dumps(info, indent=1))
    episodes = [{"episode_index": e, "tasks": [f"task {e}"], "length": n} for e, n in enumerate(LENGTHS)]
    tasks = [{"task_index": e, "task": f"task {e}"} for e in range(len(LENGTHS))]
    for name, rows in (("episodes", episodes), ("tasks", tasks)):
        (root / f"meta/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for episode, length in enumerate(LENGTHS):
        numbers, place = (
            50 * episode + np.arange(length),
            {"episode_chunk": episode // 2, "episode_index": episode},
        )
        table = {
            "action": pa.array([[n, -n] for n in numbers.tolist()], pa.list_(pa.float32())),
            "timestamp": np.arange(length, dtype=np.float32) / 10,
            "task_index": [episode] * length,
        }
        (path := root / info["data_path"].format(**place)).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), path)
        Numbered.encode(root / info["video_path"].format(video_key="top", **place), numbers, 10)
    return root
