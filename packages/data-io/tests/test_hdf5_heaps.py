"""Zeros among rows of variable length, at which the HDF5 library would never return."""

import io
import subprocess
import sys

import h5py
import numpy as np
from PIL import Image

READ = """
import sys
from kinoloom.data_io import DatasetError, open_dataset
for path in sys.argv[1:]:
    for episode in open_dataset(path):
        try:
            print(len(episode.frames(episode.cameras[0], range(6))))
        except DatasetError as error:
            print("zeros" if "overwritten with zeros" in str(error) else error)
"""


def test_zeros_in_a_heap_spoil_one_episode(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).save(picture := io.BytesIO(), "PNG")
    layouts = {"whole": {}, "chunks": {"chunks": (4,)}, "gzip": {"compression": "gzip"}}
    for name, options in layouts.items():
        (tmp_path / name).mkdir()
        for number in range(3):
            with h5py.File(path := tmp_path / name / f"episode_{number}.hdf5", "w") as file:
                file["action"] = np.full((6, 2), number)
                rows = file.create_dataset("observations/images/top", 6, h5py.vlen_dtype("u1"), **options)
                for row in range(6):
                    rows[row] = np.frombuffer(picture.getvalue(), np.uint8)
        data = (path := path.with_stem("episode_1")).read_bytes()
        start = data.index(b"GCOL") + 200
        path.write_bytes(data[:start] + bytes(500) + data[start + 500 :])
    words = [sys.executable, "-c", READ, *(tmp_path / name for name in layouts)]
    said = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout
    assert said.splitlines() == ["6", "zeros", "6"] * 3
