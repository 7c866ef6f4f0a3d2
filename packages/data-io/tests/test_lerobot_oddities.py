"""LeRobot datasets as editing tools, older releases and stopped recordings leave them."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from kinoloom.data_io import (
    DatasetError,
    LeRobotWriter,
    check_dataset,
    compute_statistics,
    convert_to_lerobot,
    open_dataset,
)
from kinoloom.data_io.cli import main
from kinoloom.data_io.formats.lerobot import tables

LISTING = "meta/episodes/chunk-000/file-000.parquet"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'1' * 64}\nsize 9000\n"


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_table(path, **columns):
    pq.write_table(pa.table(pq.read_table(path).to_pydict() | columns), path)


def test_the_rows_task_index_names_the_task(v2, v3):
    texts = ["open the drawer", "task 2", "task 1"]
    pq.write_table(pa.table({"task_index": [0, 1, 2], "__index_level_0__": texts}), v3 / "meta/tasks.parquet")
    lines = (json.dumps({"task_index": n, "task": f"{text}\ud83d"}) + "\n" for n, text in enumerate(texts))
    (v2 / "meta/tasks.jsonl").write_text("".join(lines))
    listing = v2 / "meta/episodes.jsonl"
    listing.write_text(listing.read_text().replace("task 0", "cup \\ud83d"))
    for dataset in map(open_dataset, (v2, v3)):
        assert [episode.task for episode in dataset] == texts
        assert {fault.episode for fault in check_dataset(dataset).faults} == {1, 2}  # A rename is no fault.
    edit_table(v2 / "data/chunk-000/episode_000001.parquet", task_index=[1, 0, 0])
    episode = open_dataset(v2)[1]
    assert episode.tasks_by_step() == [(0, texts[1]), (1, texts[0])] and episode.task_at(-1) == texts[0]


def test_depth_that_is_declared_as_a_plain_image(v2):
    def stored(pixels, kind="PNG"):
        Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
        return [{"bytes": buffer.getvalue(), "path": None}] * 12

    millimetres = np.tile(np.arange(800, 816, dtype=np.uint16), (8, 1))
    columns = dict.fromkeys(("head_depth", "d435", "left_ir"), stored(millimetres))
    columns["depth_m"] = stored((millimetres / 1000).astype(np.float32), "TIFF")
    columns["depth_preview"] = stored(np.zeros((8, 16), np.uint8))
    edit_table(v2 / "data/chunk-000/episode_000000.parquet", **columns)
    edit_info(v2, features={name: {"dtype": "image", "shape": [8, 16, 1]} for name in columns})
    episode = open_dataset(v2)[0]
    assert episode.cameras == ["left_ir", "depth_preview"]
    for name in ("head_depth", "depth_m"):
        assert episode.depth(name, [3])[0] == pytest.approx(millimetres / 1000)
    with pytest.raises(DatasetError, match=r"in which unit d435 is.*depth = \{ d435 ="):
        episode.depth("d435", [3])
    episode = open_dataset(v2, stated={"depth": {"d435": 0.0001}})[0]
    assert episode.depth("d435", [3])[0, 0, 0] == pytest.approx(0.08)


@pytest.mark.parametrize("odd", [0, 2])
def test_an_episode_that_was_never_encoded(v3, tmp_path, numbered, odd):
    listed = pq.read_table(v3 / LISTING).to_pydict()
    places = {name: values for name, values in listed.items() if name.startswith("videos/")}
    edit_table(
        v3 / LISTING, **{name: [*values[:odd], None, *values[odd + 1 :]] for name, values in places.items()}
    )
    dataset, others = open_dataset(v3), [number for number in range(3) if number != odd]
    assert compute_statistics(dataset)["action"].count == 35
    [fault] = check_dataset(dataset).faults
    assert fault.episode == odd and "before it is encoded" in fault.message
    convert_to_lerobot(dataset, tmp_path / "out", skip_bad=True)
    shown = [numbered.read(each.frames(each.cameras[0], [0])) for each in open_dataset(tmp_path / "out")]
    assert shown == [[50 * number] for number in others]


def test_odd_rows_and_stray_files_spoil_no_other_episode(v2, v3):
    shutil.copy(v3 / LISTING, (v3 / LISTING).with_stem("file-000 (1)"))
    assert not check_dataset(open_dataset(v3)).faults
    (v3 / LISTING).with_stem("file-001").write_bytes(b"PAR1 and no footer")
    dataset = open_dataset(v3)
    assert dataset.lengths.tolist() == [12, 3, 20] and "file-001.parquet is cut off" in next(
        dataset.problems()
    )

    rows = [(1, 9), (0, 12), (None, 5), (2, "n/a"), (1, 3)]
    lines = (json.dumps({"episode_index": number, "length": length}) + "\n" for number, length in rows)
    (v2 / "meta/episodes.jsonl").write_text("".join(lines))
    pq.write_table(pa.table({"timestamp": np.arange(12) / 10}), v2 / "data/chunk-000/episode_000000.parquet")
    dataset = open_dataset(v2)
    assert (dataset[1].actions[:, 0].tolist(), dataset[1].task) == ([50, 51, 52], "task 1")
    faults = check_dataset(dataset).faults
    assert {fault.episode for fault in faults} == {None, 0, 2}
    assert "missing in row 3" in faults[0].message and "episode 1 twice" in faults[1].message


@pytest.mark.parametrize(
    "name", ["meta/info.json", "meta/episodes.jsonl", "data/chunk-000/episode_000000.parquet", LISTING]
)
def test_a_git_lfs_pointer_is_named(request, name):
    root = request.getfixturevalue("v3" if name == LISTING else "v2")
    (root / name).write_text(POINTER)
    with pytest.raises(DatasetError, match=f"{name} is a Git LFS pointer"):
        open_dataset(root)[0].column("action")


def test_lance_is_named(v3):
    edit_info(v3, storage_format="lance", data_path=None)
    with pytest.raises(DatasetError, match="stored as Lance, which is not read"):
        open_dataset(v3)


@pytest.mark.parametrize("video_file_mb", [100, 1e-9], ids=["one file", "many files"])
def test_check_gives_one_line_for_each_cause(tmp_path, numbered, capsys, video_file_mb):
    with LeRobotWriter(tmp_path / "my set", 10, video_file_mb=video_file_mb) as writer:
        for number in range(12):
            action = np.full((30, 2), np.nan if number > 7 else number) + np.eye(30, 2)
            writer.add_episode("wave", {"action": action}, {"top": numbered.draw(range(30), 8)})
    for video in tmp_path.rglob("*.mp4"):
        video.unlink()
    assert main(["check", str(tmp_path / "my set")]) == 1
    missing, nan = (line for line in capsys.readouterr().out.splitlines() if line.startswith("fault"))
    assert missing.startswith("fault  episodes 0-11: ") and "file-000.mp4" in missing
    assert nan.startswith("fault  episodes 8-11: column 'action' is NaN")


def test_a_footer_is_parsed_once_however_many_files_are_read_in_turn(tmp_path):
    with LeRobotWriter(tmp_path / "set", 10, data_file_mb=1e-9) as writer:
        for number in range(8):
            writer.add_episode("wave", {name: np.full((3, 2), number) for name in "abc"})
    assert len(list(tmp_path.glob("set/data/*/*"))) == 8
    dataset = open_dataset(tmp_path / "set")
    assert [episode.column("a")[0, 0] for episode in dataset] == list(range(8))
    parsed = tables._footer.cache_info().misses
    assert [episode.column("b")[0, 0] for episode in dataset] == list(range(8))
    assert tables._footer.cache_info().misses == parsed


def test_a_long_shared_video_that_is_replaced(tmp_path, numbered):
    with LeRobotWriter(tmp_path / "set", 10) as writer:
        for length in (1000, 5):
            writer.add_episode("wave", {}, {"top": numbered.draw(np.arange(length) % 100 + length % 100, 8)})
    episode = open_dataset(tmp_path / "set")[1]
    assert numbered.read(episode.frames("top", [0, 4])) == [5, 9]
    numbered.encode(episode.video("top").path, np.arange(2010) % 100, 20)
    assert numbered.read(episode.frames("top", [0, 4])) == [0, 8]


def test_tasks_and_times_of_a_shared_file_are_its_rows_in_any_order_of_asking(v3):
    table = v3 / "data/chunk-000/file-000.parquet"
    times = pq.read_table(table)["timestamp"].to_numpy().copy()
    times[13:15] += 0.5
    edit_table(table, timestamp=times, task_index=[0] * 11 + [1] * 5 + [2] * 19)
    tasks = [[(0, "task 0"), (11, "task 1")], [(0, "task 1")], [(0, "task 1"), (1, "task 2")]]
    for order in ([0, 1, 2], [2, 1, 0]):
        dataset = open_dataset(v3)
        for index in order:
            assert dataset[index].tasks_by_step() == tasks[index]
            assert dataset[index].timestamps_s.tolist() == np.split(times, [12, 15])[index].tolist()
