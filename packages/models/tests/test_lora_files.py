"""LoRA files in the forms of other programs, against the products of their matrices."""

import json

import pytest
import torch
from safetensors.torch import save_file

from kinoloom.models import LoRA, WanConfig, WanTransformer
from kinoloom.models.pretrained import LoraFile, WeightsError

CONFIG = WanConfig(dim=12, ffn_dim=10, num_heads=2, num_layers=2, text_dim=6, freq_dim=8)
DOWN, UP = torch.arange(20.0).view(2, 10) / 20, torch.arange(24.0).view(12, 2) / 24
WAN, DIFFUSERS = "blocks.1.ffn.2", "blocks.1.ffn.net.2"


def pair(layer=f"diffusion_model.{WAN}", down="lora_A", up="lora_B"):
    return {f"{layer}.{down}.weight": DOWN, f"{layer}.{up}.weight": UP}


def peft(**settings):
    return {"lora_adapter_metadata": json.dumps(settings)}


def opened(folder, tensors, metadata=None):
    save_file({key: each.clone() for key, each in tensors.items()}, folder / "a.safetensors", metadata)
    return LoraFile(folder / "a.safetensors", CONFIG)


def changes(file):
    zeros = {name: torch.zeros_like(each) for name, each in WanTransformer(CONFIG).state_dict().items()}
    return {name: each for name, each in file.merged(zeros.items()) if each.any()}


def test_every_form_gives_its_product_at_its_scale(tmp_path):
    kohya, theirs = "lora_unet_blocks_1_ffn_2", pair(f"transformer.{DIFFUSERS}")
    for tensors, metadata, scale in [
        (pair(), None, 1),
        (pair() | {f"diffusion_model.{WAN}.alpha": torch.tensor(6)}, None, 3),
        (pair(kohya, "lora_down", "lora_up") | {f"{kohya}.alpha": torch.tensor(1.0)}, None, 0.5),
        (pair(WAN, "lora_A.default", "lora_B.default"), None, 1),
        (pair(f"base_model.model.{DIFFUSERS}"), peft(lora_alpha=8), 4),
        (theirs, peft(**{"transformer.lora_alpha": 8, "transformer.alpha_pattern": {"net.2": 5}}), 2.5),
        (theirs, peft(lora_alpha=2, use_rslora=True), 2**0.5),
    ]:
        file, model = opened(tmp_path, tensors, metadata), WanTransformer(CONFIG)
        torch.testing.assert_close(changes(file), {f"{WAN}.weight": scale * UP @ DOWN})
        LoRA(rank=3, alpha=12).attach(model)
        file.fill(model)
        layer = model.get_submodule(WAN)
        torch.testing.assert_close(4 * layer.lora_B @ layer.lora_A, scale * UP @ DOWN)
        assert layer.lora_A[2].any() and not model.blocks[0].ffn[2].lora_B.any()


def test_the_settings_beside_a_file_of_peft_count(tmp_path):
    save_file(pair(f"base_model.model.{DIFFUSERS}"), tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 6}')
    found = changes(LoraFile(tmp_path / "adapter_model.safetensors", CONFIG))
    torch.testing.assert_close(found, {f"{WAN}.weight": 3 * UP @ DOWN})


def test_biases_and_whole_differences_are_added(tmp_path):
    ones, at = torch.ones(12), "diffusion_model"
    more = {
        f"{at}.{WAN}.lora_B.bias": ones,
        f"{at}.blocks.0.norm3.diff": ones,
        f"{at}.patch_embedding.diff_b": ones,
    }
    file = opened(tmp_path, pair() | more | {f"{at}.blocks.1.norm3.diff": 0 * ones}, peft(lora_alpha=4))
    added = {f"{WAN}.bias": 2 * ones, "blocks.0.norm3.weight": ones, "patch_embedding.bias": ones}
    torch.testing.assert_close(changes(file), added | {f"{WAN}.weight": 2 * UP @ DOWN})
    assert file.differences.keys() == added.keys()


def test_what_cannot_be_applied_is_refused_by_name(tmp_path):
    up = f"diffusion_model.{WAN}.lora_B.weight"
    for tensors, metadata, message in [
        (pair() | {f"diffusion_model.{WAN}.dora_scale": UP}, None, "a DoRA"),
        (pair() | pair("lora_te_encoder_block_0", "lora_down", "lora_up"), None, "the text encoder"),
        (pair() | {"extra": UP}, None, "holds extra, which no plain LoRA has"),
        (pair("blocks.2.ffn.2"), None, "no layer for blocks.2.ffn.2"),
        (pair("blocks.1.ffn.0"), None, r"blocks.1.ffn.0 is \[10, 12\]"),
        (pair() | pair(DIFFUSERS), None, "holds both"),
        ({up: UP}, None, "lacks the down matrix"),
        (pair() | {up: UP / 0}, None, "not finite"),
        (pair(), peft(init_lora_weights="pissa_niter_4"), "changed base weights"),
        (pair(), peft(lora_alpha=1, alpha_pattern={"(": 2}), "alpha_pattern"),
        (pair(), {"kinoloom.version": "2"}, "upgrade"),
        ({"patch_embedding.weight": UP}, None, "whole weights"),
        ({}, None, "no tensors"),
    ]:
        with pytest.raises(WeightsError, match=message):
            opened(tmp_path, tensors, metadata)
    torch.save(pair() | {f"diffusion_model.{WAN}.alpha": 4.0}, tmp_path / "a.pt")
    with pytest.raises(WeightsError, match="alpha"):
        LoraFile(tmp_path / "a.pt", CONFIG)
