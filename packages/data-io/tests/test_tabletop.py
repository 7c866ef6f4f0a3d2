import numpy as np

from kinoloom.data_io import open_dataset, tabletop
from kinoloom.envs.tabletop.simulator import COLOURS


def test_the_expert_reaches_the_named_block_in_the_decoded_video(tmp_path):
    tabletop.generate(tmp_path / "data", 30)
    dataset = open_dataset(tmp_path / "data")
    assert len({episode.task for episode in dataset}) == len(COLOURS)
    for episode in dataset:
        video = episode.frames(episode.cameras[0], range(len(episode)))
        assert tabletop.reached_block(video) in episode.task.split()
        np.testing.assert_allclose(episode.state[1:], episode.actions[:-1], atol=1e-6)


def test_the_seed_decides_the_scenes(tmp_path):
    for name, count, seed in (("a", 2, 0), ("b", 3, 0), ("c", 2, 1)):
        tabletop.generate(tmp_path / name, count, size=16, seed=seed)
    a, b, c = (open_dataset(tmp_path / name)[1].actions for name in "abc")
    assert np.array_equal(a, b) and not np.array_equal(a, c)
