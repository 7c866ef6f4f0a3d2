"""Writes small RLDS datasets, with the cameras and columns of the catalogue's entries."""

import io
import json
import struct

import google_crc32c
import numpy as np
from PIL import Image

from kinoloom.data_io import catalogue

ORANGE, SWAPPED = [210, 90, 20], [20, 90, 210]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(tag, *parts):
    return bytes([tag << 3 | 2]) + varint(sum(map(len, parts))) + b"".join(parts)


def with_checksum(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)


def stored(values):
    """The `tf.train.Feature` of an array, or of pictures or texts, and its entry in features.json."""
    if isinstance(values, np.ndarray):
        spec = {"tensor": {"dtype": str(values.dtype), "shape": {"dimensions": list(values.shape[1:])}}}
        if values.dtype.kind == "f":
            return message(2, message(1, values.astype("<f4").tobytes())), spec
        return message(3, message(1, *map(varint, values.astype(int).ravel().tolist()))), spec
    if isinstance(values[0], str):
        return message(1, *(message(1, text.encode()) for text in values)), {"text": {}}
    shape = [*Image.open(io.BytesIO(values[0])).size[::-1], 3]
    spec = {"image": {"dtype": "uint8", "shape": {"dimensions": shape}}}
    return message(1, *(message(1, file) for file in values)), spec


def write_rlds(folder, name, episodes):
    """Each episode maps the keys of its record, such as "steps/action", to their values."""
    folder = folder / name / "1.0.0"
    folder.mkdir(parents=True)
    records, top = [], {}
    for episode in episodes:
        entries = (message(1, message(1, k.encode()), message(2, stored(v)[0])) for k, v in episode.items())
        payload = message(1, *entries)
        records.append(with_checksum(struct.pack("<Q", len(payload))) + with_checksum(payload))
    for key, values in episodes[0].items():
        *groups, leaf = key.split("/")
        node = top
        for group in groups:
            node = node.setdefault(group, {"featuresDict": {"features": {}}})["featuresDict"]["features"]
        node[leaf] = stored(values)[1]
    top["steps"] = {"sequence": {"feature": top["steps"]}}
    info = {"name": name, "splits": [{"name": "train", "shardLengths": [len(episodes)]}]}
    (folder / f"{name}-train.tfrecord-00000-of-00001").write_bytes(b"".join(records))
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": top}}))
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def picture(colour, kind="PNG", side=16):
    Image.new("RGB", (side, side), tuple(colour)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def take(name, number=0, shown=None, length=5, **more):
    """An episode with the entry's cameras and columns. Each number of step t is 10 `number` + t + 1."""
    entry, rows = catalogue.lookup(name), np.arange(1, length + 1, dtype=np.float32)[:, None] + 10 * number
    episode = {f"steps/{column}": rows for column in (*entry.action, *entry.state) or ["action"]}
    episode |= {f"steps/observation/{it}": [shown or picture(SWAPPED)] * length for it in entry.cameras}
    return episode | {"steps/is_last": np.arange(length) == length - 1} | more


def write_entry(folder, name, *episodes):
    return write_rlds(folder, catalogue.lookup(name).tfds[0], episodes or [take(name)])
