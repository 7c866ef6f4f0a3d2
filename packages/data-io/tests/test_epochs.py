"""Each epoch of a loader gets the next pass of a stream, while indexing stays as it was."""

import pytest
from torch.utils.data import DataLoader

from kinoloom.data_io import Clips, Windows, open_dataset
from kinoloom.data_io.pytorch import ClipStream, WindowStream


def places(samples):
    return [(each["episode"], each["step"]) for each in samples]


def epoch(loader):
    return [pair for it in loader for pair in zip(it["episode"].tolist(), it["step"].tolist(), strict=True)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_each_epoch_is_the_next_pass(v3, options):
    stream = WindowStream(Windows(open_dataset(v3), frames=[]), seed=3)
    count, loader = len(stream), DataLoader(stream, 4, **options)
    passes = [places(stream[number * count + n] for n in range(count)) for number in range(4)]
    assert passes[0] != passes[1] and sorted(passes[0]) == sorted(passes[1])
    assert [epoch(loader) for _ in passes] == [places(stream) for _ in passes] == passes
    assert places(stream[n] for n in range(count)) == epoch([stream.batch(range(count))]) == passes[0]


def test_an_epoch_after_a_broken_one_is_whole_and_a_sampler_names_positions(v3):
    stream = WindowStream(Windows(open_dataset(v3), frames=[]))
    later = range(len(stream) - 3, 3 * len(stream))
    assert epoch(DataLoader(stream, 4, sampler=later)) == places(stream[n] for n in later)
    next(iter(loader := DataLoader(stream, 4)))
    assert len(set(epoch(loader))) == len(stream)


def test_clips_move_on_too(v3):
    loader = DataLoader(ClipStream(Clips(open_dataset(v3), 2), numbers=True), 1000)
    first, second = (next(iter(loader))["actions"].tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second)
