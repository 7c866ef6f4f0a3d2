import json
import subprocess
import sys

import pytest

from kinoloom.data_io.cli import main


def test_generate_then_inspect(tmp_path, capsys):
    assert main(["generate", str(tmp_path), "--episodes", "3", "--size", "32"]) == 0
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [summary[key] for key in ("format", "episodes", "frames")] == ["lerobot", 3, 51]
    assert summary["camera_sizes"] == {name: {"height": 32, "width": 32} for name in summary["cameras"]}
    assert summary["columns"]["action"] == {"dtype": "float32", "shape": [3]}
    assert (summary["splits"], summary["action_columns"]) == ({"train": 3}, ["action"])


def test_text_from_a_dataset_cannot_drive_the_terminal(v2, capsys):
    for path in (v2 / "meta/episodes.jsonl", v2 / "meta/tasks.jsonl"):
        path.write_text(path.read_text().replace("task 0", r"\u001b[2Jwipe"))
    assert main(["inspect", str(v2)]) == 0
    assert r"\x1b[2Jwipe" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inspect", "missing"], "missing does not exist"),
        (["inspect", "file"], "file is not a dataset"),
        (["generate", "."], "already exists"),
        (["generate", "file/inside"], "check the path"),
        (["generate", "new", "--episodes", "0"], "at least 1"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_inspecting_does_not_import_torch(v3):
    code = "import sys; from kinoloom.data_io.cli import main; main(); exit('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "inspect", v3], capture_output=True, text=True, check=True
    )
    assert "64x32" in done.stdout
