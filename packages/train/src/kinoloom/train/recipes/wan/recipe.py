import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from kinoloom.data_io.pytorch import ClipStream
from kinoloom.data_io.views import centre_crop
from kinoloom.models import (
    FlowMatching,
    HashedTextEncoder,
    PCACodec,
    Sampler,
    TextEncoder,
    VideoCodec,
    WanConfig,
    WanTransformer,
    draw_noise,
    flow_loss,
)

from ...data import ClipData
from ..base import Assets, Batch, Evaluation, Recipe, Spread, generators_for
from .config import WanI2VConfig
from .scoring import Scored, score, summarize

_HELD_OUT_SIGMAS = (0.1, 0.3, 0.5, 0.7, 0.9)
_ENCODED_AT_ONCE = 1 << 19


class WanI2V(Recipe):
    """The given frames stand clean in the latents, at timestep 0, and the model denoises the rest."""

    codec: VideoCodec

    def __init__(self, config: WanI2VConfig) -> None:
        self.config = config
        self.text: TextEncoder = HashedTextEncoder(config.text.width, config.text.length)
        self.flow = FlowMatching(**config.flow.model_dump())
        self.sampler = Sampler(**config.sampling.model_dump())

    def open_data(self, part: slice) -> None:
        self.data = ClipData(self.config, part)

    def check_data(self, assets: Assets, *, resuming: bool) -> None:
        self.data.check_against(assets, resuming=resuming)

    def prepare(self) -> Assets:
        clips, settings = self.data.training, self.config.codec
        codec = PCACodec(settings.channels, settings.stride)
        codec.fit(_to_video(torch.from_numpy(clips[i].frames)[None]) for i in clips.spread(settings.clips))
        return self.data.assets() | {
            "codec.safetensors": safetensors.torch.save(codec.state_dict()),
            "video.json": json.dumps({"fps": self.data.fps}).encode(),
        }

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        codec = PCACodec(self.config.codec.channels, self.config.codec.stride)
        codec.load_state_dict(safetensors.torch.load(assets["codec.safetensors"]))
        self.codec, self.device = codec.to(device), device
        self.fps = float(json.loads(assets["video.json"])["fps"])
        sizes = {"in_channels": codec.channels, "out_channels": codec.channels, "text_dim": self.text.width}
        return WanTransformer(WanConfig(**(self.config.model.model_dump() | sizes)))

    def split_context(self, model: nn.Module, group: torch.distributed.ProcessGroup) -> None:
        assert isinstance(model, WanTransformer)
        model.split_context(group)

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        return model.get_submodule("blocks").children()

    def samples(self) -> ClipStream:
        return ClipStream(self.data.training, self.config.run.seed)

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        dropped = [bool(torch.rand((), generator=each) < self.config.text.dropout) for each in generators]
        text = self._embed(["" if drop else task for task, drop in zip(batch["task"], dropped, strict=True)])
        latents = self._encode(batch["frames"])
        sigmas = self.flow.sigmas(latents.shape[2], generators)
        return flow_loss(model, latents, text, sigmas, draw_noise(latents.shape[1:], generators))

    def check_skipped(self, causes: Mapping[str, int]) -> None:
        self.data.check_skipped(causes)

    def held_out_loss(self, model: nn.Module, spread: Spread) -> float | None:
        def losses(batch: Batch) -> list[float]:
            numbers = batch["number"].tolist()
            latents = self._encode(batch["frames"])
            levels = torch.tensor([_HELD_OUT_SIGMAS[n % len(_HELD_OUT_SIGMAS)] for n in numbers])
            sigmas = levels[:, None] * (torch.arange(latents.shape[2]) >= self.flow.history)
            noise = draw_noise(latents.shape[1:], generators_for("held out", positions=numbers))
            return flow_loss(model, latents, self._embed(batch["task"]), sigmas, noise).tolist()

        count = self.data.held_out_count
        return float(np.mean(spread(count, self.data.held_out_sample, losses))) if count else None

    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        count, given = self.data.held_out_count, self.config.given_frames
        if not count:
            return Evaluation()
        judged = self.data.is_tabletop
        partners = torch.randperm(count, generator=generators_for("shuffle", positions=[0])[0]).tolist()

        def load(number: int) -> Batch:
            other = {"other_task": self.data.held_out_sample(partners[number])["task"]} if judged else {}
            return self.data.held_out_sample(number) | other

        def scores(batch: Batch) -> list[Scored]:
            numbers, frames, tasks = batch["number"].tolist(), batch["frames"], batch["task"]
            sampled = self._continue(model, frames[:, :given], tasks, numbers)
            shuffled = (
                self._continue(model, frames[:, :given], batch["other_task"], numbers) if judged else None
            )
            coded = _to_frames(self.codec.decode(self._encode(frames)))
            return [
                score(
                    tasks[i],
                    frames[i].cpu().numpy(),
                    sampled[i],
                    coded[i],
                    None if shuffled is None else shuffled[i],
                    given=given,
                    fps=self.fps,
                    show=number in shown,
                )
                for i, number in enumerate(numbers)
            ]

        shown = set(np.linspace(0, count - 1, min(count, self.config.eval.videos), dtype=int).tolist())
        return summarize(spread(count, load, scores))

    def imagine(
        self, model: nn.Module, image: NDArray[np.uint8], instruction: str, seed: int
    ) -> tuple[NDArray[np.uint8], float]:
        size = self.config.data.size
        top, left, height, width = centre_crop((image.shape[0], image.shape[1]), size)
        picture = Image.fromarray(image[top : top + height, left : left + width])
        first = torch.from_numpy(np.array(picture.resize(size[::-1], Image.Resampling.BILINEAR)))
        # A model with a longer history sees the scene standing still.
        history = first.to(self.device).expand(1, self.config.given_frames, -1, -1, -1)
        return self._continue(model, history, [instruction], [seed])[0], self.fps

    def _encode(self, frames: Tensor) -> Tensor:
        """A few clips at a time: as floats, a whole batch of video is large, and slow to allocate."""
        count = max(_ENCODED_AT_ONCE // frames[0].numel(), 1)
        return torch.cat([self.codec.encode(_to_video(some)) for some in frames.split(count)])

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        return self.text.encode(prompts).to(self.device)

    def _continue(
        self, model: nn.Module, frames: Tensor, prompts: Sequence[str], seeds: Sequence[int]
    ) -> NDArray[np.uint8]:
        history = self._encode(frames)
        _, channels, _, height, width = history.shape
        length = 1 + (self.config.data.frames - 1) // self.codec.stride[0]
        noise = draw_noise((channels, length, height, width), generators_for("sample", positions=seeds))
        text, no_text = self._embed(prompts), self._embed([""] * len(prompts))
        return _to_frames(self.codec.decode(self.sampler.sample(model, noise, history, text, no_text)))


def _to_video(frames: Tensor) -> Tensor:
    """[B, N, H, W, 3] uint8 to [B, 3, N, H, W] in [-1, 1]."""
    return frames.float().div_(127.5).sub_(1).movedim(-1, 1)


def _to_frames(video: Tensor) -> NDArray[np.uint8]:
    return ((video + 1) * 127.5).round().byte().movedim(1, -1).contiguous().cpu().numpy()
