"""Every command on every real sample, and the converted results as the `lerobot` package sees them.

The latter run only where LEROBOT_PYTHON names an interpreter that has `lerobot`, and FFmpeg for torchcodec.
"""

import io
import json
import os
import shutil
import subprocess
import threading
from fractions import Fraction
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import av
import numpy as np
import pytest
from embedded import write_embedded
from PIL import Image

from kinoloom.data_io import LeRobotWriter, check_dataset, convert_to_lerobot, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.viewing.server import Server

SAMPLES = {
    "lerobot-v20-gr1-sim": (5, 2096),
    "lerobot-v21-g1-real": (4, 1045),
    "lerobot-v30-so101-sim": (6, 1782),
    "rlds-bridge": (50, 500),
    "robomimic-franka-reach": (11, 1320),
    "zarr2-pusht": (12, 1684),
    "rlbench": (1, 3),
}

LEROBOT_READS = """
import sys
import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

for root in sys.argv[1:]:
    found = {}
    for backend in ("torchcodec", "pyav"):
        dataset = LeRobotDataset("local/converted", root=root, video_backend=backend, return_uint8=True)
        ends = [(row["dataset_from_index"], row["dataset_to_index"]) for row in dataset.meta.episodes]
        items = [dataset[i] for start, stop in ends for i in (start, (start + stop) // 2, stop - 1)]
        for key in items[0]:
            found[f"{backend}/{key}"] = np.stack([np.asarray(item[key]) for item in items])
    table = dataset.hf_dataset.data.table
    for key in table.column_names:
        found[f"all/{key}"] = np.array(table[key].to_pylist(), dataset.features[key]["dtype"])
    if "action" in dataset.features:
        found["mean"] = dataset.meta.stats["action"]["mean"]
    np.savez(root + ".npz", **found)
"""


def difference(first, second):
    return np.abs(np.subtract(first, second, dtype=float)).mean()


def new_name(name, columns):
    """A column keeps its name, with dots for slashes, unless LeRobot needs that name."""
    name = name.replace("/", ".")
    return f"source.{name}" if f"source.{name}" in columns else name


def probed(episode):
    return [0, len(episode) // 2, len(episode) - 1]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_command_works(samples, tmp_path, capsys, name):
    path, source = str(samples / name), open_dataset(samples / name)
    assert main(["inspect", path, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["episodes"], summary["frames"]) == SAMPLES[name]
    assert main(["check", path, "--workers=1"]) == 0
    assert main(["stats", path, "--out", str(tmp_path / "stats.json")]) == 0

    with Server(source) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        get = lambda path: build_opener(ProxyHandler({})).open(server.url + path).read()  # noqa: E731
        shown = json.loads(get("episodes/0"))
        assert shown["errors"] == [] and shown["instructions"][0] == [0, source[0].task]
        for number in shown["opened"]:
            values = source[0].column(source.columns[number])
            plotted = np.frombuffer(get(f"episodes/0/columns/{number}"))[2:]
            np.testing.assert_array_equal(plotted, values.reshape(len(values), -1).T.ravel())
        for number, camera in enumerate(source.cameras):
            picture = Image.open(io.BytesIO(get(f"episodes/0/streams/{number}/0")[4:]))
            assert difference(picture, source[0].frames(camera, [0])[0]) < 4
        server.shutdown()

    rate = [] if source.fps else ["--fps=10"]
    assert main(["convert", path, str(tmp_path / "out"), "--to", "lerobot", "--workers=1", *rate]) == 0
    result = open_dataset(tmp_path / "out")
    assert check_dataset(result, quick=True).faults == []
    for old, new in zip(source, result, strict=True):
        assert new.task == old.task
        np.testing.assert_array_equal(new.actions, old.actions, strict=True)
        np.testing.assert_array_equal(new.state, old.state, strict=True)
        for column in old.columns:
            values, kept = old.column(column), new.column(new_name(column, new.columns))
            assert (kept.dtype, kept.tobytes()) == (values.dtype, values.tobytes())
        for before, after in zip(old.cameras, new.cameras, strict=True):
            error = difference(old.frames(before, [-1]), new.frames(after, [-1]))
            assert error == 0 if source.format == "lerobot" else error < 8
    for column in source.action_columns if source.format == "lerobot" else ():
        assert result.labels[column] == source.labels[column] != []


def clips_of_videos(folder, numbered):
    """Clips that start between keyframes, in videos with reordered frames, at a rate that is no integer."""
    folder.mkdir()
    rows = ["video,caption,start,end"]
    for name, codec in (("a.mp4", "libx264"), ("b.mkv", "libx264"), ("c.webm", "libvpx-vp9")):
        with av.open(str(folder / name), "w") as container:
            stream = container.add_stream(codec, rate=Fraction(30000, 1001), options={"g": "25"})
            stream.height = stream.width = 64
            for pixels in numbered.draw(range(200), 64):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode(None))
        rows += [f"{name},{name} from {start},{start},{start + 1.3}" for start in (0.4, 1.1, 4.7)]
    (folder / "metadata.csv").write_text("\n".join(rows))
    return folder


needs_lerobot = pytest.mark.skipif(
    "LEROBOT_PYTHON" not in os.environ, reason="set LEROBOT_PYTHON to an interpreter with it"
)


def run_lerobot(folder, *words):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "PYTHONPATH": ""}
    subprocess.run([os.environ["LEROBOT_PYTHON"], *words], env=environment, check=True)


@needs_lerobot
def test_lerobot_returns_the_values_of_the_source(samples, tmp_path, numbered):
    sources = {name: open_dataset(samples / name) for name in SAMPLES}
    sources["clips"] = open_dataset(clips_of_videos(tmp_path / "videos", numbered))
    for name, source in sources.items():
        convert_to_lerobot(source, tmp_path / name, depth=True, fps=None if source.fps else 10)
    run_lerobot(tmp_path, "-c", LEROBOT_READS, *(tmp_path / name for name in sources))

    for name, source in sources.items():
        found, result = np.load(tmp_path / f"{name}.npz"), open_dataset(tmp_path / name)
        for column in source.columns:
            values = np.concatenate([episode.column(column) for episode in source])
            kept = found[f"all/{new_name(column, result.columns)}"]
            assert (kept.dtype, kept.tobytes()) == (values.dtype, values.tobytes()), (name, column)
        for camera in source[0].depth_cameras:
            np.testing.assert_array_equal(found[f"all/depth.{camera}"][0], source[0].depth(camera, [0])[0])
        if source.action_columns:
            actions = np.concatenate([episode.actions for episode in source])
            np.testing.assert_allclose(found["mean"], actions.mean(0, dtype=float), atol=1e-9)
            sampled = np.concatenate([episode.actions[probed(episode)] for episode in source])
            np.testing.assert_array_equal(found["pyav/action"], sampled.astype(np.float32))
        assert found["pyav/task"].tolist() == [each.task_at(t) for each in source for t in probed(each)]
        for before, after in zip(source.cameras, result.cameras, strict=True):
            is_copy = source.format == "lerobot"
            dataset, camera = (source, before) if is_copy else (result, after)
            wanted = np.concatenate([episode.frames(camera, probed(episode)) for episode in dataset])
            for backend in ("torchcodec", "pyav"):
                np.testing.assert_array_equal(found[f"{backend}/{after}"].transpose(0, 2, 3, 1), wanted, name)


def videos_in(folder, numbered, kinds):
    """Whole videos of 20 frames, each given as (file name, encoder, its options)."""
    folder.mkdir()
    for number, (name, codec, options) in enumerate(kinds):
        with av.open(str(folder / name), "w") as container:
            stream = container.add_stream(codec, rate=10, options=options)
            stream.height = stream.width = 64
            for pixels in numbered.draw(20 * number + np.arange(20), 64):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode(None))
    return folder


def lerobot_in(root, numbered, codec):
    """A LeRobot dataset whose video has any codec, which its metadata does not name."""
    with LeRobotWriter(root, 10) as writer:
        for episode in range(3):
            frames = numbered.draw(20 * episode + np.arange(20), 64)
            writer.add_episode(
                "count", {"action": np.eye(20, 2, episode)}, {"observation.images.top": frames}
            )
    with av.open(str(next(root.rglob("*.mp4"))), "w") as container:
        stream = container.add_stream(codec, rate=10, options={"g": "10", "sc_threshold": "1000000000"})
        stream.height = stream.width = 64
        for pixels in numbered.draw(range(60), 64):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    info = json.loads((root / "meta/info.json").read_text())
    del info["features"]["observation.images.top"]["info"]
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


@needs_lerobot
def test_lerobot_edits_every_conversion(samples, tmp_path, numbered):
    paths = {name: samples / name for name in (*SAMPLES, "robomimic-irregular", "pusht-full")}
    paths["clips"] = clips_of_videos(tmp_path / "clips.source", numbered)
    quiet = {"x265-params": "log-level=none:pools=none"}
    for name, kinds in {
        "mpeg4": [(f"{n}.mp4", "mpeg4", {}) for n in range(2)],
        "vp9": [(f"{n}.webm", "libvpx-vp9", {}) for n in range(2)],
        "hevc": [(f"{n}.mp4", "libx265", quiet) for n in range(2)],
        "mostly-h264": [("0.mp4", "libx264", {"bf": "0"}), ("1.mp4", "mpeg4", {}), ("2.mp4", "libx264", {})],
        "mostly-av1": [("0.mp4", "libsvtav1", {}), ("1.mp4", "mpeg4", {}), ("2.mp4", "libsvtav1", {})],
    }.items():
        paths[name] = videos_in(tmp_path / f"{name}.source", numbered, kinds)
    for codec in ("mpeg4", "libvpx-vp9", "libx264"):
        paths[f"lerobot-{codec}"] = lerobot_in(tmp_path / f"{codec}.lerobot", numbered, codec)
    paths["embedded"] = write_embedded(tmp_path / "embedded.lerobot", numbered)
    for name, path in paths.items():
        source, depth = open_dataset(path), name != "embedded"
        convert_to_lerobot(source, tmp_path / name / "ours", depth=depth, fps=None if source.fps else 10)
        if (
            source.format == "lerobot" and source.version != "v2.0"
        ):  # LeRobot no longer reads or upgrades that.
            shutil.copytree(path, tmp_path / name / "source", copy_function=shutil.copyfile)
    with LeRobotWriter(tmp_path / "lossless/ours", 10, quality="lossless") as writer:
        for episode in range(2):
            columns = {"pose": np.arange(72.0).reshape(6, 12), "wide": np.eye(6, 5000, dtype=np.float32)}
            writer.add_episode("count", columns, {"top": numbered.draw(6 * episode + np.arange(6), 64)})

    names = [*paths, "lossless"]
    run_lerobot(tmp_path, Path(__file__).parent / "helpers/lerobot_edits.py", *(tmp_path / n for n in names))
    for name in names:
        root = tmp_path / name
        ours = list(open_dataset(root / "ours"))
        assert len(open_dataset(root / "resumed")) == len(ours) + 1
        theirs = list(open_dataset(root / "source")) if (root / "source").exists() else ours
        for edit, wanted in {
            "deleted": [*ours[1:], None],
            "merged": theirs + ours,
            "reversed": ours + theirs,
        }.items():
            found = open_dataset(root / edit)
            assert len(found) == len(wanted), (name, edit)
            for old, new in ((old, new) for old, new in zip(wanted, found, strict=True) if old):
                assert (new.task, len(new)) == (old.task, len(old)), (name, edit)
                np.testing.assert_array_equal(new.actions, old.actions, name)
                for camera in new.cameras:
                    np.testing.assert_array_equal(new.frames(camera, [-1]), old.frames(camera, [-1]), name)
