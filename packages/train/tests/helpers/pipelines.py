"""Wan pipelines of diffusers with random weights, which stand in for the published ones."""

import string

import diffusers
import torch
import transformers

from kinoloom.models.pretrained import vae

VAE_2_2 = {
    "decoder_base_dim": 4,
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": [float(word) for word in vae._MEAN_2_2.split()],
    "latents_std": [float(word) for word in vae._STD_2_2.split()],
}


def random_pipeline(kind):
    """Like Wan 2.1 "t2v" or "i2v", or like Wan 2.2 "ti2v" or "experts" (which is I2V-A14B)."""
    torch.manual_seed(0)
    channels = 48 if kind == "ti2v" else 16
    letters = [(letter, -3.0) for letter in "▁&" + string.ascii_letters]
    text = transformers.UMT5Config(vocab_size=64, d_model=12, d_kv=4, d_ff=12, num_layers=2, num_heads=2)
    parts = {
        "tokenizer": transformers.T5TokenizerFast(
            vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *letters], extra_ids=0
        ),
        "text_encoder": transformers.UMT5EncoderModel(text),
        "vae": diffusers.AutoencoderKLWan(base_dim=4, **VAE_2_2 if kind == "ti2v" else {}),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }
    for name in ("transformer", "transformer_2") if kind == "experts" else ("transformer",):
        parts[name] = diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=12,
            in_channels=36 if kind in ("i2v", "experts") else channels,
            out_channels=channels,
            text_dim=12,
            freq_dim=16,
            ffn_dim=20,
            num_layers=2,
            **{"image_dim": 10, "added_kv_proj_dim": 24} if kind == "i2v" else {},
        )
    if kind == "t2v":
        return diffusers.WanPipeline(**parts)
    if kind == "i2v":
        sizes = {"hidden_size": 10, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 1}
        tower = transformers.CLIPVisionConfig(**sizes, image_size=28, patch_size=14, hidden_act="gelu")
        parts["image_encoder"] = transformers.CLIPVisionModel(tower)
        parts["image_processor"] = transformers.CLIPImageProcessor(
            size={"height": 28, "width": 28}, do_center_crop=False
        )
    boundary = 0.9 if kind == "experts" else None
    return diffusers.WanImageToVideoPipeline(
        **parts, expand_timesteps=kind == "ti2v", boundary_ratio=boundary
    )
