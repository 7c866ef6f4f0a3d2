import json

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

from kinoloom.data_io import DatasetError, LeRobotWriter, open_dataset, write_video


def test_columns_keep_their_bits_across_rolled_files(tmp_path, numbered):
    rng, written = np.random.default_rng(0), []
    with LeRobotWriter(tmp_path / "out", 29.97, data_file_mb=0.003, video_file_mb=1e-6) as writer:
        for number in range(5):
            columns = {
                "action": rng.normal(size=(30, 3)),
                "observation.state": rng.normal(size=(30, 2)).astype(np.float32),
                "pose": rng.integers(0, 9, (30, 4, 2), np.int16),
                "done": np.arange(30) == 29,
            }
            writer.add_episode(
                f"<b>任务</b> {number % 2}", columns, {"top": numbered.draw(30 * number + np.arange(30))}
            )
            written.append(columns)
    assert len(list(tmp_path.glob("out/data/*/*"))) > 1 and len(list(tmp_path.glob("out/videos/top/*/*"))) > 1
    for number, episode in enumerate(open_dataset(tmp_path / "out")):
        assert episode.task == f"<b>任务</b> {number % 2}"
        assert numbered.read(episode.frames("top", [0, 29])) == [30 * number, 30 * number + 29]
        for name, values in written[number].items():
            np.testing.assert_array_equal(episode.column(name), values, strict=True)

    actions = np.concatenate([columns["action"] for columns in written])
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())
    np.testing.assert_allclose(stats["action"]["q99"], np.quantile(actions, 0.99, axis=0))
    pixels = numbered.draw(range(150)) / 255
    np.testing.assert_allclose(np.ravel(stats["top"]["std"]), pixels.std((0, 1, 2)))
    assert pq.read_table(tmp_path / "out/data")["index"].to_pylist() == list(range(150))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"action": np.zeros((4, 3))}, "those of episode 0"),
        ({"action": np.zeros((4, 2)), "extra": np.zeros(5)}, "one length"),
        ({"timestamp": np.zeros(4)}, "is taken"),
        ({"../up": np.zeros(4)}, "cannot name"),
        ({"action": ["a", "b"]}, "array of numbers"),
    ],
)
def test_a_failure_leaves_nothing_behind(tmp_path, columns, message):
    with pytest.raises(DatasetError, match=message), LeRobotWriter(tmp_path / "out", 10) as writer:
        writer.add_episode("fine", {"action": np.zeros((4, 2))})
        writer.add_episode("wrong", columns)
    assert list(tmp_path.iterdir()) == []


def test_an_existing_dataset_is_not_replaced(v3):
    with pytest.raises(DatasetError, match="already exists"), LeRobotWriter(v3, 10):
        pass
    assert len(open_dataset(v3)) == 3


@pytest.mark.parametrize("size", [(32, 48), (33, 47), (720, 1280)])
def test_video_keeps_its_size_and_colours(tmp_path, size):
    colours = np.array([[225, 45, 40], [40, 190, 70], [0, 0, 255], [255, 255, 255]], np.uint8)
    frames = np.broadcast_to(colours[:, None, None], (4, *size, 3))
    write_video(tmp_path / "a.mp4", frames, 5)
    with av.open(str(tmp_path / "a.mp4")) as container:
        decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert np.abs(decoded.astype(int) - frames).max() <= 4


def markers(side):
    """Dots of two pixels in strong colours, which move over a dark table."""
    frames = np.full((12, side, side, 3), 40, np.uint8)
    for step, frame in enumerate(frames):
        for number, colour in enumerate([(230, 30, 30), (30, 200, 60), (40, 80, 240)]):
            top, left = 9 + 15 * number, 7 + 3 * step
            frame[top : top + 2, left : left + 2] = colour
    return frames


def stored(path, frames, **options):
    with LeRobotWriter(path, 10, **options) as writer:
        writer.add_episode("", {}, {"top": frames})
    with av.open(next(path.glob("videos/*/*/*.mp4"))) as container:
        decoded = list(container.decode(video=0))
    info = json.loads((path / "meta/info.json").read_text())["features"]["top"]["info"]
    assert info["video.pix_fmt"] == (None if options == {"quality": "lossless"} else decoded[0].format.name)
    ours = open_dataset(path)[0].frames("top", range(len(frames)))
    np.testing.assert_array_equal(ours, [frame.to_ndarray(format="rgb24") for frame in decoded])
    return ours.astype(int), info["video.pix_fmt"]


@pytest.mark.parametrize("side", [64, 96, 128])
def test_small_pictures_keep_their_colours(tmp_path, side):
    frames = markers(side)
    fine, compact = (stored(tmp_path / each, frames, quality=each)[0] for each in ("auto", "compact"))
    assert (
        np.abs(fine - frames)[frames != 40].mean() < 6 and np.abs(compact - frames)[frames != 40].mean() > 30
    )
    assert 10 * np.log10(255**2 / np.square(fine - frames).mean()) > 45


def test_large_pictures_stay_in_the_format_that_every_player_opens(tmp_path):
    assert stored(tmp_path / "out", markers(224))[1] == "yuv420p"


@pytest.mark.parametrize("size", [(64, 64), (33, 47), (240, 320)])
def test_lossless_pictures_keep_every_byte(tmp_path, size):
    frames = np.random.default_rng(0).integers(256, size=(5, *size, 3), dtype=np.uint8)
    np.testing.assert_array_equal(stored(tmp_path / "out", frames, quality="lossless")[0], frames)
    with pytest.raises(DatasetError, match="use one of: auto, compact, lossless"):
        LeRobotWriter(tmp_path / "other", 10, quality="best")
