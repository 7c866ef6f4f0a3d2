"""Every command meets every mishap. `Scene.tidy` looks each time for tracebacks, strays and partial files.

Kills, and failures among ranks and workers, are tested in the packages that start them.
"""

import os
import shutil
import signal
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pytest
from command_table import MARKUP, ROWS, Call
from forker import until
from scene import contents

from kinoloom.data_io import open_dataset
from kinoloom.data_io.cli import PROGRAM as EPISODES
from kinoloom.train.cli import PROGRAM as TRAIN

ODD = "a:b [c] 100%d %41 #1 ?x 'y\" {0} * дані 数据"
BY_COMMAND = {row.command: row for row in ROWS}


def every(applies=lambda row: True):
    return pytest.mark.parametrize("row", list(filter(applies, ROWS)), ids=lambda row: row.command)


def has_output(row):
    return row.writes is not None and not row.in_place


def test_every_command_has_a_row():
    commands = {f"{each.name} {command}" for each in (EPISODES, TRAIN) for command in each.commands}
    assert set(BY_COMMAND) == commands | {each.name for each in (EPISODES, TRAIN) if each.default}


@every(lambda row: row.reads)
def test_a_missing_path_an_empty_folder_and_a_file_of_another_kind(row, scene):
    call, empty = Call(row, scene), scene.inputs / "empty"
    empty.mkdir()
    wrong = ["~missing", empty, *([] if row.reads_any_file else [scene.take("image.png")])]
    before = contents(scene.home)
    for call.input in wrong:
        call.run().message(2, call.input)
    assert contents(scene.home) == before


@every()
@pytest.mark.parametrize("scene", [ODD], ids=["odd"], indirect=True)
def test_odd_names(row, scene):
    call = Call(row, scene, ODD)
    if has_output(row):  # With a colon, a relative path can pass for a URL.
        call.output = Path(call.output.name)
    if call.input and not row.reads_any_file:
        call.input = call.input.rename(scene.home / f"{call.input.stem}.in").relative_to(scene.home)
        call.output = call.input if row.in_place else call.output
    call.succeeds()


@every(lambda row: row.reads and not row.in_place)
def test_a_read_only_input_and_cache(row, scene):
    Call(row, scene).succeeds(read_only=[scene.inputs, scene.cache])


@every(lambda row: row.reads == "dataset" or row.in_place)
def test_a_full_cache(row, scene):
    Call(row, scene).succeeds(full=scene.cache)


@every(lambda row: row.writes is not None)
def test_a_read_only_output(row, scene):
    call = Call(row, scene)
    call.run(read_only=[call.output.parent]).message(2, call.output.parent, "Read-only")


@every(lambda row: row.writes is not None)
def test_a_full_disk(row, scene):
    call = Call(row, scene)
    for pages in {"episodes convert": (0, 3, 12)}.get(row.command, (0,) if row.writes else (0, 3)):
        outcome = call.run(full=call.output.parent, free_pages=pages)
        assert outcome.status in (1, 2)  # 2 where it knows beforehand.
        outcome.message(outcome.status, call.output.parent, "free" if outcome.status == 2 else "space")
        assert row.resumes or not any(scene.outputs.iterdir())
    call.succeeds()


@every(lambda row: row.prints)
def test_a_full_standard_output(row, scene):
    Call(row, scene).run(stdout="/dev/full").message(1, "standard output: No space left")


@every(has_output)
def test_an_output_that_is_in_the_way_loses_nothing(row, scene):
    call = Call(row, scene)
    (scene.outputs / "file").write_text("mine")
    mine = call.output / "mine" if row.writes else call.output  # A folder for a file, and the reverse.
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    before = contents(scene.outputs)
    call.run().message(2, call.output)
    call.output = scene.outputs / "file" / call.output.name
    call.run().message(2, scene.outputs / "file")
    assert contents(scene.outputs) == before


@every(lambda row: has_output(row) and row.reads in ("dataset", "demos"))
def test_an_output_inside_the_dataset_leaves_its_files(row, scene):
    call = Call(row, scene)
    call.output, before = call.input / call.output.name, contents(call.input)
    if (outcome := call.run()).status:
        outcome.message(2, call.output)
    else:
        call.succeeded(outcome)
    assert before.items() <= contents(call.input).items()


@every(lambda row: has_output(row) and row.writes == "")
def test_an_output_that_is_a_disk_of_its_own(row, scene):
    call = Call(row, scene)
    (call.output / "lost+found").mkdir(parents=True)
    call.succeeds(full=call.output, free_pages=1500)


@every(lambda row: has_output(row) and row.writes == "")
def test_an_output_that_is_the_working_folder_stays_that_folder(row, scene):
    call = Call(row, scene)
    call.output.mkdir()
    folder, number, call.output = call.output, call.output.stat().st_ino, Path()
    outcome, call.output = call.run(folder=folder), folder
    call.succeeded(outcome)
    assert folder.stat().st_ino == number and list(scene.outputs.iterdir()) == [folder]


@every()
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda sent: sent.name)
def test_a_signal_at_work_and_another_while_it_tidies_up(row, scene, sent):
    """The first comes as a file is about to take its name, or else as the input is opened."""
    call = Call(row, scene)
    moment = ("open", call.input) if row.writes is None else ("os.rename", scene.home)
    outcome = call.run(signals=[(*moment, sent), ("os.remove", "", signal.SIGINT)])
    outcome.message(128 + sent, "interrupted" if sent == signal.SIGINT else "stopped by SIGTERM")
    assert row.resumes or not any(scene.outputs.iterdir())
    if row.resumes and sent == signal.SIGINT:
        call.succeeds()


@every()
def test_ctrl_c_during_the_first_imports(row, scene):
    """numpy's native module imports datetime, and calls any failure there a broken install."""
    first = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, about: event == 'import' and about[0] in wanted and"
        " not wanted.clear() and os.killpg(0, 2))\n"
        "wanted = {'numpy._core._exceptions', 'pydantic'}"
    )
    outcome = scene.run_afresh(Call(row, scene).words, first)
    assert outcome.said.splitlines() == [outcome.message(130, "interrupted")]


@pytest.mark.parametrize("command", ["episodes inspect", "episodes convert", "train init"])
@pytest.mark.parametrize("scene", [ODD], ids=["odd"], indirect=True)
def test_an_ascii_locale(command, scene):
    call = Call(BY_COMMAND[command], scene)
    forced = {"PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}  # Otherwise Python takes the C locale for UTF-8.
    scene.run_afresh(call.words, LC_ALL="C", **forced).message(2, "not UTF-8")
    call.succeeded(scene.run_afresh(call.words, LC_ALL="C"))


@every(lambda row: has_output(row) and row.writes)
def test_a_pipe_or_a_device_is_not_replaced(row, scene):
    call = Call(row, scene)
    os.mkfifo(call.output)
    call.run().message(2, call.output)
    assert call.output.is_fifo()


def test_a_run_inside_a_folder_of_videos_adds_no_episodes(stock, tmp_path):
    shutil.copy(next(stock.glob("dataset/videos/*/*/*.mp4")), tmp_path)
    run = shutil.copytree(stock / "run", tmp_path / "runs/first")
    assert any(run.glob("samples/*.mp4")) and len(open_dataset(tmp_path)) == 1


@every(lambda row: has_output(row) and "={output}" not in row.arguments)
def test_an_output_that_is_empty_a_url_or_in_the_home_folder(row, scene):
    call = Call(row, scene)
    name, scene.environment["HOME"] = call.output.name, str(scene.outputs)
    for call.output, cause in (("", "empty"), (f"memory://bucket/{name}", "URL")):
        call.run().message(2, cause)
    call.output = f"~/{name}"
    outcome, call.output = call.run(), scene.outputs / name
    call.succeeded(outcome)


def test_a_name_that_is_not_utf8(scene):
    call = Call(BY_COMMAND["episodes generate"], scene, "caf\udce9")
    if (outcome := call.run()).status:
        outcome.message(2, r"caf\udce9", "not UTF-8")
    assert call.output.exists() == (outcome.status == 0)


@pytest.mark.parametrize("scene", [ODD], ids=["odd"], indirect=True)
def test_two_ranks_with_odd_names_and_ctrl_c_during_a_save(scene):
    call = Call(BY_COMMAND["train"], scene)
    settings = ["--set", "train.steps=100000", "--set", "checkpoint.every=1", "--nproc", "2"]
    launcher = scene.start([*call.words, *settings])
    saves = call.output / "checkpoints"
    until(lambda: any(saves.glob("step-*")) and any(saves.glob(".step-*.partial")), launcher)
    launcher.signal(signal.SIGINT)
    scene.ended(launcher).message(130, "interrupted; run the command again to resume")


def test_names_stay_text_in_the_plot(scene):
    dataset, plot = scene.take("dataset"), scene.outputs / "plot.svg"
    assert scene.run(["episodes", "stats", dataset, "--all-columns", "--plot", plot]).status == 0
    elements = list(ElementTree.parse(plot).iter())
    assert {each.tag.rpartition("}")[2] for each in elements} == {"svg", "rect", "text"}
    assert r"<img src=x onerror=alert(1)>\x1b[2J" in [each.text for each in elements]


@pytest.mark.parametrize("program", [EPISODES, TRAIN], ids=lambda program: program.name)
def test_the_version_and_a_mistyped_command(program, scene):
    assert scene.run([program.name, "--version"]).printed.split()[-1] == version(program.distribution)
    command = next(iter(program.commands))
    scene.run([program.name, f"{command}s"]).message(2, f"did you mean {command}?")
    scene.run([program.name, command, "--help"], stdout="/dev/full").message(1, "standard output")
    assert (
        "unrecognized"
        in scene.run([*Call(BY_COMMAND[f"{program.name} {command}"], scene).words, "--x", MARKUP]).said
    )
