"""Wan's VAE, through diffusers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..encoders import require_fit
from ..wan.layouts import renamed
from .errors import reading, using_extra
from .files import TensorFiles
from .loading import load_whole, quietly

_MEAN_2_2 = """
-0.2289 -0.0052 -0.1323 -0.2339 -0.2799 0.0174 0.1838 0.1557 -0.1382 0.0542 0.2813 0.0891 0.1570 -0.0098
0.0375 -0.1825 -0.2246 -0.1207 -0.0698 0.5109 0.2665 -0.2108 -0.2158 0.2502 -0.2055 -0.0322 0.1109
0.1567 -0.0729 0.0899 -0.2799 -0.1230 -0.0313 -0.1649 0.0117 0.0723 -0.2839 -0.2083 -0.0520 0.3748
0.0152 0.1957 0.1433 -0.2944 0.3573 -0.0548 -0.1681 -0.0667
"""
_STD_2_2 = """
0.4765 1.0364 0.4514 1.1677 0.5313 0.4990 0.4818 0.5013 0.8158 1.0344 0.5894 1.0901 0.6885 0.6165 0.8454
0.4978 0.5759 0.3523 0.7135 0.6804 0.5833 1.4146 0.8986 0.5659 0.7069 0.5338 0.4889 0.4917 0.4069 0.4999
0.6866 0.4093 0.5709 0.6065 0.6415 0.4944 0.5726 1.2042 0.5458 1.6887 0.3971 1.0600 0.3943 0.5537 0.5444
0.4089 0.7468 0.7744
"""
"""The statistics of Wan 2.2's latents, which its official file lacks. diffusers' defaults are Wan 2.1's."""

_TO_OFFICIAL = (
    (r"\.conv1\.", ".residual.2."),
    (r"\.conv2\.", ".residual.6."),
    (r"\.norm1\.", ".residual.0."),
    (r"\.norm2\.", ".residual.3."),
    (r"\.conv_shortcut\.", ".shortcut."),
    (r"^quant_conv\.", "conv1."),
    (r"^post_quant_conv\.", "conv2."),
    (r"\.conv_in\.", ".conv1."),
    (r"\.norm_out\.", ".head.0."),
    (r"\.conv_out\.", ".head.2."),
    (r"\.mid_block\.resnets\.0\.", ".middle.0."),
    (r"\.mid_block\.attentions\.0\.", ".middle.1."),
    (r"\.mid_block\.resnets\.1\.", ".middle.2."),
    (r"\.(down|up)_blocks\.", r".\1samples."),
)


class WanVAE(nn.Module):
    """A `VideoCodec` of diffusers' `AutoencoderKLWan`: the posterior's mean, normalized, as float32."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, settings = model, model.config
        self.channels: int = settings.z_dim
        side = settings.scale_factor_spatial or 8
        self.stride: tuple[int, int, int] = (4, side, side)
        self._encodes_in_bfloat16 = False
        self.register_buffer("mean", torch.tensor(settings.latents_mean).view(self.channels, 1, 1, 1))
        self.register_buffer("std", torch.tensor(settings.latents_std).view(self.channels, 1, 1, 1))

    @classmethod
    def load(cls, path: Path) -> "WanVAE":
        """From diffusers' folder, or the official file."""
        with using_extra():
            from diffusers import AutoencoderKLWan
            from diffusers.utils import logging
        with reading(path), quietly(logging):
            if path.is_dir():
                return cls(load_whole(AutoencoderKLWan, path).float())
            stored = TensorFiles(path)
            with torch.device("meta"):
                model = AutoencoderKLWan(**_settings(stored.shapes))
            names = {name: official_name(name, model.config) for name in model.state_dict()}
            model.load_state_dict({name: stored[key].float() for name, key in names.items()}, assign=True)
            return cls(model.requires_grad_(False).eval())

    def speed_up_encoding(self, dtype: torch.dtype, *, compiled: bool) -> None:
        """Encode with convolutions in `dtype`, with their channels last, and through `torch.compile`."""
        self._encodes_in_bfloat16 = dtype == torch.bfloat16
        for layer in self.model.encoder.modules():
            if isinstance(layer, nn.Conv2d | nn.Conv3d):
                layout = torch.channels_last_3d if isinstance(layer, nn.Conv3d) else torch.channels_last
                layer.to(memory_format=layout)  # type: ignore[call-overload]
        if compiled:
            self.model.encoder.compile()

    def save(self, pipeline: Path) -> None:
        self.model.save_pretrained(pipeline / "vae")

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        require_fit(video, self.stride)
        with torch.autocast(video.device.type, torch.bfloat16, enabled=self._encodes_in_bfloat16):
            latents: Tensor = self.model.encode(video.float().contiguous()).latent_dist.mode()
        return (latents.float() - self.mean) / self.std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        with torch.autocast(latents.device.type, enabled=False):
            video: Tensor = self.model.decode(latents.float() * self.std + self.mean).sample
        return video.clamp(-1, 1)


def _settings(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    width, inputs = shapes["encoder.conv1.weight"][:2]
    settings: dict[str, Any] = {"base_dim": width, "z_dim": shapes["conv2.weight"][0]}
    if inputs == 3:
        return settings
    return settings | {
        "decoder_base_dim": shapes["decoder.head.0.gamma"][0],
        "is_residual": True,
        "in_channels": inputs,
        "out_channels": inputs,
        "patch_size": 2,
        "scale_factor_spatial": 16,
        "latents_mean": [float(word) for word in _MEAN_2_2.split()],
        "latents_std": [float(word) for word in _STD_2_2.split()],
    }


def official_name(name: str, settings: Any) -> str:
    """The official name of one of diffusers' tensors. There, a stage's resampler follows its blocks."""

    def numbered(match: re.Match[str]) -> str:
        way, stage, block = match.groups()
        blocks = settings.num_res_blocks + (way == "up")
        index = blocks if block is None else int(block)
        if settings.is_residual:
            return f"{way}samples.{stage}.{way}samples.{index}"
        return f"{way}samples.{int(stage) * (blocks + 1) + index}"

    stages = r"(down|up)samples\.(\d+)\.(?:resnets\.(\d+)|\1samplers\.0|\1sampler)"
    return re.sub(stages, numbered, renamed(name, _TO_OFFICIAL))
