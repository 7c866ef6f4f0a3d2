"""Kills, signals, full disks and losses that are not finite."""

import random
import shutil
import signal
import threading
import time

import pytest
from forker import until

from kinoloom.train.checkpoint import tensors as checkpoint
from kinoloom.train.checkpoint.metadata import CheckpointMetadata
from kinoloom.train.checkpoint.run_folder import RunFolder
from kinoloom.train.cli import main
from kinoloom.train.recipes.base import ParameterGroup

ENDLESS = "train.steps=100000"


def writing(project):
    return any(project.run.glob("checkpoints/.step-*.partial"))


def kill_during_a_save(project, ranks, rng):
    """The ranks are frozen first, to be sure that the save has not ended meanwhile."""
    while True:
        until(lambda: writing(project), *ranks)
        time.sleep(rng.uniform(0, 0.06))
        for each in ranks:
            each.signal(signal.SIGSTOP)
        time.sleep(0.01)
        caught = writing(project)
        for each in ranks:
            each.signal(signal.SIGKILL if caught else signal.SIGCONT)
        if caught:
            return


def test_twenty_kills_lose_only_the_steps_since_the_last_checkpoint(project, forker, tmp_path):
    rng, newest = random.Random(0), 0
    settings = "optim.cooldown=0", "checkpoint.every=2", "checkpoint.keep=1", "ema.decay=0.9", "eval.every=5"
    settings += ("model.num_layers=1",)
    for kill in range(20):
        ranks = forker.ranks(2 if kill % 3 == 0 else 1, project.words(ENDLESS, *settings))
        until(lambda: "parameters" in ranks[0].output, *ranks)  # noqa: B023
        assert not newest or f"resuming after step {newest}\n" in ranks[0].output
        if kill % 4:  # Otherwise it is still loading the checkpoint, or writing the log anew.
            until(lambda: project.saved()[-1:] > [newest], *ranks)  # noqa: B023
        if kill % 2:
            kill_during_a_save(project, ranks, rng)
        else:
            time.sleep(rng.uniform(0, 0.15))
            rng.choice(ranks).signal(signal.SIGKILL)
        assert -signal.SIGKILL in [each.wait() for each in ranks]
        assert max(project.saved(), default=0) >= max(newest, project.logged() - 4)
        newest = max(project.saved(), default=0)

    last = f"train.steps={newest + 1}"
    assert newest >= 30 and main(project.words(last, *settings)) == 0
    losses = project.curve("held_out_loss")
    best = min((step for step in losses if step % 2 == 0 or step == newest + 1), key=losses.get)
    kept = {f"step-{step:08d}" for step in (best, newest + 1)}
    assert {path.name for path in project.run.glob("checkpoints/*")} == kept
    (tmp_path / "unbroken").mkdir()
    unbroken = type(project)(tmp_path / "unbroken", None)
    shutil.copy(project.config, unbroken.config)
    assert main(unbroken.words(last, *settings, "checkpoint.every=0")) == 0
    project.assert_curves_of(unbroken)


@pytest.mark.parametrize(("ranks", "sent"), [(1, signal.SIGTERM), (1, signal.SIGUSR1), (2, signal.SIGTERM)])
def test_a_signal_to_any_rank_saves_the_last_step(toys, forker, ranks, sent):
    toy = toys("a")
    running = forker.ranks(ranks, toy.words(ENDLESS, "checkpoint.every=0", "data.workers=1"))
    until(toy.logged, *running)
    running[-1].signal(sent)  # Its loader's worker gets it too.
    assert [each.wait() for each in running] == [0] * ranks, [each.output for each in running]
    assert toy.saved() == [toy.logged()] and f"stopped by {sent.name}" in running[0].output


def test_a_time_budget_saves_and_the_next_command_goes_on(toys, capsys):
    whole, pieces = toys("whole"), toys("pieces")
    assert main(whole.words()) == 0
    for step in (1, 2):
        assert main(pieces.words("train.max_minutes=1e-9")) == 0
        assert pieces.saved()[-1] == step and not (pieces.run / "eval.json").exists()
    assert "stopped by train.max_minutes" in capsys.readouterr().err
    assert main(pieces.words("train.max_minutes=10")) == 0
    assert pieces.curve() == whole.curve() and pieces.figures() == whole.figures()


def test_training_goes_on_during_a_save_which_holds_its_own_step(toys, monkeypatch):
    def held_back(*arguments, **more):
        if threading.current_thread() is not threading.main_thread() and not background.saved():
            until(lambda: background.logged() == 8)
            overlapped.append(True)
        return save(*arguments, **more)

    from torch.distributed.checkpoint import state_dict_saver

    plain, background, save, overlapped = toys("plain"), toys("background"), state_dict_saver.save, []
    assert main(plain.words("checkpoint.asynchronous=false")) == 0
    monkeypatch.setattr(state_dict_saver, "save", held_back)
    assert main(background.words()) == 0 and overlapped

    def weights(project):
        saved = CheckpointMetadata.read(project.run / "checkpoints/step-00000004")
        return {name: each.tolist() for name, each in checkpoint.read_weights(saved, ema=False)}

    assert weights(background) == weights(plain)


def test_a_full_disk_loses_only_the_steps_since_the_last_checkpoint(toys, forker):
    whole, toy = toys("whole"), toys("toy")
    assert main(whole.words()) == 0
    script = forker.start(
        toy.words(), first=f"import small_disk; small_disk.fill_and_resume({str(toy.config)!r})"
    )
    if script.wait() == 77:
        pytest.skip("this machine lets no process mount a disk of its own")
    assert script.wait() == 0 and "Traceback" not in script.output, script.output
    assert toy.curve() == whole.curve() and toy.figures() == whole.figures()


def test_a_write_that_fails_on_one_rank_ends_all_and_keeps_the_last_checkpoint(toys, forker):
    toy = toys("a")
    assert main(toy.words("train.steps=4")) == 0
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    ranks = forker.ranks(2, toy.words(ENDLESS, "checkpoint.every=20", "checkpoint.keep=1"), last_first=limit)
    for each in ranks:
        assert each.wait() == 1 and "step-00000020 could not be written (File too large)" in each.output
    assert [path.name for path in toy.run.glob("checkpoints/*")] == ["step-00000004"]
    assert main(toy.words()) == 0


def all_finite(project):
    saved = RunFolder(project.run).latest()
    return all(
        each.isfinite().all() for ema in (False, True) for _, each in checkpoint.read_weights(saved, ema=ema)
    )


def test_a_loss_that_is_not_finite_stops_the_run_or_drops_its_step(toys, refused):
    toy, bad = toys("a"), "toy.not_finite=[22, 27, 42]"
    assert "step 5 has loss nan" in refused(toy.words(bad), status=1)
    assert toy.saved() == [4] and all_finite(toy)
    assert "step 6 has loss nan" in refused(toy.words(bad, "train.drop_non_finite=1"), status=1)
    assert main(toy.words(bad, "train.drop_non_finite=2")) == 0
    assert list(toy.curve("dropped")) == [5, 6, 9] and len(toy.curve()) == 9 and all_finite(toy)


def test_an_update_that_overflows_is_not_saved(toys, refused, monkeypatch):
    def overflowing(recipe, model):
        return [ParameterGroup(list(model.head.parameters()), lr_scale=1e300)]

    toy = toys("a")
    monkeypatch.setattr("toy_recipe.ToyRecipe.parameter_groups", overflowing)
    assert "so nothing was saved" in refused(toy.words("checkpoint.every=1"), status=1)
    assert not toy.saved()
