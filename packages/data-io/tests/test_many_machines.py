"""`stats`, `check` and `convert` wherever they can run, and again after a stop. `pack` has its own tests."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinoloom.data_io import (
    LeRobotWriter,
    StorageError,
    check_dataset,
    compute_statistics,
    convert_to_lerobot,
    open_dataset,
)
from kinoloom.data_io.checking import whole
from kinoloom.data_io.cli import main
from kinoloom.data_io.commands.stats import pictures
from kinoloom.data_io.converting import parts, plan
from kinoloom.data_io.stats import passes


@pytest.fixture(autouse=True)
def a_shard_per_episode(monkeypatch):
    """And two passes for the statistics, on processes."""
    monkeypatch.setattr("kinoloom.data_io.measuring.scoring._SHARD_PIXELS", 1)
    monkeypatch.setattr(plan, "_SHARD_FRAMES", (1, 1))
    monkeypatch.setattr(pictures, "_SHARD_FRAMES", 1)
    monkeypatch.setattr(passes, "SHARD_ROWS", (1, 1))
    for name in ("TAIL_VALUES", "SAMPLE_VALUES", "VALUES_WORTH_PROCESSES"):
        monkeypatch.setattr(passes, name, 0)
    monkeypatch.setattr(passes, "LEAST_SAMPLE", 20)


@pytest.fixture
def robot(tmp_path, numbered, monkeypatch):
    """Episode 2 repeats the actions of episode 0, and episode 3 has no instruction."""
    with LeRobotWriter(tmp_path / "робот 1", 10) as writer:
        for seed, task in zip((0, 1, 0, 3), ("go", "stop", "turn", ""), strict=True):
            actions = np.random.default_rng(seed).normal(1e3, 1, (30 + seed, 3))
            writer.add_episode(task, {"action": actions}, {"top": numbered.draw(range(len(actions)))})
    monkeypatch.chdir(tmp_path)
    return "робот 1"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def result_of(command, path, capsys, *flags):
    """The status, the standard output and the files of a command."""
    words = {
        "stats": ["--out", "out/stats.json", "--layout", "lerobot"],
        "check": ["--json"],
        "convert": ["out"],
    }
    status = main([command, path, *words[command], *flags])
    written = contents("out")
    shutil.rmtree("out", ignore_errors=True)
    said = capsys.readouterr()
    return (status, said.out, written), said.err


def spy(monkeypatch, module, name, stop_at=None):
    """Lists the shards that a function is given, and presses Ctrl-C at one of the calls."""
    original, shards = getattr(module, name), []
    original = getattr(original, "original", original)

    def listed(*arguments):
        if len(shards) == stop_at:
            raise KeyboardInterrupt
        shards.extend(arguments[-1])
        return original(*arguments)

    listed.original = original
    monkeypatch.setattr(module, name, listed)
    return shards


@pytest.mark.parametrize("command", ["stats", "check", "convert"])
def test_processes_and_slurm_give_the_result_of_one_process(robot, slurm, user_cache, capsys, command):
    alone, _ = result_of(command, robot, capsys, "--workers=1")
    assert alone[0] == (command == "check") and (alone[1] or alone[2])
    assert result_of(command, robot, capsys, "--workers=2")[0] == alone
    assert result_of(command, robot, capsys, "--slurm", "jobs=2", "Partition=cpu", "time=1:30:00")[0] == alone
    scripts = [path.read_text() for path in slurm.glob("*.sh")]
    assert len(scripts) == (3 if command == "stats" else 1)  # Two passes, and the pictures.
    for option in ("--array=0-1%2", "--partition=cpu", "--time=1:30:00"):
        assert all(f"#SBATCH {option}\n" in script for script in scripts)
    assert not list(user_cache.glob("shards/*"))


@pytest.mark.parametrize("kind", ["threads", "processes in another folder"])
def test_executors_give_the_result_of_one_process(robot, kind):
    dataset = open_dataset(robot)
    convert_to_lerobot(dataset, "alone")
    spawn = multiprocessing.get_context("spawn")
    with (
        ThreadPoolExecutor(3)
        if kind == "threads"
        else ProcessPoolExecutor(1, spawn, os.chdir, ("/",)) as pool
    ):
        assert compute_statistics(dataset, executor=pool) == compute_statistics(dataset, workers=1)
        assert check_dataset(dataset, executor=pool) == check_dataset(dataset)
        convert_to_lerobot(dataset, "out", executor=pool)
    assert contents("out") == contents("alone")


@pytest.mark.parametrize("job", [check_dataset, partial(convert_to_lerobot, out="out", skip_bad=True)])
def test_a_worker_that_lacks_the_dataset_finds_no_bad_episodes(robot, job):
    dataset = open_dataset(robot)
    unmounted = ThreadPoolExecutor(1, initializer=os.rename, initargs=(robot, "elsewhere"))
    with unmounted, pytest.raises(StorageError, match=r"cannot find .*робот 1"):
        job(dataset, executor=unmounted)


@pytest.mark.parametrize(("shade", "redone"), [(0, [3]), (1, [0, 1, 2, 3])])
def test_converted_parts_follow_pictures_that_have_no_fingerprint(robot, monkeypatch, shade, redone):
    dataset = open_dataset(robot)
    kind = type(dataset[0])
    monkeypatch.setattr(kind, "fingerprint", lambda *_: None)
    spy(monkeypatch, parts, "_write", stop_at=3)
    with pytest.raises(KeyboardInterrupt):
        convert_to_lerobot(dataset, "out")
    monkeypatch.setattr(kind, "_frames", lambda *given, real=kind._frames: real(*given) ^ shade)
    done = spy(monkeypatch, parts, "_write")
    convert_to_lerobot(dataset, "out")
    assert done == redone


WORK = [(passes, "_first_pass_shard"), (passes, "_tally"), (pictures, "_count")]


@pytest.mark.parametrize(("stopped", "tail_values"), [(0, 0), (1, 0), (2, 0), (0, 1000)])
def test_a_rerun_of_stats_does_only_the_unfinished_shards_of_every_pass(
    robot, monkeypatch, capsys, user_cache, stopped, tail_values
):
    monkeypatch.setattr(passes, "TAIL_VALUES", tail_values)
    flags = ("--workers=1", "--images", "--chunk=2", "--per-step")
    before = contents(robot)
    expected, _ = result_of("stats", robot, capsys, *flags)
    spy(monkeypatch, *WORK[stopped], stop_at=3)
    assert result_of("stats", robot, capsys, *flags)[0] == (130, "", {})

    done = [spy(monkeypatch, *work) for work in WORK]
    result, said = result_of("stats", robot, capsys, *flags)
    assert result == expected and "an earlier run finished 3 of 4 shards" in said
    later = [[] if tail_values else [0, 1, 2, 3], [0, 1, 2, 3]]
    assert done == [*[[]] * stopped, [3], *later[stopped:]]
    assert not list(user_cache.glob("shards/*")) and contents(robot) == before


def change_a_number(robot, _):
    """The modification time does not tell."""
    [path] = Path(robot).glob("data/*/*")
    stat, table = path.stat(), pq.read_table(path)
    actions = pa.array([[np.nan] * 3, *table["action"].to_pylist()[1:]], table["action"].type)
    pq.write_table(table.set_column(table.column_names.index("action"), "action", actions), path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def cut_the_video(robot, _):
    os.truncate(next(Path(robot).glob("videos/*/*/*")), 1000)


def damage_two_results(_, cache):
    first, second, _ = sorted(cache.glob("shards/*/*.npz"))
    os.truncate(first, 100)
    second.write_bytes(second.read_bytes().replace(b"_ShardFindings", b"_shardFindings"))


@pytest.mark.parametrize(
    ("change", "flags", "redone"),
    [
        (None, [], [3]),
        (None, ["--quick"], [0, 1, 2, 3]),
        (change_a_number, [], [0, 1, 2, 3]),
        (cut_the_video, [], [0, 1, 2, 3]),
        (damage_two_results, [], [0, 1, 3]),
        (lambda robot, _: Path(robot, "nohup.out").touch(), [], [3]),
    ],
)
def test_a_rerun_of_check_uses_only_results_that_still_hold(
    robot, monkeypatch, capsys, user_cache, change, flags, redone
):
    spy(monkeypatch, whole, "_check_shard", stop_at=3)
    assert result_of("check", robot, capsys, "--workers=1")[0][0] == 130
    if change:
        change(robot, user_cache)
    done = spy(monkeypatch, whole, "_check_shard")
    resumed, _ = result_of("check", robot, capsys, "--workers=1", *flags)
    assert done == redone
    assert resumed == result_of("check", robot, capsys, "--workers=1", *flags)[0]


@pytest.mark.parametrize("change", ["options", "numbers", "files outside"])
def test_changed_statistics_start_afresh(robot, monkeypatch, change):
    def run(**options):
        dataset = open_dataset(robot, allow_outside=change == "files outside")
        compute_statistics(dataset, workers=1, resume=True, **options)

    spy(monkeypatch, passes, "_first_pass_shard", stop_at=3)
    with pytest.raises(KeyboardInterrupt):
        run(skip_nonfinite=True)
    if change == "numbers":
        change_a_number(robot, None)
    done = spy(monkeypatch, passes, "_first_pass_shard")
    run(skip_nonfinite=change != "options")
    assert done == [0, 1, 2, 3]


def test_what_was_abandoned_long_ago_is_removed(robot, capsys, user_cache):
    for name, days in (("old", 31), ("recent", 29)):
        (folder := user_cache / "shards" / name).mkdir(parents=True)
        os.utime(folder, (time.time() - days * 86400,) * 2)
    result_of("check", robot, capsys, "--workers=1")
    assert [path.name for path in user_cache.glob("shards/*")] == ["recent"]


def test_shards_that_finish_after_a_failed_one_are_kept(robot, monkeypatch):
    original = whole._check_shard

    def failing(*arguments):
        if arguments[-1] == [0]:
            time.sleep(0.3)
            raise MemoryError
        return original(*arguments)

    monkeypatch.setattr(whole, "_check_shard", failing)
    with ThreadPoolExecutor(2) as pool, pytest.raises(MemoryError):
        check_dataset(open_dataset(robot), executor=pool, resume=True)
    monkeypatch.setattr(whole, "_check_shard", original)
    done = spy(monkeypatch, whole, "_check_shard")
    assert check_dataset(open_dataset(robot), resume=True).faults
    assert done == [0]


def test_a_cache_that_cannot_be_written_stops_only_slurm(robot, slurm, capsys, user_cache):
    expected, _ = result_of("check", robot, capsys, "--workers=1")
    shutil.rmtree(user_cache)
    user_cache.touch()
    assert result_of("check", robot, capsys, "--workers=1")[0] == expected
    result, said = result_of("check", robot, capsys, "--slurm")
    assert result[0] == 2 and "XDG_CACHE_HOME" in said


@pytest.mark.parametrize(
    ("state", "told"), [("TIMEOUT", "ran out of time"), ("CANCELLED by 7", "was cancelled")]
)
def test_a_lost_job_is_named_and_the_rerun_does_its_shards(robot, slurm, monkeypatch, capsys, state, told):
    expected, _ = result_of("check", robot, capsys, "--workers=1")
    (slurm / "doomed/0").write_text(state)
    result, said = result_of("check", robot, capsys, "--slurm", "jobs=2")
    message = said.splitlines()[-1]
    assert result[0] == 1 and f"job 100_0 {told}" in message and "run the command again" in message
    assert Path(message.partition("its log is ")[2].partition(";")[0]).is_file()

    if state == "TIMEOUT":
        (slurm / "doomed/0").unlink()
        result, said = result_of("check", robot, capsys, "--workers=2", "--slurm", "jobs=1")
        assert "job 101 has 2 of the shards" in said and "--cpus-per-task=2" in (slurm / "101.sh").read_text()
    else:
        done = spy(monkeypatch, whole, "_check_shard")
        result, _ = result_of("check", robot, capsys, "--workers=1")
        assert done == [0, 1]
    assert result == expected


def test_bad_input_in_a_job_is_told_as_at_home_and_cancels_the_others(robot, slurm, capsys):
    change_a_number(robot, None)
    expected, told = result_of("stats", robot, capsys, "--workers=1")
    (slurm / "doomed/1").write_text("PENDING")
    result, said = result_of("stats", robot, capsys, "--slurm", "jobs=2")
    assert result == expected and result[0] == 2 and said.endswith(told)
    assert (slurm / "100_1.state").read_text().startswith("CANCELLED")


def test_ctrl_c_cancels_the_jobs(robot, slurm):
    (slurm / "doomed/0").write_text("PENDING")
    with subprocess.Popen(
        [sys.executable, "-m", "kinoloom.data_io", "check", robot, "--slurm"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        while not (slurm / "100.group").exists():
            assert command.poll() is None
            time.sleep(0.02)
        os.killpg(command.pid, signal.SIGINT)
        assert "interrupted" in command.communicate(timeout=60)[1] and command.returncode == 130
    assert (slurm / "100.state").read_text().startswith("CANCELLED")


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("cpu", "write pairs like"),
        ("time=1\nrm x", "write pairs like"),
        ("jobs=0", "give 1 or more"),
        ("cpus_per_task=4", "--workers"),
        ("partiton=cpu", "unrecognized option '--partiton'"),
        ("without submitit", "install submitit"),
        ("without sbatch", "sbatch, which is not on PATH"),
    ],
)
def test_what_cannot_be_submitted_is_refused(robot, slurm, monkeypatch, capsys, word, told):
    if word == "without submitit":
        monkeypatch.setitem(sys.modules, "submitit", None)
    elif word == "without sbatch":
        monkeypatch.setenv("PATH", "")
    result, said = result_of("convert", robot, capsys, "--slurm", "jobs=2" if "without" in word else word)
    assert result[0] == 2 and told in said and len(said.splitlines()) == 1
    assert [path.name for path in Path().iterdir()] == [robot]
