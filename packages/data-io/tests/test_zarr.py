import json
import pickle
import shutil
import zipfile

import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs as v3

from kinoloom.data_io import DatasetError, open_dataset

RANDOM = np.random.default_rng(0)
PICTURES = RANDOM.integers(256, size=(9, 10, 14, 3), dtype=np.uint8)
ACTIONS = RANDOM.normal(size=(9, 2)).astype(np.float32)
SPANS = [slice(0, 4), slice(4, 4), slice(4, 9)]


def faults(dataset):
    return "\n".join([*dataset.problems(), *(text for episode in dataset for text in episode.problems())])


def write(path, pictures=PICTURES, zarr_format=2, chunks=(2, 8, 14, 3), **storage):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    root.create_array("meta/episode_ends", data=np.array([4, 4, 9]))
    root.create_array("data/action", data=ACTIONS, chunks=(3, 2))
    root.create_array("data/img", data=pictures, chunks=chunks, **storage)
    return path


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_reads(path, pictures=PICTURES):
    dataset = pickle.loads(pickle.dumps(open_dataset(path)))
    assert (dataset.format, dataset.cameras, faults(dataset)) == ("zarr", ("img",), "")
    for episode, span in zip(dataset, SPANS, strict=True):
        np.testing.assert_array_equal(episode.actions, ACTIONS[span], strict=True)
        steps = np.arange(len(episode))[::-1]
        np.testing.assert_array_equal(episode.frames("img", steps), pictures[span][::-1], strict=True)


@pytest.mark.parametrize(
    "storage",
    [
        {"compressors": numcodecs.Blosc("lz4")},
        {"compressors": None, "order": "F"},
        {"compressors": numcodecs.Zlib(), "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"compressors": numcodecs.LZ4(), "filters": [numcodecs.Delta("u1")]},
        {"zarr_format": 3},
        {
            "zarr_format": 3,
            "filters": [v3.TransposeCodec(order=(3, 0, 2, 1))],
            "compressors": v3.BloscCodec(),
        },
        {"zarr_format": 3, "shards": (4, 16, 14, 3), "compressors": [v3.GzipCodec(), v3.Crc32cCodec()]},
    ],
)
def test_what_the_zarr_library_writes(tmp_path, storage):
    path = write(tmp_path / "set/buffer.zarr", **storage)
    assert_reads(path)
    assert_reads(shutil.make_archive(tmp_path / "nested", "zip", path.parent))
    with zipfile.ZipFile(path.with_suffix(".zarr.zip"), "w") as archive:
        for file in path.rglob("*"):
            archive.write(file, file.relative_to(path))
    assert_reads(path.with_suffix(".zarr.zip"))
    assert open_dataset(path.parent).path == path


@pytest.mark.parametrize(
    "stored",
    [
        lambda p: p.astype(">f4"),
        lambda p: p / 255,
        lambda p: p / 127.5 - 1,
        lambda p: p.transpose(0, 3, 1, 2),
    ],
)
def test_pictures_in_other_ranges_and_axes(tmp_path, stored):
    pictures = PICTURES.copy()
    pictures[5] %= 2
    assert_reads(path := write(tmp_path / "set", stored(pictures), chunks="auto"), pictures)
    assert np.array_equal(open_dataset(path)[2].frames("img", [1]), pictures[5:6])


def test_grey_pictures(tmp_path):
    assert_reads(write(tmp_path, PICTURES[..., 0], chunks="auto"), PICTURES[..., :1].repeat(3, 3))


@pytest.mark.parametrize(
    "codec", [("zstd", 1, 2, 50_000), ("lz4", 5, 1, 0), ("blosclz", 5, 0, 0), ("lz4", 0)]
)
def test_large_chunks_are_decoded_in_part(tmp_path, codec):
    pictures = PICTURES.repeat(13, 1).repeat(11, 2)
    path = write(tmp_path, pictures.astype("f4"), chunks=pictures.shape, compressors=numcodecs.Blosc(*codec))
    assert_reads(path, pictures)
    frames = [
        episode.frames("img", [step])[0] for episode in open_dataset(path) for step in range(len(episode))
    ]
    assert np.array_equal(frames, pictures)


def test_jpeg_xl_as_umi_writes_it(tmp_path):
    path = write(tmp_path, chunks=(1, 10, 14, 3))
    edit(path / "data/img/.zarray", compressor={"id": "imagecodecs_jpegxl", "level": 99, "lossless": True})
    for number, pixels in enumerate(PICTURES):
        (path / f"data/img/{number}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(pixels, lossless=True))
    assert_reads(path)
    for name in ("robot0_eef_pos", "robot0_demo_start_pose", "robot0_gripper_width"):
        zarr.open_group(path).create_array(f"data/{name}", data=ACTIONS)
    assert open_dataset(path).state_columns == ("robot0_eef_pos", "robot0_gripper_width")


def test_absent_and_damaged_chunks(tmp_path):
    path = write(tmp_path, fill_value=7)
    before = [episode.fingerprint("img") for episode in open_dataset(path)]
    open_dataset(path)[0].column("action")
    (path / "data/img/3.1.0.0").unlink()
    (path / "data/action/0.0").write_bytes((path / "data/action/0.0").read_bytes()[:-3])
    dataset = open_dataset(path)
    assert np.array_equal(dataset[2].frames("img", [0, 1, 4]), PICTURES[[4, 5, 8]])
    with pytest.raises(DatasetError, match=r"img/3\.1\.0\.0 is missing"):
        dataset[2].frames("img", [2])
    assert "img/3.1.0.0 is missing" in faults(dataset)
    assert "img/3.1.0.0 are absent" in dataset.notes[0]
    assert dataset[0].fingerprint("img") == before[0] and dataset[2].fingerprint("img") != before[2]
    with pytest.raises(DatasetError, match=r"action/0\.0 is cut off"):
        dataset[0].column("action")


def test_a_pickle_is_never_loaded(tmp_path):
    path, marker = write(tmp_path / "set"), tmp_path / "marker"
    edit(path / "data/action/.zarray", compressor={"id": "pickle"})
    (path / "data/action/0.0").write_text(f"cos\nmkdir\n(V{marker}\ntR.")
    dataset = open_dataset(path)
    assert dataset[0].actions is None and "codec 'pickle'" in faults(dataset) and not marker.exists()


def test_arrays_that_disagree_with_the_episodes(tmp_path):
    edit(write(tmp_path) / "data/action/.zarray", shape=[8, 2])
    dataset = open_dataset(tmp_path)
    assert "action has 8 rows, but meta/episode_ends ends at 9" in faults(dataset)
    assert np.array_equal(dataset[0].actions, ACTIONS[:4])
    with pytest.raises(DatasetError, match="episode 2 ends at 9"):
        dataset[2].column("action")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: shutil.rmtree(path / "meta"), "no replay buffer"),
        (lambda path: shutil.rmtree(path / "data"), "no arrays"),
        (lambda path: (path / "meta/episode_ends/0").unlink(), "episode_ends/0 is missing"),
        (lambda path: (path / "meta/episode_ends/.zarray").unlink(), "hidden files"),
        (lambda path: edit(path / "meta/episode_ends/.zarray", chunks=[0]), r"\.zarray is damaged"),
        (lambda path: zarr.open_array(path / "meta/episode_ends").__setitem__(0, 5), "rising"),
    ],
)
def test_bad_metadata_is_named(tmp_path, damage, message):
    damage(write(tmp_path))
    with pytest.raises(DatasetError, match=message):
        open_dataset(tmp_path)


def test_a_cut_off_zip(tmp_path):
    (tmp_path / "set.zarr.zip").write_bytes(b"PK\3\4 and no more")
    with pytest.raises(DatasetError, match=r"set\.zarr\.zip is cut off"):
        open_dataset(tmp_path)


def test_the_real_sample(samples):
    dataset = open_dataset(samples / "zarr2-pusht")
    assert dataset.lengths.tolist() == [161, 118, 141, 159, 159, 157, 69, 169, 80, 134, 188, 149]
    assert (dataset.state_columns, len(dataset.columns), faults(dataset)) == (("state",), 4, "")
    data = zarr.open_group(dataset.path, mode="r")["data"]
    for name in dataset.columns:
        values = np.concatenate([episode.column(name) for episode in dataset])
        np.testing.assert_array_equal(values, data[name][:], strict=True)
    assert np.array_equal(dataset[2].frames("img", range(141)), data["img"][279:420])
    assert np.array_equal(dataset[-1].frames("img", [-1]), data["img"][-1:])
