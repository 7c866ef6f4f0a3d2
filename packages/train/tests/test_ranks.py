"""Runs on several ranks over gloo, through the real command. A batch of 7 does not split evenly."""

import shutil
import signal
import subprocess
import sys

import pytest
from forker import until
from torch.distributed.checkpoint import FileSystemReader

from kinoloom.train.cli import main


def assert_same_run(project, finished):
    project.assert_curves_of(finished)
    assert project.figures() == pytest.approx(finished.figures(), abs=0.01)


def shards(project, step):
    index = FileSystemReader(project.run / f"checkpoints/step-{step:08d}/tensors").read_metadata()
    return len(index.state_dict_metadata["model.blocks.0.ffn.0.weight"].chunks)


def test_hybrid_sharding_equals_one_process(finished, project, forker):
    said = forker.run(4, project.words("parallel.replicate=2", "train.activation_checkpointing=0.5"))
    assert "4 ranks with fsdp on cpu, 2 copies" in said and shards(project, 20) == 2
    assert_same_run(project, finished)


def test_context_parallelism_equals_one_process_and_resumes_on_fewer_ranks(finished, project, forker):
    settings = "parallel.context=2", "train.activation_checkpointing=1"
    assert "4 ranks with fsdp on cpu, context 2" in forker.run(4, project.words(*settings))
    assert_same_run(project, finished)
    for ranks in (2, 1):
        for step in (18, 20):
            shutil.rmtree(project.run / f"checkpoints/step-{step:08d}")
        assert shards(project, 12) == 4
        assert "resuming after step 12" in forker.run(ranks, project.words())
        assert_same_run(project, finished)


def test_bfloat16_on_ranks_stays_close(finished, project, forker):
    settings = "train.precision=bfloat16", "parallel.context=2", "train.steps=8", "optim.cooldown=0"
    forker.run(2, project.words(*settings))
    expected = {step: finished.curve()[step] for step in range(1, 9)}
    assert pytest.approx(expected, abs=1e-5) != project.curve() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (4, ["parallel.replicate=2", "train.accumulation=2"]),
        (2, ["parallel.replicate=2"]),
        (3, ["train.activation_checkpointing=1"]),
        (2, ["parallel.strategy=ddp", "train.accumulation=2"]),
    ],
)
def test_frozen_weights_the_average_and_skips_are_those_of_one_process(toys, forker, ranks, settings):
    one, many, common = toys("one"), toys("many"), ["train.batch_size=9", "toy.bad_every=7"]
    assert main(one.words(*common)) == 0
    forker.run(ranks, many.words(*common, *settings, "train.steps=6"))
    forker.run(ranks, many.words(*common, *settings))
    many.assert_curves_of(one)
    assert many.curve("skipped") == one.curve("skipped")
    assert many.figures()["skipped"] == one.figures()["skipped"]
    assert all(row["tokens_per_s"] * row["step_s"] == pytest.approx(90, rel=0.01) for row in many.metrics())
    assert main(["eval", *many.words()]) == 0
    assert many.figures()["again"] == pytest.approx(one.figures()["again"], abs=1e-4)


def refusal(ranks, status=2):
    """The one line that every rank ends with."""
    assert [each.wait() for each in ranks] == [status] * len(ranks), [each.output for each in ranks]
    lines = [each.output.splitlines()[-1].partition("): ") for each in ranks]
    assert [name for name, _, _ in lines] == [f"train (rank {number}" for number in range(len(ranks))]
    assert not any("Traceback" in each.output for each in ranks)
    (message,) = {message for _, _, message in lines}
    return message


def test_a_fault_that_one_rank_meets_ends_both_with_its_message(project, cut_off, forker):
    ranks = forker.ranks(2, project.words(), last_words=["--set", f"data.path={cut_off}"])
    assert "cut/videos" in refusal(ranks)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("train.steps=13", "differ in train.steps"), ("run.dir=elsewhere", "a disk that all machines share")],
)
def test_machines_that_disagree_are_refused(toys, forker, setting, message):
    assert message in refusal(forker.ranks(2, toys("a").words(), last_words=["--set", setting]))


def test_a_recipe_that_cannot_split_a_sample_says_so(toys, forker):
    assert "set parallel.context = 1" in refusal(forker.ranks(2, toys("a").words("parallel.context=2")))


def test_a_rank_that_loses_another_says_so_in_one_line(toys, forker):
    toy = toys("a")
    first, second = forker.ranks(2, toy.words("train.steps=100000"))
    until(toy.logged, first, second)
    second.signal(signal.SIGKILL)
    assert "lost contact with another rank" in refusal([first], status=1)


def test_a_second_run_in_the_folder_is_refused(project, refused):
    code = "import sys, pathlib; from kinoloom.train.checkpoint.run_folder import RunFolder\n"
    code += "with RunFolder(pathlib.Path(sys.argv[1])).claimed(): print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", code, project.run], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert "another run is using" in refused(project.words())
