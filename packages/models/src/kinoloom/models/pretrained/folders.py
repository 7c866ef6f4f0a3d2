"""Whole models in either layout: a trained transformer among the other parts of the model it began as."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..sampling import Sampler
from ..wan.config import WanConfig
from .files import read_json, write_json
from .source import EXPERTS, Pretrained
from .transformer import write_transformer

_COMPONENTS = {
    "vae": {"vae": ["diffusers", "AutoencoderKLWan"]},
    "text": {
        "text_encoder": ["transformers", "UMT5EncoderModel"],
        "tokenizer": ["transformers", "T5TokenizerFast"],
    },
    "image": {
        "image_encoder": ["transformers", "CLIPVisionModel"],
        "image_processor": ["transformers", "CLIPImageProcessor"],
    },
}
_TRANSFORMER = ["diffusers", "WanTransformer3DModel"]


def write_official(
    folder: Path,
    base: Pretrained,
    config: WanConfig,
    tensors: Iterable[tuple[str, Tensor]],
    *,
    first_frame: str | None = None,
    expert: str | None = None,
) -> None:
    """Write a transformer, any other expert of `base`, and its encoders if it has the official layout too."""
    inside = EXPERTS["official"][expert] if expert else ""
    write_transformer(folder / inside, config, tensors, first_frame=first_frame)
    if expert:
        _write_other_expert(folder, base, expert, "official")
    if base.layout == "official":
        for encoder in _encoders(config):
            _copy_encoder(folder, base, encoder)


def write_pipeline(
    folder: Path,
    base: Pretrained,
    config: WanConfig,
    tensors: Iterable[tuple[str, Tensor]],
    sampler: Sampler,
    *,
    first_frame: str | None = None,
    expert: str | None = None,
) -> None:
    """Write a folder that diffusers loads: a transformer, `sampler`'s scheduler and the rest of `base`.

    Without a way to give the `first_frame`, the pipeline is that for text to video.
    """
    if first_frame == "replace_padded":
        # No pipeline pads with zeros, and weights that meet only zeros can go.
        config, first_frame = replace(config, in_channels=config.out_channels), "replace"
        tensors = _narrowed(tensors, config.in_channels)
    inside = EXPERTS["diffusers"][expert or "high"]
    write_transformer(folder / inside, config, tensors, "diffusers", first_frame=first_frame)
    scheduler = _scheduler(sampler)
    write_json(folder / "scheduler" / "scheduler_config.json", scheduler)
    index: dict[str, Any] = {
        "_class_name": "WanImageToVideoPipeline" if first_frame else "WanPipeline",
        "_diffusers_version": "0.35.0",
        "expand_timesteps": first_frame == "replace",
        "scheduler": ["diffusers", scheduler["_class_name"]],
        "transformer": _TRANSFORMER,
    }
    if expert:
        _write_other_expert(folder, base, expert, "diffusers")
        boundary = base.boundary(image_to_video=config.in_channels > config.out_channels)
        index |= {"transformer_2": _TRANSFORMER, "boundary_ratio": boundary}
    for encoder in _encoders(config):
        index |= _write_encoder(folder, base, encoder)
    write_json(folder / "model_index.json", index)


def _encoders(config: WanConfig) -> tuple[str, ...]:
    return ("vae", "text", "image") if config.image_dim else ("vae", "text")


def _write_other_expert(folder: Path, base: Pretrained, expert: str, layout: str) -> None:
    other = "low" if expert == "high" else "high"
    weights = base.transformer(other)
    write_transformer(folder / EXPERTS[layout][other], weights.config, weights.items(), layout)


def _narrowed(tensors: Iterable[tuple[str, Tensor]], channels: int) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        yield name, tensor[:, :channels] if name == "patch_embedding.weight" else tensor


def _scheduler(sampler: Sampler) -> dict[str, Any]:
    if sampler.solver == "euler":
        return {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": sampler.shift}
    return {
        "_class_name": "UniPCMultistepScheduler",
        "prediction_type": "flow_prediction",
        "use_flow_sigmas": True,
        "flow_shift": sampler.shift,
    }


def _copy_encoder(folder: Path, base: Pretrained, encoder: str) -> None:
    """Copies, not links: whoever saves over the new folder must not change the old one."""
    for file in base.files(encoder):
        copy = folder / file.relative_to(base.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _write_encoder(folder: Path, base: Pretrained, encoder: str) -> dict[str, Any]:
    """Write an encoder in diffusers' layout, and return its entries for `model_index.json`."""
    if base.layout == "diffusers":
        _copy_encoder(folder, base, encoder)
        index = read_json(base.folder / "model_index.json")
        return {name: index.get(name, usual) for name, usual in _COMPONENTS[encoder].items()}
    if encoder == "vae":
        base.vae().save(folder)
    else:
        (base.text_encoder() if encoder == "text" else base.image_encoder()).save(folder)
    return _COMPONENTS[encoder]
