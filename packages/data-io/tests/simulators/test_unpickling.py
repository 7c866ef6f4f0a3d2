import collections
import contextlib
import os
import pickle
import struct
import zipfile

import blosc
import numpy as np
import pytest
import torch

from kinoloom.data_io import DatasetError
from kinoloom.data_io.formats.common.unpickling import (
    StoredArray,
    as_numbers,
    load_pickle,
    load_pth,
    unpickler,
)
from kinoloom.data_io.formats.common.unpickling.sources import BloscFile


class Calls:
    """Pickles as a call, and then perhaps a state."""

    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.fixture
def load(tmp_path):
    def load(data, **options):
        (tmp_path / "file.pkl").write_bytes(data)
        return load_pickle(tmp_path / "file.pkl", **options)

    return load


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_come_back(load, protocol):
    numbers = [0, 255, 256, 65536, -1, 2**31, -(2**70), 1.5, True, False, None]
    texts = ["", "é" * 200, "x" * 70_000, b"", b"\xff" * 300]
    many = [str(number) for number in range(20_000)]
    value = {
        "a": numbers,
        3: texts,
        "t": [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)],
        "m": many + many,
        "o": {1: [2]},
    }
    assert load(pickle.dumps(value, protocol)) == value
    assert load(pickle.dumps(collections.OrderedDict(a=1), protocol)) == {"a": 1}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("side", [2, 12])
def test_arrays_come_back(load, protocol, side):
    cube = np.arange(side * 9 * 11, dtype=np.float32).reshape(side, 9, 11)
    arrays = [
        cube,
        cube.T,
        cube.transpose(1, 0, 2),
        cube[:, ::2],
        cube.astype(">i8"),
        cube > 5,
        cube[:0],
        cube,
    ]
    arrays += [np.array(2.5), np.float32(1.5), np.int64(-3), np.str_("text"), np.array(["a", "bc"])]
    for ours, theirs in zip(load(pickle.dumps(arrays, protocol)), arrays, strict=True):
        assert np.asarray(ours).dtype.kind == theirs.dtype.kind
        assert np.array_equal(ours, theirs)
        if theirs.ndim == 3 and len(theirs):
            assert np.array_equal(ours[-1][1], theirs[-1][1])


def tensors():
    base = torch.arange(4000).reshape(10, 20, 20)
    kinds = (
        torch.float32,
        torch.float64,
        torch.float16,
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
        torch.bool,
    )
    views = [base, base[3:, 1], base.permute(2, 0, 1), base[1, 2, 3], base[:0], base[0, 0].expand(5, 20)]
    return views + [base[0].to(kind) for kind in kinds]


@pytest.mark.parametrize("form", ["pickle", "zip", "stream"])
def test_tensors_come_back(tmp_path, load, form):
    if form == "pickle":
        loaded = load(pickle.dumps(tensors()))
    else:
        torch.save(tensors(), tmp_path / "file.pth", _use_new_zipfile_serialization=form == "zip")
        loaded = load_pth(tmp_path / "file.pth")
    for ours, theirs in zip(loaded, tensors(), strict=True):
        assert isinstance(ours, StoredArray)
        assert np.asarray(ours).dtype == theirs.numpy().dtype
        assert np.array_equal(ours, theirs.numpy())


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_a_function_is_refused_by_name_and_not_run(tmp_path, load, protocol):
    with pytest.raises(DatasetError, match=r"file\.pkl is refused.* names posix\.mkdir"):
        load(pickle.dumps(Calls(os.mkdir, (str(tmp_path / "ran"),)), protocol))
    assert not (tmp_path / "ran").exists()


def test_a_function_is_refused_wherever_it_hides(tmp_path, load):
    call = Calls(os.mkdir, (str(tmp_path / "ran"),))
    with pytest.raises(DatasetError, match=r"names posix\.mkdir"):
        load(pickle.dumps(Calls(torch.storage._load_from_bytes, (pickle.dumps(call),))))
    with pytest.raises(DatasetError, match="dtype object"):
        load(pickle.dumps(np.array([call], object)))
    for zipped in (True, False):
        torch.save({"frames": call}, tmp_path / "file.pth", _use_new_zipfile_serialization=zipped)
        with pytest.raises(DatasetError, match=r"names posix\.mkdir"):
            load_pth(tmp_path / "file.pth")
    assert not (tmp_path / "ran").exists()


def view(offset, shape, strides):
    function, (storage, *_) = torch.zeros(8).__reduce_ex__(4)
    return pickle.dumps(Calls(function, (storage, offset, shape, strides, False, {})))


REFUSED = {
    "past the end": (view(1, (8,), (1,)), "outside its storage"),
    "wide stride": (view(0, (2,), (8,)), "outside its storage"),
    "before the start": (view(-1, (2,), (1,)), "negative"),
    "backwards": (view(0, (2,), (-1,)), "negative"),
    "endless repeats": (view(0, (2**40,), (0,)), "over a storage of 8"),
    "fields": (pickle.dumps(np.zeros(2, [("a", "O")])), "dtype V8"),
    "array at an address": (pickle.dumps(Calls(np.ndarray, ((1,), "O", bytes(8)))), "no allowed class"),
    "state for a class": (b"\x80\x02cnumpy\ndtype\n}b.", "sets attributes"),
    "second state": (pickle.dumps(np.ones(2), 3)[:-1] + b"Nb.", "sets attributes"),
    "deep key": (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "key that is neither"),
    "huge length": (b"\x80\x04\x8e" + struct.pack("<Q", 2**60), "cut off"),
    "text": (b"hello", "damaged or of another format"),
    "nothing": (b"", "cut off"),
}


@pytest.mark.parametrize(("data", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_no_plain_data_is_refused(load, data, message):
    with pytest.raises(DatasetError, match=message):
        load(data)


def test_a_small_file_cannot_take_much(load, monkeypatch):
    assert (
        load(b"\x80\x02K\x07r\xff\xff\xff\x7f.") == 7
    )  # The standard unpickler makes room for 2^32 entries.
    doubled = [1]
    for _ in range(80):
        doubled = [doubled, doubled]
    assert as_numbers(load(pickle.dumps(doubled))) is None
    monkeypatch.setattr(unpickler, "MAX_INSTRUCTIONS", 200)
    load(pickle.dumps(torch.zeros(1)))
    with pytest.raises(DatasetError, match="more than 200 instructions"):
        load(pickle.dumps([torch.zeros(1) for _ in range(3)]))
    with pytest.raises(DatasetError, match="more text than"):  # Each scalar is a copy of its bytes.
        load(pickle.dumps([np.str_(letter * 1000) for letter in "ab"]))


def test_every_cut_is_noticed(load):
    data = pickle.dumps([np.ones(3), torch.ones(2), {"a": 1.5, "b": 70_000}], 3)
    for length in range(len(data)):
        with pytest.raises(DatasetError, match="cut off"):
            load(data[:length])


@pytest.mark.parametrize("name", ["file.pkl", "file.dat", "file.pth"])
def test_damage_gives_data_or_a_message(tmp_path, name):
    value, path = [np.ones((2, 2)), np.float32(1), torch.ones(2, 2), {"a": "b" * 999}], tmp_path / name
    torch.save(value, path)
    data = {"pkl": pickle.dumps(value), "dat": blosc.compress(pickle.dumps(value))}.get(
        name[-3:], path.read_bytes()
    )
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        path.write_bytes(damaged)
        refused += 1
        with contextlib.suppress(DatasetError):
            loaded = load_pth(path) if name == "file.pth" else load_pickle(path, blosc=name == "file.dat")
            list(map(as_numbers, loaded if isinstance(loaded, list) else ()))
            refused -= 1
    assert refused > 50


def test_a_storage_must_hold_what_it_claims(tmp_path):
    torch.save(torch.zeros(8), tmp_path / "whole.pth")
    with (
        zipfile.ZipFile(tmp_path / "whole.pth") as whole,
        zipfile.ZipFile(tmp_path / "short.pth", "w") as short,
    ):
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 16 if name.endswith("data/0") else None])
    with pytest.raises(DatasetError, match=r"short\.pth is cut off"):
        load_pth(tmp_path / "short.pth")


@pytest.mark.parametrize(
    "options", [{}, {"cname": "zstd", "clevel": 1}, {"cname": "lz4", "typesize": 4}, {"clevel": 0}]
)
def test_any_range_of_a_blosc_frame(tmp_path, options):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 4, 3_300_003, np.uint8).tobytes()
    (tmp_path / "frame").write_bytes(blosc.compress(data, **options))
    source = BloscFile(tmp_path / "frame")
    for start, stop in [
        (0, len(data)),
        (len(data) - 1, len(data)),
        *np.sort(rng.integers(len(data), size=(4, 2))).tolist(),
    ]:
        assert bytes(source.read(start, stop - start)) == data[start:stop]
