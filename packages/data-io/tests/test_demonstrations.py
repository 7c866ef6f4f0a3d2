"""Recording Meta-World's scripted experts."""

from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from kinoloom.data_io import environments, open_dataset
from kinoloom.envs import demonstrate, make_vector, roll_out
from kinoloom.runtime.errors import UsageError


def test_demonstrations_are_stored_whole_and_are_not_of_the_evaluations_scenes(tmp_path, monkeypatch):
    shown = []

    def first_three(*arguments, **options):
        """Ten tasks would take too long."""
        with closing(demonstrate(*arguments, **options)) as every:
            shown.extend(islice(every, 3))
        yield from shown

    monkeypatch.setattr(environments, "demonstrate", first_three)
    try:
        environments.record_demonstrations(tmp_path / "shown", "metaworld-mt10", 2, 24, workers=1)
    except UsageError as error:
        if "install" not in str(error):
            raise
        pytest.skip(str(error))
    dataset = open_dataset(tmp_path / "shown")
    assert dataset.fps == 80 and dataset.labels["observation.state"][3] == "gripper_opening"
    assert [each.task for each in dataset] == [
        *["move the hand to the goal"] * 2,
        "push the puck along the table to the goal",
    ]
    for episode, each in zip(dataset, shown, strict=True):
        assert np.array_equal(episode.frames(episode.cameras[0], range(len(episode))), each.images)
        assert np.array_equal(episode.state, each.states) and np.array_equal(episode.actions, each.actions)
        assert np.abs(each.actions).max() <= 1 and 20 < len(episode) < 100

    # Each goal is another, and the scene that evaluates seed 0 is not the one that demonstrates it.
    ends = np.array([each.states[-1, :3] for each in shown[:2]])
    assert np.linalg.norm(ends[0] - ends[1]) > 0.01
    with closing(make_vector("metaworld-mt10", 1, {"size": 24}, workers=1)) as envs:
        (evaluated,) = roll_out(envs, lambda _: [shown[0].actions], [0], max_steps=len(shown[0].actions))
    assert not evaluated.success

    # A jolt moves the hand off its way in the same scene, and the expert's own actions bring it back.
    with closing(demonstrate("metaworld-mt10", 1, 24, jolts=0.7, workers=0)) as every:
        jolted = next(every)
    assert np.array_equal(jolted.actions[0], shown[0].actions[0])
    assert np.linalg.norm(jolted.states[8, :3] - shown[0].states[8, :3]) > 0.005
    assert np.linalg.norm(jolted.states[-1, :3] - ends[0]) < 0.1


def test_an_unknown_benchmark_writes_nothing(tmp_path):
    with pytest.raises(UsageError, match="did you mean metaworld-mt10"):
        environments.record_demonstrations(tmp_path / "shown", "metaworld-10", 1, 24)
    assert not list(tmp_path.iterdir())
