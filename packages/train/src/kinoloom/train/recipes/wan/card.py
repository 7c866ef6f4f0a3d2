"""What an export says of itself: the settings that it was trained for, and a model card.

Neither holds a path. In the card, the text of users stands only in code blocks, as strings of one line.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..base import ExportedCheckpoint
from .config import WanI2VConfig
from .spec import ModelSpec
from .videos import sampler_for

_RECORD, _VERSION = "trained_for.json", 1


def trained_for(
    config: WanI2VConfig, spec: ModelSpec, fps: float, checkpoint: ExportedCheckpoint | None
) -> dict[str, Any]:
    """The clips are those of the checkpoint's own config, and the sampler is that of `config`."""
    trained, settings = checkpoint.config() if checkpoint else config, config.pretrained
    data, is_published = trained.data, settings.has_weights and not (settings.path or settings.transformer)
    negative = {"negative_text": config.sampling.negative_text or ""}
    record = {
        "size": list(data.size),
        "frames": data.frames,
        "fps": fps,
        "buckets": data.buckets,
        "first_frame": spec.first_frame,
        "given_frames": config.given_frames,
        "goal": config.flow.goal,
        "expert": settings.expert,
        "sampling": asdict(sampler_for(config, spec)) | negative,
        "base_model": settings.hub if is_published else None,
        "base_revision": settings.revision if is_published else None,
        "preset": config.model.preset,
        "lora_rank": config.lora.rank,
    }
    return record | ({"step": checkpoint.step, "samples": checkpoint.position} if checkpoint else {})


def write_record(folder: Path, record: dict[str, Any]) -> None:
    (folder / _RECORD).write_text(_as_json({"version": _VERSION} | record) + "\n", encoding="utf-8")


def write_card(folder: Path, config: WanI2VConfig, record: dict[str, Any], layout: str) -> None:
    """A README.md with the metadata that the Hugging Face Hub reads."""
    task = "image-to-video" if record["first_frame"] else "text-to-video"
    is_pipeline = layout == "diffusers" and config.pretrained.has_encoders
    header = {
        "pipeline_tag": task,
        "library_name": "diffusers" if is_pipeline else None,
        "base_model": record["base_model"],
        "base_model_relation": record["base_model"] and "finetune",
        "tags": ["wan", "kinoloom"],
    }
    (height, width), how = record["size"], "fine-tuned" if config.pretrained.has_weights else "trained"
    steps = f" for {record['step']:,} steps, on {record['samples']:,} samples" if "step" in record else ""
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(each)}" for key, each in header.items() if each), "---"]),
        f"# A Wan {task} model",
        f"It was {how} with kinoloom{steps}. It makes {record['frames']} frames at {record['fps']:g} frames "
        f"a second, {height} pixels high and {width} wide"
        + (", and the other shapes of `buckets` below." if record["buckets"] else "."),
        "## Use",
        *(_pipeline_use(record) if is_pipeline else [_other_use(config)]),
        "## Settings",
        f"`{_RECORD}` holds the same. `size` is height and width, and a guidance scale counts from 0.",
        f"```json\n{_as_json(record)}\n```",
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _pipeline_use(record: dict[str, Any]) -> list[str]:
    sampling, (height, width) = record["sampling"], record["size"]
    arguments = {
        "prompt": '"What should happen"',
        "image": record["first_frame"] and 'load_image("first_frame.png")',
        "negative_prompt": repr(sampling["negative_text"]),
        "height": height,
        "width": width,
        "num_frames": record["frames"],
        "num_inference_steps": sampling["steps"],
        "guidance_scale": 1 + sampling["text_guidance"],
    }
    lines = [
        "from diffusers import DiffusionPipeline",
        "from diffusers.utils import export_to_video" + ", load_image" * bool(record["first_frame"]),
        "",
        'pipeline = DiffusionPipeline.from_pretrained(".")  # This folder, or its name on the Hub.',
        "frames = pipeline(",
        *(f"    {name}={value}," for name, value in arguments.items() if value),
        ").frames[0]",
        f'export_to_video(frames, "video.mp4", fps={record["fps"]:g})',
    ]
    lacking = {
        "more than one given frame": record["given_frames"] > 1,
        "a goal frame": record["goal"],
        "history guidance": sampling["history_guidance"],
    }
    unused = " and ".join(name for name, applies in lacking.items() if applies)
    caveat = [f"The model was set up for {unused}, which this call does not give it."] if unused else []
    return ["\n".join(["```python", *lines, "```"]), *caveat]


def _other_use(config: WanI2VConfig) -> str:
    if config.pretrained.has_encoders:
        return "The folder has the layout of Wan's own code. Give its `generate.py` the settings below."
    return "The folder holds a transformer and a fitted codec, and no pipeline. `kinoloom.models` loads them."


def _as_json(record: dict[str, Any]) -> str:
    """A line for each entry. Half of a surrogate pair, which UTF-8 cannot hold, stays an escape."""
    lines = (f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in record.items())
    return ("{\n" + ",\n".join(lines) + "\n}").encode(errors="backslashreplace").decode()
