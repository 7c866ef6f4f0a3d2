"""The cache of keys and values, and the policy with an action expert."""

from dataclasses import replace

import pytest
import torch
from diffusers import WanTransformer3DModel
from torch.utils.flop_counter import FlopCounterMode

from kinoloom.models import (
    ActionTargets,
    ExpertConfig,
    ExpertSampler,
    FutureTargets,
    NoisyActions,
    NoisyFuture,
    Sampler,
    WanConfig,
    WanExpertPolicy,
    WanTransformer,
    expert_losses,
    kernels,
)
from kinoloom.models.wan.layouts import diffusers_name
from kinoloom.models.wan.positions import rotary_table

VIDEO = WanConfig(24, 20, 2, 2, in_channels=4, out_channels=4, text_dim=8, freq_dim=16)
EXPERT = ExpertConfig(16, 12, steps=4, action_size=3, state_size=2, states=2)
GRID = 2, 3


def randomized(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


@pytest.fixture
def policy():
    torch.manual_seed(0)
    return randomized(WanExpertPolicy(WanTransformer(VIDEO), EXPERT, GRID))


def latents(frames, batch=3):
    return torch.randn(batch, 4, frames, 4, 6)


def chunks(versions=1):
    timesteps, robots = 1000 * torch.rand(3, versions, 4), torch.zeros(3, dtype=torch.long)
    return NoisyActions(torch.randn(3, versions, 4, 3), timesteps, torch.randn(3, versions, 2, 2), robots)


def test_frames_after_a_cache_equal_diffusers_with_a_causal_mask():
    torch.manual_seed(0)
    ours = randomized(WanTransformer(VIDEO))
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 16, "ffn_dim": 20}
    theirs = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=2, **sizes)
    theirs.load_state_dict({diffusers_name(name): value for name, value in ours.state_dict().items()})
    group = torch.tensor([0, 0, 1, 2, 2]).repeat_interleave(6)
    for block in theirs.blocks:
        block.attn1.register_forward_pre_hook(lambda _, a: (*a[:2], group[:, None] >= group, *a[3:]))
    video, timesteps, text = latents(5), 1000 * torch.rand(3, 5), torch.randn(3, 5, 8)
    expected = theirs(video, timesteps.repeat_interleave(6, dim=1), text).sample

    def denoise(frames, **options):
        return ours.denoise(video[:, :, frames], timesteps[:, frames], text, None, **options)

    middle = denoise(slice(2, 3), past=denoise(slice(2), wanted="cache").cache, wanted="both")
    got = torch.cat([middle.velocity, denoise(slice(3, 5), past=middle.cache).velocity], dim=2)
    assert (middle.cache.frames, middle.cache.tokens) == (3, 18) and expected.abs().max() > 1
    torch.testing.assert_close(got, expected[:, :, 2:], atol=1e-4, rtol=0)


def test_the_first_frame_still_reaches_those_after_a_cache():
    """With one block, the first frame's keys do not depend on the later frames."""
    torch.manual_seed(0)
    model = randomized(
        WanTransformer(replace(VIDEO, num_layers=1, first_frame_skip=True, prediction="clean"))
    )
    video, timesteps, text = latents(3), torch.tensor([[0.0, 500, 700]] * 3), torch.randn(3, 5, 8)
    cache = model.denoise(video[:, :, :1], timesteps[:, :1], text, None, wanted="cache").cache
    later = model.denoise(video[:, :, 1:], timesteps[:, 1:], text, None, past=cache).velocity
    torch.testing.assert_close(later, model(video, timesteps, text)[:, :, 1:], atol=1e-4, rtol=0)
    assert torch.equal(rotary_table((2, *GRID), 12, "cpu", 1), rotary_table((3, *GRID), 12, "cpu")[1:])


def test_versions_of_a_chunk_are_independent_and_each_token_has_its_timestep(policy):
    observed, text, both = latents(2), torch.randn(3, 5, 8), chunks(2)
    together = policy(observed, text, actions=both).actions
    second = NoisyActions(*(each[:, 1:] for each in both[:3]), both.embodiment)
    torch.testing.assert_close(policy(observed, text, actions=second).actions, together[:, 1:])
    both.timesteps[0, 0, 2] = 0
    changed = (policy(observed, text, actions=both).actions - together).abs().amax((2, 3)) > 1e-4
    assert changed.tolist() == [[True, False], [False, False], [False, False]]


def test_actions_read_the_future_only_where_they_are_told_to(policy):
    observed, text, noisy, later = latents(1), torch.randn(3, 5, 8), chunks(2), latents(2)
    whole = NoisyFuture(later, torch.tensor([300.0, 600, 900]))
    blind = policy(observed, text, actions=noisy).actions
    seeing = policy(observed, text, future=whole, actions=noisy, read=True)
    assert (seeing.actions - blind).abs().amax((1, 2, 3)).min() > 1e-2
    some = torch.tensor([2, 0])
    part = NoisyFuture(later[some], whole.timesteps[some], some)
    mixed = policy(observed, text, future=part, actions=noisy, read=torch.tensor([True, False]))
    torch.testing.assert_close(mixed.actions, torch.cat([blind[:2], seeing.actions[2:]]))
    torch.testing.assert_close(mixed.velocity, seeing.velocity[some])


@pytest.mark.parametrize(("imagine_steps", "guidance"), [(0, 0.0), (2, 1.5), (4, 0.0)])
def test_the_cache_spares_the_video_model_and_gives_the_same_actions(policy, imagine_steps, guidance):
    sampler = ExpertSampler(policy, Sampler(4, text_guidance=guidance), latents(2), *torch.randn(2, 3, 5, 8))
    dims = torch.tensor([[True, True, False]] * 3)
    inputs = torch.randn(3, 4, 3), torch.randn(3, 2, 2), torch.zeros(3, dtype=torch.long), dims
    options = {
        "shift": 2,
        "future_noise": latents(1) if imagine_steps else None,
        "imagine_steps": imagine_steps,
    }
    calls = []
    policy.video.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    cached = sampler.act(*inputs, **options)
    assert len(calls) == 1 + imagine_steps + bool(imagine_steps)
    assert torch.equal(cached, replace(sampler, cached=False).act(*inputs, **options))
    assert len(calls) > 4 and cached[..., :2].abs().min() > 0 and not cached[..., 2].any()


@pytest.mark.parametrize(("rows", "steps_per_token"), [(1, 4), (1, 1), (5, 4)])
def test_the_cache_reads_the_text_and_the_state_once_for_each_chunk(rows, steps_per_token):
    torch.manual_seed(0)
    sizes = replace(EXPERT, steps_per_token=steps_per_token)
    policy = randomized(WanExpertPolicy(WanTransformer(VIDEO), sizes, GRID))
    sampler = ExpertSampler(policy, Sampler(4), latents(1), *torch.randn(2, 3, rows, 8))
    calls, names = [], ("conditioning", "text_embedding", "blocks.1.cross_attn.k", "blocks.1.cross_attn.q")
    for name in names:
        policy.expert.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.append(name))
    for state in torch.randn(2, 3, 2, 2):
        inputs = torch.randn(3, 4, 3), state, torch.zeros(3, dtype=torch.long), torch.ones(3, 3) > 0
        plain = replace(sampler, cached=False).act(*inputs, shift=2)
        calls.clear()
        assert torch.equal(sampler.act(*inputs, shift=2), plain)
        assert [calls.count(name) for name in names] == [1, 1, 1, 1 if rows == 1 else 4]


def test_a_perfect_model_has_no_loss_and_padding_and_given_tokens_never_count():
    clean, video = torch.randn(3, 2, 4, 3), latents(2, batch=1)
    mask, sigmas = torch.ones(3, 4, 3, dtype=torch.bool), torch.rand(3, 2, 2)
    mask[0, 3], sigmas[1, :, 0] = False, 0
    wrong = torch.zeros_like(clean)
    wrong[0, :, 3] = wrong[1, :, :2] = wrong[2] = 2
    targets = ActionTargets(clean, torch.randn_like(clean), sigmas, mask, None, None)
    future = FutureTargets(
        video, 0 * video, torch.ones(1, 2), torch.tensor([[True, False]]), None, torch.tensor([1])
    )

    def model(observed, text, future, actions):
        assert torch.equal(actions.actions[1, :, :2], clean[1, :, :2])
        return None, torch.tensor([3.0, 9.0])[:, None, None] - video, clean + wrong

    of_video, squared = expert_losses(model, None, None, targets, future)
    assert of_video.tolist() == pytest.approx([0, 9, 0]) and squared.tolist() == pytest.approx([0, 0, 4])
    assert expert_losses(model, None, None, targets, future, absolute=True)[1][2] == pytest.approx(2)


def test_the_expert_starts_from_resized_video_weights(policy):
    with torch.device("meta"):
        video = WanTransformer(VIDEO)
    empty, source = WanExpertPolicy(video, replace(EXPERT, dim=6), GRID), policy.video.state_dict()
    source["blocks.1.self_attn.q.weight"] = torch.linspace(0, 1, 24).expand(24, 24)
    source["time_projection.1.bias"] = torch.arange(6.0).repeat_interleave(24)
    first = dict(empty.first_weights(source.items()))
    wanted = {name: each.shape for name, each in empty.named_parameters() if each.is_meta}
    assert {name: each.shape for name, each in first.items()} == wanted
    query = 2 * torch.linspace(0, 1, 6).expand(24, 6)
    torch.testing.assert_close(first["expert.blocks.1.self_attn.q.weight"], query)
    torch.testing.assert_close(first["expert.time_projection.1.bias"], torch.arange(6.0).repeat_interleave(6))
    assert torch.equal(
        first["expert.blocks.0.self_attn.norm_k.weight"], source["blocks.0.self_attn.norm_k.weight"]
    )
    assert not empty.position_embedding.any()


def test_the_experts_flops_are_what_torch_counts():
    video, sizes = WanConfig.preset("wan2.2-ti2v-5b", num_layers=2), ExpertConfig(1024, 4096, 32, 7, 8)
    with torch.device("meta"):
        model, text = WanExpertPolicy(WanTransformer(video), sizes, (7, 14)), torch.empty(1, 512, 4096)
        cache = model(torch.empty(1, 48, 1, 14, 28), text).cache
        inputs = torch.empty(1, 1, 32, 7), torch.empty(1, 1, 1), torch.empty(1, 1, 1, 8)
        with FlopCounterMode(display=False) as counter:
            model(cache, text, actions=NoisyActions(*inputs, torch.zeros(1, dtype=torch.long)))
    assert sizes.flops(video, 98, 512) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_narrow_heads_in_bfloat16_attend_as_torch_does():
    torch.manual_seed(0)
    (q, k, v), bias = (
        torch.randn(3, 2, 5, 3, 8).bfloat16(),
        torch.rand(2, 1, 5, 5).round().add(torch.eye(5)).log(),
    )
    heads = (each.float().transpose(1, 2) for each in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, bias).transpose(1, 2)
    torch.testing.assert_close(kernels.attention(q, k, v, bias).float(), expected, atol=0.02, rtol=0)
