"""A published image model, such as ResNet-18 or DINOv2, as the encoder of a policy, through transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import WeightsError, reading, using_extra
from .loading import load_whole, quietly
from .source import download

_SETTINGS, _WEIGHTS = ["config.json", "preprocessor_config.json"], ["model*.safetensors*"]


class Backbone(nn.Module):
    """From pictures, [B, H, W, 3] uint8, to the model's last feature map, [B, width, h, w].

    It is built from the `settings` of `describe`, with its weights on the meta device. It stays in evaluation
    mode, so batch norm keeps its published statistics and a sample's loss is the same in any batch.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        with using_extra():
            import transformers
        config = transformers.AutoConfig.for_model(**settings["config"])
        self.model: Any = transformers.AutoBackbone.from_config(config).float().eval()
        self.width: int = self.model.channels[-1]
        self._mean, self._std, self._patch = (
            settings["mean"],
            settings["std"],
            getattr(config, "patch_size", 1),
        )
        self._drop_unused_parameters()
        self.load_state_dict({name: each.to("meta") for name, each in self.state_dict().items()}, assign=True)

    @staticmethod
    def describe(name: str) -> dict[str, Any]:
        """All but the weights of the model in that folder, or of that name on the Hugging Face Hub."""
        with using_extra():
            import transformers
        with reading(folder := model_folder(name)):
            config = json.loads((folder / "config.json").read_bytes())
            kind = config.get("model_type")
            known = kind in transformers.CONFIG_MAPPING and not str(kind).startswith("timm")
            if not known or transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_BACKBONE_MAPPING:
                raise WeightsError(
                    f"{name} is no image backbone of transformers; "
                    "use one such as microsoft/resnet-18 or facebook/dinov2-small"
                )
            pixels = json.loads((folder / "preprocessor_config.json").read_bytes())
            config = {
                key: each for key, each in config.items() if key not in ("id2label", "label2id", "auto_map")
            }
            return {"config": config, "mean": pixels["image_mean"], "std": pixels["image_std"]}

    def published_weights(self, name: str) -> dict[str, Tensor]:
        """This module's state dict, from the folder or the Hub."""
        import transformers

        with reading(folder := model_folder(name, weights=True)), quietly(transformers.logging):
            stored = load_whole(type(self.model), folder).state_dict(prefix="model.")
        return {key: stored[key] for key in self.state_dict()}

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, pictures: Tensor) -> Tensor:
        channels = zip(pictures.unbind(3), self._mean, self._std, strict=True)
        pixels = torch.stack([(each / 255 - mean) / std for each, mean, std in channels], 3).movedim(3, 1)
        size = [max(round(side / self._patch), 1) * self._patch for side in pixels.shape[2:]]
        if size != list(pixels.shape[2:]):  # The model would cut off what is less than a patch.
            pixels = F.interpolate(pixels, size, mode="bilinear")
        features: Tensor = self.model(pixels).feature_maps[-1]
        return F.group_norm(features, 1)

    def _drop_unused_parameters(self) -> None:
        """DDP waits for a gradient of every parameter, and some serve pretraining alone."""
        with torch.enable_grad():
            self(torch.zeros(1, 64, 64, 3, dtype=torch.uint8)).sum().backward()
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.grad is None:
                    module.register_parameter(name, None)
        self.zero_grad()


def model_folder(name: str, *, weights: bool = False) -> Path:
    """The folder `name`, or else one with the settings, and the `weights` if asked, of that Hub model."""
    local, files = Path(name).expanduser(), _SETTINGS + _WEIGHTS * weights
    return local if local.is_dir() else download(name, None, files)
