import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kinoloom.models import random_shift
from kinoloom.models.visuomotor import ConvEncoder, SpatialSoftmax, Visuomotor, best_chunk, winner_takes_all


def pictures(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_the_stem_is_a_convolution_of_the_picture_less_its_mean():
    encoder, given = ConvEncoder(8, [1]), pictures(2, 16, 24)
    encoder.blocks = torch.nn.Identity()
    pixels = given.permute(0, 3, 1, 2).double()
    mean = pixels.unfold(2, 4, 8).unfold(3, 4, 8).mean((2, 3)).repeat(1, 1, 4, 6)
    kernel = encoder.stem.weight.view(-1, 4, 4, 3).permute(0, 3, 1, 2).double()
    expected = F.conv2d((pixels - mean) / 32, kernel, encoder.stem.bias.double(), stride=4).relu()
    torch.testing.assert_close(encoder(given).double(), expected, atol=1e-4, rtol=0)


def test_a_keypoint_is_the_centre_of_its_cell_in_each_picture():
    layer, features = SpatialSoftmax(1, 1, 2), torch.zeros(4, 1, 4, 8)
    torch.nn.init.ones_(layer.queries.bias)
    cells = [(0, 0), (3, 7), (1, 4), (2, 1)]
    for feature, (row, column) in zip(features, cells, strict=True):
        feature[0, row, column] = 50
    expected = (np.array(cells) + 0.5) / [4, 8] * 2 - 1
    assert layer(features, torch.ones(2, 2)).detach().numpy() == pytest.approx(expected.reshape(2, 2, 1, 2))


def test_a_sample_is_the_same_in_any_batch_and_with_any_padding_of_its_words():
    torch.manual_seed(0)
    encoders = [ConvEncoder(8, [1, 2]) for _ in range(2)]
    model = Visuomotor(encoders, frames=2, keypoints=3, state=(2, 4), chunk=(5, 3), text_width=6, width=16)
    frames, state, text = pictures(3, 2, 2, 16, 20), torch.randn(3, 2, 2, 4), torch.randn(3, 4, 6)
    text[1, 2:] = 0
    together = model(frames, state, text, torch.zeros(3, dtype=torch.long))
    alone = model(frames[1:2], state[1:2], text[1:2, :2], torch.zeros(1, dtype=torch.long))
    assert together[0].shape == (3, 2, 4, 5, 3)
    torch.testing.assert_close(alone, tuple(each[1:2] for each in together))


def test_of_two_ways_the_likelier_is_taken_and_not_their_mean():
    torch.manual_seed(0)
    ways = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]])
    actions = ways[[0] * 8 + [1] * 6 + [2] * 6].view(20, 1, 1, 2)
    proposals, scores = (0.1 * torch.randn(6, 1, 2)).requires_grad_(), torch.zeros(6, requires_grad=True)
    optimizer, mask = torch.optim.Adam([proposals, scores], 0.01), torch.ones(20, 1, 2, dtype=torch.bool)
    for _ in range(300):
        optimizer.zero_grad()
        winner_takes_all(proposals[None, None], scores.expand(20, 1, 6), actions, mask).mean().backward()
        optimizer.step()
    assert actions.median(0).values.flatten().tolist() == [0, 0]
    assert best_chunk(proposals[None], scores[None]).flatten().tolist() == pytest.approx([1, 0], abs=0.05)


def test_padding_counts_for_nothing():
    proposals, actions = torch.zeros(2, 1, 1, 3, 2), torch.full((2, 1, 3, 2), 0.5)
    mask = torch.zeros(2, 3, 2, dtype=torch.bool)
    mask[0, :2, 0], actions[0, 0, 2] = True, 100
    assert winner_takes_all(proposals, torch.zeros(2, 1, 1), actions, mask).tolist() == [0.5, 0]


def test_a_shift_is_a_crop_of_the_picture_with_its_edges_repeated():
    clips = pictures(40, 2, 10, 20)
    moved = random_shift(clips, 0.1, [torch.Generator().manual_seed(seed) for seed in range(40)]).numpy()
    padded, seen = np.pad(clips.numpy(), [(0, 0), (0, 0), (1, 1), (2, 2), (0, 0)], "edge"), set()
    for whole, clip in zip(padded, moved, strict=True):
        (place,) = [(y, x) for y, x in np.ndindex(3, 5) if (whole[:, y : y + 10, x : x + 20] == clip).all()]
        seen.add(place)
    assert {y for y, _ in seen} == {0, 1, 2} and {x for _, x in seen} == {0, 1, 2, 3, 4}
