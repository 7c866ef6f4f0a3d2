"""The names that diffusers gives to the same tensors, and the `config.json` of both layouts."""

import re
from collections.abc import Iterable
from typing import Any

from .config import WanConfig

_TO_DIFFUSERS = (
    (r"^time_embedding\.0\.", "condition_embedder.time_embedder.linear_1."),
    (r"^time_embedding\.2\.", "condition_embedder.time_embedder.linear_2."),
    (r"^time_projection\.1\.", "condition_embedder.time_proj."),
    (r"^text_embedding\.0\.", "condition_embedder.text_embedder.linear_1."),
    (r"^text_embedding\.2\.", "condition_embedder.text_embedder.linear_2."),
    (r"^img_emb\.proj\.0\.", "condition_embedder.image_embedder.norm1."),
    (r"^img_emb\.proj\.1\.", "condition_embedder.image_embedder.ff.net.0.proj."),
    (r"^img_emb\.proj\.3\.", "condition_embedder.image_embedder.ff.net.2."),
    (r"^img_emb\.proj\.4\.", "condition_embedder.image_embedder.norm2."),
    (r"^head\.modulation$", "scale_shift_table"),
    (r"^head\.head\.", "proj_out."),
    (r"\.modulation$", ".scale_shift_table"),
    (r"\.self_attn\.", ".attn1."),
    (r"\.cross_attn\.", ".attn2."),
    (r"\.([qkv])\.", r".to_\1."),
    (r"\.o\.", ".to_out.0."),
    (r"\.([kv])_img\.", r".add_\1_proj."),
    (r"\.norm_k_img\.", ".norm_added_k."),
    (r"\.norm3\.", ".norm2."),
    (r"\.ffn\.0\.", ".ffn.net.0.proj."),
    (r"\.ffn\.2\.", ".ffn.net.2."),
)


def renamed(name: str, renames: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def diffusers_name(name: str) -> str:
    """The name in diffusers' `WanTransformer3DModel` of one of our parameters."""
    return renamed(name, _TO_DIFFUSERS)


def diffusers_config(config: WanConfig) -> dict[str, Any]:
    return _common(config) | {
        "_class_name": "WanTransformer3DModel",
        "num_attention_heads": config.num_heads,
        "attention_head_dim": config.head_dim,
        "in_channels": config.in_channels,
        "out_channels": config.out_channels,
        "image_dim": config.image_dim,
        "added_kv_proj_dim": config.image_dim and config.dim,
    }


def official_config(config: WanConfig) -> dict[str, Any]:
    plain = "ti2v" if config.out_channels == 48 else "t2v"
    return _common(config) | {
        "_class_name": "WanModel",
        "model_type": "i2v" if config.in_channels > config.out_channels or config.image_dim else plain,
        "dim": config.dim,
        "num_heads": config.num_heads,
        "in_dim": config.in_channels,
        "out_dim": config.out_channels,
        "text_len": 512,
    }


def _common(config: WanConfig) -> dict[str, Any]:
    sizes = {name: getattr(config, name) for name in ("ffn_dim", "freq_dim", "text_dim", "num_layers", "eps")}
    return sizes | {"patch_size": [1, *config.patch_size]}
