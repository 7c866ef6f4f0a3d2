"""What a small model that learns from scratch adds to Wan."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kinoloom.models import (
    FlowError,
    PCACodec,
    Persistence,
    Sampler,
    WanConfig,
    WanTransformer,
    flow_loss,
    random_shift,
)
from kinoloom.models.pretrained import TransformerWeights, write_transformer

SIZES = {
    "dim": 24,
    "ffn_dim": 16,
    "num_heads": 2,
    "num_layers": 2,
    "text_dim": 8,
    "in_channels": 5,
    "out_channels": 5,
}
ADDITIONS = {"prediction": "clean", "position_grid": (2, 3), "first_frame_skip": True}


def constant(**changes):
    """A model whose head gives 0.5 for everything."""
    model = WanTransformer(WanConfig(**SIZES | changes))
    torch.nn.init.constant_(model.head.head.bias, 0.5)
    return model


@pytest.mark.parametrize("solver", ["euler", "unipc"])
def test_a_clean_prediction_is_what_sampling_ends_on(solver):
    noise, text = torch.randn(2, 5, 3, 4, 6), torch.randn(2, 4, 8)
    made = Sampler(2, 12, solver).sample(constant(**ADDITIONS), noise, noise[:, :, :1], text)
    torch.testing.assert_close(made[:, :, 1:], torch.full_like(made[:, :, 1:], 0.5), atol=5e-3, rtol=0)


@pytest.mark.parametrize("huber", [False, True])
def test_its_loss_is_the_error_of_the_clean_latents_at_any_level(huber):
    latents, noise = torch.randn(2, 3, 5, 3, 4, 6)
    sigmas = torch.tensor([0.01, 0.5, 1.0])[:, None] * torch.tensor([0, 1, 1])
    error = FlowError(clean=True, huber=huber)
    losses = flow_loss(constant(**ADDITIONS), latents, torch.randn(3, 4, 8), sigmas, noise, error=error)
    squares = np.square(latents.double().numpy()[:, :, 1:] - 0.5).mean(1)
    expected = (np.sqrt(squares + 0.01) - 0.1 if huber else squares).mean((1, 2, 3))
    np.testing.assert_allclose(losses.detach(), expected, rtol=1e-4)


def test_the_additions_are_exported_and_read_again(tmp_path):
    model = WanTransformer(config := WanConfig(**SIZES | ADDITIONS))
    write_transformer(tmp_path, config, model.state_dict().items(), "diffusers")
    weights = TransformerWeights(tmp_path)
    assert weights.config == config
    torch.testing.assert_close(dict(weights), dict(model.state_dict()))


def test_learned_places_tell_equal_patches_apart_at_any_size():
    for grid, differ in ((None, False), ((2, 3), True)):
        model = WanTransformer(WanConfig(**SIZES, position_grid=grid))
        torch.nn.init.normal_(model.head.head.weight)
        out = model(torch.ones(1, 5, 1, 8, 8), torch.zeros(1), torch.ones(1, 4, 8))[0, 0, 0, ::2, ::2]
        assert (out.std() > 1e-3) == differ


def test_random_weights_come_a_block_at_a_time_and_fill_the_model():
    config = WanConfig(**SIZES | ADDITIONS | {"num_layers": 3, "dim": 96})
    made, usual = dict(WanTransformer.random_weights(config)), WanTransformer(config).state_dict()
    assert {name: each.shape for name, each in made.items()} == {k: each.shape for k, each in usual.items()}
    for name, each in made.items():
        assert each.square().mean() == pytest.approx(usual[name].square().mean(), rel=0.5), name
    assert not torch.equal(made["blocks.1.ffn.0.weight"], made["blocks.2.ffn.0.weight"])


def test_persistence_keeps_what_stays_and_forgets_what_leaves():
    """The top of each picture stays, and its bottom is swept to grey."""
    first = torch.rand(64, 3, 1, 32, 16, generator=torch.Generator().manual_seed(0)) * 2 - 1
    later = F.pad(first[..., :16, :], (0, 0, 0, 16), value=0.25).expand(-1, -1, 4, -1, -1)
    video, persistence = torch.cat([first, later], dim=2), Persistence((32, 16))
    persistence.fit(video.split(10))
    assert (persistence.kept[0, :14] > 0.999).all() and (persistence.kept[0, 18:] < 0.01).all()
    ghosts = []
    for codec in (PCACodec(48, (4, 4, 4), persistence), PCACodec(48, (4, 4, 4))):
        codec.fit([video])
        latents = codec.encode(video)
        torch.testing.assert_close(codec.decode(latents), video, atol=1e-3, rtol=0)
        latents[:, :, 1:] = 0  # A model that has learned nothing.
        ghosts.append((codec.decode(latents) - video)[..., 18:, :].abs().max())
    assert ghosts[0] < 0.02 < 0.5 < ghosts[1]
    assert persistence(torch.zeros(1, 3, 1, 64, 32)).shape == (1, 3, 1, 64, 32)


def test_a_still_background_with_noise_is_not_learned_by_heart():
    persistence = Persistence((16, 16))
    persistence.fit([torch.rand(3, 1, 16, 16) + 0.01 * torch.randn(64, 3, 5, 16, 16)])
    assert (persistence.kept > 0.9).all()


def test_a_shift_is_a_crop_of_the_clip_with_its_edges_repeated():
    clip = torch.arange(2 * 8 * 12 * 3).view(2, 8, 12, 3)
    padded = np.pad(clip.numpy(), ((0, 0), (2, 2), (3, 3), (0, 0)), "edge")
    crops = {padded[:, y : y + 8, x : x + 12].tobytes() for y in range(5) for x in range(7)}
    moved = random_shift(
        clip.expand(400, *clip.shape), 0.25, [torch.Generator().manual_seed(n) for n in range(400)]
    )
    assert {each.numpy().tobytes() for each in moved} == crops
