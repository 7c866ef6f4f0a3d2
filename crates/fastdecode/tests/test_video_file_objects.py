import io
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastdecode import DecodeError, VideoReader, decode_clips


class Trickle(io.BytesIO):
    """Gives at most 500 bytes at a time, and lets other threads run between a seek and its read."""

    given, error = 0, None

    def read(self, size):
        time.sleep(0)
        if self.error:
            raise self.error
        data = super().read(min(size, 500))
        self.given += len(data)
        return data


@pytest.mark.parametrize("name", ["video.mp4", "video.mkv"])
def test_a_file_object_gives_the_frames_of_a_sequential_decode(videos, name):
    path = videos.write(name)
    expected, _ = videos.reference(path)
    with path.open("rb") as file:
        for source in (file, Trickle(path.read_bytes())):
            np.testing.assert_array_equal(VideoReader(source).frames([-1, 0, 7]), expected[[-1, 0, 7]])
        assert str(path) in repr(VideoReader(file))
    copy = pickle.loads(pickle.dumps(VideoReader(io.BytesIO(path.read_bytes()))))
    np.testing.assert_array_equal(copy.frames([3]), expected[[3]])


def test_only_what_a_frame_needs_is_read(videos):
    file = Trickle(videos.write().read_bytes())
    video = VideoReader(file)
    opening = file.given
    video.frames([0])
    assert 0 < file.given - opening < len(file.getvalue()) / 3


def test_readers_and_threads_may_share_one_object(videos):
    path = videos.write()
    expected, _ = videos.reference(path)
    file, wanted = Trickle(path.read_bytes()), [[number] for number in range(0, len(expected), 3)]
    np.testing.assert_array_equal(decode_clips([file] * len(wanted), wanted, threads=4), expected[wanted])
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(VideoReader(file).frames, wanted)), expected[wanted])


@pytest.mark.parametrize("error", [ConnectionError("gone"), LookupError("odd"), KeyboardInterrupt()])
def test_its_exception_comes_through_and_spoils_nothing(videos, error):
    file = Trickle(videos.write().read_bytes())
    video = VideoReader(file)
    file.error = error
    for call in (lambda: VideoReader(file), lambda: decode_clips([video] * 2, [[0], [9]], threads=2)):
        with pytest.raises(type(error)) as raised:
            call()
        assert raised.value is error
    file.error = None
    assert videos.numbers(video.frames([9])) == [9]


def test_objects_that_will_not_do(videos):
    path = videos.write()
    with path.open() as text, pytest.raises(TypeError, match="binary mode"):
        VideoReader(text)
    video = VideoReader(file := io.BytesIO(path.read_bytes()))
    file.truncate(60)
    with pytest.raises(DecodeError, match="shrank"):
        video.frames([5])
    file.close()
    with pytest.raises(ValueError, match="closed file"):
        video.frames([5])
