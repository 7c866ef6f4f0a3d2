"""The memory of a Wan run, from its config and at most the headers of its files."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from kinoloom.models import block_memory
from kinoloom.models.pretrained import TensorFiles

from ...checkpoint.metadata import is_within
from ...data.clips import clip_rules
from ...data.members import catalogue_rules
from ...distributed.precision import compute_dtype
from ..base import Work
from ..footprint import Footprint, Part
from .config import WanI2VConfig
from .encoders import IMAGE_TOKENS, clips_at_once, vae_dtype
from .pretrained_source import PretrainedSource
from .spec import ModelSpec

_UMT5, _CLIP = 5_680_910_336, 632_000_000
_VAES = {8: (126_892_531, 14_200, 19_600), 16: (704_688_668, 7_400, 21_600)}
"""By stride: parameters, and the bytes that encoding and decoding hold for each pixel of one frame. The VAE
works through a clip four frames at a time, so these do not grow with its length."""


def work(
    config: WanI2VConfig, spec: ModelSpec, clips: int, shape: tuple[int, int, int] | None = None
) -> Work:
    """`shape` is that of their latents, by default the config's."""
    sizes, shape, length = spec.transformer, shape or spec.shape(config), spec.text_length
    tokens, forward = sizes.tokens(shape), sizes.flops(shape, length)
    # Frozen layers need no gradient of their weights, which is a third of all but attention itself.
    attention = 4 * sizes.num_layers * sizes.dim * tokens * (tokens + length)
    return Work(clips * tokens, clips * (2 * forward + (attention if config.lora.rank else forward)))


def part_of(config: WanI2VConfig, parameters: Iterable[tuple[str, Tensor]], **activations: int) -> Part:
    """`Part.of` the parameters, which are frozen where `train.freeze` has their names in the whole model."""
    frozen = [name.removesuffix(".") for name in config.train.freeze]
    return Part.of((it.detach() if is_within(name, frozen) else it for name, it in parameters), **activations)


def footprint(config: WanI2VConfig, spec: ModelSpec, sample: nn.Module, name: str) -> Footprint:
    """`sample` is the transformer with a single block, and `name` its name within the model."""
    cpu = torch.device("cpu")
    sizes, dtype = spec.transformer, compute_dtype(config, cpu)
    frames, height, width = spec.shape(config)
    tokens = frames * math.ceil(sizes.tokens((1, height, width)) / config.parallel.context)
    context = spec.text_length + (IMAGE_TOKENS if sizes.image_dim else 0)
    memory = block_memory(sizes, tokens, context, dtype, frozen=config.lora.rank > 0)
    exchanged = tokens * sizes.dim * dtype.itemsize * (config.parallel.context > 1)
    adapters = tokens * 8 * config.lora.rank * dtype.itemsize
    prefix, block = name and f"{name}.", sample.get_submodule("blocks.0")
    blocks = [
        part_of(
            config,
            block.named_parameters(f"{prefix}blocks.{number}"),
            kept=memory.kept + exchanged + adapters,
            kept_if_recomputed=memory.input,
            working=memory.working,
            attention=tokens * sizes.dim * dtype.itemsize,
        )
        for number in range(sizes.num_layers)
    ]
    latents = 4 * frames * height * width * (2 * sizes.in_channels + 4 * sizes.out_channels)
    latents += 3 * dtype.itemsize * frames * height * width * sum(sizes.stem)
    inputs = latents + 4 * context * (sizes.text_dim + 3 * sizes.dim)
    outside = (each for each in sample.named_parameters(name) if not each[0].startswith(f"{prefix}blocks."))
    rest = part_of(config, outside, kept=3 * memory.input + inputs)  # The head keeps three such inputs.
    clip, pixels = work(config, spec, 1), math.prod(config.data.size)
    loaded = 3 * config.data.frames * pixels
    plain = Footprint(blocks, rest, clip.tokens, clip.flops, sample=loaded, counts_freeze=True)
    if not config.pretrained.has_encoders:
        return plain

    counts = _encoder_sizes(config, spec)
    published, per_encoded, per_decoded = _VAES[spec.stride[1]]
    thinner = math.sqrt(counts["vae"] / published)
    video = 4 * 3 * config.data.frames
    per_encoded = per_encoded * vae_dtype(config, cpu).itemsize // 4
    encoding, decoding = (round(pixels * (thinner * each + 2 * video)) for each in (per_encoded, per_decoded))
    encoding *= clips_at_once(config, cpu)
    of_clips, of_text = 4 * (counts["vae"] + counts.get("image", 0)), text_encoder_bytes(config, spec)
    cached = _cached(config)
    return replace(
        plain,
        sample=0 if cached else loaded,
        encoders=0 if cached else of_clips + of_text,
        encoding=0 if cached else encoding,
        caching=max(of_clips + encoding, of_text) if cached else 0,
        decoder=4 * counts["vae"] if cached else 0,
        evaluating=0 if config.sampling.clips == 0 else max(decoding, memory.kept // 3),
        savings=() if cached else ("cache.latents=true",),
        compromises=("lora.rank=32",) if config.pretrained.has_weights and not config.lora.rank else (),
    )


def text_encoder_bytes(config: WanI2VConfig, spec: ModelSpec) -> int:
    return compute_dtype(config, torch.device("cpu")).itemsize * _encoder_sizes(config, spec)["text"]


def _encoder_sizes(config: WanI2VConfig, spec: ModelSpec) -> dict[str, int]:
    """The encoders' numbers of parameters: those of the published ones, unless the model's folder is here."""
    counts = {"vae": _VAES[spec.stride[1]][0], "text": _UMT5}
    counts |= {"image": _CLIP} if spec.transformer.image_dim else {}
    if config.pretrained.path is None or not config.pretrained.path.is_dir():
        return counts
    model = PretrainedSource(config).model
    for encoder in counts:
        files = [file for file in model.files(encoder) if file.suffix in (".safetensors", ".pth")]
        shapes = {name: shape for file in files for name, shape in TensorFiles(file).shapes.items()}
        found = sum(math.prod(shape) for name, shape in shapes.items() if not name.startswith("textual."))
        counts[encoder] = found or counts[encoder]
    return counts


def _cached(config: WanI2VConfig) -> bool:
    if config.cache.latents is not None:
        return config.cache.latents
    if config.augment.shift:
        return False
    rules = [clip_rules(member, catalogue_rules(member)) for member in config.data.members().values()]
    return not any(each.get("crop") == "random" or each.get("long") == "random_cut" for each in rules)
