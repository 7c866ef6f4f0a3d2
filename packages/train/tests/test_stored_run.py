"""A run that kinoloom-train 0.1.0 left at step 3 of 6, with its episodes and the metrics of all six steps."""

import json
import tarfile
from pathlib import Path

import pytest

from kinoloom.train.cli import main


def losses(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    return [row[key] for row in rows for key in ("loss", "grad_norm", "held_out_loss") if key in row]


def test_a_run_of_the_first_release_resumes_with_the_same_losses(tmp_path, capsys):
    with tarfile.open(Path(__file__).with_name("run-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert main(["--config", str(tmp_path / "run/config.toml")]) == 0
    assert "resuming after step 3" in capsys.readouterr().err
    unbroken = losses(tmp_path / "unbroken.jsonl")
    assert losses(tmp_path / "run/metrics.jsonl") == pytest.approx(unbroken, abs=1e-4)
