"""A published model's files, in a folder or on the Hub."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from .clip import ClipEncoder
from .errors import AGAIN, WeightsError, first_line, reading, using_extra
from .files import TensorFiles, read_json
from .transformer import TransformerWeights
from .umt5 import UMT5Encoder
from .vae import WanVAE

ENCODERS = {
    "diffusers": {
        "vae": ("vae/*",),
        "text": ("text_encoder/*", "tokenizer/*"),
        "image": ("image_encoder/*", "image_processor/*"),
    },
    "official": {
        "vae": ("Wan2.?_VAE.pth",),
        "text": ("models_t5_umt5*.pth", "google/umt5-xxl/*"),
        "image": ("models_clip_*.pth",),
    },
}
"""The files of each encoder, in each layout."""

EXPERTS = {
    "diffusers": {"high": "transformer", "low": "transformer_2"},
    "official": {"high": "high_noise_model", "low": "low_noise_model"},
}

_WIDTHS = {
    "vae": ("z_dim", "conv2.weight", 0),
    "text": ("d_model", "token_embedding.weight", 1),
    "image": ("hidden_size", "visual.cls_embedding", 2),
}
"""The key in diffusers' `config.json`, and the official tensor and its axis."""

_TRANSFORMER = ("config.json", "kinoloom.json", "diffusion_pytorch_model*.safetensors*")
_SCHEDULER = "scheduler/scheduler_config.json"


class Pretrained:
    """A Wan model in the official or the diffusers layout. From the Hub, parts are fetched on use."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._fetch: Callable[[Sequence[str]], object] = lambda patterns: None
        if not self.folder.is_dir():
            raise WeightsError(f"{self.folder} is not a folder; name the folder of a Wan model")
        self.layout = "diffusers" if (self.folder / "model_index.json").exists() else "official"
        self.has_experts = (self.folder / EXPERTS[self.layout]["low"] / "config.json").exists()
        """Whether it is two transformers, for high and for low noise levels, as Wan 2.2 A14B is."""

    @classmethod
    def from_hub(cls, repo: str, revision: str | None = None) -> "Pretrained":
        found = cls(
            download(repo, revision, ("model_index.json", "config.json", "*/config.json", _SCHEDULER))
        )
        # A snapshot's folder is named by its commit, and all parts must come from the same one.
        found._fetch = lambda patterns: download(repo, found.folder.name, patterns)
        return found

    def transformer(self, expert: str | None = None) -> TransformerWeights:
        """`expert` is "high" or "low", if and only if the model has two."""
        if self.has_experts and expert not in EXPERTS[self.layout]:
            raise WeightsError(f'{self.folder} holds two experts; choose the expert "high" or "low"')
        if expert and not self.has_experts:
            raise WeightsError(f"{self.folder} holds one transformer; choose no expert")
        inside = EXPERTS[self.layout][expert or "high"] if expert or self.layout == "diffusers" else ""
        self._fetch([f"{inside}/{pattern}".lstrip("/") for pattern in _TRANSFORMER])
        return TransformerWeights(self.folder / inside)

    def boundary(self, *, image_to_video: bool) -> float:
        """The noise level at which two experts meet. Official folders leave it to Wan's code."""
        index = read_json(self.folder / "model_index.json") if self.layout == "diffusers" else {}
        return float(index.get("boundary_ratio") or (0.9 if image_to_video else 0.875))

    def shift(self) -> float | None:
        """The shift of the noise levels that its scheduler states. Official folders have no scheduler."""
        if not (path := self.folder / _SCHEDULER).is_file():
            return None
        settings = read_json(path)
        with reading(path):
            return float(settings.get("flow_shift") or settings.get("shift") or 0) or None

    def files(self, encoder: str) -> list[Path]:
        """All that the "vae", "text" or "image" encoder is made from, weights first."""
        patterns = ENCODERS[self.layout][encoder]
        self._fetch(patterns)
        files = []
        for pattern in patterns:
            found = sorted(p for p in self.folder.glob(pattern) if p.is_file() and not p.name.startswith("."))
            if not found:
                raise WeightsError(f"{self.folder} lacks {pattern}; name a whole Wan model, or {AGAIN}")
            files += found
        return files

    def width(self, encoder: str) -> int:
        """How many channels an encoder gives, without loading it."""
        first, (key, name, axis) = self.files(encoder)[0], _WIDTHS[encoder]
        with reading(first):
            if self.layout == "official":
                return TensorFiles(first).shapes[name][axis]
            return int(read_json(first.with_name("config.json"))[key])

    def stride(self) -> tuple[int, int, int]:
        """The stride of the VAE, without loading it."""
        first = self.files("vae")[0]
        if self.layout == "official":
            return (4, 8, 8) if first.name.startswith("Wan2.1") else (4, 16, 16)
        side = read_json(first.with_name("config.json")).get("scale_factor_spatial") or 8
        return 4, side, side

    def vae(self) -> WanVAE:
        first = self.files("vae")[0]
        return WanVAE.load(first if self.layout == "official" else first.parent)

    def text_encoder(self, dtype: torch.dtype = torch.bfloat16) -> UMT5Encoder:
        first, *_, last = self.files("text")
        return UMT5Encoder.load(first if self.layout == "official" else first.parent, last.parent, dtype)

    def image_encoder(self) -> ClipEncoder:
        files = self.files("image")
        if self.layout == "official":
            return ClipEncoder.load(files[0], None)
        return ClipEncoder.load(files[0].parent, files[-1].parent)


def download(repo: str, revision: str | None, patterns: Sequence[str]) -> Path:
    with using_extra():
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))
    except (HfHubHTTPError, LocalEntryNotFoundError, ValueError) as error:
        raise WeightsError(
            f"{repo} could not be had from the Hub ({first_line(error)}); "
            "check its name and revision, the network and your login, or name a folder that holds it"
        ) from None
    except OSError:
        raise
    except Exception as error:  # Each version of the client has another HTTP library, with its own errors.
        raise ConnectionError(
            f"the download of {repo} broke off ({first_line(error)}); run the command again to go on"
        ) from None
