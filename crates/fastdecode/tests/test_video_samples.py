"""Real LeRobot videos against PyAV's sequential decode."""

from pathlib import Path

import av
import numpy as np
import pytest

import fastdecode

SAMPLES = Path(__file__).resolve().parents[4] / "shared" / "samples"
VIDEOS = sorted(SAMPLES.glob("lerobot-*/videos/**/*.mp4"))


@pytest.mark.parametrize("path", VIDEOS, ids=lambda path: f"{path.relative_to(SAMPLES).parts[0]}-{path.stem}")
def test_every_frame_equals_pyav_in_any_order(path: Path) -> None:
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        rate = container.streams.video[0].average_rate
    video = fastdecode.VideoReader(path)
    assert (len(video), video.height, video.width) == (len(frames), frames[0].height, frames[0].width)
    assert video.fps == pytest.approx(float(rate))
    np.testing.assert_allclose(video.timestamps, [frame.time - frames[0].time for frame in frames], atol=1e-9)

    convert = av.video.reformatter.VideoReformatter().reformat
    # Every frame once, in shuffled groups, and then single frames: each of those is a seek.
    shuffled = np.random.default_rng(0).permutation(len(video))
    for indices in [*np.array_split(shuffled, 2), *shuffled[:6, None], [-1, 0, -1]]:
        for index, rgb in zip(indices, video.frames(indices), strict=True):
            expected = convert(frames[index], format="rgb24", threads=1).to_ndarray()
            assert np.array_equal(rgb, expected), f"frame {index}"
