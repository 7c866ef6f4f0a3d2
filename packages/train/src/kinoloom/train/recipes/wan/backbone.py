"""What the Wan recipes share: the transformer, its frozen encoders, and its flow-matching objective."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from kinoloom.models import Denoiser, FlowError, FlowMatching, LoRA, WanTransformer, to_device
from kinoloom.models.pretrained import LoraFile

from ...assets import Assets
from ...data.run_data import DatasetRecipe, RoundTrip
from ...data.windows import WindowData
from ...distributed.precision import compute_dtype
from ...policy.recipe import WindowLayout, WindowRecipe
from ..base import Batch, ParameterGroup, Work
from ..footprint import Footprint
from ..pretrained import as_usage_errors
from .config import WanI2VConfig, WanWithActionsConfig
from .distances import Distances
from .encoders import CODEC_ASSET, Encoded, Encoders, fitted_codec, stand_in_codec
from .first_adapters import first_adapters
from .footprint import footprint, work
from .pretrained_source import PretrainedSource
from .round_trip import CodecRoundTrip
from .scoring import Frames, Scored, score
from .sections import LatentCache
from .spec import ModelSpec, new_spec, planned_spec, rate_asset, require_size, stored_rate, stored_spec
from .videos import Videos

_HELD_OUT_SIGMAS = (0.1, 0.3, 0.5, 0.7, 0.9)
"""The noise levels of the held-out loss, as shares of the range of noise levels that is trained."""


class WanRecipe(DatasetRecipe):
    """A recipe whose model is a Wan transformer, or holds one."""

    config: WanI2VConfig
    transformer_name = ""
    """The transformer's name within the model, or "" if it is the model."""
    _first_lora: LoraFile | None = None

    def __init__(self, config: WanI2VConfig) -> None:
        super().__init__(config)
        self.source = PretrainedSource(config)

    def footprint(self) -> Footprint:
        with as_usage_errors():
            spec = planned_spec(self.config)
            one_block = replace(spec, transformer=replace(spec.transformer, num_layers=1))
            with torch.device("meta"):
                sample = self.network(one_block, torch.device("cpu"))
            return footprint(self._as_plain_video.at_largest(), spec, sample, self.transformer_name)

    def start_from_lora(self, path: Path) -> Sequence[str]:
        self._first_lora, lines = first_adapters(self.config, self.source, path)
        return lines

    def model_assets(self, clips: Callable[[], Iterable[Frames]], fps: float) -> Assets:
        """What `build_model` needs. `clips` are read only where a codec is to be fitted."""
        with as_usage_errors():
            assets = new_spec(self.config, self.source).assets()
        if not self.config.pretrained.has_encoders:
            assets[CODEC_ASSET] = fitted_codec(self.config, clips)
        return assets | rate_asset(fps)

    def prepare_from(self, earlier: Assets) -> Assets:
        return super().prepare_from(earlier) | rate_asset(self.data.fps)

    def load_assets(self, assets: Assets, device: torch.device) -> None:
        self.spec = stored_spec(self.config, assets)
        self.fps = stored_rate(assets)
        self.encoders = Encoders(self.config, self.spec, self.source, assets, device)
        self.videos = Videos(self.config, self.spec, self.encoders)

    def network(self, spec: ModelSpec, device: torch.device) -> WanTransformer:
        """The transformer. One that may be large is on the meta device, for `initial_weights` to fill."""
        config = self.config
        if not (config.pretrained.has_encoders or config.model.preset):
            return WanTransformer(spec.transformer)
        with torch.device("meta"):
            model = WanTransformer(spec.transformer)
        if config.lora.rank:
            LoRA(config.lora.rank, config.lora.alpha).attach(model, compute_dtype(config, device))
            if self._first_lora:
                self._first_lora.fill(model)
        return model

    def split_context(self, model: nn.Module, group: ProcessGroup | None) -> None:
        self._transformer_of(model).split_context(group)

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        return self._transformer_of(model).blocks

    def initial_weights(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        prefix = self.transformer_name and f"{self.transformer_name}."
        return ((prefix + name, tensor) for name, tensor in self.transformer_weights())

    def transformer_weights(self) -> Iterator[tuple[str, Tensor]]:
        with as_usage_errors():
            if digest := self.spec.digests.get("transformer"):
                self.source.require_same("transformer", digest)
            if self.config.pretrained.has_weights:
                weights: Iterable[tuple[str, Tensor]] = self.source.weights.items()
            else:
                weights = WanTransformer.random_weights(self.spec.transformer)
            if self._first_lora and not self.config.lora.rank:
                weights = self._first_lora.merged(weights)
            yield from weights

    def parameter_groups(self, model: nn.Module) -> Iterable[ParameterGroup]:
        stem, optim = self._transformer_of(model).stem, self.config.optim
        if stem is not None and optim.kind == "muon":
            yield ParameterGroup(list(stem.parameters()), "muon", optim.muon_lr / optim.lr)

    def check_evaluation(self) -> None:
        super().check_evaluation()
        self._distances()

    def augmentations(self) -> dict[str, float]:
        return {"text.dropout": self.config.text.dropout}

    def round_trip(self, assets: Assets, device: torch.device, *, whole: bool) -> RoundTrip:
        config = self.config
        if config.pretrained.has_encoders:
            with as_usage_errors():
                vae = self.source.model.vae().to(device)
            require_size(config, vae.stride)
            return CodecRoundTrip(vae, device, is_slow=device.type == "cpu" and not whole)
        fitted = assets.get(CODEC_ASSET) or fitted_codec(config, self._codec_clips)
        return CodecRoundTrip(stand_in_codec(config, fitted).to(device), device, is_slow=False)

    def load_encoders(self) -> None:
        self.encoders.load()

    def work(self, batch: Batch) -> Work:
        return work(self._as_plain_video, self.spec, len(batch["task"]))

    @cached_property
    def flow(self) -> FlowMatching:
        settings, replaces = self.config.flow, self.spec.replaces
        return FlowMatching(
            shift=settings.shift or self.spec.shift,
            history=settings.history if replaces else 0,
            noisy_history=settings.noisy_history,
            goal=settings.goal and replaces,
            forcing=settings.forcing,
            noise_range=settings.noise_range or self.spec.noise_range,
        )

    @cached_property
    def error(self) -> FlowError:
        return FlowError(self.spec.transformer.prediction == "clean", self.config.flow.loss == "huber")

    def noise_levels(
        self, batch: Batch, generators: Sequence[torch.Generator], frames: int | None = None
    ) -> tuple[list[str], Tensor]:
        """The instructions, of which some are dropped, and each latent frame's noise level, [B, T].

        Held-out samples, which have a `number`, keep their instructions and get fixed levels. With
        `frames` of 1 they are pictures, of which nothing is given.
        """
        flow = replace(self.flow, history=0, goal=False) if frames == 1 else self.flow
        frames = frames or self.spec.shape(self.config)[0]
        if "number" not in batch:
            dropped = [bool(torch.rand((), generator=each) < self.config.text.dropout) for each in generators]
            tasks = ["" if drop else task for task, drop in zip(batch["task"], dropped, strict=True)]
            return tasks, to_device(flow.sigmas(frames, generators), self.encoders.device)
        (low, high), noisy = self.flow.noise_range, torch.ones(frames)
        noisy[flow.given(frames)] = 0
        shares = torch.tensor([_HELD_OUT_SIGMAS[n % len(_HELD_OUT_SIGMAS)] for n in batch["number"].tolist()])
        return batch["task"], ((low + (high - low) * shares[:, None]) * noisy).to(self.encoders.device)

    def _codec_clips(self) -> Iterator[Frames]:
        return map(self._as_trained_on, self.data.training.spread(self.config.codec.clips))

    @abstractmethod
    def _as_trained_on(self, index: int) -> Frames:
        """The frames of a training sample, to fit the codec to."""

    def _embed(self, prompts: Sequence[str]) -> Tensor:
        return self.encoders.embed(prompts)

    def _sample_clips(self, model: Denoiser, batch: Batch, encoded: Encoded, tasks: Sequence[str]) -> Frames:
        """A video for each held-out clip, from its given frames, an instruction and noise of its own."""
        given = dict(encoded)
        latents = given.pop("latents")
        if self.spec.replaces:
            given["latents"] = latents[:, :, self.flow.given(latents.shape[2])]
        negative = self._embed([self.config.sampling.negative_text or ""] * len(tasks))
        noise = self.videos.noise(batch["number"].tolist(), shape=latents.shape[2:])
        return self.videos.clips(model, given, self._embed(tasks), negative, noise)

    def _distances(self) -> Distances | None:
        """Loads `eval.network`, which is kept only as long as an evaluation takes."""
        name = self.config.eval.network
        return Distances(str(name), self.encoders.device) if name else None

    def _score_clips(
        self,
        tasks: Sequence[str],
        true: Frames,
        sampled: Frames,
        latents: Tensor,
        keys: Sequence[str | None],
        distances: Distances | None = None,
    ) -> list[Scored]:
        """Score the `sampled` clips against the `true` ones and their `latents`. A key shows its clip."""
        given, goal, device = self.config.given_frames, self.config.flow.goal, self.encoders.device
        return [
            score(
                task, *clip, given=given, goal=goal, fps=self.fps, key=key, device=device, distances=distances
            )
            for task, *clip, key in zip(tasks, true, sampled, self.videos.decode(latents), keys, strict=True)
        ]

    @cached_property
    def _as_plain_video(self) -> WanI2VConfig:
        """The settings of a run on plain clips that does as much work."""
        return self.config

    def _transformer_of(self, model: nn.Module) -> WanTransformer:
        transformer = model.get_submodule(self.transformer_name)
        assert isinstance(transformer, WanTransformer)
        return transformer


class WanWindowRecipe(WanRecipe, WindowRecipe):
    """A recipe whose model adds layers for actions around a Wan transformer."""

    config: WanWithActionsConfig
    data: WindowData
    transformer_name = "video"

    def __init__(self, config: WanWithActionsConfig) -> None:
        super().__init__(config)
        self.layout = WindowLayout(frames=range(config.data.frames), tiled=True)

    def footprint(self) -> Footprint:
        """It leaves out the layers for actions, which are small, and whose sizes only the data can tell."""
        footprint = super().footprint()
        return footprint if self.config.takes_history else replace(footprint, savings=())

    def open_data(self, part: slice) -> None:
        self.source.require_found()
        super().open_data(part)

    def prepare(self) -> Assets:
        return super().prepare() | self.model_assets(self._codec_clips, self.data.fps)

    def load_assets(self, assets: Assets, device: torch.device) -> None:
        WanRecipe.load_assets(self, assets, device)
        WindowRecipe.load_assets(self, assets, device)
        self.latent_frames, height, width = self.spec.shape(self.config)
        rows, columns = self.spec.transformer.patch_size
        self.grid = height // rows, width // columns

    def latent_mask(self, batch: Batch) -> Tensor:
        """[B, T]: whether any picture in a latent frame lies within the episode."""
        mask: Tensor = batch["frame_mask"]
        return torch.cat([mask[:, :1], mask[:, 1 :: self.spec.stride[0]]], dim=1)

    def _as_trained_on(self, index: int) -> Frames:
        return self.data.training[index].frames["tiled"]

    @cached_property
    def _as_plain_video(self) -> WanI2VConfig:
        config = self.config
        data = config.data.model_copy(update={"frames": config.frames_of_work})
        cache = config.cache if config.takes_history else LatentCache(latents=False)
        return config.model_copy(update={"data": data, "cache": cache})
