"""The transformer's weights in either layout."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..wan.config import WanConfig
from ..wan.layouts import diffusers_config, diffusers_name, official_config
from ..wan.transformer import WanTransformer
from .errors import AGAIN, WeightsError, reading, some
from .files import TensorFiles, read_json, write_json, write_shards

_PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "transformer.", "model.")
"""The last is that of the Large Video Planner's checkpoint, which also holds the encoders."""

_OTHER_MODELS = {
    "VACE": "vace_",
    "first-last-frame": "emb_pos|pos_embed",
    "quantized": "scale_weight|_scale$",
}
_PUBLISHED_HEAD_DIM = 128
_NOTES, _NOTES_VERSION = "kinoloom.json", 2
"""Version 2 adds `additions`. A model that has none is written as version 1."""
_SHARD_BYTES = 2 << 30


class TransformerWeights(Mapping[str, Tensor]):
    """A transformer's folder, or one file of it, as tensors under our names that are read on demand.

    Opening reads headers alone, and checks every name and shape. The sizes follow from the shapes, but for
    the number of heads: that is `num_heads`, or what `config.json` says, or one for every 128 channels.
    """

    def __init__(self, path: Path, num_heads: int | None = None) -> None:
        self.path, self._tensors = path, TensorFiles(path)
        settings = read_json(path / "config.json") if (path / "config.json").is_file() else {}
        stored = _transformer_names(path, self._tensors)
        rename = diffusers_name if "proj_out.weight" in stored else str
        shapes = {name: self._tensors.shapes[key] for name, key in stored.items()}
        notes = _notes(path)
        with reading(path):
            additions: dict[str, Any] = {
                k: tuple(v) if isinstance(v, list) else v for k, v in notes.get("additions", {}).items()
            }
            self.config = replace(_config(shapes, rename is diffusers_name, settings, num_heads), **additions)
        with torch.device("meta"):
            wanted = WanTransformer(self.config).state_dict()
        _check(path, shapes, {rename(name): tuple(each.shape) for name, each in wanted.items()})
        self._names = {name: stored[rename(name)] for name in wanted}
        self.files = self._tensors.files
        self.first_frame: str | None = notes.get("first_frame")
        """How it is given its first frame, where we wrote the folder. The weights do not show that."""

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[self._names[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _transformer_names(path: Path, keys: Iterable[str]) -> dict[str, str]:
    """From each name without its wrappers to the key in the file. diffusers ignores `norm_added_q` too."""
    names = {key.replace("_orig_mod.", ""): key for key in keys if "norm_added_q" not in key}
    for prefix in _PREFIXES:
        if f"{prefix}patch_embedding.weight" in names:
            return {name.removeprefix(prefix): key for name, key in names.items() if name.startswith(prefix)}
    raise WeightsError(f"{path} holds no Wan transformer, as it has no patch_embedding; name one that does")


def _config(
    shapes: Mapping[str, tuple[int, ...]], diffusers: bool, settings: Mapping[str, Any], num_heads: int | None
) -> WanConfig:
    rename = diffusers_name if diffusers else str
    dim, in_channels, _, rows, columns = shapes["patch_embedding.weight"]
    heads = num_heads or settings.get("num_heads") or settings.get("num_attention_heads")
    if not heads and dim % _PUBLISHED_HEAD_DIM:
        raise ValueError("only a config.json can tell its number of heads")
    return WanConfig(
        dim=dim,
        ffn_dim=shapes[rename("blocks.0.ffn.0.weight")][0],
        num_heads=int(heads or dim // _PUBLISHED_HEAD_DIM),
        num_layers=len({name.split(".")[1] for name in shapes if name.startswith("blocks.")}),
        in_channels=shapes.get("stem.layers.0.conv.weight", (0, in_channels))[1],
        out_channels=shapes[rename("head.head.weight")][0] // (rows * columns),
        text_dim=shapes[rename("text_embedding.0.weight")][-1],
        image_dim=shapes.get(rename("img_emb.proj.0.weight"), (None,))[0],
        freq_dim=shapes[rename("time_embedding.0.weight")][-1],
        patch_size=(rows, columns),
        eps=float(settings.get("eps", WanConfig.eps)),
    )


def _check(path: Path, found: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]) -> None:
    if extra := found.keys() - wanted.keys():
        kinds = [kind for kind, mark in _OTHER_MODELS.items() if any(re.search(mark, n) for n in extra)]
        raise WeightsError(
            f"{path} holds {some(extra)}, so it is {f'a {kinds[0]}' if kinds else 'another'} model; "
            "use plain text-to-video or image-to-video weights"
        )
    if missing := wanted.keys() - found.keys():
        raise WeightsError(f"{path} lacks {some(missing)}; {AGAIN}")
    for name, shape in wanted.items():
        if found[name] != shape:
            raise WeightsError(f"{path}: {name} is {list(found[name])}, not {list(shape)}; {AGAIN}")


def _notes(folder: Path) -> dict[str, Any]:
    notes = read_json(folder / _NOTES) if (folder / _NOTES).is_file() else {"version": _NOTES_VERSION}
    if notes.get("version") not in range(1, _NOTES_VERSION + 1):
        raise WeightsError(
            f"{folder / _NOTES} has format version {notes.get('version')}; upgrade kinoloom-models to read it"
        )
    return notes


def write_transformer(
    folder: Path,
    config: WanConfig,
    tensors: Iterable[tuple[str, Tensor]],
    layout: str = "official",
    *,
    first_frame: str | None = None,
    shard_bytes: int = _SHARD_BYTES,
) -> None:
    """Write tensors that have our names in the "official" or the "diffusers" layout, a shard at a time."""
    if layout not in ("official", "diffusers"):
        raise ValueError(f"there is no layout {layout!r}; use official or diffusers")
    rename, describe = (diffusers_name, diffusers_config) if layout == "diffusers" else (str, official_config)
    write_shards(folder, ((rename(name), tensor) for name, tensor in tensors), shard_bytes)
    write_json(folder / "config.json", describe(config))
    notes = {"version": _NOTES_VERSION, "additions": config.additions} if config.additions else {"version": 1}
    write_json(folder / _NOTES, notes | {"first_frame": first_frame})
