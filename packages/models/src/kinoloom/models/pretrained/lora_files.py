"""LoRA files: ours, and those of diffusers, PEFT, ComfyUI and kohya's trainers."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..lora import AdaptedLinear
from ..wan.config import WanConfig
from ..wan.layouts import diffusers_name
from ..wan.transformer import WanTransformer
from .errors import WeightsError, reading, some
from .files import TensorFiles, read_json, write_tensors

_OURS, _VERSION = "kinoloom.", 1
"""The prefix of our keys in a file's metadata."""
_WRAPPERS = re.compile(
    r"^((base_model\.model|model|diffusion_model|transformer|pipe\.dit)\.|(lora_unet|lora_transformer)_+)+"
    r"|_orig_mod\."
)
_KEY = re.compile(
    r"(?P<layer>.+)\.(?:(?P<down>lora_A|lora[._]down)(\.\w+)?\.weight|(?P<up>lora_B|lora[._]up)(\.\w+)?\.weight"
    r"|(?P<up_bias>lora_B)(\.\w+)?\.bias|(?P<alpha>alpha)|(?P<diff>diff)|(?P<diff_b>diff_b))"
)
_ROLES = ("down", "up", "up_bias", "alpha", "diff", "diff_b")
_OTHER_KINDS = {
    "whole weights": r"patch_embedding\.weight$",
    "a DoRA": "dora_scale|lora_magnitude",
    "a LoKr or LoHa": "lokr_|hada_",
    "adapters for the text encoder": "^(lora_te|text_encoder)",
}
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""PEFT's ways to initialize adapters that take them out of the frozen weights."""


class LoraFile:
    """What a LoRA file does to a transformer of those sizes. One that holds anything else is refused.

    Layers may have Wan's, diffusers' or kohya's names, and any ranks. A layer's scale is its `alpha` over
    its rank, or that of PEFT's settings in the metadata or in `adapter_config.json`, or else 1.
    """

    def __init__(self, path: Path, config: WanConfig) -> None:
        self.path, self._file = path, TensorFiles(path)
        with torch.device("meta"):
            self._shapes = {name: each.shape for name, each in WanTransformer(config).state_dict().items()}
        self._adapters: dict[str, tuple[Tensor, Tensor, float]] = {}
        self.differences: dict[str, Tensor] = {}
        """What it adds to parameters besides its adapters, by their names. None is all zeros."""
        with reading(path):
            peft = self._peft_settings()
            for weight, tensors in self._by_weight().items():
                self._take(weight, tensors, peft)
            self.trained_for: dict[str, Any] = {
                key.removeprefix(_OURS): json.loads(text)
                for key, text in self._file.metadata.items()
                if key.startswith(_OURS)
            }
            """What `write_lora` was told of the adapters."""
        if self.trained_for.pop("version", _VERSION) != _VERSION:
            raise WeightsError(f"{path} has a newer format; upgrade kinoloom-models to read it")
        self.ranks = {name: len(down) for name, (down, _, _) in self._adapters.items()}
        """The rank of each adapter, by the name of its weight."""

    def merged(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The transformer's weights with all that the file holds added, one at a time."""
        for name, weight in weights:
            if name in self._adapters:
                down, up, scale = self._adapters[name]
                weight = weight + (scale * up.float() @ down.float()).view(weight.shape)
            if name in self.differences:
                weight = weight + self.differences[name].float()
            yield name, weight

    @torch.no_grad()
    def fill(self, model: nn.Module) -> None:
        """Put its adapters into the first ranks of those that `LoRA.attach` has just given `model`.

        The other ranks and layers add nothing yet, and can learn.
        """
        for name, (down, up, scale) in self._adapters.items():
            layer = model.get_submodule(name.removesuffix(".weight"))
            assert isinstance(layer, AdaptedLinear)
            if down.any():  # Two factors of zeros would never learn.
                layer.lora_A[: len(down)] = down
                layer.lora_B[:, : len(down)] = up.float() * (scale / layer.scale)

    def _by_weight(self) -> dict[str, dict[str, Tensor]]:
        """The file's tensors by their role, for each weight of the transformer that it changes."""
        weights = {
            each.removesuffix(".weight").replace(".", "_"): name
            for name in self._shapes
            for each in (name, diffusers_name(name))
        }
        keys: dict[str, dict[str, str]] = {}
        unknown, homeless = list(filter(_KEY.fullmatch, self._file.metadata)), []
        for key in self._file:
            if not (match := _KEY.fullmatch(_WRAPPERS.sub("", key))):
                unknown.append(key)
            elif (weight := weights.get(match["layer"].replace(".", "_"))) is None:
                homeless.append(key)
            elif (
                first := keys.setdefault(weight, {}).setdefault(next(filter(match.group, _ROLES)), key)
            ) != key:
                raise WeightsError(f"{self.path} holds both {first} and {key}; save one adapter to a file")
        for kind, mark in _OTHER_KINDS.items():
            if found := [key for key in unknown + homeless if re.search(mark, key)]:
                raise WeightsError(
                    f"{self.path} holds {kind} ({some(found)}); use a plain LoRA of the transformer"
                )
        if unknown or not (keys or homeless):
            held = f"{some(unknown)}, which no plain LoRA has" if unknown else "no tensors"
            raise WeightsError(f"{self.path} holds {held}; use a plain LoRA of the transformer")
        if homeless:
            raise self._misfit(f"the transformer has no layer for {some(homeless)}")
        return {name: {role: self._read(key) for role, key in each.items()} for name, each in keys.items()}

    def _read(self, key: str) -> Tensor:
        tensor = self._file[key]
        if not (tensor.is_floating_point() or key.endswith(".alpha")) or not tensor.float().isfinite().all():
            raise WeightsError(f"{self.path}: {key} is quantized or not finite; use a sound copy in floats")
        return tensor.bfloat16() if tensor.element_size() == 1 else tensor

    def _take(self, weight: str, tensors: dict[str, Tensor], peft: Mapping[str, Any]) -> None:
        layer, shape = weight.removesuffix(".weight"), self._shapes[weight]
        added = [(weight, tensors.pop("diff", None)), (f"{layer}.bias", tensors.pop("diff_b", None))]
        if tensors:
            if missing := {"down", "up"} - tensors.keys():
                raise WeightsError(f"{self.path} lacks the {min(missing)} matrix of {layer}; save it again")
            down, up = tensors["down"], tensors["up"]
            rank = down.shape[0] if down.ndim > 1 and up.ndim > 1 else 0
            if not rank or down.shape[1:] != shape[1:] or up.flatten(1).shape != (shape[0], rank):
                raise self._misfit(
                    f"{layer} is {list(shape)}, and its adapter {list(up.shape)} by {list(down.shape)}"
                )
            scale = tensors["alpha"].item() / rank if "alpha" in tensors else _peft_scale(peft, weight, rank)
            self._adapters[weight] = down.flatten(1), up.flatten(1), scale
            if "up_bias" in tensors:
                added.append((f"{layer}.bias", scale * tensors["up_bias"].float()))
        for name, tensor in added:
            if tensor is not None and tensor.any():
                if tensor.shape != self._shapes.get(name):
                    raise self._misfit(f"the transformer has no {name} of {list(tensor.shape)}")
                self.differences[name] = (
                    self.differences[name] + tensor if name in self.differences else tensor
                )

    def _peft_settings(self) -> dict[str, Any]:
        stored = dict(json.loads(self._file.metadata.get("lora_adapter_metadata") or "{}"))
        if (
            self.path.stem == "adapter_model"
            and (beside := self.path.with_name("adapter_config.json")).exists()
        ):
            stored = read_json(beside) | stored
        settings = {key.removeprefix("transformer."): value for key, value in stored.items()}
        if str(way := settings.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
            raise WeightsError(
                f"{self.path} was initialized by {way}, and so fits changed base weights alone; "
                "convert it to a plain LoRA with PEFT"
            )
        return settings

    def _misfit(self, cause: str) -> WeightsError:
        return WeightsError(
            f"{self.path} is for another model: {cause}; use the model that it was trained on"
        )


def _peft_scale(settings: Mapping[str, Any], weight: str, rank: int) -> float:
    """Patterns match the end of a layer's name, which is diffusers' or else Wan's."""
    if "lora_alpha" not in settings:
        return 1.0
    names = [each.removesuffix(".weight") for each in (diffusers_name(weight), weight)]
    try:
        alphas = [
            alpha
            for name in names
            for pattern, alpha in dict(settings.get("alpha_pattern") or {}).items()
            if re.match(rf"(.*\.)?({pattern})$", name)
        ]
    except re.error as error:
        raise ValueError(f"its alpha_pattern has {error}") from None
    alpha = float([*alphas, settings["lora_alpha"]][0])
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def write_lora(
    path: Path,
    adapters: Mapping[str, Tensor],
    scale: float,
    dtype: torch.dtype = torch.float32,
    *,
    trained_for: Mapping[str, Any] | None = None,
) -> None:
    """Write `lora_A` and `lora_B` parameters in the one form that both diffusers and ComfyUI read.

    Both take a scale of 1 where a file states none, so it is folded into B. Each entry of `trained_for`
    goes into the metadata as JSON, with "kinoloom." before its key.
    """
    scaled = {name: each * scale if name.endswith("lora_B") else each for name, each in adapters.items()}
    named = {f"diffusion_model.{name}.weight": each.to(dtype) for name, each in scaled.items()}
    entries = {**trained_for, "version": _VERSION} if trained_for else {}
    metadata = {_OURS + key: json.dumps(value) for key, value in entries.items()}
    write_tensors(path, named, checksum=True, metadata=metadata)
