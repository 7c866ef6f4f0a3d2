"""A checkpoint as files that other programs load."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from kinoloom.models import LoRA
from kinoloom.models.pretrained import write_lora, write_official, write_pipeline, write_transformer
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_output
from kinoloom.runtime.terminal import say

from ...assets import Assets
from ..base import ExportedCheckpoint
from ..pretrained import as_usage_errors
from .card import trained_for, write_card, write_record
from .config import WanI2VConfig
from .encoders import CODEC_ASSET
from .pretrained_source import PretrainedSource
from .spec import ModelSpec, stored_rate, stored_spec
from .sums import write_sums
from .videos import sampler_for


@as_usage_errors()
def export(
    config: WanI2VConfig,
    source: PretrainedSource,
    assets: Assets,
    weights: Iterable[tuple[str, Tensor]],
    out: Path,
    layout: str,
    dtype: torch.dtype,
    checkpoint: ExportedCheckpoint | None,
) -> None:
    if layout == "policy":
        raise UsageError("this run makes no actions; use --to diffusers, official or lora")
    spec = stored_spec(config, assets)
    lora, sizes, way = LoRA(config.lora.rank, config.lora.alpha), spec.transformer, spec.first_frame
    record = trained_for(config, spec, stored_rate(assets), checkpoint)
    if layout == "lora":
        if not lora.rank:
            raise UsageError(
                f"{config.run.dir} trained all weights, with no lora.rank; use --to diffusers or official"
            )
        with atomic_output(out) as partial:
            write_lora(partial, dict(weights), lora.scale, dtype, trained_for=record)
        return
    if config.pretrained.has_encoders:
        _require_runs_there(config, spec, layout)
        source.require_sound()
    for part, digest in spec.digests.items():
        source.require_same(part, digest)
    if lora.rank:
        weights = lora.merged(source.weights.items(), dict(weights))
    tensors = ((name, tensor.to(dtype)) for name, tensor in weights)
    expert = config.pretrained.expert
    with atomic_output(out) as partial:
        if not config.pretrained.has_encoders:
            write_transformer(partial, sizes, tensors, layout, first_frame=way)
            (partial / CODEC_ASSET).write_bytes(assets[CODEC_ASSET])
            say("this run has no pretrained encoders, so the export is its transformer and its codec alone")
            if sizes.additions:
                say(f"other programs cannot run it, as they lack: {', '.join(sizes.additions)}")
        elif layout == "official":
            write_official(partial, source.model, sizes, tensors, first_frame=way, expert=expert)
            if source.model.layout != "official":
                say("the export holds no encoders; Wan's own code needs the official ones beside it")
        else:
            sampler = sampler_for(config, spec)
            write_pipeline(partial, source.model, sizes, tensors, sampler, first_frame=way, expert=expert)
            if config.flow.history > 1 or (config.flow.goal and (spec.replaces or sizes.image_dim)):
                say("diffusers gives this model its first frame alone, not flow.history or flow.goal")
        write_record(partial, record)
        write_sums(partial)
        write_card(partial, config, record, layout)  # It has no sum, as its owner will add to it.


def _require_runs_there(config: WanI2VConfig, spec: ModelSpec, layout: str) -> None:
    """Refuse a model that the layout's own program would load, and then condition in another way."""
    sizes, way = spec.transformer, spec.first_frame
    if sizes.additions:
        raise UsageError(
            f"this run's transformer has what other programs lack ({', '.join(sizes.additions)}); "
            "make its videos with `train sample`"
        )
    # Of Wan's own models only TI2V-5B, with its 48 channels, takes a first frame among the latents.
    known = way in (None, "concat") or (way == "replace" and sizes.out_channels == 48)
    if layout == "official" and not known:
        raise UsageError(
            f'Wan\'s own code cannot give this model its first frame by model.first_frame = "{way}", and '
            "would make other videos; use --to diffusers"
        )
    if layout == "official" and (config.flow.history > 1 or config.flow.goal):
        raise UsageError(
            "Wan's own code gives a model its first frame alone, not flow.history or flow.goal; "
            "use --to diffusers"
        )
