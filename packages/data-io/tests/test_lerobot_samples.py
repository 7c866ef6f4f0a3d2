"""Real datasets that other tools wrote."""

import av
import numpy as np
import pytest

from kinoloom.data_io import open_dataset

EXPECTED = {
    "lerobot-v20-gr1-sim": ("ego_view", 20, [416, 470, 470, 412, 328], 44, -17347.796541, "pick the squash"),
    "lerobot-v21-g1-real": ("cam_high", 30, [221, 277, 267, 280], 26, 9406.485467, "Pick up the yellow"),
    "lerobot-v30-so101-sim": ("wrist", 30, [383, 386, 379, 382, 90, 162], 6, 1596.869716, "pick and place"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_numbers_and_metadata(samples, name):
    camera, fps, lengths, width, total, task = EXPECTED[name]
    dataset = open_dataset(samples / name)
    assert dataset.format == "lerobot"
    assert not [text for each in (dataset, *dataset) for text in each.problems()]
    assert (dataset[0].cameras, dataset[0].fps) == ([f"observation.images.{camera}"], fps)
    assert dataset[0].task.startswith(task)
    assert all(episode.task != "valid" for episode in dataset)
    assert [len(episode) for episode in dataset] == lengths
    assert [episode.state.shape for episode in dataset] == [(n, width) for n in lengths]
    assert sum(episode.actions.sum(dtype=np.float64) for episode in dataset) == pytest.approx(total, abs=1e-5)


@pytest.mark.parametrize("name", ["lerobot-v20-gr1-sim", "lerobot-v21-g1-real"])
def test_each_step_gets_its_own_frame(samples, name):
    """The first of these has timestamps that start one frame late."""
    episode, steps = open_dataset(samples / name)[1], [0, 100, -1]
    with av.open(str(next((samples / name).glob("videos/*/*/episode_000001.mp4")))) as container:
        true = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    for step, frame in zip(steps, episode.frames(episode.cameras[0], steps).astype(int), strict=True):
        errors = {n: np.abs(frame - true[n]).mean() for n in (step, step + 1, step - 1)}
        assert min(errors, key=errors.get) == step and errors[step] < 1.5


def test_episodes_in_a_shared_video_start_at_their_own_frame(samples):
    """Its pictures hardly change, so this looks at the frame numbers."""
    for episode, first in zip(
        open_dataset(samples / "lerobot-v30-so101-sim"), [0, 383, 769, 1148, 1530, 1620], strict=True
    ):
        camera, steps = episode.cameras[0], np.arange(len(episode))
        with episode.dataset.files.video(episode.index, camera) as video:
            assert (episode._frame_numbers(video, camera, steps) == first + steps).all()
