"""The interface: arguments, times, batches, threads, processes and the cache."""

import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from fastdecode import DecodeError, VideoReader, decode_clips


def test_sources_and_indices_of_every_type(videos):
    path = videos.write()
    data = path.read_bytes()
    for source in [path, str(path), data, bytearray(data), memoryview(data)]:
        for indices in [[3, 5], (3, -35), range(3, 6, 2), np.array([3, 5], np.uint8), np.arange(9)[3:6:2]]:
            frames = VideoReader(source).frames(indices)
            assert videos.numbers(frames) == [3, 5]
    assert (frames.dtype, frames.flags.c_contiguous, frames.flags.writeable) == (np.uint8, True, True)
    assert VideoReader(path).frames([], size=(8, 9)).shape == (0, 8, 9, 3)


def test_frames_go_into_a_part_of_the_callers_array(videos):
    video, batch = VideoReader(videos.write()), np.zeros((3, 2, 20, 30, 3), np.uint8)
    first, last = batch[0], batch[2]
    assert video.frames([7, 2], (20, 30), out=first) is first
    assert video.frames_at(video.timestamps[[5, 5]], (20, 30), out=last) is last
    np.testing.assert_array_equal([*first, *last], video.frames([7, 2, 5, 5], (20, 30)))
    assert not batch[1].any()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"indices": [4]}, IndexError, "video.mp4: there is no frame 4; the video has 4 frames"),
        ({"indices": [-5]}, IndexError, "no frame -5"),
        ({"indices": [10**30]}, IndexError, "no frame"),
        ({"indices": [1.5]}, TypeError, "integer"),
        ({"indices": 1}, TypeError, r"write \[1\]"),
        ({"indices": [0], "size": (0, 4)}, ValueError, "from 1 to 16384"),
        ({"indices": [0], "size": (-1, 4)}, ValueError, "negative"),
        ({"indices": [0], "crop": (0, 90, 8, 8)}, ValueError, "64 high and 96 wide"),
        ({"indices": [0], "out": np.empty((2, 64, 96, 3), np.uint8)}, ValueError, r"shape \[1, 64, 96, 3\]"),
        ({"indices": [0], "out": np.empty((1, 64, 96, 3), np.int8)}, ValueError, "of uint8"),
        ({"indices": [0], "out": np.empty((1, 64, 96, 3), np.uint8, "F")}, ValueError, "C-contiguous"),
        ({"indices": [0], "out": np.ndarray((1, 64, 96, 3), np.uint8, bytes(18432))}, ValueError, "writable"),
        ({"indices": [0] * 10**6, "size": (16384, 16384)}, MemoryError, "allocate"),
    ],
)
def test_bad_arguments(videos, arguments, error, message):
    with pytest.raises(error, match=message):
        VideoReader(videos.write(ticks=range(4))).frames(**arguments)


@pytest.mark.parametrize("name", ["video.mp4", "video.mkv"])
@pytest.mark.parametrize("rate", [Fraction(30), Fraction(30000, 1001), Fraction(15), Fraction(25, 2)])
def test_times_of_a_constant_rate(videos, name, rate):
    video = VideoReader(videos.write(name, rate=rate))
    assert video.fps == pytest.approx(float(rate), rel=1e-12)
    times = np.arange(40) / float(rate)
    for seconds in [times, times.astype(np.float32), times + 0.95 / float(rate)]:
        assert videos.numbers(video.frames_at(seconds)) == list(range(40))
    for outside in [-0.01, 40.05 / float(rate), np.inf, np.nan]:
        with pytest.raises(IndexError, match="no frame is shown at"):
            video.frames_at([outside])


def test_times_of_a_variable_rate(videos):
    video = VideoReader(videos.write(ticks=[0, 1, 2, 20, 21, 45]))
    assert videos.numbers(video.frames_at([0.5, 0.666, 0.667, 1.49, 1.5, 0])) == [2, 2, 3, 4, 5, 0]


@pytest.mark.parametrize("threads", [None, 1, 3])
def test_decode_clips_equals_single_calls(videos, threads):
    first, second = videos.write(), videos.write("video.webm", "libvpx-vp9", size=(48, 80))
    sources = [first, second.read_bytes(), VideoReader(first), str(second)] * 2
    indices = np.random.default_rng(0).integers(40, size=(8, 5))
    crops = [None, (1, 2, 30, 40)] * 4
    for size in [None, (20, 24)]:
        clips = decode_clips(sources, indices, size, crops=crops, threads=threads)
        for clip, path, wanted, crop in zip(clips, [first, second] * 4, indices, crops, strict=True):
            assert np.array_equal(clip, VideoReader(path).frames(wanted, size, crop=crop))


def test_decode_clips_names_what_is_wrong(videos):
    path = videos.write()
    assert decode_clips([], []) == []
    with pytest.raises(FileNotFoundError, match="absent"):
        decode_clips([path, path.with_name("absent")], [[0], [0]])
    with pytest.raises(ValueError, match="indices has 1 entries for 2 sources"):
        decode_clips([path, path], [[0]])
    with pytest.raises(ValueError, match="threads must be at least 1"):
        decode_clips([path], [[0]], threads=0)


def test_threads_share_a_reader(videos):
    video = VideoReader(videos.write())
    wanted = np.random.default_rng(0).integers(40, size=(100, 2)).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert [videos.numbers(frames) for frames in pool.map(video.frames, wanted)] == wanted


def test_a_pickle_outlives_the_working_directory(videos, monkeypatch):
    path = videos.write()
    monkeypatch.chdir(path.parent)
    pickles = [pickle.dumps(VideoReader(source)) for source in [path.name, path.read_bytes()]]
    monkeypatch.chdir(path.anchor)
    assert [videos.numbers(pickle.loads(data).frames([7])) for data in pickles] == [[7], [7]]


def test_a_spawned_process_gets_a_working_reader(videos):
    video = VideoReader(videos.write())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert videos.numbers(pool.apply_async(video.frames, ([9, 30],)).get(60)) == [9, 30]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forks_while_another_thread_decodes(videos):
    path, stop = videos.write(), threading.Event()
    video = VideoReader(path)

    def keep_decoding():
        while not stop.is_set():
            assert videos.numbers(np.concatenate(decode_clips([path] * 4, [[5]] * 4, threads=2))) == [5] * 4

    def child():
        os._exit(videos.numbers(decode_clips([video, path], [[6], [7, 30]], threads=2)[1]) != [7, 30])

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_decoding)
        try:
            for _ in range(20):
                process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
                process.start()
                process.join(60)
                assert process.exitcode == 0
        finally:
            stop.set()
        busy.result()


def test_a_changed_file_is_noticed(videos):
    path = videos.write(ticks=range(10))
    old = VideoReader(path)
    assert videos.numbers(old.frames([3])) == [3]
    path.chmod(0o600)
    assert videos.numbers(old.frames([3])) == [3]

    videos.write(ticks=range(20), pictures=[videos.picture(100 + n, 64, 96) for n in range(20)])
    assert videos.numbers(VideoReader(path).frames([3, 19])) == [103, 119]
    with pytest.raises(DecodeError, match="has changed since it was opened"):
        old.frames([3])


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_readers_hold_no_file_open(videos):
    data = videos.write(ticks=range(3)).read_bytes()
    paths = [videos.folder / f"{number}.mp4" for number in range(50)]
    for path in paths:
        path.write_bytes(data)
    before = len(list(Path("/proc/self/fd").iterdir()))
    readers = [VideoReader(path) for path in paths]
    assert all(videos.numbers(reader.frames([2])) == [2] for reader in readers)
    assert len(list(Path("/proc/self/fd").iterdir())) <= before


def test_a_digest_changes_with_every_byte_that_changes_its_frame(videos):
    """One byte of each packet is changed in turn, in a video with B-frames."""
    path = videos.write("digests.mp4")
    content, sound = path.read_bytes(), VideoReader(path)
    digests, frames = [sound.digest([n]) for n in range(40)], sound.frames(range(40))
    assert len(set(digests)) == 40 and sound.digest([3, 4]) != sound.digest([4, 3])
    assert digests == [VideoReader(content).digest([n]) for n in range(40)]
    with av.open(path) as container:
        places = [packet.pos + packet.size - 2 for packet in container.demux(video=0) if packet.size]
    for place in places:
        other = VideoReader(content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :])
        same = [n for n in range(40) if other.digest([n]) == digests[n]]
        assert 40 - 12 <= len(same) < 40
        for n in same:
            with suppress(DecodeError):  # A decoder may read on into the damage.
                np.testing.assert_array_equal(other.frames([n])[0], frames[n])
