import pytest
import torch

from kinoloom.models import (
    Sampler,
    SearchNetwork,
    SearchPolicy,
    WanConfig,
    WanPolicy,
    WanTransformer,
    WanWorld,
    policy_losses,
    sample_policy,
)


def randomized(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


@pytest.fixture
def video():
    torch.manual_seed(0)
    return randomized(WanTransformer(WanConfig(24, 30, 2, 2, in_channels=4, out_channels=4, text_dim=6)))


def inputs():
    return torch.randn(2, 4, 3, 4, 6), torch.tensor([[0.0, 500, 500], [0, 20, 20]]), torch.randn(2, 5, 6)


def test_a_new_world_model_is_its_video_model_and_can_learn_from_actions(video):
    world, given, robots = WanWorld(video, (2, 3), 4 * 3, embodiments=2), inputs(), torch.tensor([0, 1])
    actions = torch.randn(2, 8, 3)
    before = world(*given, actions=actions, embodiment=robots)
    assert torch.equal(before, video(*given))
    before.square().mean().backward()
    torch.optim.SGD(world.conditioning.parameters(), 1.0).step()
    assert not torch.allclose(
        *(world(*given, actions=each, embodiment=robots) for each in (actions, -actions))
    )


@pytest.mark.parametrize("steps", [1, 4, 6, 13])
def test_every_step_of_a_chunk_has_its_own_input_and_output(video, steps):
    policy, (latents, timesteps, text) = randomized(WanPolicy(video, (2, 3), steps, 2, 3)), inputs()
    timesteps, actions = timesteps[:, [0, 1, 2, 2]], torch.randn(2, steps, 2, requires_grad=True)
    velocity, made = policy(
        latents,
        timesteps,
        text,
        actions=actions,
        state=torch.randn(2, 3),
        embodiment=torch.zeros(2, dtype=int),
    )
    assert velocity.shape == latents.shape and made.unique().numel() == actions.numel()
    velocity.square().sum().backward()
    assert actions.grad.all()


def test_padding_and_absent_dimensions_are_not_counted():
    def model(latents, timesteps, text, actions):
        assert not actions[0, :, 1].any() and not actions[1].any()
        return torch.zeros_like(latents), torch.zeros_like(actions)

    clean = (
        torch.arange(3.0).view(1, 1, 3, 1, 1).expand(2, 1, 3, 2, 2),
        torch.arange(6.0).view(3, 2).expand(2, 3, 2),
    )
    counted_actions = torch.zeros(2, 3, 2, dtype=bool)
    counted_actions[0, :2, 0] = True
    counted = torch.tensor([[True, True, False], [True, True, True]]), counted_actions
    sigmas = torch.tensor([0, 0.5, 0.5, 0.5]).expand(2, 4)
    video, actions = policy_losses(model, clean, tuple(map(torch.zeros_like, clean)), counted, sigmas, None)
    assert video.tolist() == [1, 2.5] and actions.tolist() == [2, 0]


@pytest.mark.parametrize("solver", ["euler", "unipc"])
def test_sampling_follows_the_exact_flow_to_its_data(solver):
    latents, chunk = torch.randn(2, 3, 3, 2, 2), torch.randn(2, 4, 2)
    present = torch.tensor([[[True, True]], [[True, False]]])
    sampler = Sampler(4, solver=solver)
    sigma_at = dict(zip(sampler.timesteps(), sampler.sigmas(), strict=False))

    def model(noisy, timesteps, text, actions):
        assert timesteps[0, 0] == 0 and torch.equal(noisy[:, :, 0], latents[:, :, 0])
        sigma = sigma_at[timesteps[0, -1].item()]
        return (noisy - latents) / sigma, chunk

    noise = torch.randn_like(latents), torch.randn_like(chunk)
    made = sample_policy(model, sampler, noise, latents[:, :, :1], present, None, None)
    torch.testing.assert_close(made, (latents, chunk * present), atol=1e-4, rtol=0)


def corridor(positions):
    """One row of 8 cells with the goal in the first, and a network that labels one more cell with 3."""
    observations = torch.zeros(len(positions), 1, 8, 3)
    observations[:, 0, 0, 1], observations[range(len(positions)), 0, positions, 2] = 1, 1
    passes = []

    def network(seen, maps):
        passes.append(len(seen))
        reached = ((maps == 3) | (seen[..., 1] == 1)).cumprod(-1).bool()
        following = torch.where(reached.roll(1, -1) & (seen[..., 1] == 0), 3, maps)
        return torch.nn.functional.one_hot(following, 5).float()

    return observations, network, passes


def test_the_search_stops_in_each_maze_when_its_agent_has_an_action():
    observations, network, passes = corridor([1, 3, 7])
    policy = SearchPolicy(network)
    assert policy.act(observations, torch.tensor([True, True, False])).tolist() == [3, 3, 0]
    policy.act(observations[:1])
    assert passes == [2, 1, 1, 1] and policy.fallbacks == 0

    observations, network, passes = corridor([3])
    keeping = SearchPolicy(network, keep_map=True)
    assert [keeping.act(observations).item() for _ in range(2)] == [3, 3] and len(passes) == 3


def test_at_the_limit_moves_are_random_seeded_and_counted():
    observations, network, passes = corridor([2] + [7] * 30)
    policies = [SearchPolicy(network, max_bfs_steps=2, seed=seed) for seed in (1, 1, 2)]
    first, again, other = (policy.act(observations).tolist() for policy in policies)
    assert first == again != other and first[0] == 3 and set(first) == {0, 1, 2, 3}
    assert policies[0].fallbacks == 30 and len(passes) == 6


def test_the_search_network_takes_any_size():
    logits = SearchNetwork()(torch.zeros(2, 7, 19, 3), torch.full((2, 7, 19), 4))
    assert logits.shape == (2, 7, 19, 5)
