"""Bags that `rosbags` serializes, and that it or `mcap` writes. Importing this skips a test without them."""

import io

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("rosbags", reason="the extra `ros` is not installed")

from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START_NS = 1_750_000_000 * 10**9
JOINTS = ["shoulder", "elbow", "grip"]
CAMERA = "/top/image_raw"
VIDEO, GRIP = "foxglove_msgs/msg/CompressedVideo", "lab/msg/Grip"
GRIP_TEXT = "bool closed\nstring[] notes\nfloat32[2] fingers\ngeometry_msgs/Vector3 push"

STORE = get_typestore(Stores.ROS2_JAZZY)
STORE.register(
    get_types_from_msg(
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format", VIDEO
    )
    | get_types_from_msg(GRIP_TEXT, GRIP)
)


def new(kind, *values):
    return STORE.types[kind.replace("/", "/msg/") if kind.count("/") == 1 else kind](*values)


def header():
    """Its stamp is never the time of arrival."""
    return new("std_msgs/Header", new("builtin_interfaces/Time", 7, 0), "base")


def joints(positions, effort=()):
    """From {name: position}."""
    values = (np.array(each, float) for each in (list(positions.values()), (), effort))
    return new("sensor_msgs/JointState", header(), list(positions), *values)


def trajectory(*points):
    none, soon = np.empty(0), new("builtin_interfaces/Duration", 0, 1)
    kind = "trajectory_msgs/JointTrajectoryPoint"
    rows = [new(kind, np.array(list(each.values()), float), none, none, none, soon) for each in points]
    return new("trajectory_msgs/JointTrajectory", header(), list(points[0]), rows)


def array(*values):
    return new("std_msgs/Float64MultiArray", new("std_msgs/MultiArrayLayout", [], 0), np.array(values, float))


def raw(pixels, encoding="rgb8", padding=0, height=None):
    rows = np.pad(
        np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, padding))
    )
    size, is_big = (height or len(pixels), pixels.shape[1]), pixels.dtype.byteorder == ">"
    return new("sensor_msgs/Image", header(), *size, encoding, is_big, rows.shape[1], rows.ravel())


def compressed(pixels, text="png", head=b""):
    Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg" if "jpeg" in text else "png")
    return new("sensor_msgs/CompressedImage", header(), text, np.frombuffer(head + file.getvalue(), np.uint8))


def video(packet, codec="h264"):
    return new(VIDEO, header().stamp, "", np.frombuffer(packet, np.uint8), codec)


def picture(number):
    return np.full((32, 48, 3), (number % 256, 90, 200), np.uint8)


def pose_of(number):
    return {name: number + 0.25 * place + 1 for place, name in enumerate(JOINTS)}


def take(length, first=0, state="/joint_states", command="/arm/command"):
    """(seconds, topic, message) of a tidy take at 10 Hz, in which step t holds the number `first + t`."""
    messages = []
    for step in range(length):
        messages.append((step / 10, state, joints(pose_of(first + step))))
        messages.append((step / 10 + 0.01, command, joints(pose_of(first + step + 1))))
        messages.append((step / 10 + 0.02, CAMERA, raw(picture(first + step))))
    return messages


def write_demonstrations(root):
    """A leader moves a follower, which waits for a while in the first take."""
    for number in range(5):
        messages = take(30, 10 * number, "/follower/joint_states", "/leader/joint_states")
        if not number:
            idle = [(step / 10 + time, *rest) for step in range(15) for time, *rest in messages[:3]]
            messages = idle + [(time + 1.5, *rest) for time, *rest in messages]
        write(root / f"take{number}", messages, "sqlite3" if number % 2 else "mcap")


def write(path, messages, storage="mcap", *, custom=(), big_endian=False, **options):
    """`storage` is "mcap" or "sqlite3" for a folder by `rosbags`, or else how `mcap` compresses a file."""
    kinds = {topic: message.__msgtype__ for _, topic, message in messages}
    rows = [
        (
            topic,
            START_NS + round(time * 1e9),
            bytes(STORE.serialize_cdr(it, kinds[topic], little_endian=not big_endian)),
        )
        for time, topic, it in sorted(messages, key=lambda each: each[0])
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    if storage in ("mcap", "sqlite3"):
        writer = Writer(path, version=8, storage_plugin=StoragePlugin[storage.upper()])
        writer.set_compression(CompressionMode[options.get("mode", "NONE")], CompressionFormat.ZSTD)
        for key, value in dict(custom).items():
            writer.set_custom_data(key, value)
        with writer:
            channels = {
                topic: writer.add_connection(topic, kind, typestore=STORE) for topic, kind in kinds.items()
            }
            for topic, time_ns, data in rows:
                writer.write(channels[topic], time_ns, data)
        return path
    definitions = options.pop("definitions", {})
    with path.open("wb") as file:
        writer, channels = McapWriter(file, compression=CompressionType[storage.upper()], **options), {}
        writer.start(profile="")
        for topic, kind in kinds.items():
            text = definitions.get(kind) or STORE.generate_msgdef(kind, ros_version=2)[0]
            schema = writer.register_schema(kind, "ros2idl" if "IDL: " in text else "ros2msg", text.encode())
            channels[topic] = writer.register_channel(topic, "cdr", schema)
        for topic, time_ns, data in rows:
            writer.add_message(channels[topic], time_ns, data, publish_time=7)
        writer.finish()
    return path
