"""Every format reads from a bucket as it does from disk, by range, while connections drop."""

import json
import pickle
import shutil
import struct
from pathlib import Path

import av
import google_crc32c
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from simulators import Simulator, write_libero

from kinoloom.data_io import open_dataset
from kinoloom.data_io.cli import main

TESTS = Path(__file__).parents[1]


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def write_hdf5(path, side=8, **storage):
    with h5py.File(path, "w") as file:
        for demo in range(4):
            file[f"data/demo_{demo}/actions"] = np.arange(20.0).reshape(10, 2) + demo
            file.create_dataset(f"data/demo_{demo}/obs/top_image", data=noise(10, side, side, 3), **storage)
    return path


def write_zarr(path, side=8, zarr_format=2):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    root.create_array("data/img", data=noise(40, side, side, 3), chunks=(2, side, side, 3))
    root.create_array("data/action", data=np.arange(80.0).reshape(40, 2))
    root.create_array("meta/episode_ends", data=np.array([10, 25, 40]))
    return path


def zipped(folder):
    return Path(shutil.make_archive(folder, "zip", folder))


def write_rlbench(root):
    for number in (0, 2):
        folder = root / f"open_jar/variation1/episodes/episode{number}"
        Simulator.write(folder, 6, cameras=("front",))
    (folder.parents[1] / "variation_descriptions.pkl").write_bytes(pickle.dumps(["open the jar"]))
    return root


def pack(source, out):
    assert main(["pack", str(source), str(out), "--cameras=front", "--image_size=stored", "--workers=1"]) == 0
    return out


@pytest.fixture
def made(tmp_path, request, numbered):
    def videos(manifest=None):
        for number, name in enumerate(("a b+c.mp4", "deeper/é#1.mkv")):
            numbered.encode(tmp_path / "clips" / name, range(number, 12), 10)
        (tmp_path / "clips/a b+c.txt").write_text("a caption")
        if manifest:
            (tmp_path / "clips" / manifest).write_text("video,caption,start\na b+c.mp4,one,0.2\né#1,two,0\n")
        return tmp_path / "clips" / (manifest or "")

    def aloha():
        (folder := tmp_path / "алоха [1]?").mkdir()
        with h5py.File(folder / "episode_0.hdf5", "w") as file, h5py.File(folder / "more.bin", "w") as more:
            file["observations/qpos"] = more["action"] = np.arange(20.0).reshape(10, 2)
            file["action"] = h5py.ExternalLink("more.bin", "action")
        return folder

    return {
        "lerobot-v2": lambda: request.getfixturevalue("v2"),
        "lerobot-v3": lambda: request.getfixturevalue("v3"),
        "rlds": lambda: TESTS / "tfds/zoo",
        "hdf5": lambda: write_hdf5(tmp_path / "demos.hdf5", compression="gzip"),
        "aloha": aloha,
        "zarr": lambda: write_zarr(tmp_path / "a.zarr", zarr_format=3),
        "zip": lambda: zipped(write_zarr(tmp_path / "a.zarr")),
        "rlbench": lambda: write_rlbench(tmp_path / "raw"),
        "packages": lambda: pack(write_rlbench(tmp_path / "raw"), tmp_path / "packed"),
        "libero": lambda: write_libero(tmp_path / "libero") / "libero_goal/turn_on_the_stove",
        "videos": videos,
        "manifest": lambda: videos("list.csv"),
    }[request.param]()


@pytest.mark.parametrize(
    "made",
    "lerobot-v2 lerobot-v3 rlds hdf5 aloha zarr zip rlbench packages libero videos manifest".split(),  # noqa: SIM905
    indirect=True,
)
def test_a_format_equals_its_local_copy_through_a_bad_network(made, upload, proxy, assert_same):
    url = f"{upload(made.parent)}/{made.name}" if made.suffix == ".csv" else upload(made)
    proxy.spoil_now_and_then()
    assert_same(pickle.loads(pickle.dumps(open_dataset(url))), open_dataset(made))
    assert proxy.spoilt or len(proxy.requests) < 3


@pytest.mark.parametrize(
    "name",
    [
        "lerobot-v20-gr1-sim",
        "lerobot-v21-g1-real",
        "lerobot-v30-so101-sim",
        "rlds-bridge",
        "robomimic-franka-reach",
        "zarr2-pusht",
        "rlbench",
    ],
)
def test_a_real_sample_equals_its_local_copy(name, samples, upload, proxy, assert_same):
    url = upload(samples / name)
    proxy.spoil_now_and_then()
    assert_same(open_dataset(url), open_dataset(samples / name))


def large_video(folder):
    with av.open(str(folder / "long.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0", "g": "2", "preset": "ultrafast"})
        stream.height, stream.width = 192, 192
        for pixels in noise(100, 192, 192, 3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    return folder / "long.mp4"


def large_parquet(folder):
    """Wide rows, and a row group for each episode as LeRobot writes them."""
    (folder / "set/meta/episodes").mkdir(parents=True)
    features = {"action": {"dtype": "uint8"}}
    info = {"codebase_version": "v3.0", "fps": 10, "data_path": "rows.parquet", "features": features}
    (folder / "set/meta/info.json").write_text(json.dumps(info))
    listing = pa.table({"episode_index": range(16), "length": [500] * 16})
    pq.write_table(listing, folder / "set/meta/episodes/all.parquet")
    actions = pa.FixedSizeListArray.from_arrays(noise(8000 * 1200), 1200)
    rows = pa.table({"action": actions, "episode_index": np.arange(8000) // 500})
    pq.write_table(rows, folder / "set/rows.parquet", row_group_size=500)
    return folder / "set"


def large_tfrecord(folder):
    """Each record gains a large list that the features do not name."""

    def field(number, body):
        size, digits = len(body), []
        while size >= 0x80:
            digits.append(size & 0x7F | 0x80)
            size >>= 7
        return bytes([number << 3 | 2, *digits, size]) + body

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    ballast = field(1, field(1, b"ballast") + field(2, field(1, field(1, noise(2 << 20).tobytes()))))
    for shard in shutil.copytree(TESTS / "tfds/zoo", folder / "zoo").rglob("*.tfrecord*"):
        data, records = shard.read_bytes(), b""
        while data:
            payload = data[12 : 12 + struct.unpack_from("<Q", data)[0]]
            features = payload[next(at for at in range(1, 6) if payload[at] < 0x80) + 1 :]
            example, data = field(1, features + ballast), data[16 + len(payload) :]
            records += checked(struct.pack("<Q", len(example))) + checked(example)
        shard.write_bytes(records)
    return folder / "zoo"


@pytest.mark.parametrize(
    "write",
    [
        large_video,
        large_parquet,
        large_tfrecord,
        lambda folder: write_hdf5(folder / "plain.hdf5", 256),
        lambda folder: write_hdf5(folder / "chunked.hdf5", 256, chunks=(1, 256, 256, 3)),
        lambda folder: zipped(write_zarr(folder / "a.zarr", 256)),
    ],
    ids=["video", "parquet", "tfrecord", "hdf5", "chunked-hdf5", "zip"],
)
def test_opening_and_one_read_fetch_a_small_part(write, tmp_path, upload, proxy):
    def read(dataset):
        episode = dataset[len(dataset) // 2]
        return episode.frames(dataset.cameras[0], [len(episode) // 2]) if dataset.cameras else episode.actions

    path = write(tmp_path)
    stored = sum(each.stat().st_size for each in [path, *path.rglob("*")])
    np.testing.assert_array_equal(read(open_dataset(upload(path))), read(open_dataset(path)))
    assert stored > 6e6 and sum(proxy.sizes) < stored / 4


def test_commands_give_what_they_give_for_the_local_copy(v3, upload, proxy, tmp_path, capsys, assert_same):
    url, printed = upload(v3), []
    proxy.spoil_now_and_then()
    for number, source in enumerate((url, str(v3))):
        assert main(["inspect", source, "--json"]) == main(["check", source, "--workers=1"]) == 0
        assert main(["stats", source, "--workers=1", "--images"]) == 0
        assert main(["convert", source, str(tmp_path / f"out{number}"), "--workers=1"]) == 0
        printed.append(capsys.readouterr().out.replace(source, "SOURCE").replace(f"out{number}", "OUT"))
    assert printed[0].split() == printed[1].split()
    assert_same(open_dataset(tmp_path / "out0"), open_dataset(tmp_path / "out1"))


def test_pack_reads_a_bucket(tmp_path, upload):
    raw = write_rlbench(tmp_path / "raw")
    outs = pack(upload(raw), tmp_path / "there"), pack(raw, tmp_path / "here")
    there, here = ({file.relative_to(out): file.read_bytes() for file in out.rglob("*.dat")} for out in outs)
    assert there == here and len(here) == 2
