import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinoloom.data_io import Dataset, Episode, LeRobotWriter, check_dataset, convert_to_lerobot, open_dataset
from kinoloom.data_io.cli import main


class Rows(Dataset):
    """Five healthy episodes of six steps, with whatever `changes` makes of some of them."""

    format, path, fps = "rows", Path("/memory"), 10
    columns, action_columns, cameras = ("action", "extra"), ("action",), ("top",)

    def __init__(self, changes):
        rng = np.random.default_rng(0)
        self.lengths = np.full(5, 6)
        self.parts = [
            {
                "action": rng.normal(size=(6, 3)),
                "extra": np.zeros((6, 2)),
                "times": 0.05 + np.arange(6) / 10,
                "tasks": ["wave"] * 6,
                "top": rng.integers(0, 255, (6, 4, 4, 3), np.uint8),
            }
            | changes.get(index, {})
            for index in range(5)
        ]

    def _episode(self, index):
        return Row(self, index)


class Row(Episode):
    task = property(lambda self: self.task_at(0))
    timestamps_s = property(lambda self: np.array(self._column("times")))

    def task_at(self, step):
        return self._column("tasks")[step]

    def _column(self, name):
        return self.dataset.parts[self.index][name]

    def _frames(self, camera, steps, size, crop):
        return self._column(camera)[steps]


def holed(value):
    values = np.arange(18.0).reshape(6, 3)
    values[[1, 2, 4], 2] = value
    return values


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"action": holed(np.nan)}, "nonfinite", "'action' is NaN at steps 1-2, 4, in dimension 2"),
        ({"action": holed(-np.inf)}, "nonfinite", "is infinite at"),
        ({"action": np.eye(6)}, "column", "is float64[6], but float64[3] elsewhere"),
        ({"extra": np.zeros((5, 2))}, "column", "5 rows for 6 steps"),
        ({"times": [0, 0.1, 0.2, 0.4, 0.5, 0.6]}, "timestamps", "gap before step 3: up to 0.2 s"),
        ({"times": [0, 0.1, 0.2, 0.2, 0.3, 0.4]}, "timestamps", "repeat or go back at step 3"),
        ({"times": [0] * 6}, "timestamps", "steps 1-5"),
        ({"times": np.arange(6) / 30}, "timestamps", "run at 30 fps, but the rate is 10"),
        ({"tasks": [" "] * 6}, "instruction", "is empty"),
        ({"tasks": ["a", "a", "", "", "b", "b"]}, "instruction", "empty at step 2"),
        ({"top": None}, "pictures", "TypeError"),
    ],
)
def test_a_fault_is_laid_at_its_episode_even_if_that_is_the_first(change, kind, message):
    faults = check_dataset(Rows({0: change, 3: change})).faults
    assert [(fault.episode, fault.kind) for fault in faults] == [(0, kind), (3, kind)]
    assert message in faults[0].message


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({1: {"times": [0, 0.11, 0.19, 0.32, 0.4, 0.5]}}, None),
        ({index: {"tasks": [""] * 6} for index in range(5)}, "no episode has an instruction"),
        ({1: {"extra": np.zeros((6, 9))}}, "float64[9]"),
        ({1: {"action": np.ones((6, 3))}}, "same at every step"),
        ({1: {"action": holed(0)}, 4: {"action": holed(0)}}, "repeats the actions"),
        ({1: {"top": np.zeros((6, 4, 4, 3), np.uint8)}}, "black throughout"),
        ({1: {"top": np.ones((6, 4, 4, 3), np.uint8)}}, "one picture throughout"),
    ],
)
def test_what_is_only_unusual_is_no_fault(changes, note):
    findings = check_dataset(Rows(changes))
    assert findings.faults == []
    assert [note in each.message for each in findings.notes] == ([True] if note else [])


def test_lerobot_needs_instructions_unless_its_source_had_none(tmp_path):
    with LeRobotWriter(tmp_path / "blank", 10) as writer:
        writer.add_episode("", {"action": np.eye(3)})
    assert [fault.kind for fault in check_dataset(open_dataset(tmp_path / "blank")).faults] == ["instruction"]
    convert_to_lerobot(Rows({index: {"tasks": [""] * 6} for index in range(5)}), tmp_path / "converted")
    assert check_dataset(open_dataset(tmp_path / "converted")).faults == []


def report(capsys, *words):
    status = main(["check", *map(str, words), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_every_damaged_file_is_listed(v2, numbered, capsys, monkeypatch):
    assert main(["check", str(v2)]) == 0
    assert "no faults in 3 episodes" in capsys.readouterr().out

    videos, tables = sorted(v2.glob("videos/*/*/*")), sorted(v2.glob("data/*/*"))
    videos[0].write_bytes(videos[0].read_bytes()[:-200])
    tables[0].write_bytes(tables[0].read_bytes()[:-8])
    videos[1].unlink()
    numbered.encode(videos[2], range(15), 10)
    table = pq.read_table(tables[2])
    pq.write_table(table.set_column(0, "action", pa.array([[np.nan, 1.0]] * 20)), tables[2])

    status, found = report(capsys, v2)
    assert (status, found["ok"], found["bad_episodes"]) == (1, False, [0, 1, 2])
    causes = [(0, videos[0].name), (0, tables[0].name), (1, "missing"), (2, "15 frames"), (2, "NaN")]
    for episode, cause in causes:
        assert any(f["episode"] == episode and cause in f["message"] for f in found["faults"]), cause

    monkeypatch.setattr("kinoloom.data_io.measuring.scoring._SHARD_PIXELS", 1)
    assert report(capsys, v2, "--workers", 2) == (1, found)
    with ThreadPoolExecutor(1) as pool:
        assert check_dataset(open_dataset(v2), executor=pool) == check_dataset(open_dataset(v2))


def test_a_corrupt_frame_inside_a_video_is_found(v3, capsys):
    [path] = v3.glob("videos/*/*/*")
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[13]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    assert main(["check", str(v3)]) == 1
    assert "fault  episode 1: camera 'top' cannot be decoded within steps 1-2" in capsys.readouterr().out


def test_a_broken_dataset_is_a_finding_and_a_wrong_path_is_not(v3, tmp_path, capsys):
    (v3 / "meta/info.json").write_text("{")
    status, found = report(capsys, v3)
    assert status == 1 and "not valid JSON" in found["faults"][0]["message"]
    assert main(["check", str(tmp_path / "nowhere")]) == 2
    assert main(["check", str(v3 / "data")]) == 2
