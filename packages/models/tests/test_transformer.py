import pytest
import torch
from diffusers import WanTransformer3DModel
from torch.utils.flop_counter import FlopCounterMode

from kinoloom.models import LoRA, WanConfig, WanTransformer
from kinoloom.models.kernels.cpu_gelu import CpuGELU
from kinoloom.models.wan.layouts import diffusers_name
from kinoloom.models.wan.memory import block_memory
from kinoloom.models.wan.padding import collapse

SMALL = {"ffn_dim": 80, "num_layers": 2, "text_dim": 24, "out_channels": 6}


def randomized(config):
    """Every weight is perturbed: the zero head of a fresh model would hide any error."""
    torch.manual_seed(0)
    model = WanTransformer(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def reference_for(config):
    return WanTransformer3DModel(
        num_attention_heads=config.num_heads,
        attention_head_dim=config.head_dim,
        in_channels=config.in_channels,
        out_channels=config.out_channels,
        text_dim=config.text_dim,
        ffn_dim=config.ffn_dim,
        num_layers=config.num_layers,
        image_dim=config.image_dim,
        added_kv_proj_dim=config.image_dim and config.dim,
    )


@pytest.mark.parametrize("per_frame", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        WanConfig(dim=96, num_heads=3, in_channels=6, **SMALL),
        WanConfig(dim=256, num_heads=2, in_channels=10, image_dim=20, **SMALL),
        WanConfig(dim=256, num_heads=2, in_channels=6, **SMALL | {"ffn_dim": 512}),
    ],
    ids=["text", "clip", "few keys"],
)
def test_output_and_gradients_equal_diffusers(config, per_frame):
    ours, theirs = randomized(config), reference_for(config)
    theirs.load_state_dict({diffusers_name(name): value for name, value in ours.state_dict().items()})
    latents, text = torch.randn(2, config.in_channels, 3, 18, 20), torch.randn(2, 512, config.text_dim)
    text[0, 9:] = text[1, 40:] = 0
    image = config.image_dim and torch.randn(2, 257, config.image_dim)
    timesteps = torch.tensor([[0.0, 999.0, 412.5], [3.0, 70.0, 997.0]] if per_frame else [999.0, 31.5])

    got = ours(latents, timesteps, text, image)
    per_token = timesteps.repeat_interleave(9 * 10, dim=1) if per_frame else timesteps
    expected = theirs(latents, per_token, text, image).sample
    assert expected.abs().max() > 1
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)

    with torch.no_grad():
        torch.testing.assert_close(ours(latents, timesteps, text, image), got, atol=1e-6, rtol=0)

    got.square().mean().backward()
    expected.square().mean().backward()
    for name, parameter in ours.named_parameters():
        reference = theirs.get_parameter(diffusers_name(name))
        torch.testing.assert_close(parameter.grad, reference.grad, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("preset", "count"),
    [
        ("Wan2.1-T2V-1.3B", 1_418_996_800),
        ("wan2.1-t2v-14b", 14_288_491_584),
        ("wan2.1-i2v-14b", 16_394_878_784),
        ("wan2.2-ti2v-5b", 4_999_787_712),
        ("wan2.2-t2v-a14b", 14_288_491_584),
        ("wan2.2-i2v-a14b", 14_288_901_184),
    ],
)
def test_presets_have_the_shapes_of_diffusers(preset, count):
    config = WanConfig.preset(preset)
    with torch.device("meta"):
        ours, theirs = WanTransformer(config), reference_for(config)
    assert config.head_dim == 128 and not list(ours.buffers())
    assert sum(parameter.numel() for parameter in ours.parameters()) == count
    shapes = {diffusers_name(name): value.shape for name, value in ours.state_dict().items()}
    assert shapes == {name: value.shape for name, value in theirs.state_dict().items()}


@pytest.mark.parametrize("preset", ["wan2.2-ti2v-5b", "wan2.1-i2v-14b"])
def test_flops_are_what_torch_counts_in_diffusers(preset):
    config = WanConfig.preset(preset, num_layers=2)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        latents, text = torch.empty(1, config.in_channels, 1, 60, 104), torch.empty(1, 512, 4096)
        reference_for(config)(latents, torch.empty(1), text, config.image_dim and torch.empty(1, 257, 1280))
    assert config.flops((1, 60, 104)) == counter.get_total_flops()


def test_bfloat16_weights_still_tell_neighbouring_timesteps_apart():
    model = randomized(WanConfig(dim=64, num_heads=2, in_channels=6, **SMALL))
    latents, text = torch.randn(1, 6, 2, 4, 4), torch.randn(1, 5, 24)
    exact = model(latents, torch.tensor([999.0]), text)
    model.bfloat16()
    first, second = (model(latents, torch.tensor([t]), text) for t in (999.0, 1000.0))
    assert first.dtype == torch.float32
    assert (first - exact).abs().mean() < 0.02 < (second - exact).abs().mean()


@pytest.mark.parametrize(("used", "kept"), [(0, 32), (30, 32), (31, 64), (478, 480), (479, 512), (512, 512)])
def test_collapsed_padding_keeps_its_weight_in_bfloat16(used, kept):
    text = torch.zeros(2, 512, 3)
    text[1, :used] = torch.randn(used, 3)
    rows, bias = collapse(text)
    assert rows.shape[1] == kept and (bias is None) == (kept == 512)
    if bias is not None:
        assert not bias[..., :used].any()
        assert bias.bfloat16().float().exp().sum().item() == pytest.approx(512, rel=5e-4)
    assert collapse(text.requires_grad_())[0] is text


def test_the_cpus_gelu_is_pytorchs():
    x = torch.cat([torch.linspace(-12, 12, 300_000), torch.tensor([-1e4, 1e4])]).requires_grad_()
    incoming = torch.randn_like(x)
    got, expected = CpuGELU.apply(x), torch.nn.functional.gelu(x.double(), approximate="tanh").float()
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, incoming) for y in (got, expected)))


@torch.no_grad()
def test_hooks_see_every_layer_and_keep_what_they_saw():
    model, seen = randomized(WanConfig(dim=32, num_heads=2, in_channels=6, **SMALL | {"ffn_dim": 9000})), {}
    layers = {module for module in model.modules() if isinstance(module, torch.nn.Linear)}
    for layer in layers:
        layer.register_forward_hook(lambda layer, _, out: seen.update({layer: (out, out.clone())}))
    model(torch.randn(1, 6, 2, 8, 8), torch.ones(1), torch.randn(1, 5, 24))
    assert set(seen) == layers and all(torch.equal(*pair) for pair in seen.values())


def test_a_block_compiles_whole_and_computes_the_same():
    model = randomized(WanConfig(dim=32, num_heads=2, in_channels=6, image_dim=8, **SMALL))
    text = torch.randn(1, 70, 24) * (torch.arange(70) < 5)[:, None]
    inputs = torch.randn(1, 6, 2, 4, 6), 1000 * torch.rand(1, 2), text, torch.randn(1, 3, 8)
    expected = model(*inputs)
    model.blocks[0].compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(model(*inputs), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("image_dim", "frozen"), [(None, False), (8, False), (None, True)])
def test_a_blocks_memory_is_what_autograd_keeps(dtype, image_dim, frozen, monkeypatch):
    monkeypatch.setattr("kinoloom.models.kernels._FEW_QUERIES", 0)  # As for any clip whose memory matters.
    config = WanConfig(dim=64, num_heads=2, in_channels=6, image_dim=image_dim, **SMALL)
    model, kept = WanTransformer(config).to(dtype), {}
    if frozen:
        LoRA(rank=1).attach(model, dtype)

    def keep(tensor):
        if tensor.numel() >= 200 * 64:  # Smaller ones do not grow with the tokens, or hardly.
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    def watched(*inputs, forward=model.blocks[1].forward):
        with torch.autograd.graph.saved_tensors_hooks(keep, id):
            return forward(*inputs)

    model.blocks[1].forward = watched
    inputs = torch.randn(1, 6, 2, 20, 20), torch.ones(1), torch.randn(1, 20, 24)
    model(*inputs, image_dim and torch.randn(1, 3, 8))
    assert sum(map(len, kept.values())) == block_memory(config, 200, 0, dtype, frozen=frozen).kept


def test_wrong_shapes_are_named():
    with pytest.raises(ValueError, match="num_heads = 5"):
        WanConfig(dim=64, num_heads=5)
    with pytest.raises(ValueError, match=r"wan2\.2-ti2v-5b"):
        WanConfig.preset("5b")
    model = WanTransformer(WanConfig(dim=32, num_heads=2, in_channels=6, **SMALL))
    text = torch.zeros(1, 2, 24)
    with pytest.raises(ValueError, match="5x4"):
        model(torch.zeros(1, 6, 2, 5, 4), torch.zeros(1), text)
    with pytest.raises(ValueError, match=r"\[1, 2\]"):
        model(torch.zeros(1, 6, 2, 4, 4), torch.zeros(1, 3), text)
