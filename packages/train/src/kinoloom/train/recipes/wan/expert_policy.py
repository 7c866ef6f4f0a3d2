from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from kinoloom.models import (
    ActionTargets,
    ExpertSampler,
    FutureTargets,
    WanExpertPolicy,
    draw_noise,
    expert_losses,
    to_device,
)
from kinoloom.models.flow import TIMESTEPS, shifted, with_side

from ...assets import Assets
from ...data.windows import WindowLayout, training_batch_of
from ..base import Batch, Comparison, SampleStream, Spread, Work, generators_for
from ..footprint import Footprint
from ..pretrained import as_usage_errors
from . import expert_footprint
from .cache import CachedWindows
from .caching import CachingRecipe
from .encoders import Encoded
from .policy import WanPolicyRecipe
from .policy_config import WanPolicyConfig
from .scoring import Frames
from .spec import planned_spec
from .videos import image_conditions, sampler_for


class ExpertPolicyRecipe(CachingRecipe, WanPolicyRecipe):
    """A Wan model predicts the coming video, and an action expert attends to its keys and values."""

    config: WanPolicyConfig

    def __init__(self, config: WanPolicyConfig) -> None:
        super().__init__(config)
        first = 1 - config.given_frames
        frames, states = range(first, first + config.frames_of_work), range(1 - config.expert.states, 1)
        self.layout = WindowLayout(frames, states, tiled=True)

    def footprint(self) -> Footprint:
        with as_usage_errors():
            return expert_footprint.footprint(self.config, planned_spec(self.config), super().footprint())

    def work(self, batch: Batch) -> Work:
        return expert_footprint.work(self.config, self.spec, len(batch["task"]))

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        robots = self.embodiments
        sizes = {"action_size": robots.action_size, "state_size": robots.state_size}
        expert = expert_footprint.expert_sizes(self.config, self.spec, embodiments=len(robots.named), **sizes)
        return WanExpertPolicy(self.network(self.spec, device), expert, self.grid)

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        assert isinstance(model, WanExpertPolicy)
        return [*model.video.blocks, *model.expert.blocks]

    def initial_weights(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        assert isinstance(model, WanExpertPolicy)
        return model.first_weights(self.transformer_weights())

    def samples(self) -> SampleStream:
        if self._store is None:
            return super().samples()
        transform = partial(training_batch_of, layout=self.layout, embodiments=self.embodiments)
        return CachedWindows(self._store, self.data, self.config.run.seed, transform)

    def augmentations(self) -> dict[str, float]:
        return super().augmentations() | {"augment.state_noise": self.config.augment.state_noise}

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        expert, history, training = self.config.expert, self.config.flow.history, "number" not in batch
        tasks, sigmas = self.noise_levels(batch, generators)
        uniform = torch.stack([torch.rand(2 + expert.draws, generator=each) for each in generators])
        chunks = self._chunks(batch, shifted(1 - uniform[:, 2:, None], expert.shift), generators)
        share = (expert.video_share if training else 1) * self._makes_video
        with_future = (uniform[:, 0] < share).nonzero()[:, 0]
        encoded, later = self._encoded_apart(batch, with_future, generators)
        inputs: dict[str, Any] = image_conditions(self.spec, encoded, encoded["latents"])
        observed = encoded["latents"].float()
        if self.config.flow.noisy_history:
            noise, levels = (
                to_device(draw_noise(observed.shape[1:], generators), self.device),
                sigmas[:, :history],
            )
            observed = torch.lerp(observed, noise, levels[:, None, :, None, None])
            inputs["observed_timesteps"] = TIMESTEPS * levels
        observed = with_side(observed, inputs.pop("side", None))

        future = None
        if len(with_future):
            samples, latents = to_device(with_future, self.device), later["latents"].float()
            noise = draw_noise(latents.shape[1:], [generators[each] for each in with_future.tolist()])
            future = FutureTargets(
                latents,
                to_device(noise, self.device),
                sigmas[samples, history:],
                self.latent_mask(batch)[samples, history:],
                image_conditions(self.spec, later, latents).get("side"),
                None if share == 1 else samples,
            )
            if expert.reads_future:
                inputs["read"] = to_device(uniform[with_future, 1] < expert.reads_future, self.device)
        elif isinstance(model, DistributedDataParallel) or share:
            future = self._idle_future(encoded, observed)
        text, inputs["text_rows"] = self._embed_with_rows(tasks)
        video, actions = expert_losses(
            model,
            observed,
            text,
            chunks,
            future,
            absolute=expert.loss == "absolute",
            error=self.error,
            **inputs,
        )
        return self._weighed(video / (share or 1), actions)

    def predict(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        sampling, (sampler, _, side) = self.config.sampling, self._sampler(model, batch)
        noise = draw_noise((self.embodiments.steps, self.embodiments.action_size), generators)
        return sampler.act(
            to_device(sampling.noise * noise, self.device),
            batch["state"],
            batch["embodiment"],
            batch["action_dims"],
            shift=self.config.expert.shift,
            future_noise=self._future_noise(generators) if sampling.imagine_steps else None,
            side=side,
            imagine_steps=sampling.imagine_steps,
        )

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        videos = super().progress_videos(model, spread)
        if self._store is not None:
            self.encoders.release()
        return videos

    def _imagine(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        sampler, latents, side = self._sampler(model, batch)
        return torch.cat([latents, sampler.imagine(self._future_noise(generators), side)], dim=2)

    def _sampler(self, model: nn.Module, batch: Batch) -> tuple[ExpertSampler, Tensor, Tensor | None]:
        """A sampler for the batch's observations, their latents, and the future's side channels."""
        config, frames, history = self.config, batch["frames"][:, 0], self.config.flow.history
        latents = self.encoders.latents(frames).float()
        whole = latents[:, :, :1].expand(-1, -1, self.latent_frames, -1, -1)
        inputs = image_conditions(self.spec, self.encoders.conditions(frames, None), whole)
        side = inputs.get("side")
        now, later = (None, None) if side is None else (side[:, :, :history], side[:, :, history:])
        text = negative = self.encoders.embed(batch["task"])
        if config.sampling.text_guidance:
            negative = self.encoders.embed([config.sampling.negative_text or ""] * len(frames))
        given = with_side(latents, now), text, negative, inputs.get("image")
        return (
            ExpertSampler(model, sampler_for(config, self.spec), *given, config.sampling.cache),
            latents,
            later,
        )

    def _future_noise(self, generators: Sequence[torch.Generator]) -> Tensor:
        frames, height, width = self.spec.shape(self.config)
        shape = self.spec.transformer.out_channels, frames - self.config.flow.history, height, width
        return to_device(draw_noise(shape, generators), self.device)

    def _chunks(self, batch: Batch, sigmas: Tensor, generators: Sequence[torch.Generator]) -> ActionTargets:
        """The versions of each chunk, each with its own noise on the actions and on the state."""
        draws, (_, rows, size), chunk = sigmas.shape[1], batch["state"].shape, batch["actions"].shape[1:]
        counts = [chunk.numel(), (1 + rows) * size]
        noise, of_state = to_device(draw_noise((draws, sum(counts)), generators), self.device).split(
            counts, 2
        )
        state, actions = (batch[name][:, None].expand(-1, draws, -1, -1) for name in ("state", "actions"))
        if (deviation := self.config.augment.state_noise) and "number" not in batch:
            state, actions = self.with_state_noise(batch, of_state, deviation)
        noise, sigmas = noise.unflatten(2, chunk), to_device(sigmas, self.device)
        return ActionTargets(actions, noise, sigmas, batch["action_mask"], state, batch["embodiment"])

    def _encoded_apart(
        self, batch: Batch, with_future: Tensor, generators: Sequence[torch.Generator]
    ) -> tuple[Encoded, Encoded]:
        """The observed frames of all samples, and the future of those that are to have one."""
        history, count = self.config.flow.history, len(generators)

        def encoded(samples: Tensor, frames: int | None) -> Encoded:
            clips = batch["frames"][:, 0, :frames]
            clips = clips if len(samples) == count else clips.index_select(0, to_device(samples, self.device))
            if "number" not in batch:
                clips = self._augmented(clips, [generators[each] for each in samples.tolist()])
            return self.encoders.clips(clips)

        def frames_of(clips: Encoded, frames: slice) -> Encoded:
            return {name: each if name == "image" else each[:, :, frames] for name, each in clips.items()}

        if self._store is not None:
            clips, samples = self._encoded(batch), to_device(with_future, self.device)
            whole = {name: each[samples] for name, each in clips.items()}
        elif not len(with_future):
            clips = whole = encoded(torch.arange(count), self.config.given_frames)
        else:
            clips = whole = encoded(with_future, None)
            if len(with_future) < count:  # The others' future frames are not even encoded.
                others = torch.ones(count).index_fill_(0, with_future, 0).nonzero()[:, 0]
                rest, order = (
                    encoded(others, self.config.given_frames),
                    torch.cat([with_future, others]).argsort(),
                )
                now, order = frames_of(whole, slice(history)), to_device(order, self.device)
                clips = {name: torch.cat([now[name], rest[name]])[order] for name in now}
        return frames_of(clips, slice(history)), frames_of(whole, slice(history, None))

    def _idle_future(self, encoded: Encoded, observed: Tensor) -> FutureTargets:
        """A future without a loss. All ranks must call the same blocks, and DDP wants every gradient."""
        latents, side = observed[:1, :, :1].tensor_split([encoded["latents"].shape[1]], dim=1)
        sigmas = latents.new_ones(1, 1)
        return FutureTargets(
            latents, latents, sigmas, sigmas == 0, side, sigmas.new_zeros(1, dtype=torch.long)
        )

    def _held_out_sample(self, number: int) -> Batch:
        sample = super()._held_out_sample(number)
        return sample if self._store is None else self._store.with_encoded_frames(sample)

    def _as_trained_on(self, index: int) -> Frames:
        frames = torch.from_numpy(super()._as_trained_on(index))[None]
        return self._augmented(frames, generators_for("codec", positions=[index]))[0].numpy()

    def _cut_at_random(self) -> bool:
        return any(member.crop == "random" for member in self.config.data.members().values())
