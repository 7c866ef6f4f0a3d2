"""An episode's cameras and columns are known by what they hold."""

import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from kinoloom.data_io import Clips, DatasetError, LeRobotWriter, open_dataset


def as_lerobot(path, pictures, actions):
    with LeRobotWriter(path, 10, quality="lossless") as writer:
        for frames, rows in zip(pictures, actions, strict=True):
            writer.add_episode("go", {"actions": rows}, {"top": frames})


def as_hdf5(path, pictures, actions):
    path.mkdir()
    with h5py.File(path / "demos.hdf5", "w") as file:
        for number, (frames, rows) in enumerate(zip(pictures, actions, strict=True)):
            file[f"data/demo_{number}/obs/top"], file[f"data/demo_{number}/actions"] = frames, rows


def digests(path):
    return [[each.digest(name) for name in (each.cameras[0], "actions")] for each in open_dataset(path)]


@pytest.mark.parametrize("write", [as_lerobot, as_hdf5])
def test_a_digest_outlasts_a_copy_and_follows_one_changed_value(tmp_path, write):
    rng = np.random.default_rng(0)
    pictures, actions = rng.integers(256, size=(3, 20, 16, 16, 3), dtype=np.uint8), rng.random((3, 20, 2))
    write(tmp_path / "first", pictures, actions)
    first = digests(tmp_path / "first")
    assert digests(shutil.copytree(tmp_path / "first", tmp_path / "copy")) == first
    assert len({digest for pair in first for digest in pair}) == 6

    pictures[1, 18, 3, 4, 0] ^= 1
    actions[2, 7, 1] += 1e-9
    write(tmp_path / "changed", pictures, actions)
    assert (np.array(digests(tmp_path / "changed")) != first).tolist() == [[0, 0], [1, 0], [0, 1]]
    before, after = (Clips(open_dataset(tmp_path / each), 4, episodes=[1]) for each in ("first", "changed"))
    assert [n for n in range(len(before)) if before.digest(n) != after.digest(n)] == [15, 16]
    with pytest.raises(DatasetError, match="no column 'side'"):
        open_dataset(tmp_path / "first")[0].digest("side")


def test_starts_can_be_spaced(tmp_path):
    as_lerobot(tmp_path / "data", np.zeros((2, 20, 16, 16, 3), np.uint8), np.zeros((2, 20, 1)))
    clips = Clips(open_dataset(tmp_path / "data"), 5, fps=5, start_every=4)
    assert [clip.steps.tolist() for clip in clips] == [list(range(n, n + 9, 2)) for n in (0, 4, 8)] * 2


def test_of_several_processes_one_builds_an_index(tmp_path, monkeypatch):
    code = """
import pathlib, sys, time, numpy
from kinoloom.data_io.storage.indexes import cached_index

def build():
    print("built", flush=True)
    sys.stdin.readline()
    time.sleep(0.5)
    return {"a": numpy.arange(3)}

print("ready", flush=True)
sys.stdin.readline()
assert cached_index("test-1", pathlib.Path("data"), [], build)["a"].tolist() == [0, 1, 2]
"""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    assert [each.stdout.readline() for each in ranks] == ["ready\n"] * 3
    for each in ranks:
        print("\n", file=each.stdin, flush=True)
    assert "".join(each.communicate()[0] for each in ranks) == "built\n"
    assert [each.returncode for each in ranks] == [0] * 3
