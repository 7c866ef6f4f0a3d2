"""An edit list gives what the same edits give on arrays."""

import json
import pickle
import shutil

import fsspec
import numpy as np
import pytest
from simulators import write_rlbench
from takes import write_demos

from kinoloom.data_io import (
    DatasetError,
    LeRobotWriter,
    Windows,
    cli,
    compute_statistics,
    convert_to_lerobot,
    open_dataset,
)
from kinoloom.data_io.identity import recording_keys
from kinoloom.data_io.meaning import as_toml

DAYS = {"monday": ("cam0", 0, (9, 14, 6, 11)), "tuesday": ("top", 100, (12, 7, 10))}
"""The camera, the first number and the lengths. Step t of episode e shows that number + 20 e + t."""


def numbers_of(day, episode):
    _, first, lengths = DAYS[day]
    return first + 20 * episode + np.arange(lengths[episode])


def rows_of(numbers):
    return np.stack([numbers, numbers % 7, -numbers], 1).astype(np.float32)


def record(path, camera, takes, numbered, fps=12):
    with LeRobotWriter(path, fps) as writer:
        for numbers in takes:
            columns = {"action": rows_of(numbers), "observation.state": rows_of(numbers) / 2}
            pictures = {f"observation.images.{camera}": numbered.draw(numbers)}
            writer.add_episode(f"take {numbers[0]}", columns, pictures)


@pytest.fixture
def days(tmp_path, numbered):
    for day, (camera, _, lengths) in DAYS.items():
        record(tmp_path / day, camera, [numbers_of(day, e) for e in range(len(lengths))], numbered)
    return tmp_path


def listed(folder, text):
    (folder / "edits.toml").write_text(text)
    return folder / "edits.toml"


def random_edits(random):
    """The text of a list, and the numbers, task, failure and source of each episode that it should give."""
    fps = [12, 6, 4, 8][random.integers(4)]
    lines, expected = [f"fps = {fps}", 'state = ["observation.state[1:]"]'], []
    for day in random.permutation(list(DAYS)):
        camera, _, lengths = DAYS[day]
        dropped, failed = (np.flatnonzero(random.random(len(lengths) - 1) < 0.3).tolist() for _ in range(2))
        lines += ["[[source]]", f'path = "{day}"', f"drop = {dropped}", f"failed = {failed}"]
        lines.append(f"rename.observation.images.{camera} = 'observation.images.main'")
        for episode, length in enumerate(lengths):
            numbers, parts = numbers_of(day, episode), []
            for start in random.integers(length - 1, size=random.integers(3)).tolist():
                part = {"start": start, "stop": int(random.integers(start + 2, length + 1)), "task": "fold"}
                parts.append({key: value for key, value in part.items() if random.random() < 0.7})
            lines += [f"episodes.{episode} = {as_toml(parts if parts[1:] else parts[0])}"] if parts else []
            for part in [] if episode in dropped else parts or [{}]:
                kept = numbers[part.get("start") : part.get("stop")]
                steps = [step for k in range(len(kept)) if (step := round(k * 12 / fps)) < len(kept)]
                task = part.get("task", f"take {numbers[0]}")
                expected.append((kept[steps], task, episode in failed, (day, episode)))
    return "\n".join(lines), fps, expected


@pytest.mark.parametrize("seed", range(6))
def test_any_list_gives_the_same_edits_as_on_arrays_before_and_after_convert(days, numbered, seed):
    text, fps, expected = random_edits(np.random.default_rng(seed))
    dataset = pickle.loads(pickle.dumps(open_dataset(listed(days, text))))
    convert_to_lerobot(dataset, days / "out")
    keys = {day: recording_keys(open_dataset(days / day)) for day in DAYS}
    good = rows_of(np.concatenate([numbers for numbers, _, failed, _ in expected if not failed]))
    for each in (dataset, open_dataset(days / "out")):
        assert (each.fps, len(each)) == (fps, len(expected))
        assert each.failed.tolist() == [failed for _, _, failed, _ in expected]
        assert recording_keys(each).tolist() == [keys[day][episode] for *_, (day, episode) in expected]
        for episode, (numbers, task, _, _) in zip(each, expected, strict=True):
            frames = episode.frames("observation.images.main", range(len(episode)))
            assert numbered.read(frames) == numbers.tolist()
            assert np.array_equal(episode.actions, rows_of(numbers))
            assert np.array_equal(episode.state, rows_of(numbers)[:, 1:] / 2)
            assert (episode.task, episode.tasks_by_step(), episode.timestamps_s[0]) == (task, [(0, task)], 0)
        statistics = compute_statistics(each)["action"]
        np.testing.assert_allclose(statistics.mean, good.mean(0, dtype=np.float64), rtol=1e-6)
        np.testing.assert_allclose(statistics.std, good.std(0, dtype=np.float64), rtol=1e-5)
        assert [it.actions[0, 0] for it in Windows(each, frames=(), keep_failed=True)] == [
            n for it in expected for n in it[0]
        ]


def test_every_command_takes_a_list_and_no_source_is_changed(days, capsys, monkeypatch):
    before = {path: path.read_bytes() for path in days.rglob("*") if path.is_file()}
    listed(
        days, "fps = 6\n[[source]]\npath = 'monday'\ndrop = 0\nepisodes.1 = { start = 3 }\nchannels = 'bgr'"
    )
    monkeypatch.chdir(days / "tuesday")
    for command in (["check"], ["stats"], ["convert", "../out"], ["inspect", "--json"]):
        capsys.readouterr()
        assert cli.main([command[0], "../edits.toml", *command[1:]]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["episodes"], summary["frames"], summary["path"]) == (3, 15, str(days / "edits.toml"))
    assert cli.main(["convert", "../edits.toml", "../monday/copy"]) == 2
    assert all(path.read_bytes() == data for path, data in before.items())


def test_a_stated_rate_keeps_every_step_and_a_list_may_be_a_source(days):
    listed(days, "[[source]]\npath = 'monday'\nfps = 24\ndrop = [0]").rename(days / "inner.toml")
    dataset = open_dataset(listed(days, "[[source]]\npath = 'inner.toml'\ndrop = [0]"))
    assert dataset.lengths.tolist() == [6, 11] and dataset.source_paths == (days / "monday",)
    assert dataset[0].fps == 24 and dataset[0].timestamps_s == pytest.approx(np.arange(6) / 24, abs=1e-6)


MONDAY = "[[source]]\npath = 'monday'\n"
BOTH = f"{MONDAY}rename.observation.images.cam0 = 'observation.images.top'\n[[source]]\npath = 'tuesday'\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names 0 datasets"),
        ("[[source]\n", "not valid TOML"),
        ("[[sources]]\npath = 'monday'", "did you mean source?"),
        ("path = 'monday'", "move it below a line [[source]]"),
        ("[[source]]\ndrop = [1]", "has no path"),
        ("[[source]]\npath = 'sunday'", "sunday does not exist"),
        ("[[source]]\npath = 'edits.toml'", "source of itself"),
        (f"version = 2\n{MONDAY}", "version must be 1"),
        (f"{MONDAY}chanels = 'bgr'", "did you mean channels?"),
        (f"{MONDAY}channels = 'grb'", 'channels must be "rgb" or "bgr"'),
        (f"{MONDAY}channels.observation.images.cam1 = 'bgr'", "did you mean observation.images.cam0?"),
        (f"{MONDAY}cameras = ['top']", "move it above"),
        (f"{MONDAY}filler = [3]", "filler must be a list of first steps"),
        (f"{MONDAY}fps = nan", "fps must be a number above 0"),
        (f"{MONDAY}drop = [4]", "drop names episode 4"),
        (f"{MONDAY}failed = [-1]", "failed names episode -1"),
        (f"{MONDAY}drop = [0, 1, 2, 3]", "leaves no episode"),
        (f"{MONDAY}episodes.9.task = 'x'", "episodes names episode 9"),
        (f"{MONDAY}episodes.1 = {{ end = 5 }}", "episodes.1 has no setting 'end'"),
        (f"{MONDAY}episodes.1 = {{ stop = 15 }}", "a stop of at most 14"),
        (f"{MONDAY}rename.action = 'timestamp'", "would have 'timestamp' twice"),
        (f"fps = 13\n{MONDAY}", "runs at 12 fps"),
        (f"{MONDAY}[[source]]\npath = 'tuesday'", "disagree on the cameras"),
        (f"{BOTH}fps = 30", "disagree on the rate"),
        (f"{BOTH}action = ['action[0:2]']", "disagree on the action"),
        (f"{BOTH}way_up = 'mirrored'", "disagree on the mirrored cameras"),
    ],
)
def test_a_fault_gets_one_line_that_names_the_list(shared_days, capsys, text, message):
    assert cli.main(["inspect", str(listed(shared_days, text))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and "edits.toml" in line


@pytest.fixture(scope="module")
def shared_days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    for day, (camera, _, lengths) in DAYS.items():
        with LeRobotWriter(folder / day, 12) as writer:
            for length in lengths:
                pictures = {f"observation.images.{camera}": np.zeros((length, 16, 16, 3), np.uint8)}
                writer.add_episode("go", {"action": rows_of(np.arange(length))}, pictures)
    return folder


def test_a_source_that_changed_under_its_list_is_refused(days, numbered):
    def record_again(episodes):
        shutil.rmtree(days / "monday")
        record(days / "monday", "cam0", [numbers_of("monday", episode) for episode in episodes], numbered)

    path = listed(days, f"{MONDAY}drop = [1]\n")
    open_dataset(path)
    record_again([0, 1, 2, 3, 0])
    assert len(open_dataset(path)) == 4
    record_again([1, 2, 3])
    with pytest.raises(DatasetError, match=r"episode 1 of .*monday has changed") as refusal:
        open_dataset(path)
    confirmed = f"{MONDAY}drop = [1]\n{str(refusal.value).partition(', add ')[2]}"
    assert open_dataset(listed(days, confirmed)).lengths.tolist() == [14, 11]
    record_again([0, 1, 2])
    with pytest.raises(DatasetError, match="has changed"):  # Also on a machine that never saw the list.
        open_dataset(path.rename(days / "moved.toml"))


def test_one_take_among_many_named_that_was_recorded_again_is_noticed(tmp_path):
    def record_again(changed):
        shutil.rmtree(tmp_path / "monday", ignore_errors=True)
        with LeRobotWriter(tmp_path / "monday", 12) as writer:
            for episode in range(41):
                writer.add_episode(
                    "go", {"action": rows_of(np.arange(3) + episode + (episode == changed))}, {}
                )

    record_again(None)
    path = listed(tmp_path, f"{MONDAY}drop = {list(range(40))}\n")
    assert len(open_dataset(path)) == 1
    record_again(22)
    with pytest.raises(DatasetError, match=r"episode 22 of .*monday has changed"):
        open_dataset(path)


def test_a_list_at_a_url_reads_only_what_lies_beside_it(days):
    memory, root = fsspec.filesystem("memory"), f"memory://{days.name}"
    memory.put(str(days / "monday"), f"{root}/monday", recursive=True)
    memory.pipe(f"{root}/near.toml", f"{MONDAY}drop = [0]".encode())
    memory.pipe(f"{root}/far.toml", f"[[source]]\npath = '{days / 'tuesday'}'".encode())
    try:
        assert open_dataset(f"{root}/near.toml")[0].actions[0, 0] == 20
        with pytest.raises(DatasetError, match="outside the dataset"):
            open_dataset(f"{root}/far.toml")
        assert len(open_dataset(f"{root}/far.toml", allow_outside=True)) == 3
    finally:
        memory.rm(root, recursive=True)


def test_convert_copies_the_frames_of_a_cut_that_begins_at_a_keyframe(tmp_path, numbered):
    record(tmp_path / "monday", "cam0", [np.arange(70)] * 4, numbered)
    cuts = "drop = [0]\nepisodes.1 = [{ stop = 30 }, { start = 30, task = 'x' }]\nepisodes.2.start = 7"
    dataset = open_dataset(listed(tmp_path, MONDAY + cuts))
    convert_to_lerobot(dataset, tmp_path / "out")
    camera = "observation.images.cam0"
    pairs = zip(dataset, open_dataset(tmp_path / "out"), strict=True)
    assert [old.digest(camera) == new.digest(camera) for old, new in pairs] == [True, True, False, True]


def test_pack_leaves_out_and_trims_what_the_list_does(tmp_path, capsys):
    raw, source = open_dataset(write_rlbench(tmp_path / "raw")), "[[source]]\npath = 'raw'\n"
    path = listed(
        tmp_path, f"cameras = ['front']\n{source}drop = [1]\nepisodes.0 = {{ start = 2, stop = 9 }}"
    )
    assert cli.main(["pack", str(path), str(tmp_path / "out"), "--image_size", "stored"]) == 0
    trimmed, whole = packed = open_dataset(tmp_path / "out")
    assert packed.cameras == ("front",) and np.allclose(whole.actions[-1], raw[2].state[-1])
    steps = [2, *(step for step in raw[0].keyframes if 2 < step < 8), 8]
    assert np.allclose(trimmed.state, raw[0].state[steps[:-1]])
    assert np.allclose(trimmed.actions, raw[0].state[steps[1:]])
    assert np.array_equal(trimmed.frames("front", [0]), raw[0].frames("front", [2]))
    for text, message in (
        (f"{source}episodes.0 = [{{ stop = 4 }}, {{ start = 4 }}]", "keep one part"),
        (f"{source}channels = 'bgr'", "leave out `channels`"),
        (f"{source}rename.front = 'top'", "leave out `rename`"),
        (f"fps = 10\n{source}fps = 20", "leave out `fps`"),
        ("[[source]]\npath = 'out'", "is not raw RLBench"),
    ):
        assert cli.main(["pack", str(listed(tmp_path, text)), str(tmp_path / "other")]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("names", [("actions", "obs/state"), ("u", "x")])
def test_a_change_is_noticed_where_actions_are_constant_or_unknown(tmp_path, names):
    def record_again(takes):
        constant = np.zeros((6, 2))
        write_demos(
            tmp_path / "a.h5",
            [{names[0]: constant + (n if "u" in names else 0), names[1]: constant + n} for n in takes],
        )

    record_again(range(4))
    open_dataset(path := listed(tmp_path, "[[source]]\npath = 'a.h5'\ndrop = [1]"))
    record_again(range(1, 4))
    with pytest.raises(DatasetError, match="has changed"):
        open_dataset(path)
