import errno
import multiprocessing
import os
import time

import numpy as np
import pytest

from kinoloom.data_io import Clips, Episode, FrameCache, open_dataset

MB = 1 << 20
SIZE = (40, 50)


def pictures(steps):
    return np.stack([np.random.default_rng(step).integers(0, 256, (*SIZE, 3), np.uint8) for step in steps])


def misses(cache, steps):
    """Read through the cache, check the pixels, and return the steps that had to be decoded."""
    decoded = []
    frames = cache.frames(
        "source", np.array(steps), SIZE, lambda some: decoded.extend(some) or pictures(some)
    )
    assert np.array_equal(frames, pictures(steps))
    return decoded


def test_only_new_frames_are_decoded(tmp_path):
    assert misses(FrameCache(tmp_path, MB), [3, 4]) == [3, 4]
    assert misses(FrameCache(tmp_path, MB), [5, 4, 3, 3]) == [5]


def test_it_stays_within_its_size_and_keeps_the_newest(tmp_path):
    misses(FrameCache(tmp_path, 2 * MB), range(400))
    with pytest.warns(UserWarning, match="another size"):
        cache = FrameCache(tmp_path, MB)
    misses(cache, range(600))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= MB
    assert misses(cache, range(450, 600)) == []
    assert misses(cache, range(10)) == list(range(10))


def test_a_second_pass_decodes_nothing_and_gives_the_same_bytes(v3, tmp_path, monkeypatch):
    plain = Clips(open_dataset(v3), 4, size=(10, 12))
    expected = [plain[i].frames for i in range(len(plain))]
    cached = Clips(open_dataset(v3), 4, size=(10, 12), cache=FrameCache(tmp_path / "cache", MB))
    assert np.array_equal([cached[i].frames for i in range(len(plain))], expected)
    monkeypatch.delattr(Episode, "frames")
    assert np.array_equal([cached[i].frames for i in range(len(plain))], expected)


def test_a_changed_video_is_noticed_even_with_its_old_time(v2, tmp_path, numbered):
    clips = Clips(open_dataset(v2), 2, size=(16, 32), cache=FrameCache(tmp_path / "cache", MB))
    assert numbered.read(clips[0].frames) == [0, 1]
    video = v2 / "videos/chunk-000/top/episode_000000.mp4"
    before = video.stat()
    numbered.encode(video, range(200, 212), 10)
    os.utime(video, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert numbered.read(clips[0].frames) == [200, 201]


@pytest.mark.parametrize("damage", ["flip", "cut", "noise"])
def test_damage_costs_frames_but_never_changes_them(tmp_path, damage):
    misses(FrameCache(tmp_path, MB), range(100))
    (path,) = tmp_path.iterdir()
    content = np.fromfile(path, np.uint8)
    if damage == "flip":
        content[::9000] ^= 1
    elif damage == "cut":
        content = content[: len(content) // 2]
    else:
        content = np.random.default_rng(0).permutation(content)
    content.tofile(path)
    cache = FrameCache(tmp_path, MB)
    assert misses(cache, range(100))
    misses(cache, range(100))


def churn(cache, seed):
    rng = np.random.default_rng(seed)
    while True:
        misses(cache, rng.integers(0, 400, 8))


def test_processes_share_it_and_may_be_killed(tmp_path):
    cache = FrameCache(tmp_path, MB)
    for attempt in range(3):
        workers = [
            multiprocessing.get_context("fork").Process(target=churn, args=(cache, 3 * attempt + n))
            for n in range(3)
        ]
        for worker in workers:
            worker.start()
        time.sleep(0.4)
        for worker in workers:
            worker.kill()
            worker.join()
        assert [worker.exitcode for worker in workers] == [
            -9
        ] * 3  # A wrong frame would have ended one sooner.
        assert len(misses(cache, range(400))) < 400


def test_a_full_disk_stops_the_cache_and_not_the_reader(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache = FrameCache(tmp_path, MB)
    misses(cache, [1])
    monkeypatch.setattr(os, "pwritev", full)
    with pytest.warns(UserWarning, match="No space left"):
        assert misses(cache, [1, 2]) == [2]
