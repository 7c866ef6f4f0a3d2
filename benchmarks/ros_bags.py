"""What a random frame of a ROS 2 bag costs, in processor time, in a bag and in one ten times as long.

    uv run --extra ros python benchmarks/ros_bags.py FOLDER

The bags are written by `rosbags` into FOLDER unless they are there: a camera of 320x240 at 30 Hz, and seven
joints at 250 Hz. "index" is the first opening, which reads the whole bag. "open and read" is a later opening
and its first frame, and "a frame" each further one. Every frame is read with the process's own caches of
chunks empty, since a short bag would fit into them whole. The peer is `rosbags`' reader, which is open
already, and is asked for the one message by its time. Only pictures that stand alone allow that.
"""

import argparse
import io
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image
from rosbags.rosbag2 import CompressionFormat, CompressionMode, Reader, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore
from turns import median_seconds

import fastdecode
from kinoloom.data_io import open_dataset
from kinoloom.data_io.formats.ros import mcap_files
from kinoloom.data_io.storage.lru import sweep_caches

FPS, JOINT_RATE, SECOND, CAMERA = 30, 250, 10**9, "/top/image"
KINDS = {
    "MCAP, JPEG": ("MCAP", "NONE", "jpeg"),
    "MCAP with zstd, JPEG": ("MCAP", "STORAGE", "jpeg"),
    "MCAP, H.264": ("MCAP", "NONE", "h264"),
    "sqlite3, JPEG": ("SQLITE3", "NONE", "jpeg"),
}
STORE = get_typestore(Stores.ROS2_JAZZY)
IMAGE, JOINTS = "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/JointState"


def one_second(codec: str) -> Iterator[bytes]:
    """Drifting noise, which as H.264 begins with its only keyframe."""
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8))
    scene = noise.resize((400, 240), Image.Resampling.BICUBIC)
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.options = (
        320,
        240,
        "yuv420p",
        {"tune": "zerolatency"},
    )
    for number in range(FPS):
        picture = scene.crop((number, 0, number + 320, 240))
        if codec == "h264":
            yield from map(bytes, encoder.encode(av.VideoFrame.from_image(picture)))
        else:
            picture.save(file := io.BytesIO(), "jpeg", quality=90)
            yield file.getvalue()


def make(path: Path, seconds: int, storage: str, mode: str, codec: str) -> None:
    header = STORE.types["std_msgs/msg/Header"](STORE.types["builtin_interfaces/msg/Time"](0, 0), "base")
    pictures = [
        STORE.types[IMAGE](header, codec, np.frombuffer(each, np.uint8)) for each in one_second(codec)
    ]
    names, values = [f"joint{n}" for n in range(7)], np.random.default_rng(0).random((JOINT_RATE, 3, 7))
    states = [STORE.types[JOINTS](header, names, *each) for each in values]
    writer = Writer(path, version=8, storage_plugin=StoragePlugin[storage])
    writer.set_compression(CompressionMode[mode], CompressionFormat.ZSTD)
    with writer:
        messages = []
        for topic, kind, own in (("/joint_states", JOINTS, states), (CAMERA, IMAGE, pictures)):
            channel = writer.add_connection(topic, kind, typestore=STORE)
            messages += [
                (n * SECOND // len(own), channel, STORE.serialize_cdr(it, kind)) for n, it in enumerate(own)
            ]
        messages.sort(key=lambda each: each[0])
        for second in range(seconds):
            for time_ns, channel, data in messages:
                writer.write(channel, second * SECOND + time_ns, data)


def forget_chunks() -> None:
    for _ in range(2):
        mcap_files._CHUNKS.sweep()


def open_and_read(path: Path) -> None:
    for _ in range(2):
        sweep_caches()
    [episode] = open_dataset(path)
    episode.frames(CAMERA, [len(episode) // 2 // FPS * FPS + FPS // 2])


def read(dataset, steps: list[int]) -> np.ndarray:
    for step in steps:
        forget_chunks()
        frame = dataset[0].frames(CAMERA, [step])
    return frame


def read_by_peer(reader: Reader, steps: list[int]) -> np.ndarray:
    channels = [each for each in reader.connections if each.topic == CAMERA]
    for step in steps:
        [(_, _, data)] = reader.messages(channels, (at := step * SECOND // FPS), at + 1)
        frame = fastdecode.decode_images([STORE.deserialize_cdr(data, IMAGE).data], rgb=True, threads=1)
    return frame


def main(folder: Path, seconds: int, rounds: int) -> None:
    os.environ["XDG_CACHE_HOME"] = str(cache := folder / "cache")
    timed, random = partial(median_seconds, rounds=rounds, clock=time.process_time), np.random.default_rng(0)
    print(f"{'ms':<36}{f'{seconds} s':>9}{f'{10 * seconds} s':>9}")
    for label, kind in KINDS.items():
        paths = [folder / "-".join([*kind, str(length)]) for length in (seconds, 10 * seconds)]
        for path, length in zip(paths, (seconds, 10 * seconds), strict=True):
            if not path.exists():
                make(path, length, *kind)
        open_and_read(paths[0])  # For the imports.
        shutil.rmtree(cache)
        rows = {"index": timed([partial(open_dataset, path) for path in paths], rounds=1)}
        rows["open and read"] = timed([partial(open_and_read, path) for path in paths])
        datasets, phases = list(map(open_dataset, paths)), random.permutation(FPS)
        steps = [
            (random.integers(len(each[0]) // FPS, size=FPS) * FPS + phases).tolist() for each in datasets
        ]
        rows["a frame"] = np.divide(
            timed([partial(read, *each) for each in zip(datasets, steps, strict=True)]), FPS
        )
        if kind[2] == "jpeg":
            with Reader(paths[0]) as short, Reader(paths[1]) as long:
                if not np.array_equal(read(datasets[1], steps[1]), read_by_peer(long, steps[1])):
                    raise SystemExit("the frames differ")
                turns = [partial(read_by_peer, *each) for each in zip((short, long), steps, strict=True)]
                rows["a frame by rosbags"] = np.divide(timed(turns), FPS)
        print(f"{label}, {sum(each.stat().st_size for each in paths[1].iterdir()) / 1e6:.0f} MB")
        for name, (short, long) in rows.items():
            print(f"  {name:<34}{1e3 * short:9.2f}{1e3 * long:9.2f}{long / short:7.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, default=30, help="the length of the short bag")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    main(arguments.folder.absolute(), arguments.seconds, arguments.rounds)
