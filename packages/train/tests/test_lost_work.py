"""Errors that end a run, checkpoints that must stay, and ranks that hang."""

import errno
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import toy_recipe
from forker import until
from safetensors.torch import load_file

from kinoloom.data_io import write_video
from kinoloom.train.checkpoint.metadata import CheckpointMetadata
from kinoloom.train.checkpoint.tensors import read_weights
from kinoloom.train.cli import main
from kinoloom.train.data.run_data import DatasetRecipe
from kinoloom.train.loop.ema import Ema
from kinoloom.train.loop.optim import Optimizers

ENDLESS, UNSAVED = "train.steps=100000", "checkpoint.every=0"


def failing(monkeypatch, owner, name, call, fail):
    """Make that call of a method run `fail` first."""
    calls, original = [], getattr(owner, name)

    def method(*given):
        calls.append(None)
        if len(calls) == call:
            fail()
        return original(*given)

    monkeypatch.setattr(owner, name, method)


def vanish():
    raise FileNotFoundError(errno.ENOENT, "No such file or directory", "episode.mp4")


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("owner", "method", "call", "fail", "step"),
    [
        (toy_recipe.ToyRecipe, "held_out_loss", 3, vanish, 6),
        (toy_recipe.ToyRecipe, "progress_videos", 3, vanish, 6),
        (toy_recipe.Samples, "__getitems__", 8, vanish, 7),
        (toy_recipe.ToyRecipe, "work", 8, run_out_of_memory, 7),
    ],
)
def test_sound_weights_are_saved_before_an_error_ends_the_run(
    toys, monkeypatch, owner, method, call, fail, step
):
    whole, toy = toys("whole"), toys("toy")
    assert main(whole.words(UNSAVED)) == 0
    failing(monkeypatch, owner, method, call, fail)
    assert main(toy.words("checkpoint={every=5, keep=1}")) != 0 and toy.saved() == [5, step]
    assert main(toy.words(UNSAVED)) == 0
    assert toy.curve() == whole.curve() and toy.figures() == whole.figures()


def test_a_bug_keeps_its_traceback_and_loses_no_steps(toys, monkeypatch):
    toy = toys("a")
    failing(monkeypatch, toy_recipe.ToyRecipe, "work", 4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(toy.words(UNSAVED))
    assert toy.saved() == [3]


def test_half_an_update_is_not_saved(toys, monkeypatch, refused):
    toy = toys("a")
    failing(monkeypatch, Ema, "update", 6, run_out_of_memory)
    assert "out of memory" in refused(toy.words(), status=1) and toy.saved() == [4]


def test_a_held_out_video_that_vanishes_loses_no_steps(project, tmp_path, monkeypatch, refused):
    for number in range(4):
        frames = torch.randint(256, (5, 16, 16, 3), generator=torch.Generator().manual_seed(number))
        write_video(tmp_path / f"videos/{number}.mp4", frames.byte().numpy(), 10)
        (tmp_path / f"videos/{number}.txt").write_text("go")
    words = project.words(f"data.path={tmp_path / 'videos'}", "cache.frames_gb=0", "eval.every=3", UNSAVED)
    words += ["--set=eval.videos_every=0", "--set=train.steps=4", "--set=cache.latents=false"]

    def empty_the_videos():
        for path in tmp_path.glob("videos/*.mp4"):
            path.write_bytes(b"")

    failing(monkeypatch, DatasetRecipe, "held_out_loss", 2, empty_the_videos)
    assert ".mp4" in refused(words) and project.saved() == [3]


def test_a_killed_worker_gets_one_line_and_loses_no_steps(toys, monkeypatch, refused):
    def kill_the_worker():
        (worker,) = set(multiprocessing.active_children()) - others
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)

    whole, toy, others = toys("whole"), toys("toy"), set(multiprocessing.active_children())
    assert main(whole.words(UNSAVED)) == 0
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.1)
    failing(monkeypatch, Optimizers, "step", 5, kill_the_worker)
    assert "a worker of rank 0's loader has ended" in refused(toy.words(UNSAVED, "data.workers=1"), status=1)
    assert toy.saved() == [toy.logged()] and toy.logged() >= 5
    assert main(toy.words(UNSAVED)) == 0 and toy.curve() == whole.curve()


def test_an_error_on_one_rank_is_saved_by_all(toys, forker):
    whole, toy = toys("whole"), toys("toy")
    assert main(whole.words(UNSAVED)) == 0
    vanishing = """
import itertools, toy_recipe
calls, sample = itertools.count(), toy_recipe.sample
toy_recipe.sample = lambda n: open("/no/such/file") if n < 0 and next(calls) == 7 else sample(n)
"""
    ranks = forker.ranks(2, toy.words(UNSAVED), last_first=vanishing)
    assert [each.wait() for each in ranks] == [2, 2] and "saved step 6 before stopping" in ranks[0].output
    assert main(toy.words(UNSAVED)) == 0 and toy.curve() == pytest.approx(whole.curve(), abs=1e-4)


def test_a_finished_model_is_never_pruned(toys, monkeypatch):
    monkeypatch.setattr(toy_recipe.ToyRecipe, "held_out_loss", lambda *_: None)
    monkeypatch.setattr(toy_recipe.ToyRecipe, "evaluate", lambda *_: toy_recipe.Evaluation())
    toy, settings = toys("a"), ("optim.cooldown=0.5", "checkpoint.keep=2")
    assert main(toy.words(*settings, "train.steps=10")) == 0 and toy.saved() == [8, 10]
    assert main(toy.words(*settings, "train.steps=24")) == 0 and toy.saved() == [10, 20, 24]


def test_the_best_checkpoint_is_kept_and_any_can_be_chosen(toys, monkeypatch, refused):
    toy = toys("a")
    with monkeypatch.context() as patch:
        losses = iter([9.0, 5.0, 1.0, float("nan"), 3.0, 2.0, 2.0, 2.0])
        patch.setattr(toy_recipe.ToyRecipe, "held_out_loss", lambda *_: next(losses))
        assert main(toy.words("train.steps=10", "eval.every=2", "checkpoint={every=2, keep=2}")) == 0
    assert toy.saved() == [4, 8, 10]
    for asked, step in (("best", 4), ("8", 8)):
        assert main(["eval", *toy.words(), "--step", asked]) == 0 and toy.figures()["step"] == step
    assert "no checkpoint of step 6; its newest are of steps 4, 8, 10" in refused(
        ["eval", *toy.words(), "--step=6"]
    )


def test_export_and_sample_take_a_step_and_replace_nothing_unasked(finished, tmp_path, refused, capsys):
    run = ["--run-dir", str(finished.run), "--step=12"]
    assert main(["export", *run, "--to=official", "--out", str(tmp_path / "model")]) == 0
    stored = dict(
        read_weights(CheckpointMetadata.read(finished.run / "checkpoints/step-00000012"), ema=False)
    )
    torch.testing.assert_close(load_file(tmp_path / "model/diffusion_pytorch_model.safetensors"), stored)

    (tmp_path / "image.ppm").write_bytes(b"P6 16 16 255 " + bytes(768))
    (real := tmp_path / "real.mp4").write_text("mine")
    real.chmod(0o640)
    (link := tmp_path / "link.mp4").symlink_to(real)
    sample = ["sample", *run, "--image", str(tmp_path / "image.ppm"), "--instruction=go", "--out", str(link)]
    assert "replace it with --overwrite" in refused(sample) and real.read_text() == "mine"
    assert main([*sample, "--overwrite"]) == 0 and "the weights of step 12" in capsys.readouterr().err
    assert link.is_symlink() and b"ftyp" in real.read_bytes() and real.stat().st_mode & 0o777 == 0o640


def test_a_killed_export_leaves_nothing_behind(finished, tmp_path, forker):
    killed = """
import os
from kinoloom.train.recipes.wan import export
export.write_sums = lambda folder: os.killpg(0, 9)
"""
    run = shutil.copytree(finished.run, tmp_path / "run")
    command = forker.start(["export", "--run-dir", str(run), "--out", str(tmp_path / "model")], first=killed)
    assert command.wait() == -signal.SIGKILL
    until(lambda: list(tmp_path.iterdir()) == [run])


@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_rank_is_named(toys, forker, frozen):
    """Rank 0 has the store, through which the ranks watch each other."""
    toy = toys("a")
    ranks = forker.ranks(3, toy.words(ENDLESS, UNSAVED, "parallel.timeout_minutes=0.05"))
    until(toy.logged, *ranks)
    ranks.pop(frozen).signal(signal.SIGSTOP)
    assert [each.wait() for each in ranks] == [1, 1]
    said = "".join(each.output for each in ranks)
    assert f": rank {frozen} did not answer within parallel.timeout_minutes = 0.05" in said, said


def test_a_rank_that_is_stuck_on_its_data_is_named(toys, forker):
    stall = """
import time, toy_recipe
sample = toy_recipe.sample
toy_recipe.sample = lambda position: time.sleep(3000 * (position > 20)) or sample(position)
"""
    ranks = forker.ranks(2, toys("a").words("parallel.timeout_minutes=0.05"), last_first=stall)
    assert [each.wait() for each in ranks] == [1, 1]
    assert ": rank 1 did not answer" in "".join(each.output for each in ranks)


def test_sigterm_ends_a_run_with_a_frozen_rank(toys, forker):
    toy, impatient = toys("a"), "from kinoloom.train.distributed import watch; watch._AFTER_A_SIGNAL_S = 2"
    first, second = forker.ranks(2, toy.words(ENDLESS, UNSAVED), last_first=impatient)
    until(toy.logged, first, second)
    first.signal(signal.SIGSTOP)
    second.signal(signal.SIGTERM)
    assert second.wait() == 1 and ": rank 0 did not answer within 2 s" in second.output


@pytest.mark.slow
@pytest.mark.parametrize("signalled", [False, True])
def test_the_launcher_wakes_a_stopped_rank_to_save_or_else_ends_it(project, forker, signalled):
    patience = "parallel.timeout_minutes=" + ("30" if signalled else "0.2")
    launcher = forker.start([*project.words(ENDLESS, UNSAVED, patience), "--nproc", "2"])
    until(project.logged, launcher)
    children = " ".join(path.read_text() for path in Path(f"/proc/{launcher.pid}").glob("task/*/children"))
    os.kill(last := max(map(int, children.split())), signal.SIGSTOP)
    if signalled:
        os.kill(launcher.pid, signal.SIGTERM)
        assert launcher.wait() == 0 and project.saved() == [project.logged()]
    else:
        assert launcher.wait() == 1 and "train: rank 1 did not answer" in launcher.output
    assert not Path(f"/proc/{last}").exists()
