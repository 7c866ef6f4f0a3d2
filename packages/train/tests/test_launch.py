"""Ranks that torchrun starts, for our launcher or from outside."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from forker import PATIENCE_S, free_port, until

from kinoloom.train.checkpoint.run_folder import RunFolder
from kinoloom.train.cli import main

ENDLESS = "train.steps=100000"


def node(rank, port, nproc=1):
    return f"--nproc {nproc} --nodes 2 --node-rank {rank} --master 127.0.0.1:{port}".split()


def assert_no_rank_is_left(project):
    with RunFolder(project.run).claimed():
        pass


def test_two_launchers_train_together_and_a_signal_to_one_saves(finished, project, forker):
    port = free_port()
    nodes = [forker.start([*project.words("checkpoint.every=0"), *node(rank, port, 2)]) for rank in range(2)]
    until(lambda: project.logged() >= 4, *nodes)
    os.kill(nodes[1].pid, signal.SIGUSR1)
    assert [each.wait() for each in nodes] == [0, 0], [each.output for each in nodes]
    assert "4 ranks with fsdp on cpu, 2 nodes, 2 copies" in nodes[0].output
    (step,) = project.saved()
    assert project.logged() == step and f"stopped by SIGUSR1 and saved step {step}" in nodes[0].output
    assert main(project.words()) == 0
    project.assert_curves_of(finished)


def test_an_outside_torchrun_saves_on_sigterm_with_loader_workers(finished, project, forker):
    options = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split(), "-m", "kinoloom.train"]
    words = project.words("parallel.strategy=ddp", "train.accumulation=2", "data.workers=1")
    with subprocess.Popen([*torchrun, *words], stderr=subprocess.PIPE, env=forker.environment) as outside:
        until(lambda: project.logged() >= 7 or outside.poll() is not None)
        outside.terminate()
        said = outside.communicate(timeout=PATIENCE_S)[1].decode()
    assert "2 ranks with ddp" in said and f"SIGTERM and saved step {project.logged()}" in said, said
    assert main(project.words()) == 0
    project.assert_curves_of(finished)


def test_ctrl_c_gives_one_line_and_ends_the_ranks(project, forker):
    launcher = forker.start([*project.words(ENDLESS), "--nproc", "2"])
    until(project.logged, launcher)
    before = launcher.output
    launcher.signal(signal.SIGINT)
    assert launcher.wait() == 130
    assert_no_rank_is_left(project)
    after = [line for line in launcher.output.removeprefix(before).splitlines() if "training " not in line]
    assert after == ["train: interrupted; run the command again to resume"]


def test_the_ranks_end_with_a_killed_launcher(project, forker):
    launcher = forker.start([*project.words(ENDLESS), "--nproc", "2"])
    until(project.logged, launcher)
    launcher.signal(signal.SIGKILL)
    assert_no_rank_is_left(project)


def test_the_launcher_gives_one_message_for_a_cut_off_video(project, cut_off, forker):
    launcher = forker.start([*project.words(f"data.path={cut_off}"), "--nproc", "2"])
    assert launcher.wait() == 2
    device, line = [
        each for each in launcher.output.splitlines() if "[c10d] The hostname" not in each
    ]  # Offline.
    assert device == "2 ranks with fsdp on cpu, in float32"
    assert "file-000.mp4" in line and not project.logged()


def test_a_launcher_that_waits_for_other_nodes_can_be_stopped(project, forker):
    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    launcher = forker.start([*project.words(), *node(0, port)])
    until(listening, launcher)
    launcher.signal(signal.SIGTERM)
    assert launcher.wait() == 1 and "stopped by SIGTERM, with no steps to save" in launcher.output


def test_a_port_in_use_is_named(project, forker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        launcher = forker.start([*project.words(), *node(0, taken.getsockname()[1])])
        assert launcher.wait() == 1
    assert "check that the port is free" in launcher.output and "Traceback" not in launcher.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--nodes 2", "needs --node-rank, and --master"),
        ("--nodes 0", "at least 1"),
        ("--nodes 2 --node-rank 2 --master 127.0.0.1", "count from 0 to 1"),
        ("--nodes 2 --node-rank 0 --master 127.0.0.1:port", "HOST:PORT"),
        ("--nodes 2 --node-rank 0 --master 127.0.0.1 --set parallel.context=3", "use one of: 1, 2, 4"),
        ("--set parallel.replicate=3", "does not divide 2 ranks"),
    ],
)
def test_mistakes_about_the_cluster_are_named(project, refused, options, message):
    assert message in refused([*project.words(), "--nproc", "2", *options.split()])
