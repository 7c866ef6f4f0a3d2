"""Reading and writing the transformer's files."""

import json
import os

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load_file, save_file

from kinoloom.models import LoRA, WanConfig, WanTransformer
from kinoloom.models.pretrained import TransformerWeights, WeightsError, write_transformer

CONFIG = WanConfig(128, 24, 1, 2, in_channels=12, out_channels=4, text_dim=8, image_dim=6)


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(0)
    return {name: 0.1 * torch.randn_like(each) for name, each in WanTransformer(CONFIG).state_dict().items()}


def holds(weights, state):
    return (
        weights.config == CONFIG
        and list(weights) == list(state)
        and all(map(torch.equal, weights.values(), state.values()))
    )


@pytest.mark.parametrize("shard_bytes", [200_000, 1 << 30])
def test_diffusers_reads_our_shards_and_we_read_its(state, tmp_path, shard_bytes):
    write_transformer(tmp_path / "ours", CONFIG, state.items(), "diffusers", shard_bytes=shard_bytes)
    assert (len(list(tmp_path.glob("ours/*.safetensors"))) > 5) == (shard_bytes < 1 << 30)
    theirs = WanTransformer3DModel.from_pretrained(tmp_path / "ours")
    converted = convert_wan_transformer_to_diffusers(dict(state))
    assert all(torch.equal(each, converted[name]) for name, each in theirs.state_dict().items())
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size=shard_bytes)
    assert holds(TransformerWeights(tmp_path / "theirs"), state)


def test_an_official_folder_keeps_its_heads_and_its_way(state, tmp_path):
    config = WanConfig(**vars(CONFIG) | {"num_heads": 4})
    write_transformer(tmp_path, config, state.items(), first_frame="replace_padded")
    assert load_file(tmp_path / "diffusion_pytorch_model.safetensors").keys() == state.keys()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    written = json.loads((tmp_path / "config.json").read_text())
    assert (written["model_type"], written["in_dim"], written["dim"]) == ("i2v", 12, 128)
    weights = TransformerWeights(tmp_path)
    assert (weights.config, weights.first_frame) == (config, "replace_padded")


def test_single_files_with_prefixes(state, tmp_path):
    save_file(
        {f"model.diffusion_model.{name}": each for name, each in state.items()}, tmp_path / "a.safetensors"
    )
    assert holds(TransformerWeights(tmp_path / "a.safetensors"), state)
    lightning = {f"model._orig_mod.{name}": each for name, each in state.items()}
    lightning |= {"clip.visual.patch_embedding.weight": torch.ones(2), "vae_mean": torch.ones(2)}
    torch.save({"state_dict": lightning, "epoch": 3}, tmp_path / "a.ckpt")
    assert holds(TransformerWeights(tmp_path / "a.ckpt"), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img_emb.emb_pos": torch.ones(1)}, "first-last-frame model"),
        ({"vace_patch_embedding.weight": torch.ones(1)}, "VACE model"),
        ({"blocks.0.ffn.0.scale_weight": torch.ones(1)}, "quantized model"),
        ({"blocks.1.norm3.bias": None}, "lacks blocks.1.norm3.bias"),
        ({"head.head.weight": None}, "lacks 'head.head.weight'"),
        ({"blocks.1.norm3.bias": torch.ones(3)}, r"blocks.1.norm3.bias is \[3\], not \[128\]"),
        ({"patch_embedding.weight": None}, "holds no Wan transformer"),
    ],
)
def test_other_weights_are_refused_by_name(state, tmp_path, change, message):
    save_file(
        {name: each for name, each in (state | change).items() if each is not None},
        tmp_path / "a.safetensors",
    )
    with pytest.raises(WeightsError, match=f"a.safetensors.*{message}"):
        TransformerWeights(tmp_path / "a.safetensors")


def test_damaged_files_are_named(state, tmp_path):
    write_transformer(tmp_path, CONFIG, state.items(), shard_bytes=200_000)
    shard = sorted(tmp_path.glob("*.safetensors"))[2]
    os.truncate(shard, 5000)
    with pytest.raises(WeightsError, match=f"{shard.name} cannot be read"):
        TransformerWeights(tmp_path)
    shard.unlink()
    with pytest.raises(WeightsError, match=f"names {shard.name}, which is not beside it"):
        TransformerWeights(tmp_path)
    torch.save(state, tmp_path / "a.pth")
    for size in (5000, 3, 0):
        os.truncate(tmp_path / "a.pth", size)
        with pytest.raises(WeightsError, match=r"a\.pth"):
            TransformerWeights(tmp_path / "a.pth")


def test_a_weights_file_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": Touch()}, tmp_path / "a.pth")
    with pytest.raises(WeightsError, match="could run code"):
        TransformerWeights(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_adapters_start_as_nothing_and_merge_exactly(state):
    model, merged, lora = WanTransformer(CONFIG), WanTransformer(CONFIG), LoRA(rank=2, alpha=6)
    model.load_state_dict(state)
    inputs = torch.randn(1, 12, 2, 4, 4), torch.tensor([500.0]), torch.randn(1, 3, 8), torch.randn(1, 2, 6)
    before = model(*inputs)
    lora.attach(model)
    torch.testing.assert_close(model(*inputs), before)
    adapters = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert len(adapters) == 2 * 12 * CONFIG.num_layers
    with torch.no_grad():
        for each in adapters.values():
            each.normal_(std=0.3)
        merged.load_state_dict(dict(lora.merged(state.items(), adapters)))
    assert (model(*inputs) - before).abs().max() > 0.01
    torch.testing.assert_close(merged(*inputs), model(*inputs), atol=1e-4, rtol=0)
