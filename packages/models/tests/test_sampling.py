import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

from kinoloom.models import FlowMatching, Sampler, draw_noise, flow_loss
from kinoloom.models.solvers import SOLVERS


def wavy(x, sigma):
    return x.sin() + sigma


def generators(seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 20])
@pytest.mark.parametrize("solver", ["euler", "unipc"])
def test_solvers_equal_diffusers(solver, steps):
    sigmas = Sampler(steps=steps).sigmas()
    if solver == "unipc":
        scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    else:
        scheduler = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(steps)
    scheduler.sigmas = torch.tensor(sigmas)
    expected = start = draw_noise((2, 3, 4), generators([0]))
    for timestep, sigma in zip(scheduler.timesteps, sigmas, strict=False):
        expected = scheduler.step(wavy(expected, sigma), timestep, expected).prev_sample
    torch.testing.assert_close(SOLVERS[solver](wavy, start, sigmas), expected, atol=1e-4, rtol=0)


def test_schedule_is_the_official_one():
    sigmas = Sampler(steps=40, shift=3).sigmas()
    assert [int(1000 * sigmas[i]) for i in (0, 1, 20, 38, 39, 40)] == [999, 991, 749, 136, 71, 0]


def test_guidance_adds_each_conditions_effect():
    def model(latents, timesteps, text):
        return (text + 10.0 * (timesteps[0, 0] == 0)).expand_as(latents)

    noise, history = torch.zeros(1, 1, 3, 1, 1), torch.full((1, 1, 1, 1, 1), 7.0)
    sampler = Sampler(steps=1, solver="euler", text_guidance=2, history_guidance=0.5)
    result = sampler.sample(model, noise, history, torch.tensor(1.0), torch.tensor(-3.0))
    velocity = 11 + 2 * (11 - 7) + 0.5 * (11 - 1)
    assert result.flatten().tolist() == pytest.approx([7, *[-sampler.sigmas()[0] * velocity] * 2])


@pytest.mark.parametrize("solver", ["euler", "unipc"])
def test_the_true_velocity_has_no_loss_and_samples_the_data(solver):
    clean, noise = draw_noise((3, 4, 2, 2), generators([1, 2])), draw_noise((3, 4, 2, 2), generators([3, 4]))

    def oracle(latents, timesteps, text):
        return (latents - clean) / (timesteps / 1000).clamp(min=1e-6)[:, None, :, None, None]

    sigmas = FlowMatching(history=2).sigmas(4, generators([5, 6]))
    assert flow_loss(oracle, clean, None, sigmas, noise).max() < 1e-8
    still = flow_loss(lambda x, t, c: torch.zeros_like(x), clean, None, sigmas, noise)
    torch.testing.assert_close(still, (noise - clean)[:, :, 2:].square().mean((1, 2, 3, 4)))
    sampled = Sampler(steps=8, solver=solver).sample(oracle, noise, clean[:, :, :2], None)
    torch.testing.assert_close(sampled, clean, atol=0.02, rtol=0)


def test_noise_levels_follow_the_settings_and_not_the_batch():
    flow = FlowMatching(shift=3, history=2, noisy_history=0.25)
    sigmas = flow.sigmas(5, generators(range(2000)))
    assert (sigmas[:, 0] == sigmas[:, 1]).all() and (sigmas[:, 2:] == sigmas[:, 4:]).all()
    assert (sigmas[:, 0] > 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert sigmas[:, 4].median() == pytest.approx(0.75, abs=0.02)
    assert torch.equal(flow.sigmas(5, generators([7])), sigmas[7:8])
    with pytest.raises(ValueError, match="none of 2"):
        flow.sigmas(2, generators([0]))


def test_a_noise_range_keeps_its_part_of_the_usual_levels():
    usual = FlowMatching(shift=5, history=0).sigmas(1, generators(range(4000)))
    for low, high in ((0, 0.875), (0.875, 1)):
        sigmas = FlowMatching(shift=5, noise_range=(low, high)).sigmas(2, generators(range(1000)))
        assert not sigmas[:, 0].any() and low < sigmas[:, 1].min() and sigmas.max() <= high + 1e-6
        assert abs(sigmas[:, 1].mean() - usual[(usual > low) & (usual <= high)].mean()) < 0.02
    with pytest.raises(ValueError, match="noise_range"):
        FlowMatching(noise_range=(875, 1000))


def test_diffusion_forcing():
    draws = generators(range(2000))
    sigmas = FlowMatching(1, noisy_history=0.5, goal=True, forcing="independent").sigmas(4, draws)
    assert torch.equal(sigmas[:, 0] == 0, sigmas[:, 3] == 0) and sigmas[:, 1:3].all()
    assert (sigmas[:, 0] == 0).float().mean() == pytest.approx(0.5, abs=0.04)
    assert (sigmas[sigmas[:, 0] > 0].T.corrcoef() - torch.eye(4)).abs().max() < 0.1

    flow = FlowMatching(forcing="rand_history")
    lengths = (flow.sigmas(13, draws) == 0).sum(1)
    assert (lengths.bincount() / 2000).tolist() == pytest.approx([0, 0.5, *[0.1] * 5], abs=0.03)
    assert flow.sigmas(3, draws)[:, 2].all()
    assert FlowMatching(goal=True, forcing="rand_history").sigmas(4, draws)[:, 2].all()


@pytest.mark.parametrize("given", [[], [0, -1], [2]])
def test_given_frames_and_conditions_reach_the_model(given):
    clean, noise = draw_noise((3, 4, 2, 2), generators([1])), draw_noise((3, 4, 2, 2), generators([2]))
    text = torch.zeros(1)

    def oracle(latents, timesteps, text, image):
        latents, side = latents.chunk(2, dim=1)
        assert torch.equal(latents[:, :, given], clean[:, :, given]) and (timesteps == 0).sum() == len(given)
        return (latents - side - image) / (timesteps / 1000).clamp(min=1e-6)[:, None, :, None, None]

    conditions = {"side": clean - 2, "image": torch.tensor(2.0)}
    sigmas = torch.full((1, 4), 0.5)
    sigmas[:, given] = 0
    assert flow_loss(oracle, clean, text, sigmas, noise, **conditions) < 1e-8
    history = clean[:, :, given] if given else None
    sampled = Sampler(steps=8).sample(oracle, noise, history, text, given=given, **conditions)
    torch.testing.assert_close(sampled, clean, atol=0.02, rtol=0)
    with pytest.raises(ValueError, match=r"not \[3, -1\]"):
        Sampler().sample(oracle, noise, clean[:, :, :2], text, given=[3, -1])


@pytest.mark.parametrize(("steps", "shift"), [(1, 3), (4, 5), (40, 3), (50, 1), (27, 12)])
@pytest.mark.parametrize("solver", ["euler", "unipc"])
def test_the_diffusers_schedule_gives_its_schedulers_result(solver, steps, shift):
    if solver == "unipc":
        scheduler = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift
        )
    else:
        scheduler = FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(steps)
    sampler = Sampler(steps, shift, solver, schedule="diffusers")
    assert sampler.timesteps() == pytest.approx(scheduler.timesteps.tolist(), abs=1e-3)
    expected = noise = draw_noise((2, 3, 4, 4), generators([0]))
    for timestep in scheduler.timesteps:
        expected = scheduler.step(wavy(expected, timestep / 1000), timestep, expected).prev_sample
    got = sampler.sample(lambda x, t, text: wavy(x, t[0, 0] / 1000), noise, None, torch.zeros(1))
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=0)
