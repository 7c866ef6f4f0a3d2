"""The vision tower of the CLIP model that Wan 2.1 I2V attends to, through transformers."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..wan.layouts import renamed
from .errors import reading, using_extra
from .files import TensorFiles
from .loading import load_whole, quietly

_OFFICIAL_HEAD_DIM = 80

_FROM_OFFICIAL = (
    (r"^visual\.cls_embedding$", "embeddings.class_embedding"),
    (r"^visual\.pos_embedding$", "embeddings.position_embedding.weight"),
    (r"^visual\.patch_embedding\.", "embeddings.patch_embedding."),
    (r"^visual\.pre_norm\.", "pre_layrnorm."),
    (r"^visual\.post_norm\.", "post_layernorm."),
    (r"^visual\.transformer\.", "encoder.layers."),
    (r"\.norm([12])\.", r".layer_norm\1."),
    (r"\.attn\.proj\.", ".self_attn.out_proj."),
    (r"\.mlp\.0\.", ".mlp.fc1."),
    (r"\.mlp\.2\.", ".mlp.fc2."),
)


class ClipEncoder(nn.Module):
    """An `ImageEncoder`: the class token and the patches, after all layers but the last."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.model, self.processor = model, processor
        self.width: int = model.config.hidden_size

    @classmethod
    def load(cls, path: Path, processor: Path | None) -> "ClipEncoder":
        """From transformers' folders, or the official file, whose pictures are squeezed to a square."""
        with using_extra():
            import transformers
        with reading(path), quietly(transformers.logging):
            tower, preparer = transformers.CLIPVisionModel, transformers.CLIPImageProcessor
            if processor is not None:
                model = load_whole(tower, path, dtype=torch.float32)
                with reading(processor):
                    return cls(model, preparer.from_pretrained(processor, local_files_only=True))
            stored = TensorFiles(path)
            config = transformers.CLIPVisionConfig(**_settings(stored.shapes))
            model = load_whole(tower, path, config=config, state_dict=_tower(stored), dtype=torch.float32)
            size = dict.fromkeys(("height", "width"), config.image_size)
            return cls(model, preparer(size=size, do_center_crop=False))

    def save(self, pipeline: Path) -> None:
        self.model.save_pretrained(pipeline / "image_encoder")
        self.processor.save_pretrained(pipeline / "image_processor")

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        pictures = list(images.cpu().numpy())
        pixels = self.processor(images=pictures, input_data_format="channels_last", return_tensors="pt")
        with torch.autocast(self.model.device.type, enabled=False):
            output = self.model(pixels.pixel_values.to(self.model.device), output_hidden_states=True)
        features: Tensor = output.hidden_states[-2]
        return features


def _settings(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    width, _, patch, _ = shapes["visual.patch_embedding.weight"]
    return {
        "hidden_size": width,
        "intermediate_size": shapes["visual.transformer.0.mlp.0.weight"][0],
        "num_hidden_layers": len({n.split(".")[2] for n in shapes if n.startswith("visual.transformer.")}),
        "num_attention_heads": max(width // _OFFICIAL_HEAD_DIM, 1),
        "image_size": patch * math.isqrt(shapes["visual.pos_embedding"][1] - 1),
        "patch_size": patch,
        "hidden_act": "gelu",
    }


def _tower(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The file also holds a text tower and a head, and has queries, keys and values in one matrix."""
    tensors = {}
    for key in stored:
        if (name := renamed(key, _FROM_OFFICIAL)).startswith(("textual.", "visual.head", "log_scale")):
            continue
        if ".attn.to_qkv." in name:
            for letter, part in zip("qkv", stored[key].chunk(3), strict=True):
                tensors[name.replace(".attn.to_qkv.", f".self_attn.{letter}_proj.")] = part.clone()
        else:
            tensors[name] = stored[key].squeeze() if key.endswith("_embedding") else stored[key]
    return {f"vision_model.{name}": tensor for name, tensor in tensors.items()}
