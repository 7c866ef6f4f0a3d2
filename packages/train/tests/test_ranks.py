"""Runs on two ranks over gloo, through the real command. A batch of 7 does not split evenly."""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
from torch.distributed.checkpoint import FileSystemReader

from kinoloom.train.cli import main

TRAIN = [sys.executable, "-m", "kinoloom.train"]
PATIENCE_S = 300


def on_two_ranks(words):
    return subprocess.run(
        [*TRAIN, *words, "--nproc", "2"], capture_output=True, text=True, timeout=PATIENCE_S
    )


def assert_same_run(project, finished):
    assert [row["step"] for row in project.metrics()] == list(range(1, 21))
    for key in ("loss", "grad_norm", "held_out_loss"):
        assert project.curve(key) == pytest.approx(finished.curve(key), abs=1e-4)
    assert project.figures() == pytest.approx(finished.figures(), abs=0.01)


def test_fsdp_survives_a_kill_and_equals_one_process(finished, project):
    words = project.words("parallel.strategy=fsdp", "train.accumulation=2")
    with subprocess.Popen([*TRAIN, *words, "--nproc", "2"], stderr=subprocess.PIPE) as launcher:
        deadline = time.monotonic() + PATIENCE_S
        while not (project.run / "checkpoints/step-00000006").exists() or len(project.curve()) < 8:
            assert launcher.poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        launcher.kill()
        launcher.communicate(timeout=PATIENCE_S)  # The pipe closes only once the ranks have gone too.
    assert not (project.run / "checkpoints/step-00000020").exists()
    before = project.curve()

    done = on_two_ranks(words)
    assert done.returncode == 0 and "2 ranks with fsdp on cpu, resuming" in done.stderr, done.stderr
    assert before.items() <= project.curve().items()
    assert_same_run(project, finished)

    shutil.rmtree(project.run / "checkpoints/step-00000020")
    index = FileSystemReader(project.run / "checkpoints/step-00000018/tensors").read_metadata()
    assert len(index.state_dict_metadata["model.blocks.0.ffn.0.weight"].chunks) == 2
    assert main(words) == 0
    assert_same_run(project, finished)


def test_ddp_under_an_outside_torchrun_equals_one_process(finished, project):
    options = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split(), "-m", "kinoloom.train"]
    words = project.words("parallel.strategy=ddp", "train.accumulation=2", "data.workers=1")
    done = subprocess.run([*torchrun, *words], capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0 and "2 ranks with ddp" in done.stderr, done.stderr
    assert_same_run(project, finished)


@pytest.fixture
def cut_off(dataset, tmp_path):
    path = shutil.copytree(dataset, tmp_path / "cut")
    (video,) = path.glob("videos/*/*/*.mp4")
    video.write_bytes(video.read_bytes()[:-500])
    return path


def test_the_launcher_gives_one_message_for_a_cut_off_video(project, cut_off):
    done = on_two_ranks(project.words(f"data.path={cut_off}"))
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "file-000.mp4" in line and not (project.run / "metrics.jsonl").exists()


def test_a_fault_that_one_rank_meets_ends_both_with_its_message(project, dataset, cut_off):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = [
        subprocess.Popen(
            [*TRAIN, *project.words(f"data.path={path}")],
            env=os.environ | world | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, path in enumerate([dataset, cut_off])
    ]
    for number, rank in enumerate(ranks):
        (line,) = rank.communicate(timeout=PATIENCE_S)[1].splitlines()
        assert rank.returncode == 2 and f"rank {number}" in line and "cut/videos" in line


def test_a_second_run_in_the_folder_is_refused(project, refused):
    code = "import sys, pathlib; from kinoloom.train.run_folder import RunFolder\n"
    code += "with RunFolder(pathlib.Path(sys.argv[1])).claimed(): print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", code, project.run], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert "another run is using" in refused(project.words())
