"""Endless requests, files that are replaced, and a fork at the worst moment."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from xxhash import xxh3_64

from fastdecode import DecodeError, VideoReader, decode_clips, decode_images

FORKS_DURING_THE_FIRST_CALLS = """
import os, signal, sys, threading
import fastdecode

def use():
    video = fastdecode.VideoReader(sys.argv[1])
    fastdecode.resize_images(video.frames_at(video.timestamps[:2]), (8, 8))
    fastdecode.decode_clips([video, open(sys.argv[1], "rb").read()], [[0], [1]], threads=2)
    fastdecode.blosc_decompress(fastdecode.blosc_compress(bytes(99)))

sys.setswitchinterval(1e-6)
(thread := threading.Thread(target=use)).start()
children = []
while not children or (thread.is_alive() and len(children) < 30):
    if not (child := os.fork()):
        signal.alarm(30)
        use()
        os._exit(0)
    children.append(child)
sys.exit(any([os.waitpid(child, 0)[1] for child in children]))
"""


def test_a_fork_during_the_first_call(videos):
    command = [sys.executable, "-c", FORKS_DURING_THE_FIRST_CALLS, videos.write(ticks=range(3))]
    subprocess.run(command, check=True, timeout=120)


def test_a_request_too_long_for_memory_is_refused(videos):
    video, endless = VideoReader(videos.write(ticks=range(3))), range(10**10)
    for call in video.frames, video.frames_at, video.digest, video.seconds, video.is_plain, decode_images:
        with pytest.raises(IndexError, match="over 16777216 entries"):
            call(endless)
    for arguments in ([video], [endless]), ([video], endless), (endless, [[0]]):
        with pytest.raises(IndexError, match="over 16777216 entries"):
            decode_clips(*arguments)


def test_a_pickle_refuses_another_video_in_its_place(videos):
    def write(name, level):
        return videos.write(name, ticks=range(3), pictures=[np.full((64, 96, 3), level, np.uint8)] * 3)

    path, other = write("video.mp4", 50), write("other.mp4", 52)
    original, pickled = path.read_bytes(), pickle.dumps(VideoReader(path))
    assert other.stat().st_size == len(original)
    other.replace(path)
    with pytest.raises(DecodeError, match=r"video\.mp4: the file has changed"):
        pickle.loads(pickled)
    path.write_bytes(original)
    assert len(pickle.loads(pickled)) == 3


@pytest.mark.parametrize("side", [16, 256])
def test_a_sketch_is_the_hash_of_sizes_and_bytes_in_any_container(videos, side):
    noise = list(np.random.default_rng(0).integers(0, 256, (6, side, side, 3), np.uint8))
    path = videos.write(ticks=range(6), size=(side, side), pictures=noise, options={"crf": "10"})
    coded = [bytes(packet) for packet in sorted(videos.packets(path), key=lambda packet: packet.pts)][1:5]
    assert (sum(map(len, coded)) > 64 << 10) == (side == 256)
    parts = [coded[n][:4096] + coded[n][-4096:] for n in (0, 2, 3)] if side == 256 else coded
    expected = xxh3_64(b"".join([*(len(each).to_bytes(4, "little") for each in coded), *parts])).intdigest()
    for video in map(VideoReader, [path, videos.remux(path, videos.packets(path), "copy.mkv")]):
        assert video.sketch(1, 4) == expected
        assert np.array_equal(video.seconds([4, -1]), video.timestamps[[4, -1]])
        with pytest.raises(IndexError):
            video.sketch(3, 4)
