"""The LoRA file that `train.from` names, held against the run that is to start from it."""

import json
from collections.abc import Iterator
from pathlib import Path

from kinoloom.models.pretrained import LoraFile
from kinoloom.runtime.errors import UsageError

from ..pretrained import as_usage_errors
from .config import WanI2VConfig
from .pretrained_source import PretrainedSource
from .spec import pretrained_spec


@as_usage_errors()
def first_adapters(config: WanI2VConfig, source: PretrainedSource, path: Path) -> tuple[LoraFile, list[str]]:
    """The file, all of which the run can take, and what the user should know of it."""
    if not config.pretrained.has_weights:
        raise UsageError(
            f"train.from = {path} is a file, and so a LoRA, which needs the model that it was trained on; "
            "set pretrained.path or pretrained.hub, or give a run folder"
        )
    spec, rank = pretrained_spec(config, source), config.lora.rank
    file, merge = LoraFile(path, spec.transformer), "lora.rank = 0 to merge it and train all weights"
    others = [*file.differences, *(name for name in file.ranks if not _is_adapted(name))]
    if rank and others:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        raise UsageError(
            f"train.from = {path} changes {min(others)}{more}, which a run's adapters cannot; set {merge}"
        )
    if rank and rank < (highest := max(file.ranks.values(), default=0)):
        raise UsageError(
            f"train.from = {path} has adapters of rank {highest}, above lora.rank = {rank}; "
            f"set lora.rank = {highest}, or {merge}"
        )
    now = {"first_frame": spec.first_frame, "expert": config.pretrained.expert}
    now_data = {"size": list(config.data.size), "frames": config.data.frames}
    return file, [_summary(file, rank), *_differences(file, now | now_data)]


def _is_adapted(weight: str) -> bool:
    return weight.startswith("blocks.") and weight.endswith(".weight")


def _summary(file: LoraFile, rank: int) -> str:
    ranks = ", ".join(map(str, sorted(set(file.ranks.values())))) or "0"
    more = f", and {len(file.differences):,} other changes" if file.differences else ""
    use = f"go on training at rank {rank}" if rank else "are merged into the weights, as lora.rank is 0"
    return f"starting from {file.path}: {len(file.ranks):,} adapters of rank {ranks}{more}, which {use}"


def _differences(file: LoraFile, now: dict[str, object]) -> Iterator[str]:
    for key, value in now.items():
        if (then := file.trained_for.get(key, value)) != value:
            yield f"note: it was trained with {key} = {json.dumps(then)}, and this has {json.dumps(value)}"
